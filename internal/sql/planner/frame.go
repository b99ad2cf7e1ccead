package planner

import (
	"fmt"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/plpgsql"
	"pglockorder/policy/lock"
)

// A frame is the run of one body within a plan. The client's own statement has none.
type frame struct {
	caller  *frame
	routine uint32 // 0 for a DO block
	body    *plpgsql.Body
	site    lock.BodySite // of the statement being planned

	// variables holds the known values of the parameters, of the fields of NEW and OLD (under names such as "new.id"), and of
	// the variables that only copy those.
	variables map[string]term
	// statics holds the values of the trigger variables that are known at planning time, such as TG_OP and TG_TABLE_NAME.
	statics map[string]string
	// update is the UPDATE that has fired the trigger, if one has.
	update *write
	// ownsPath is set inside a function that has a SET search_path clause. On return, PostgreSQL then also undoes any SET LOCAL
	// search_path that the body ran.
	ownsPath bool

	// returnsValue is set once a RETURN is reached that is not RETURN NULL. Copies of the frame share it.
	returnsValue *bool

	conditional bool // under a condition, which may itself sort the rows, so row order is not checked
	firing      firing
}

// firing says how a body depends on the client's statement.
type firing struct {
	byRow                bool // the body runs only if the client's statement matches a row
	byOrigin             bool // it does not run under session_replication_role = replica
	deferrable, deferred bool
	rowsListed           bool // the body runs for the rows in the order in which the statement lists them
}

// enter returns a new frame for a body that is called from the current body, or from the client's statement.
func (p *planner) enter() *frame {
	f := &frame{caller: p.frame, variables: map[string]term{}, returnsValue: new(false)}
	if caller := p.frame; caller != nil {
		f.site = caller.site
		f.site.Function = ""
		f.site.Line = 0
		f.conditional = caller.conditional
		f.firing = caller.firing
		f.ownsPath = caller.ownsPath
	}
	return f
}

// doubt notes that what follows may not be reached.
func (f *frame) doubt() {
	f.site.May = true
	f.conditional = true
}

func (f *frame) isRunning(routine uint32) bool {
	return f != nil && (f.routine == routine || f.caller.isRunning(routine))
}

func (f *frame) depth() int {
	if f == nil {
		return 0
	}
	return 1 + f.caller.depth()
}

var unknownValue = term{kind: constantTerm, source: computed}

// variable resolves a name that may be a variable's, a parameter's or a record field's. The frame may be nil.
func (f *frame) variable(fields []string, sc *scope) (term, bool) {
	if f == nil || f.body == nil || len(fields) == 0 || !f.body.PrefersVariables && sc.hasColumn(fields) {
		return term{}, false
	}
	if len(fields) > 1 && fields[0] == f.site.Function {
		fields = fields[1:]
	}
	if value, known := f.variables[strings.Join(fields, ".")]; known {
		return value, true
	}
	_, isParameter := f.variables[fields[0]]
	_, isDeclared := f.body.Writes[fields[0]]
	return unknownValue, isParameter || isDeclared
}

// hasColumn reports whether a name is known to be a column's, or begins with the name of something in FROM.
func (sc *scope) hasColumn(fields []string) bool {
	for ; sc != nil; sc = sc.parent {
		for _, it := range sc.items {
			if len(fields) > 1 && it.alias == fields[len(fields)-2] {
				return true
			}
			if len(fields) == 1 && slices.ContainsFunc(it.outputs, func(o output) bool { return o.name == fields[0] }) {
				return true
			}
		}
	}
	return false
}

// forgetWritten marks as unknown each variable that the body assigns to anywhere.
func (f *frame) forgetWritten() {
	for name := range f.variables {
		record, _, _ := strings.Cut(name, ".")
		_, isWritten := f.body.Writes[name]
		_, recordIsWritten := f.body.Writes[record]
		if isWritten || recordIsWritten {
			f.variables[name] = unknownValue
		}
	}
}

// literal returns the term of a constant. In the client's statement it is in a slot, and in a body the plan keeps it.
func (p *planner) literal(c *pg.A_Const) term {
	if p.frame == nil {
		return p.slot(c.Location)
	}
	var value constant
	switch v := c.Val.(type) {
	case nil:
		value.Null = true
	case *pg.A_Const_Ival:
		value.Datum = keys.Datum{Data: fmt.Append(nil, v.Ival.Ival), As: keys.Numeric}
	case *pg.A_Const_Fval:
		value.Datum = keys.Datum{Data: []byte(v.Fval.Fval), As: keys.Numeric}
	case *pg.A_Const_Boolval:
		value.Datum = keys.Datum{Data: fmt.Append(nil, v.Boolval.Boolval), As: keys.Boolean}
	case *pg.A_Const_Sval:
		value.Data = []byte(v.Sval.Sval)
	default:
		return unknownValue
	}
	return p.keep(value)
}

// keep adds a constant to the plan, and returns its term.
func (p *planner) keep(value constant) term {
	p.plan.constants = append(p.plan.constants, value)
	return term{kind: constantTerm, source: source{slot: firstConstant - len(p.plan.constants) + 1}}
}

// parameter returns the term of $1 or the like.
func (p *planner) parameter(ref *pg.ParamRef) term {
	if p.frame == nil {
		return p.slot(ref.Location)
	}
	if value, known := p.frame.variables[fmt.Sprint("$", ref.Number)]; known {
		return value
	}
	return unknownValue
}
