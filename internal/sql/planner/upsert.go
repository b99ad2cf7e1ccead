package planner

import (
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// This file plans the ON CONFLICT clause of an INSERT.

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
	mode, selects := selectMode(conflict)
	if mode != lock.NoMode {
		t.Mode = mode
	}
	// Without an update or a locking clause, a row that exists is not locked. Only a new one keeps others waiting.
	t.Doubtful = conflict.Action == pg.OnConflictAction_ONCONFLICT_NOTHING || selects && mode == lock.NoMode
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
	if !t.Doubtful && rows.listed() && !rows.facts.inexact {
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

// selectMode reports whether a clause is ON CONFLICT DO SELECT, and returns the mode of its locking clause if it has one.
func selectMode(conflict *pg.OnConflictClause) (mode lock.Mode, selects bool) {
	if len(conflict.GetTargetList()) != 1 {
		return lock.NoMode, false
	}
	clause, selects := strings.CutPrefix(conflict.TargetList[0].GetResTarget().Name, lexer.SelectsOnConflict)
	if !selects || mode.UnmarshalText([]byte(strings.ToUpper(strings.TrimSpace(clause)))) != nil {
		return lock.NoMode, selects
	}
	return mode, true
}

// updateOnConflict plans what DO UPDATE does to a row that exists: its mode, its foreign keys and its triggers. proposed is
// the scan of the rows that the INSERT gives.
func (p *planner) updateOnConflict(conflict *pg.OnConflictClause, into *scan, it *item, proposed *scan, rows *query, sc *scope) {
	excluded := &item{alias: "excluded", open: true}
	for _, o := range it.outputs {
		if o.kind == columnTerm && o.column.scan == into {
			o.column.scan = proposed
			excluded.outputs = append(excluded.outputs, o)
		}
	}
	inner := &scope{parent: sc, items: []*item{excluded}}
	p.explore(conflict.WhereClause, inner)
	set := p.assignments(conflict.TargetList, it, inner)
	w := updateOf(into, set)
	w.unsure = true
	// Unlike UPDATE, an upsert picks its mode before it knows whether the value changes.
	if into.locked != nil && w.setsKey() {
		into.locked.Mode = lock.ForUpdate
	}
	p.fire(w, beforeStatement, beforeRow)

	// A value from EXCLUDED is that of the proposed row, whose foreign keys and unique keys are planned already.
	set = slices.DeleteFunc(set, func(a assignment) bool {
		return a.value.kind == columnTerm && a.value.column == columnRef{proposed, a.column}
	})
	isSet := func(c int) bool { return slices.ContainsFunc(set, func(a assignment) bool { return a.column == c }) }
	next := &scan{table: into.table}
	for _, a := range set {
		rows.facts.equate(term{kind: columnTerm, column: columnRef{next, a.column}}, a.value)
	}
	p.fireBeforeChecks(w)
	for _, ref := range p.parents(into.table) {
		if slices.ContainsFunc(ref.columns, isSet) {
			p.checkParent(ref, next, &rows.facts).Doubtful = true
		}
	}
	p.followKeyChanges(into.table, func(columns []int) []change {
		var changes []change
		for _, a := range set {
			if slices.Contains(columns, a.column) {
				changes = append(changes, changeOf(a, proposed, &rows.facts))
			}
		}
		return changes
	})
	p.fire(w, afterRow, afterStatement)
}
