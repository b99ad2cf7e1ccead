package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// written puts the table that a statement writes in scope. The scan is nil if the planner cannot tell which table's rows are
// written, as for an unknown table or a view with an INSTEAD OF trigger.
func (p *planner) written(name *pg.RangeVar, events catalog.Events, sc *scope, q *query) (*scan, *item) {
	p.locksRows = true
	t, unknown := p.relation(name)
	it := p.relationItem(t, events, name, q)
	sc.add(it, name.Alias)
	if t == nil {
		p.plan.Hidden = p.plan.Hidden || unknown
		return nil, it
	}
	p.read(t, lock.RowExclusive)
	// The SET columns are not known yet, but are not needed: an INSTEAD OF trigger cannot have an UPDATE OF column list.
	if onView := (&write{table: t, event: events}); t.Kind == catalog.View && onView.first(insteadOfRow) != nil {
		p.fire(onView, beforeStatement, insteadOfRow, afterStatement)
		return nil, it
	}
	if len(q.all) != 1 || len(it.scans) != 1 || t.Rules && t.Kind == catalog.View {
		p.miss(HiddenLocks)
		return nil, it
	}
	if t.Rules || it.scans[0].table.Rules {
		p.miss(HiddenLocks)
	}
	return it.scans[0], it
}

// An assignment is one `column = value` of SET or INSERT.
type assignment struct {
	column int
	value  term
	shifts bool // the value is the column plus or minus something
}

func columnOf(it *item, name string) (int, bool) {
	t := (&scope{items: []*item{it}}).lookup([]string{name})
	return t.column.index, t.kind == columnTerm && t.column.scan.table != nil
}

func (p *planner) assignments(list []*pg.Node, it *item, sc *scope) []assignment {
	sc = &scope{parent: sc, conditional: true}
	var result []assignment
	for _, node := range list {
		res := node.GetResTarget()
		value := res.Val
		if multi := value.GetMultiAssignRef(); multi != nil {
			if row := multi.Source.GetRowExpr(); int(multi.Colno) <= len(row.GetArgs()) {
				value = row.Args[multi.Colno-1]
			} else if multi.Colno > 1 {
				value = nil // one subquery gives all the columns
			}
		}
		a := assignment{value: p.term(value, sc)}
		var known bool
		a.column, known = columnOf(it, res.Name)
		if !known {
			continue
		}
		if len(res.Indirection) > 0 {
			a.value = term{}
		}
		if a.column != rowID && it.relation != nil && it.relation.IsTable() && it.relation == it.relation.root {
			a.value = p.defaultAsNull(a.value, it.relation.Columns[a.column])
		}
		e := value.GetAExpr()
		operator := lastName(e.GetName())
		a.shifts = (operator == "+" || operator == "-") && lastName(e.Lexpr.GetColumnRef().GetFields()) == res.Name
		result = append(result, a)
	}
	return result
}

func (p *planner) update(u *pg.UpdateStmt, sc *scope) *query {
	q := &query{limit: computed}
	s, it := p.written(u.Relation, catalog.OnUpdate, sc, q)
	p.from(u.FromClause, sc, q)
	p.condition(u.WhereClause, sc, &q.facts)
	set := p.assignments(u.TargetList, it, sc)
	q.sort = nil
	if s != nil {
		w := updateOf(s, set)
		p.fire(w, beforeStatement)
		p.assign(p.lockScan(s, q, lock.ForNoKeyUpdate, lock.Update), s, set, &q.facts, w)
	}
	p.returning(u.ReturningList, sc, q)
	return q
}

func updateOf(s *scan, set []assignment) *write {
	w := &write{table: s.table, event: catalog.OnUpdate}
	for _, a := range set {
		if a.column != rowID {
			w.columns = append(w.columns, s.table.Columns[a.column].Name)
		}
	}
	return w
}

func (p *planner) returning(list []*pg.Node, sc *scope, q *query) {
	sc.conditional = true
	q.reshaped = false
	p.outputs(list, sc, q)
}

