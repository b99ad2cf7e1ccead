package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"
)

// A factor lists the values that a condition allows for some columns. values[c][r] is the value of column c in row r, so (a, b)
// IN ((1, 2), (3, 4)) has the values {{1, 3}, {2, 4}}.
type factor struct {
	columns []columnRef
	values  [][]source
	scalar  bool // it has exactly one row
}

func (f *factor) known(column int) bool {
	return !slices.ContainsFunc(f.values[column], func(s source) bool { return s.slot == noSlot })
}

// facts is what holds for every row of a query, from its WHERE and JOIN conditions.
type facts struct {
	equal   map[columnRef]columnRef // columns known to be equal, as a union-find forest
	factors []*factor
	truths  [][2]source
	inexact bool // there are conditions besides the factors and truths
}

func (f *facts) find(c columnRef) columnRef {
	for {
		parent, ok := f.equal[c]
		if !ok {
			return c
		}
		c = parent
	}
}

func (f *facts) unite(a, b columnRef) {
	a = f.find(a)
	b = f.find(b)
	if a != b && len(f.equal) < maxFacts {
		if f.equal == nil {
			f.equal = map[columnRef]columnRef{}
		}
		f.equal[a] = b
	}
}

func (f *facts) inherit(from *facts) {
	for a, b := range from.equal {
		f.unite(a, b)
	}
	f.add(from.factors...)
	f.truths = append(f.truths, from.truths...)
	f.inexact = f.inexact || from.inexact
}

func (f *facts) add(factors ...*factor) {
	room := min(len(factors), maxFacts-len(f.factors))
	f.factors = append(f.factors, factors[:room]...)
	f.inexact = f.inexact || room < len(factors)
}

func (f *facts) fix(c columnRef, s source) {
	f.add(&factor{columns: []columnRef{c}, values: [][]source{{s}}, scalar: true})
}

// equate records a = b.
func (f *facts) equate(a, b term) {
	if b.kind == columnTerm {
		a, b = b, a
	}
	switch {
	case a.kind == columnTerm && b.kind == columnTerm:
		f.unite(a.column, b.column)
		f.inexact = true
	case a.kind == columnTerm && b.kind == constantTerm:
		f.fix(a.column, b.source)
	case a.kind == constantTerm && b.kind == constantTerm:
		if a.source == computed || b.source == computed {
			f.inexact = true
		} else {
			f.truths = append(f.truths, [2]source{a.source, b.source})
		}
	default:
		f.inexact = true
	}
}

// valuesOf finds the factor that gives a column's values, preferring a single value to a list.
func (f *facts) valuesOf(c columnRef) (found *factor, column int) {
	c = f.find(c)
	for _, candidate := range f.factors {
		for i, other := range candidate.columns {
			if f.find(other) == c && candidate.known(i) && (found == nil || candidate.scalar && !found.scalar) {
				found = candidate
				column = i
			}
		}
	}
	return found, column
}

// fixed reports whether a column has one value in all rows, known or not.
func (f *facts) fixed(c columnRef) bool {
	c = f.find(c)
	return slices.ContainsFunc(f.factors, func(candidate *factor) bool {
		return candidate.scalar && slices.ContainsFunc(candidate.columns, func(other columnRef) bool { return f.find(other) == c })
	})
}

// condition adds a WHERE or JOIN condition to f.
func (p *planner) condition(node *pg.Node, sc *scope, f *facts) {
	inner := &scope{parent: sc, conditional: true}
	switch n := node.GetNode().(type) {
	case nil:
		return
	case *pg.Node_BoolExpr:
		if n.BoolExpr.Boolop == pg.BoolExprType_OR_EXPR {
			p.alternatives(n.BoolExpr.Args, sc, f)
			return
		}
		if n.BoolExpr.Boolop == pg.BoolExprType_AND_EXPR {
			for _, arg := range n.BoolExpr.Args {
				p.condition(arg, sc, f)
			}
			return
		}
	case *pg.Node_AExpr:
		if lastName(n.AExpr.Name) == "=" && p.comparison(n.AExpr, inner, f) {
			return
		}
	case *pg.Node_SubLink:
		link := n.SubLink
		isIn := link.SubLinkType == pg.SubLinkType_ANY_SUBLINK && (link.OperName == nil || lastName(link.OperName) == "=")
		if isIn || link.SubLinkType == pg.SubLinkType_EXISTS_SUBLINK {
			p.semiJoin(link.Testexpr, link, inner, f)
			return
		}
	case *pg.Node_CurrentOfExpr:
		if s := sc.items[0].rowID; s != nil {
			f.fix(columnRef{s, rowID}, computed)
		}
	case *pg.Node_AConst, *pg.Node_ParamRef:
		f.truths = append(f.truths, [2]source{p.term(node, sc).source, computed})
		return
	}
	p.explore(node, inner)
	f.inexact = true
}

