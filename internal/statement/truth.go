package statement

import (
	"fmt"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"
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

// truthOf decides the conditions by which one function serves several triggers, or acts only when a column changes.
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

// isUnchanged reports whether two expressions are OLD's and NEW's values of columns that the UPDATE leaves alone.
func (f *frame) isUnchanged(left, right *pg.Node) bool {
	return f.update != nil && slices.EqualFunc(rowItems(left), rowItems(right), func(a, b *pg.Node) bool {
		one, other := fieldsOf(a), fieldsOf(b)
		if len(one) != 2 || len(other) != 2 || one[1] != other[1] {
			return false
		}
		records := one[0] + " " + other[0]
		return (records == "old new" || records == "new old") && !f.update.mayChange(one[1]) && !writes(f.body, one[1])
	})
}

// truthOfStatic decides a comparison of TG_OP, or one of its kin, with constants.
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
