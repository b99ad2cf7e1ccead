package planner

import (
	"regexp"
	"strconv"
	"strings"

	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
)

const searchPath = "search_path"

// setsRole finds a change of role in a body. It searches the source text, since bodies usually do that in dynamic SQL: EXECUTE
// format('SET LOCAL ROLE %I', name).
var setsRole = regexp.MustCompile(`(?i)\bset\s+((local|session)\s+)?(role|session.authorization)\b|\bset_config\s*\(\s*'+(role|session_authorization)'`)

// setConfig records the effect of a call of set_config, both on the rest of the body that it is in and on the session.
func (p *planner) setConfig(name, value, isLocal source) {
	f := p.frame
	variable := strings.ToLower(p.literalText(name))
	p.plan.SetsTimeout = p.plan.SetsTimeout || variable == "lock_timeout"
	switch {
	case f == nil:
	case variable == searchPath:
		// If this call may not run, the path becomes unknown and resolves no names. A guess could find another tenant's tables.
		if f.site.May || f.firing.byRow {
			value = computed
		}
		p.changedPath = new(p.literalText(value))
		if f.ownsPath && p.literalText(isLocal) == "true" {
			return
		}
	case f.site.May:
		return
	}
	p.plan.settings = append(p.plan.settings, setting{name, value, isLocal})
}

// set follows a SET or a RESET in a body. Only search_path decides which locks are taken.
func (p *planner) set(to lexer.Setting) {
	p.plan.SetsTimeout = p.plan.SetsTimeout || to.Name == "lock_timeout" && !to.Reset
	if to.Name != searchPath && to.Name != "all" || to.Current {
		return
	}
	text := func(value string) source { return p.keep(constant{keys.Datum{Data: []byte(value)}}).source }
	value := computed
	if !to.Reset && !to.Unknown {
		value = text(to.Value)
	}
	p.setConfig(text(searchPath), value, text(strconv.FormatBool(to.Local)))
}

// followPath applies a change of search_path. It is called after each statement of a body, since the statement that makes the
// change has resolved its names already.
func (p *planner) followPath() {
	if p.changedPath != nil {
		p.path = NewPath(*p.changedPath, p.path.user, p.path.temporary)
	}
}

// literalText returns the text of a constant that a body spells out, or "".
func (p *planner) literalText(s source) string {
	if s.slot > firstConstant {
		return ""
	}
	return string(p.plan.constants[firstConstant-s.slot].Data)
}
