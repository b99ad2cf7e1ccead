// Package plpgsql reads the outline of a function's body: which SQL it runs, and under what conditions. It takes PL/pgSQL,
// and SQL functions as a special case. The SQL itself stays text, for the planner.
//
// It does not use PostgreSQL's PL/pgSQL parser, which needs the catalog's types and aborts the process on some input. The
// server has accepted every body that comes here, so this parser can be lenient.
package plpgsql

import "slices"

// StatementKind is a kind of statement.
type StatementKind uint8

// The kinds.
const (
	Run      StatementKind = iota // SQL. An expression is wrapped in a SELECT.
	Assign                        // like Run, and the value is assigned to Target
	Computed                      // EXECUTE of SQL that is not constant
	Choice                        // IF or CASE
	Loop
	Block
	Return
	Raise // an error
	Exit  // from a loop or a block, perhaps under a condition
	Commit
)

// A BodyStatement is one statement of a body.
type BodyStatement struct {
	Kind  StatementKind
	Line  int
	SQL   string
	Using []string // the expressions of EXECUTE ... USING, which give $1 and so on; nil unless it is an EXECUTE
	// Unfetched is set for the query of a cursor that the body opens and does not fetch from.
	Unfetched bool
	Target    string
	Null      bool // it is RETURN NULL

	Arms     []Arm           // of a Choice, the ELSE last, even if that was left out
	Body     []BodyStatement // of a Loop or a Block
	Handlers []Handler       // of a Block
}

// An Arm is a branch of an IF or a CASE.
type Arm struct {
	Line      int
	Condition string // empty for the ELSE
	Body      []BodyStatement
}

// A Handler is one WHEN of a block's EXCEPTION.
type Handler struct {
	Conditions []string // names and SQLSTATEs, in lower case
	Body       []BodyStatement
}

// Catches reports whether the handler lists any of some conditions.
func (h Handler) Catches(conditions ...string) bool {
	return slices.ContainsFunc(h.Conditions, func(listed string) bool { return slices.Contains(conditions, listed) })
}

// Raises reports whether the statements raise an error before any branch, loop or other control flow.
func Raises(list []BodyStatement) bool {
	for _, s := range list {
		if s.Kind != Run && s.Kind != Assign {
			return s.Kind == Raise
		}
	}
	return false
}

// A Body is a whole function.
type Body struct {
	Statements []BodyStatement
	// Writes counts the assignments to each variable, and to each field such as "new.id". A variable that is only declared has
	// 0. A write whose value is unknown, such as SELECT INTO, counts as 2, so that 1 means a single assignment.
	Writes map[string]int
	// ReturnsOther is set if, as a trigger, it can return a row that is not plainly NEW or OLD.
	ReturnsOther bool
	// PrefersVariables is set if a name that is both a column's and a variable's means the variable.
	PrefersVariables bool
}

// Limits of a body that is read.
const (
	MaxSize  = 256 << 10
	maxDepth = 50
)
