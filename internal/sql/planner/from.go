package planner

import (
	"slices"
	"strconv"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

func (p *planner) from(list []*pg.Node, sc *scope, q *query) {
	for _, node := range list {
		p.fromItem(node, sc, q)
	}
	if len(sc.items) > 1 {
		q.sort = nil // a join does not keep its inputs' order
	}
}

func (p *planner) fromItem(node *pg.Node, sc *scope, q *query) {
	it := &item{open: true}
	p.scans++
	if p.scans > maxScans {
		p.miss(TooComplex)
		q.open = true
		q.reshaped = true
		q.facts.inexact = true
		return
	}
	var alias *pg.Alias
	switch n := node.GetNode().(type) {
	case *pg.Node_JoinExpr:
		p.join(n.JoinExpr, sc, q)
		return
	case *pg.Node_RangeVar:
		it = p.named(n.RangeVar, sc, q)
		alias = n.RangeVar.Alias
	case *pg.Node_RangeSubselect:
		it = q.include(p.query(n.RangeSubselect.Subquery, &scope{parent: sc, conditional: true}))
		alias = n.RangeSubselect.Alias
	case *pg.Node_RangeFunction:
		it = p.function(n.RangeFunction, sc, q)
		alias = n.RangeFunction.Alias
	case *pg.Node_RangeTableSample:
		p.fromItem(n.RangeTableSample.Relation, sc, q)
		q.facts.inexact = true
		return
	default:
		p.explore(node, sc)
		q.all = append(q.all, &scan{})
	}
	sc.add(it, alias)
	q.scans = append(q.scans, it.scans...)
}

func (sc *scope) add(it *item, alias *pg.Alias) {
	if alias != nil {
		it.alias = alias.Aliasname
		it.rename(names(alias.Colnames))
	}
	sc.items = append(sc.items, it)
}

func (it *item) rename(columns []string) {
	it.outputs = slices.Clone(it.outputs)
	for i := range min(len(columns), len(it.outputs)) {
		it.outputs[i].name = columns[i]
	}
}

// include makes a subquery part of q's FROM.
func (q *query) include(sub *query) *item {
	q.facts.inherit(&sub.facts)
	q.all = append(q.all, sub.all...)
	q.sort = sub.sort
	q.reshaped = q.reshaped || sub.reshaped
	q.limited = q.limited || sub.limited || sub.limit.slot != noSlot
	if len(sub.all) == 0 && !sub.oneRow {
		q.all = append(q.all, &scan{})
	}
	return &item{outputs: sub.outputs, open: sub.open, scans: sub.scans}
}

func (q *query) addValues(values [][]source, prefix string) []output {
	s := &scan{values: &factor{values: values}, limit: computed}
	outputs := make([]output, len(values))
	for i := range values {
		s.values.columns = append(s.values.columns, columnRef{s, i})
		outputs[i] = output{name: prefix + strconv.Itoa(i+1), term: term{kind: columnTerm, column: columnRef{s, i}}}
	}
	q.all = append(q.all, s)
	q.facts.add(s.values)
	return outputs
}

func (sc *scope) findCTE(name *pg.RangeVar) *cte {
	for ; sc != nil && name.Schemaname == ""; sc = sc.parent {
		if i := slices.IndexFunc(sc.ctes, func(c *cte) bool { return c.Ctename == name.Relname }); i >= 0 {
			return sc.ctes[i]
		}
	}
	return nil
}

// named returns the item for a table, view or CTE named in FROM. A CTE is planned where it is first read, since that is when it
// takes its locks.
func (p *planner) named(name *pg.RangeVar, sc *scope, q *query) *item {
	c := sc.findCTE(name)
	if c == nil {
		t, _ := p.relation(name)
		return p.relationItem(t, 0, name, q)
	}
	it := &item{open: true}
	if !c.planned {
		it = q.include(p.cte(c))
	} else {
		q.all = append(q.all, &scan{})
		if c.query != nil {
			it.outputs = readAgain(c.query.outputs)
			it.open = c.query.open
		}
	}
	it.rename(names(c.Aliascolnames))
	it.alias = name.Relname
	it.scans = nil
	return it
}

// readAgain returns the columns of a CTE for a second reference to it. They get copies of the scans, so that conditions on one
// reference do not apply to the other, while the rows still count as locked.
func readAgain(first []output) []output {
	outputs := make([]output, len(first))
	copies := map[*scan]*scan{}
	for i, o := range first {
		outputs[i] = output{name: o.name, term: unknownColumn()}
		if s := o.column.scan; o.kind == columnTerm && s.table != nil {
			if copies[s] == nil {
				copies[s] = new(*s)
			}
			outputs[i].column = columnRef{copies[s], o.column.index}
		}
	}
	return outputs
}

// relationItem makes the FROM item of a table or view; t is nil if the relation is unknown. The columns of a partition are
// mapped to those of the root of its partition tree.
func (p *planner) relationItem(t *table, event catalog.Events, name *pg.RangeVar, q *query) *item {
	if t != nil {
		p.read(t, lock.AccessShare)
		p.applyPolicies(t, event)
	}
	if t != nil && t.Kind == catalog.View {
		if sub := p.view(t); sub != nil {
			it := q.include(sub)
			it.alias = name.Relname
			it.relation = t
			return it
		}
	}
	s := &scan{limit: computed}
	q.all = append(q.all, s)
	it := &item{alias: name.Relname, open: t == nil, relation: t}
	if t == nil {
		return it
	}
	if t.IsTable() {
		s.table = t.root
		it.scans = []*scan{s}
		it.rowID = s
	}
	for i, c := range t.Columns {
		if t != t.root {
			i = t.root.column(c.Name)
		}
		if i < 0 { // DDL ran between reading the partition and reading its root
			it.outputs = append(it.outputs, output{name: c.Name, term: unknownColumn()})
			continue
		}
		it.outputs = append(it.outputs, output{name: c.Name, term: term{kind: columnTerm, column: columnRef{s, i}}})
	}
	return it
}

// view plans a view's definition as a subquery.
func (p *planner) view(t *table) *query {
	e := p.lookUp(catalog.EntryKey{Kind: catalog.ViewQuery, OID: t.OID})
	if e == nil {
		return nil
	}
	if e.ViewQuery == "" {
		p.plan.absent = append(p.plan.absent, e.Version) // concurrent DDL kept the catalog from reading the view
	}
	var st lexer.Statement
	st.Scan([]byte(e.ViewQuery), 0, lexer.Dialect{})
	var node *pg.Node
	p.views++
	if p.views <= maxViews {
		parsed := parse(&st)
		node = parsed.node
		p.noteDropped(parsed)
	}
	if node.GetSelectStmt() == nil {
		p.plan.Gap = UnknownTable
		return nil
	}
	// Definitions are read with an empty search_path, so their names are qualified.
	slotAt, frame := p.slotAt, p.frame
	p.slotAt = nil
	if frame != nil {
		p.frame = new(*frame)
		p.frame.body = nil // a view sees no variables
	}
	sub := p.query(node, &scope{conditional: true})
	p.slotAt = slotAt
	p.frame = frame
	sub.facts.inexact = sub.facts.inexact || node.GetSelectStmt().WhereClause != nil
	for i := range min(len(sub.outputs), len(t.Columns)) {
		sub.outputs[i].name = t.Columns[i].Name
	}
	return sub
}

// function reads a call in FROM. Only unnest gives values that can be known.
func (p *planner) function(f *pg.RangeFunction, sc *scope, q *query) *item {
	var values [][]source
	it := &item{}
	for _, node := range f.Functions {
		expr := node.GetList().GetItems()[0]
		call := expr.GetFuncCall()
		it.alias = lastName(call.GetFuncname())
		if it.alias != "unnest" {
			p.term(expr, sc)
			it.open = true
			continue
		}
		for _, arg := range call.Args {
			values = append(values, p.elements(arg, sc))
		}
	}
	if it.open || len(values) == 0 {
		q.all = append(q.all, &scan{})
		return it
	}
	it.outputs = q.addValues(values, "unnest")
	it.outputs[0].name = it.alias
	if len(values) == 1 && f.Alias != nil {
		it.outputs[0].name = f.Alias.Aliasname
	}
	if f.Ordinality {
		position := columnRef{it.outputs[0].column.scan, rowID}
		it.outputs = append(it.outputs, output{name: "ordinality", term: term{kind: columnTerm, column: position}})
	}
	return it
}

func (p *planner) join(j *pg.JoinExpr, sc *scope, q *query) {
	start := len(sc.items)
	p.fromItem(j.Larg, sc, q)
	middle := len(sc.items)
	p.fromItem(j.Rarg, sc, q)
	left := &scope{items: sc.items[start:middle]}
	right := &scope{items: sc.items[middle:]}
	// An outer join's condition does not narrow the side that is kept.
	into := &q.facts
	if j.Jointype != pg.JoinType_JOIN_INNER {
		into = &facts{}
	}
	p.condition(j.Quals, sc, into)
	shared := names(j.UsingClause)
	for _, it := range right.items {
		for _, o := range it.outputs {
			if j.IsNatural {
				shared = append(shared, o.name)
			}
		}
	}
	for _, name := range shared[:min(len(shared), maxFacts)] {
		into.equate(left.lookup([]string{name}), right.lookup([]string{name}))
	}
	q.facts.inexact = true
}
