package planner

import (
	"fmt"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"
	"google.golang.org/protobuf/proto"
)

// A truth is what is known of a condition before it runs. NOT negates it, AND takes the least and OR the greatest.
type truth int8

const (
	never truth = iota - 2
	falseOrNull
	perhaps
	trueOrNull
	always
)

// truthOf evaluates a condition in a trigger as far as planning can. It understands tests of trigger variables, such as TG_OP =
// 'INSERT', and comparisons such as OLD.x <> NEW.x for a column that the UPDATE leaves alone.
func (f *frame) truthOf(node *pg.Node) truth {
	if e := node.GetBoolExpr(); e != nil {
		result := f.truthOf(e.Args[0])
		for _, arg := range e.Args[1:] {
			if e.Boolop == pg.BoolExprType_AND_EXPR {
				result = min(result, f.truthOf(arg))
			} else {
				result = max(result, f.truthOf(arg))
			}
		}
		if e.Boolop == pg.BoolExprType_NOT_EXPR {
			return -result
		}
		return result
	}
	e := node.GetAExpr()
	if e == nil {
		return perhaps
	}
	if f.isUnchanged(e.Lexpr, e.Rexpr) {
		return truthOfSame(e)
	}
	return f.truthOfStatic(e)
}

// truthOfSame decides a comparison of a value with itself.
func truthOfSame(e *pg.A_Expr) truth {
	switch e.Kind {
	case pg.A_Expr_Kind_AEXPR_DISTINCT:
		return never
	case pg.A_Expr_Kind_AEXPR_NOT_DISTINCT:
		return always
	case pg.A_Expr_Kind_AEXPR_OP:
		return map[string]truth{"=": trueOrNull, "<>": falseOrNull, "<": falseOrNull, ">": falseOrNull}[lastName(e.Name)]
	}
	return perhaps
}

// isUnchanged reports whether two expressions differ only in OLD and NEW, and name only columns that the UPDATE leaves alone.
func (f *frame) isUnchanged(left, right *pg.Node) bool {
	if f.update == nil {
		return false
	}
	columns, unchanged := 0, true
	spell := func(node *pg.Node) (tokens []string) {
		walk(node, func(m proto.Message) bool {
			tokens = append(tokens, string(m.ProtoReflect().Descriptor().Name()))
			switch n := m.(type) {
			case *pg.ColumnRef:
				fields := names(n.Fields)
				columns++
				unchanged = unchanged && f.isLeftAlone(fields)
				tokens = append(tokens, fields[1:]...)
				return false
			case *pg.String, *pg.Integer, *pg.Float, *pg.Boolean:
				tokens = append(tokens, fmt.Sprint(n))
			case *pg.SubLink, *pg.BoolExpr, *pg.NullTest, *pg.BooleanTest, *pg.MinMaxExpr:
				unchanged = false // equal tokens do not prove these nodes equal
			}
			return true
		})
		return tokens
	}
	return slices.Equal(spell(left), spell(right)) && unchanged && columns > 0
}

// isLeftAlone reports whether a name is that of a field of OLD or NEW which the UPDATE does not change.
func (f *frame) isLeftAlone(fields []string) bool {
	isField := len(fields) == 2 && (fields[0] == "old" || fields[0] == "new")
	return isField && !f.update.mayChange(fields[1]) && !writes(f.body, fields[1])
}

// truthOfStatic evaluates a comparison of a trigger variable, such as TG_OP, with constants.
func (f *frame) truthOfStatic(e *pg.A_Expr) truth {
	subject, known := f.static(e.Lexpr)
	operator := lastName(e.Name)
	var others []*pg.Node
	switch {
	case e.Kind == pg.A_Expr_Kind_AEXPR_OP:
		others = []*pg.Node{e.Rexpr}
	case e.Kind == pg.A_Expr_Kind_AEXPR_IN:
		others = e.Rexpr.GetList().GetItems()
	case e.Kind == pg.A_Expr_Kind_AEXPR_OP_ANY && operator == "=":
		others = withoutTextCast(e.Rexpr).GetAArrayExpr().GetElements()
	}
	if !known || len(others) == 0 {
		return perhaps
	}
	equal := never
	for _, other := range others {
		if value, known := f.static(other); !known {
			equal = max(equal, perhaps)
		} else if value == subject {
			equal = always
		}
	}
	return map[string]truth{"=": equal, "<>": -equal}[operator]
}

func (f *frame) static(node *pg.Node) (value string, known bool) {
	node = withoutTextCast(node)
	if text := node.GetAConst().GetSval(); text != nil {
		return text.Sval, true
	}
	name := strings.Join(fieldsOf(node), ".")
	if element := node.GetAIndirection(); element != nil && len(element.Indirection) == 1 {
		subscript := element.Indirection[0].GetAIndices()
		if index := subscript.GetUidx().GetAConst().GetIval(); index != nil && !subscript.IsSlice {
			name = fmt.Sprintf("%s[%d]", strings.Join(fieldsOf(element.Arg), "."), index.Ival)
		}
	}
	value, known = f.statics[name]
	return value, known
}

func withoutTextCast(node *pg.Node) *pg.Node {
	if cast := node.GetTypeCast(); cast != nil && lastName(cast.TypeName.Names) == "text" {
		return cast.Arg
	}
	return node
}

func fieldsOf(node *pg.Node) []string { return names(withoutTextCast(node).GetColumnRef().GetFields()) }