// comparison reads an equality, an IN list or = ANY, and reports false for any other kind.
func (p *planner) comparison(e *pg.A_Expr, sc *scope, f *facts) bool {
	left, right := e.Lexpr, e.Rexpr
	if left.GetSubLink() != nil && e.Kind == pg.A_Expr_Kind_AEXPR_OP {
		left, right = right, left
	}
	link := right.GetSubLink()
	switch {
	case e.Kind == pg.A_Expr_Kind_AEXPR_OP && link.GetSubLinkType() == pg.SubLinkType_EXPR_SUBLINK,
		e.Kind == pg.A_Expr_Kind_AEXPR_OP_ANY && link.GetSubLinkType() == pg.SubLinkType_ARRAY_SUBLINK:
		p.semiJoin(left, link, sc, f)
	case e.Kind == pg.A_Expr_Kind_AEXPR_OP && len(rowItems(left)) == len(rowItems(right)):
		for i, item := range rowItems(left) {
			f.equate(p.term(item, sc), p.term(rowItems(right)[i], sc))
		}
	case e.Kind == pg.A_Expr_Kind_AEXPR_OP_ANY:
		f.list([]term{p.term(left, sc)}, [][]source{p.elements(right, sc)})
	case e.Kind == pg.A_Expr_Kind_AEXPR_IN:
		var terms []term
		for _, item := range rowItems(left) {
			terms = append(terms, p.term(item, sc))
		}
		var rows [][]*pg.Node
		for _, row := range right.GetList().GetItems() {
			rows = append(rows, rowItems(row))
		}
		f.list(terms, p.transpose(rows, len(terms), sc))
	default:
		return false
	}
	return true
}

// transpose reads rows of expressions into columns of sources.
func (p *planner) transpose(rows [][]*pg.Node, width int, sc *scope) [][]source {
	columns := make([][]source, width)
	for _, row := range rows {
		sources := p.sources(row, sc)
		for i := range columns {
			columns[i] = append(columns[i], computed)
			if len(row) == width {
				columns[i][len(columns[i])-1] = sources[i]
			}
		}
	}
	return columns
}

// list records that some terms take their values together, row by row, as in (a, b) IN ((1, 2), (3, 4)).
func (f *facts) list(terms []term, values [][]source) {
	list := &factor{}
	for i, t := range terms {
		if t.kind == columnTerm {
			list.columns = append(list.columns, t.column)
			list.values = append(list.values, values[i])
		} else {
			f.inexact = true
		}
	}
	f.add(list)
}

// semiJoin treats IN (SELECT ...), EXISTS and = (SELECT ...) as joins: the facts about the subquery's rows are added to those
// of the outer query.
func (p *planner) semiJoin(left *pg.Node, link *pg.SubLink, sc *scope, f *facts) {
	q := p.query(link.Subselect, sc)
	f.inherit(&q.facts)
	f.inexact = true
	if left == nil {
		return
	}
	for i, item := range rowItems(left) {
		t := p.term(item, sc)
		if i < len(q.outputs) && !q.open {
			f.equate(t, q.outputs[i].term)
		}
		if link.SubLinkType == pg.SubLinkType_EXPR_SUBLINK || q.oneRow {
			f.equate(t, term{kind: constantTerm, source: computed})
		}
	}
}

// alternatives reads an OR as a list of values, so that id = 1 OR id = 2 is like id IN (1, 2). Only columns that have a value
// in every branch are kept.
func (p *planner) alternatives(branches []*pg.Node, sc *scope, f *facts) {
	read := make([]facts, len(branches))
	for i, branch := range branches {
		p.condition(branch, sc, &read[i])
	}
	list := &factor{}
	const maxColumns = 32
	for n, first := range read[0].factors {
		if len(first.columns) != 1 || n >= maxColumns {
			continue
		}
		var values []source
		given, scalar := 0, true
		for i := range read {
			if found, at := read[i].valuesOf(first.columns[0]); found != nil {
				values = append(values, found.values[at]...)
				scalar = scalar && found.scalar
				given++
			}
		}
		switch {
		case given < len(read):
		case scalar:
			list.columns = append(list.columns, first.columns[0])
			list.values = append(list.values, values)
		default:
			f.add(&factor{columns: first.columns, values: [][]source{values}})
			f.inexact = true
		}
	}
	for i := range read {
		f.inexact = f.inexact || read[i].inexact || len(read[i].truths) > 0 || len(read[i].factors) != len(list.columns)
	}
	f.add(list)
}
