package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/policy/lock"
)

// newRow makes the scan of the rows that an INSERT proposes, and tells f where their columns come from.
func (p *planner) newRow(into *scan, it *item, columns []*pg.Node, values []output, f *facts) *scan {
	s := &scan{table: into.table, limit: computed}
	isGiven := map[int]bool{}
	for i, o := range it.outputs {
		if len(columns) > 0 {
			i = slices.IndexFunc(columns, func(c *pg.Node) bool { return c.GetResTarget().Name == o.name })
		}
		if i < 0 || o.kind != columnTerm || o.column.scan != into || values != nil && i >= len(values) {
			continue
		}
		c := o.column.index
		isGiven[c] = true
		if values != nil && (len(columns) == 0 || len(columns[i].GetResTarget().Indirection) == 0) {
			f.equate(term{kind: columnTerm, column: columnRef{s, c}}, p.defaultAsNull(values[i].term, into.table.Columns[c]))
		}
	}
	// A view or a partition can have defaults of its own.
	hasOwnDefaults := it.relation != into.table
	for c, column := range into.table.Columns {
		if column.StartsNull && !isGiven[c] && !hasOwnDefaults {
			f.fix(columnRef{s, c}, p.null())
		}
	}
	return s
}

// defaultAsNull makes DEFAULT among some values stand for NULL, if the column that they go to has no default.
func (p *planner) defaultAsNull(value term, column catalog.Column) term {
	convert := func(s *source) {
		s.startsNull = true
		if s.isDefault {
			*s = p.null()
		}
	}
	switch {
	case !column.StartsNull:
	case value.kind == constantTerm:
		convert(&value.source)
	case value.kind == columnTerm && value.column.scan.values != nil && value.column.index != rowID:
		listed := value.column.scan.values.values[value.column.index]
		for i := range listed {
			convert(&listed[i])
		}
	}
	return value
}

func (p *planner) null() source { return p.keep(constant{Datum: keys.Datum{Null: true}}).source }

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
		rows = &query{oneRow: true, limit: computed, outputs: []output{}} // DEFAULT VALUES
	}
	if rows.open {
		rows.outputs = nil // any column may be given, and no value is known
	}
	conflict := in.OnConflictClause
	events := catalog.OnInsert
	if _, selects := selectMode(conflict); conflict.GetAction() == pg.OnConflictAction_ONCONFLICT_UPDATE && !selects {
		events |= catalog.OnUpdate
	}
	q := &query{limit: computed}
	into, it := p.written(in.Relation, events, sc, q)
	if into != nil {
		s := p.newRow(into, it, in.Cols, rows.outputs, &rows.facts)
		w := &write{table: into.table, event: catalog.OnInsert, new: rowValues{scan: s, facts: &rows.facts}, listed: rows.listed()}
		p.fire(w, beforeStatement, beforeRow)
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
			t.excludes = t.Origin == lock.Insert && len(into.table.Exclusions) > 0 && conflict == nil
			if !t.Doubtful {
				t.Proof = lock.Granted
			}
		}
		if into.locked == nil && len(added) > 0 && added[0].Origin == lock.Insert {
			into.locked = added[0]
		}
		p.fire(w, afterRow, afterStatement)
		if events&catalog.OnUpdate != 0 {
			p.updateOnConflict(conflict, into, it, s, rows, sc)
		}
		q.own = []*target{into.locked}
	}
	p.returning(in.ReturningList, sc, q)
	return q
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
