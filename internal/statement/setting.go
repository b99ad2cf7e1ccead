package statement

import (
	"strconv"
	"strings"

	"pglockorder/internal/keyvalue"
	"pglockorder/internal/sqltext"
)

const searchPath = "search_path"

// setConfig follows a call of set_config: for the rest of the body that it is in, and for the session.
func (p *planner) setConfig(name, value, isLocal source) {
	f := p.frame
	variable, _ := p.literalText(name)
	setsPath := f != nil && strings.EqualFold(variable, searchPath)
	if setsPath {
		// An empty path resolves nothing, which is better than another tenant's tables.
		path, known := p.literalText(value)
		if !known || f.site.May {
			path = ""
		}
		p.path = NewPath(path, p.path.user, p.path.temporary)
	}
	if f == nil || !f.site.May && (!setsPath || !f.ownsPath) {
		p.plan.settings = append(p.plan.settings, [3]source{name, value, isLocal})
	}
}

// set follows a SET in a body. Only search_path decides which locks are taken.
func (p *planner) set(to sqltext.Setting) {
	if to.Name != searchPath || to.Current {
		return
	}
	text := func(value string) source { return p.keep(constant{keyvalue.Datum{Data: []byte(value)}}).source }
	value := computed
	if !to.Reset && !to.Unknown {
		value = text(to.Value)
	}
	p.setConfig(text(to.Name), value, text(strconv.FormatBool(to.Local)))
}

// literalText returns the text of a constant that a body spells out.
func (p *planner) literalText(s source) (text string, known bool) {
	if s.slot > firstConstant {
		return "", false
	}
	value := p.plan.constants[firstConstant-s.slot]
	return string(value.Data), !value.Null
}
