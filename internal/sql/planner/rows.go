package planner

import (
	"slices"

	"pglockorder/policy/lock"
)

// lockScan adds the target for the rows that a query takes from one of its tables.
func (p *planner) lockScan(s *scan, q *query, mode lock.Mode, origin lock.Origin) *target {
	t := p.claim(s.table, mode, origin)
	t.limit = q.limit
	t.truths = q.facts.truths
	t.Single = q.firstRow || q.single(s)
	t.Exact = !q.facts.inexact && !q.limited && len(q.all) == 1

	named := q.name(t, s)
	t.Sequence = q.sequence(s, named)
	if t.Sequence != lock.Unordered && named != nil && q.direction(s, named.columns, named.lock) == lock.Unordered {
		// ORDER BY follows one key and WHERE gives the values of another, so those values do not show the locking order.
		t.parts = nil
		t.Key = nil
		t.Exact = false
	}
	if t.Sequence == lock.Unordered && named == nil && origin == lock.Select && q.followsParent(p.parents(s.table), s) {
		t.Sequence = lock.ByParent
	}
	q.describeFilter(t, s, named)
	p.nameParents(t, s, q)
	// In UPDATE t ... WHERE id IN (SELECT id FROM t ... FOR UPDATE), the subquery has picked and locked the rows.
	if joined := q.joinedScan(s); joined != nil {
		if t.limit.slot == noSlot {
			t.limit = joined.limit
		}
		if joined.locked != nil {
			t.Sequence = lock.Fed
			t.NoWait = joined.locked.NoWait
		}
	}
	s.locked = t
	q.own = append(q.own, t)
	return p.add(t)
}

// followsParent reports whether a scan is joined to its parent by a foreign key, and sorted by the parent's key, as claim is in
//
//	FROM claim JOIN bin ON bin.id = claim.bin_id ORDER BY claim.bin_id FOR UPDATE
func (q *query) followsParent(parents []*reference, s *scan) bool {
	for _, ref := range parents {
		for _, other := range q.scans {
			if other == s || other.table != ref.parent || ref.key == nil || q.direction(other, ref.key.columns, ref.key.lock) != lock.Sorted {
				continue
			}
			if q.direction(s, ref.columns, ref.key.lock) == lock.Sorted {
				return true
			}
		}
	}
	return false
}

// describeFilter copies to t.filter the equality conditions on t's own columns. t stays Exact only if the query has no other
// condition than those on the key named or, if named is nil, than those equalities.
func (q *query) describeFilter(t *target, s *scan, named *key) {
	for _, f := range q.facts.factors {
		for i, c := range f.columns {
			own := c.scan == s && c.index != rowID && f.known(i)
			expressed := own && len(f.columns) == 1
			if expressed {
				t.filter = append(t.filter, equality{column{f.values[i], s.table.types[c.index]}, c.index})
			}
			if named != nil {
				giver, _ := q.facts.valuesOf(c)
				expressed = own && giver == f && slices.Contains(named.columns, c.index)
			}
			t.Exact = t.Exact && expressed
		}
	}
}

// nameParents records in t.parents the parent rows that all of t's rows refer to. For example, with a foreign key on order_id,
// WHERE order_id = 7 makes them all children of order 7.
func (p *planner) nameParents(t *target, s *scan, q *query) {
	for _, ref := range p.parents(s.table) {
		parent := p.claim(ref.parent, lock.NoMode, lock.ForeignKey)
		if ref.key != nil && q.facts.nameBy(parent, ref.key, s, ref.columns) {
			t.parents = append(t.parents, parent)
		}
	}
}

// name gives t the first of the table's keys whose values are known.
func (q *query) name(t *target, s *scan) *key {
	for _, k := range s.table.keys {
		if !k.partial && q.facts.nameBy(t, k, s, k.columns) {
			return k
		}
	}
	return nil
}

// rowsOfTrigger is a marker that puts all fields of NEW and OLD in one list. Their values belong together row by row, and must
// not be combined with each other (see keyPart).
var rowsOfTrigger = &factor{}

// nameBy gives t the values of key k, taken from these columns of a scan, if all are known.
func (f *facts) nameBy(t *target, k *key, s *scan, columns []int) bool {
	var parts []keyPart
	var lists []*factor
	for i, c := range columns {
		found, at := f.valuesOf(columnRef{s, c})
		if found == nil || len(found.values[at]) == 0 {
			return false
		}
		values := found.values[at]
		if values[0].perRow {
			found = rowsOfTrigger
		}
		if !slices.Contains(lists, found) {
			lists = append(lists, found)
		}
		parts = append(parts, keyPart{column{values, k.types[i]}, slices.Index(lists, found), k.lock.Columns[i].Descending})
	}
	t.Key = k.lock
	t.parts = parts
	t.lists = len(lists)
	return true
}

