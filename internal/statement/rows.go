package statement

import (
	"slices"

	"pglockorder/policy/lock"
)

// lockScan adds the target for the rows that a query takes from one of its tables.
func (p *planner) lockScan(s *scan, q *query, mode lock.Mode, origin lock.Origin) *target {
	t := p.claim(s.table, mode, origin)
	t.Plain = s.plain
	t.limit = q.limit
	t.truths = q.facts.truths
	t.Single = q.firstRow || q.single(s)
	t.Exact = !q.facts.inexact && !q.limited && len(q.all) == 1

	named := q.name(t, s)
	t.Sequence = q.sequence(s, named)
	if t.Sequence != lock.Unordered && named != nil && q.direction(s, named.columns, named.lock) == lock.Unordered {
		// It is sorted by another key than it is named by, so its names say nothing of order.
		t.parts = nil
		t.Key = nil
		t.Exact = false
	}
	for _, f := range q.facts.factors {
		for i, c := range f.columns {
			own := c.scan == s && c.index != rowID && f.known(i)
			if own && len(f.columns) == 1 {
				t.filter = append(t.filter, equality{column{f.values[i], s.table.types[c.index]}, c.index})
			}
			if named == nil {
				t.Exact = t.Exact && own && len(f.columns) == 1
			} else if giver, _ := q.facts.valuesOf(c); !own || giver != f || !slices.Contains(named.columns, c.index) {
				t.Exact = false
			}
		}
	}
	for _, ref := range s.table.parents {
		if parent := p.claim(ref.parent, lock.NoMode, lock.ForeignKey); ref.key != nil && q.facts.nameBy(parent, ref.key, s, ref.columns) {
			t.parents = append(t.parents, parent)
		}
	}
	if twin := q.twin(s); twin != nil {
		if t.limit.slot == noSlot {
			t.limit = twin.limit
		}
		if twin.locked != nil {
			t.Sequence = lock.Fed
			t.NoWait = twin.locked.NoWait
		}
	}
	s.locked = t
	q.own = append(q.own, t)
	return p.add(t)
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

// nameBy gives t the values of key k, taken from these columns of a scan, if all are known.
func (f *facts) nameBy(t *target, k *key, s *scan, columns []int) bool {
	var parts []keyPart
	var lists []*factor
	for i, c := range columns {
		found, at := f.valuesOf(columnRef{s, c})
		if found == nil {
			return false
		}
		if !slices.Contains(lists, found) {
			lists = append(lists, found)
		}
		parts = append(parts, keyPart{column{found.values[at], k.types[i]}, slices.Index(lists, found), k.lock.Columns[i].Descending})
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

func (f *facts) singles() map[*scan]bool {
	columns := map[*scan][]columnRef{}
	settled := map[columnRef]bool{}
	for a, b := range f.equal {
		columns[a.scan], columns[b.scan] = append(columns[a.scan], a), append(columns[b.scan], b)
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

// twin finds another scan of the same table to which s is joined row for row.
func (q *query) twin(s *scan) (found *scan) {
	same := func(other *scan, columns ...int) bool {
		return !slices.ContainsFunc(columns, func(c int) bool {
			a := columnRef{s, c}
			b := columnRef{other, c}
			return q.facts.find(a) != q.facts.find(b) && (!q.facts.fixed(a) || !q.facts.fixed(b))
		}) && slices.ContainsFunc(columns, func(c int) bool { return q.facts.find(columnRef{s, c}) == q.facts.find(columnRef{other, c}) })
	}
	for a, b := range q.facts.equal {
		for _, other := range []*scan{a.scan, b.scan} {
			if other == s || other.table != s.table || slices.Contains(q.own, other.locked) || found != nil && found.locked != nil {
				continue
			}
			if same(other, rowID) || slices.ContainsFunc(s.table.keys, func(k *key) bool { return same(other, k.columns...) }) {
				found = other
			}
		}
	}
	return found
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
