package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// newRow makes the scan of the rows that an INSERT proposes, and tells f where their columns come from.
func newRow(into *scan, it *item, columns []*pg.Node, values []output, f *facts) *scan {
	s := &scan{table: into.table, limit: computed}
	for i, o := range it.outputs {
		if len(columns) > 0 {
			i = slices.IndexFunc(columns, func(c *pg.Node) bool {
				return c.GetResTarget().Name == o.name && len(c.GetResTarget().Indirection) == 0
			})
		}
		if i >= 0 && i < len(values) && o.kind == columnTerm {
			f.equate(term{kind: columnTerm, column: columnRef{s, o.column.index}}, values[i].term)
		}
	}
	return s
}

// newRows adds the locks that inserting a scan's rows takes: one for each unique key, and FOR KEY SHARE for each foreign key.
// It skips the key claimed, for which an upsert has a target already.
func (p *planner) newRows(w *write, s *scan, f *facts, claimed *lock.Key) (added []*target) {
	p.applyChecks(s.table)
	for _, k := range s.table.keys {
		if len(k.indexes) > 0 && k.lock != claimed {
			added = append(added, p.newKeys(s, k, f))
		}
	}
	if len(added) == 0 && claimed == nil {
		added = append(added, p.newKeys(s, nil, f))
	}
	p.fireBeforeChecks(w)
	for _, ref := range p.parents(s.table) {
		added = append(added, p.checkParent(ref, s, f))
	}
	return added
}

func (p *planner) insert(in *pg.InsertStmt, sc *scope) *query {
	rows := p.query(in.SelectStmt, &scope{parent: sc, conditional: true})
	if rows == nil {
		rows = &query{oneRow: true, limit: computed} // DEFAULT VALUES
	}
	if rows.open {
		rows.outputs = nil
	}
	conflict := in.OnConflictClause
	events := catalog.OnInsert
	if conflict.GetAction() == pg.OnConflictAction_ONCONFLICT_UPDATE {
		events |= catalog.OnUpdate
	}
	q := &query{limit: computed}
	into, it := p.written(in.Relation, events, sc, q)
	if into != nil {
		s := newRow(into, it, in.Cols, rows.outputs, &rows.facts)
		w := &write{table: into.table, event: catalog.OnInsert, new: rowValues{scan: s, facts: &rows.facts}, listed: rows.listed()}
		w.new.nulls = leftNull(into.table, in.Cols)
		p.fire(w, beforeStatement, beforeRow)
		if w.first(beforeRow) != nil {
			w.new.nulls = nil // a BEFORE trigger may have filled in those columns
		}
		p.applyDefaults(into.table, givenBy(in.Cols))
		var claimed *lock.Key
		if conflict != nil && !generatesArbiter(in, it) {
			into.locked = p.upsert(conflict, it, s, rows)
		}
		if into.locked != nil {
			claimed = into.locked.Key
		}
		w.unsure = conflict != nil
		added := p.newRows(w, s, &rows.facts, claimed)
		for _, t := range added {
			t.Doubtful = conflict != nil || !rows.listed() || w.first(beforeRow) != nil // a trigger may drop the row
			t.several = conflict != nil && !rows.listed() && rows.sort == nil && t.Origin == lock.Insert && givesKey(in, t.Key)
			if !t.Doubtful {
				t.Proof = lock.Granted
			}
		}
		if into.locked == nil && len(added) > 0 && added[0].Origin == lock.Insert {
			into.locked = added[0]
		}
		p.fire(w, afterRow, afterStatement)
		if events&catalog.OnUpdate != 0 {
			update := updateOf(into, p.onConflict(conflict, into, it, sc))
			update.unsure = true
			p.fire(update, beforeStatement, beforeRow, afterRow, afterStatement)
		}
		q.own = []*target{into.locked}
	}
	p.returning(in.ReturningList, sc, q)
	return q
}

// leftNull lists the columns that an INSERT leaves out, and that have no default.
func leftNull(t *table, given []*pg.Node) (names []string) {
	for _, column := range t.Columns {
		if column.StartsNull && !givenBy(given)(column.Name) {
			names = append(names, column.Name)
		}
	}
	return names
}

// givesKey reports whether an INSERT supplies every column of a key, rather than leaving one to a default, so that another
// transaction could insert the same value. The key may be nil.
func givesKey(in *pg.InsertStmt, key *lock.Key) bool {
	return key != nil && !slices.ContainsFunc(key.Columns, func(c lock.KeyColumn) bool { return !givenBy(in.Cols)(c.Name) })
}

// givenBy returns a function that reports whether a column is in an INSERT's column list. An empty list stands for all columns.
func givenBy(columns []*pg.Node) func(string) bool {
	return func(name string) bool {
		return len(columns) == 0 || slices.ContainsFunc(columns, func(c *pg.Node) bool { return c.GetResTarget().Name == name })
	}
}

// listed reports whether a query gives exactly the rows of its one list of values, in their order.
func (q *query) listed() bool {
	if q.oneRow {
		return true
	}
	return len(q.all) == 1 && q.all[0].values != nil && !q.reshaped && !q.limited && q.limit.slot == noSlot
}