// single reports whether a scan gives at most one row: a unique key is fixed, directly or by joins to single rows.
func (q *query) single(s *scan) bool {
	if q.singles == nil {
		q.singles = q.facts.singles()
	}
	return q.singles[s]
}

// singles finds the scans that give at most one row. In
//
//	FROM orders o JOIN users u ON u.id = o.user_id WHERE o.id = 7
//
// o is single because its key is fixed. That fixes o.user_id, and so the next pass finds that u is too.
func (f *facts) singles() map[*scan]bool {
	columns := map[*scan][]columnRef{}
	settled := map[columnRef]bool{}
	for a, b := range f.equal {
		columns[a.scan] = append(columns[a.scan], a)
		columns[b.scan] = append(columns[b.scan], b)
	}
	for _, factor := range f.factors {
		if factor.scalar {
			c := factor.columns[0]
			columns[c.scan] = append(columns[c.scan], c)
			settled[f.find(c)] = true
		}
	}
	singles := map[*scan]bool{}
	for before := -1; len(singles) > before; {
		before = len(singles)
		for s, mentioned := range columns {
			varies := func(c int) bool { return !settled[f.find(columnRef{s, c})] }
			identifies := func(k *key) bool { return len(k.indexes) > 0 && !k.partial && !slices.ContainsFunc(k.columns, varies) }
			if s.table == nil || singles[s] || varies(rowID) && !slices.ContainsFunc(s.table.keys, identifies) {
				continue
			}
			singles[s] = true
			for _, c := range mentioned {
				settled[f.find(c)] = true
			}
		}
	}
	return singles
}

// joinedScan finds another scan of the same table to which s is joined row for row, preferring one that is locked.
func (q *query) joinedScan(s *scan) (found *scan) {
	for a, b := range q.facts.equal {
		for _, other := range []*scan{a.scan, b.scan} {
			if other == s || other.table != s.table || slices.Contains(q.own, other.locked) {
				continue
			}
			byKey := func(k *key) bool { return q.facts.joinOn(s, other, k.columns) }
			joined := q.facts.joinOn(s, other, []int{rowID}) || slices.ContainsFunc(s.table.keys, byKey)
			if joined && (found == nil || found.locked == nil) {
				found = other
			}
		}
	}
	return found
}

// joinOn reports whether two scans are equal in some of these columns, and fixed in all the others.
func (f *facts) joinOn(s, other *scan, columns []int) (joined bool) {
	for _, c := range columns {
		a, b := columnRef{s, c}, columnRef{other, c}
		if f.find(a) == f.find(b) {
			joined = true
		} else if !f.fixed(a) || !f.fixed(b) {
			return false
		}
	}
	return joined
}

// sequence says how a query's ORDER BY relates to the table's keys, trying first the one that names the rows.
func (q *query) sequence(s *scan, named *key) lock.Sequence {
	for _, k := range slices.Concat([]*key{named}, s.table.keys) {
		if k == nil {
			continue
		}
		if direction := q.direction(s, k.columns, k.lock); direction != lock.Unordered {
			return direction
		}
	}
	return lock.Unordered
}

// direction compares ORDER BY with a key, column by column. Columns that have one value in all rows are passed over on
// both sides, so with the key (cart, sku), WHERE cart = 1 ORDER BY sku is Sorted.
func (q *query) direction(s *scan, columns []int, k *lock.Key) lock.Sequence {
	terms := slices.DeleteFunc(slices.Clone(q.sort), func(t sortTerm) bool {
		return t.kind == constantTerm && t.source.slot != noSlot || t.kind == columnTerm && q.facts.fixed(t.column)
	})
	result := lock.Unordered
	for i, c := range columns {
		ref := columnRef{s, c}
		if q.facts.fixed(ref) {
			continue
		}
		if len(terms) == 0 || terms[0].kind != columnTerm || q.facts.find(terms[0].column) != q.facts.find(ref) {
			return lock.Unordered
		}
		if terms[0].descending != k.Columns[i].Descending {
			result = lock.Reversed
		} else if result == lock.Unordered {
			result = lock.Sorted
		}
		terms = terms[1:]
	}
	return result
}