// assign adds the locks that follow from an UPDATE's SET on the rows of target t: those of new unique values, foreign key
// checks, ON UPDATE actions and triggers.
func (p *planner) assign(t *target, s *scan, set []assignment, before *facts, w *write) {
	// The new row is the old one, but for the assigned columns.
	after := &facts{}
	next := &scan{table: s.table}
	after.inherit(before)
	set = slices.DeleteFunc(slices.Clone(set), func(a assignment) bool {
		return a.value.kind == columnTerm && before.find(a.value.column) == before.find(columnRef{s, a.column})
	})
	for _, a := range set {
		s.assigned = append(s.assigned, a.column)
		after.equate(term{kind: columnTerm, column: columnRef{next, a.column}}, a.value)
	}
	for c := range s.table.Columns {
		if !slices.Contains(s.assigned, c) {
			after.unite(columnRef{next, c}, columnRef{s, c})
		}
	}
	w.old = rowValues{scan: s, facts: before}
	w.new = rowValues{scan: next, facts: after}
	w.strengthen(t)
	p.fire(w, beforeRow)
	p.applyChecks(s.table)
	changes := func(columns []int) (found []change) {
		for _, a := range set {
			if slices.Contains(columns, a.column) {
				found = append(found, changeOf(a, s, before))
			}
		}
		return found
	}
	for _, k := range s.table.keys {
		if changed := changes(k.columns); len(changed) > 0 && len(k.indexes) > 0 {
			if !k.partial {
				t.changes = append(t.changes, changed...)
			}
			created := p.newKeys(next, k, after)
			created.changes = changed
			created.unlessSame = true
			created.Doubtful = true
		}
	}
	p.fireBeforeChecks(w)
	for _, ref := range p.parents(s.table) {
		changed := changes(ref.columns)
		check := p.checkParent(ref, next, after)
		check.Rewritten = t.Origin == lock.Update
		check.changes = changed
		check.unlessSame = true
		check.Doubtful = true
		if t.Origin == lock.Upsert && len(changed) == 0 {
			check.Origin = lock.Recheck
		}
	}
	p.followKeyChanges(s.table, changes)
	p.fire(w, afterRow, afterStatement)
}

// changeOf compares an assignment with what the facts say of the column's old value in a scan.
func changeOf(a assignment, s *scan, before *facts) change {
	c := change{always: a.shifts}
	if old, at := before.valuesOf(columnRef{s, a.column}); old != nil && a.value.kind == constantTerm {
		typ := s.table.types[a.column]
		c.before = column{old.values[at], typ}
		c.after = column{[]source{a.value.source}, typ}
	}
	return c
}

// newKeys adds the target for the values that new rows give a unique key.
func (p *planner) newKeys(s *scan, k *key, f *facts) *target {
	// A second insert of a unique value waits for the first, as for any lock on its row.
	t := p.claim(s.table, lock.ForUpdate, lock.Insert)
	t.Sequence = lock.Listed
	if k != nil {
		t.Key = k.lock
		f.nameBy(t, k, s, k.columns)
	}
	return p.add(t)
}

// checkParent adds the KEY SHARE that a foreign key takes on the parents of a scan's rows.
func (p *planner) checkParent(ref *reference, s *scan, f *facts) *target {
	t := p.claim(ref.parent, lock.ForKeyShare, lock.ForeignKey)
	t.Sequence = lock.Listed
	t.Deferred = ref.Deferred
	t.deferrable = ref.Deferrable
	if ref.key != nil {
		f.nameBy(t, ref.key, s, ref.columns)
	}
	return p.add(t)
}

func (p *planner) delete(d *pg.DeleteStmt, sc *scope) *query {
	q := &query{limit: computed}
	s, _ := p.written(d.Relation, catalog.OnDelete, sc, q)
	p.from(d.UsingClause, sc, q)
	p.condition(d.WhereClause, sc, &q.facts)
	q.sort = nil
	if s != nil {
		w := &write{table: s.table, event: catalog.OnDelete, old: rowValues{scan: s, facts: &q.facts}}
		p.fire(w, beforeStatement)
		p.lockScan(s, q, lock.ForUpdate, lock.Delete)
		p.deleted(w)
	}
	p.returning(d.ReturningList, sc, q)
	return q
}

// deleted adds the locks that follow once a DELETE has locked its rows: those of triggers and ON DELETE actions.
func (p *planner) deleted(w *write) {
	p.fire(w, beforeRow)
	if !w.skipped {
		p.fireBeforeChecks(w)
		p.cascade(w.table, map[*table]*target{})
	}
	p.fire(w, afterRow, afterStatement)
}