// arbiter finds the unique key that ON CONFLICT checks; k is nil if it cannot be identified. Without a conflict target it uses
// the key that the configuration gives the table, and checked is false if there is none.
func arbiter(infer *pg.InferClause, it *item) (k *key, checked bool) {
	t := it.scans[0].table
	if infer == nil {
		if t.keyIsSet {
			return t.keys[0], true
		}
		return nil, false
	}
	if i := slices.IndexFunc(t.keys, func(k *key) bool { return slices.Contains(k.indexes, infer.Conname) }); i >= 0 {
		return t.keys[i], true
	}
	var columns []string
	for _, element := range infer.IndexElems {
		// A view may call the column something else.
		c, known := columnOf(it, element.GetIndexElem().Name)
		if !known || c == rowID {
			return nil, true
		}
		columns = append(columns, t.Columns[c].Name)
	}
	return t.keyOn(columns), true
}

// generatesArbiter reports whether an upsert's conflict key is a one-column primary key that the INSERT leaves to its default.
// ORMs save new rows like that. A generated key does not conflict, so the statement is planned as a plain INSERT.
func generatesArbiter(in *pg.InsertStmt, it *item) bool {
	t := it.scans[0].table
	k, _ := arbiter(in.OnConflictClause.Infer, it)
	return k != nil && len(k.columns) == 1 && len(t.Keys) > 0 && t.Keys[0].Primary && slices.Contains(k.indexes, t.Keys[0].Name) &&
		len(in.Cols) > 0 && !slices.ContainsFunc(in.Cols, func(c *pg.Node) bool {
		given, known := columnOf(it, c.GetResTarget().Name)
		return !known || given == k.columns[0]
	})
}

// counter returns the ORDER BY column if q reads only one list of values and is sorted, ascending, by just one of its columns,
// as in unnest($1) WITH ORDINALITY ... ORDER BY ordinality. Otherwise it returns nil.
func (q *query) counter() *columnRef {
	if len(q.sort) == 1 && !q.sort[0].descending && len(q.all) == 1 && q.all[0].values != nil && q.sort[0].column.scan == q.all[0] {
		return &q.sort[0].column
	}
	return nil
}

// upsert adds the target for the rows that ON CONFLICT may find, or returns nil if no key says which those are.
func (p *planner) upsert(conflict *pg.OnConflictClause, it *item, s *scan, rows *query) *target {
	k, checked := arbiter(conflict.Infer, it)
	if !checked {
		return nil
	}
	t := p.claim(s.table, lock.ForNoKeyUpdate, lock.Upsert)
	t.Single = rows.oneRow
	t.limit = rows.limit
	if len(rows.all) == 1 && rows.all[0].table != nil {
		t.Single = rows.single(rows.all[0])
	}
	// All code must lock rows in the order of the configured key, so prefer that key if the statement gives its values.
	for _, candidate := range []*key{s.table.configuredKey(), k} {
		if candidate != nil && t.Key == nil && rows.facts.nameBy(t, candidate, s, candidate.columns) {
			k = candidate
		}
	}
	switch {
	case rows.sort == nil && len(rows.all) <= 1 && !rows.reshaped && (rows.oneRow || len(rows.all) == 1 && rows.all[0].values != nil):
		t.Sequence = lock.Listed
	case k != nil && !rows.open:
		t.Sequence = rows.direction(s, k.columns, k.lock)
		if t.Sequence == lock.Unordered && t.Key == nil {
			t.Sequence = rows.sequence(s, nil)
		}
	case rows.sort != nil:
		t.Sequence = lock.Sorted // assumed: the key is an expression or the columns are unknown, so it cannot be checked
	}
	if by := rows.counter(); by != nil && t.Sequence == lock.Unordered {
		t.Sequence = lock.Listed
		if by.index != rowID {
			t.sortedBy = by.scan.values.values[by.index]
		}
	}
	if k != nil {
		t.Key = k.lock
	}
	if conflict.Action == pg.OnConflictAction_ONCONFLICT_UPDATE && rows.listed() && !rows.facts.inexact {
		t.Proof = lock.Granted
	}
	return p.add(t)
}

func (t *table) configuredKey() *key {
	if !t.keyIsSet {
		return nil
	}
	return t.keys[0]
}

func (p *planner) onConflict(conflict *pg.OnConflictClause, into *scan, it *item, sc *scope) []assignment {
	inner := &scope{parent: sc, items: []*item{{alias: "excluded", open: true}}}
	p.explore(conflict.WhereClause, inner)
	set := p.assignments(conflict.TargetList, it, inner)
	for _, a := range set {
		// Unlike UPDATE, an upsert picks its mode before it knows whether the value changes.
		if into.locked != nil && slices.ContainsFunc(into.table.keys, func(k *key) bool {
			return k.lock.Unique && slices.Contains(k.columns, a.column)
		}) {
			into.locked.Mode = lock.ForUpdate
		}
	}
	return set
}
