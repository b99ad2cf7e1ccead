package lock

import "slices"

// maxSearches is how many of the most recent searches Searched compares a request with.
const maxSearches = 64

// A Holding sums up what a transaction holds on one row or table.
type Holding struct {
	Enough    bool // the mode asked about needs no wait
	Exclusive bool
	Own       bool // the transaction created the row
	Written   bool
	Weaker    Lock // the strongest lock, if that is not enough
	Shared    Lock // a shared lock that conflicts with the mode asked about
}

// Holding says what is held on a row, or on the table itself if row is nil, compared with a request for mode.
func (l *Ledger) Holding(t *Table, k *Key, row RowKey, mode Mode) (h Holding) {
	for i := l.first(t, k, row); i != none; i = l.same(l.entries[i].next, t, k, row) {
		e := &l.entries[i]
		c := &l.claims[e.claim]
		if e.state > Absent || c.Origin == Recheck {
			continue
		}
		h.Enough = h.Enough || c.Mode.Covers(mode)
		if e.state == Absent {
			continue
		}
		if !h.Enough && (!h.Weaker.Exists() || c.Mode > h.Weaker.Mode) {
			h.Weaker = l.At(int(i))
		}
		h.Own = h.Own || c.Origin == Insert
		h.Written = h.Written || c.Origin == Insert || c.Origin == Update || c.Origin == Upsert
		if c.Mode.IsExclusive() {
			h.Exclusive = true
		} else if c.Mode.Conflicts(mode) && c.Origin != Read && c.Origin != DDL && (c.Via == nil || !h.Shared.Exists()) {
			h.Shared = l.At(int(i))
		}
	}
	return h
}

// Created reports whether a row was surely inserted by this transaction.
func (l *Ledger) Created(t *Table, k *Key, row RowKey) bool {
	for i := l.first(t, k, row); i != none; i = l.same(l.entries[i].next, t, k, row) {
		e := &l.entries[i]
		if by := &l.claims[e.claim]; by.Origin == Insert && e.state.Counts() && (!by.Doubtful || e.learned) {
			return true
		}
	}
	return false
}

func (l *Ledger) lockAt(i int32) Lock {
	if i == none {
		return Lock{}
	}
	return l.At(int(i))
}

// Highest returns the held row of a class whose key sorts last.
func (l *Ledger) Highest(t *Table, k *Key, class Class) Lock {
	g := l.findGroup(t, k.ID)
	if g == none {
		return Lock{}
	}
	return l.lockAt(l.top(&l.groups[g], class))
}

// maxRecent is how many of the most recent locks Lowest looks through.
const maxRecent = 256

// Lowest returns the recently locked row whose key sorts first, of those that take part in a table's row order.
func (l *Ledger) Lowest(t *Table, k *Key) (lowest Lock) {
	for i := max(0, len(l.entries)-maxRecent); i < len(l.entries); i++ {
		held := l.At(i)
		isInOrder := held.Value != nil && held.Table.ID == t.ID && held.Key.ID == k.ID && held.Ordered() && held.State.Counts()
		if isInOrder && (!lowest.Exists() || !lowest.Value.Before(held.Value)) && !l.Created(t, k, held.Value) {
			lowest = held
		}
	}
	return lowest
}

// ListedAfter returns a held lock in a table that the configured order lists after t, choosing the table that is listed
// last. It considers only statements whose index is less than statements. A firm lock is preferred to any other.
func (l *Ledger) ListedAfter(t *Table, statements int) Lock {
	found := l.listedAfter(t, statements, strongest)
	if found.Exists() && !found.IsFirm() {
		if own := l.listedAfter(t, statements, direct); own.Exists() {
			return own
		}
	}
	return found
}

func (l *Ledger) listedAfter(t *Table, statements int, class Class) Lock {
	found := int32(none)
	for i := range l.groups {
		g := &l.groups[i]
		if !t.Before(g.table) || l.top(g, class) == none {
			continue
		}
		for at := g.top[class]; at != none; at = l.maxima[at].below {
			if e := &l.entries[l.maxima[at].entry]; e.state.Counts() && int(l.claims[e.claim].statement) < statements {
				found = l.maxima[at].entry
				t = g.table
				break
			}
		}
	}
	return l.lockAt(found)
}

func (l *Ledger) findTop(class Class, match func(*group, *claimRecord) bool) Lock {
	for i := range l.groups {
		g := &l.groups[i]
		if top := l.top(g, class); top != none && match(g, &l.claims[l.entries[top].claim]) {
			return l.At(int(top))
		}
	}
	return Lock{}
}

// Guarded reports whether an exclusive lock is held in a table that t's guarded_by names.
func (l *Ledger) Guarded(t *Table) bool {
	guards := func(g *group, c *claimRecord) bool {
		return c.Mode.IsExclusive() && slices.Contains(t.GuardedBy, g.table.ID)
	}
	return len(t.GuardedBy) > 0 && (l.findTop(strongest, guards).Exists() || l.findTop(createdLocked, guards).Exists())
}

// Deferred calls visit for each row that a deferred foreign key check will lock at COMMIT, if its key is known and the
// transaction does not seem to hold it already. top is the highest row of that table that is held FOR UPDATE.
func (l *Ledger) Deferred(visit func(check, top Lock)) {
	for i := range l.entries {
		if l.entries[i].state != Waiting {
			continue
		}
		check := l.At(i)
		r := Request{Claim: *check.Claim, Named: true}
		if check.Value == nil || check.Rewritten || l.Holding(r.Table, r.Key, check.Value, r.Mode).Enough || l.MayHoldByAnotherName(&r) {
			continue
		}
		if _, maybe, _ := l.Searched(&r); !maybe {
			visit(check, l.Highest(r.Table, r.Key, KeyUpdate))
		}
	}
}

// DeletedFrom reports whether rows of t were deleted.
func (l *Ledger) DeletedFrom(t *Table) bool {
	return l.findTop(deleted, func(g *group, _ *claimRecord) bool { return g.table.ID == t.ID }).Exists()
}

// RowsBlocking returns a row lock in t whose accompanying table lock, such as an UPDATE's ROW EXCLUSIVE, conflicts with
// mode.
func (l *Ledger) RowsBlocking(t *Table, mode Mode) Lock {
	blocks := func(g *group, c *claimRecord) bool {
		return g.table.ID == t.ID && !c.Mode.OnTable() && c.TableMode().Conflicts(mode)
	}
	for _, class := range [...]Class{direct, written, inserted, strongest} {
		if found := l.findTop(class, blocks); found.Exists() {
			return found
		}
	}
	return Lock{}
}

// Searched reports whether earlier searches, which locked rows by a WHERE clause without giving their keys, have surely or
// maybe locked the rows of r. For example, WHERE hall = 3 surely covers WHERE hall = 3 AND id = 7. by is the origin of the
// search that surely covers r. Of those that only may, it is Select if any is one, and otherwise that of the latest.
func (l *Ledger) Searched(r *Request) (surely, maybe bool, by Origin) {
	for _, i := range slices.Backward(l.searches[max(0, len(l.searches)-maxSearches):]) {
		e := &l.entries[i]
		c := &l.claims[e.claim]
		if c.Table.ID != r.Table.ID || !c.Mode.Covers(r.Mode) || !e.state.Counts() && e.state != Resolved {
			continue
		}
		if c.Exact && r.Filter.within(c.filter) {
			return true, true, c.Origin
		}
		// Once a result has named the rows, only a request that cannot be compared with them is in doubt.
		comparable := e.state == Resolved && r.Named && r.Key.ID == c.Key.ID
		if !comparable && !r.Filter.excludes(c.filter) && (!maybe || c.Origin == Select) {
			maybe = true
			by = c.Origin
		}
	}
	return false, maybe, by
}

// HasSearches reports whether Searched has anything to compare a Filter with.
func (l *Ledger) HasSearches() bool { return len(l.searches) > 0 }

// MayHoldByAnotherName reports whether the rows of r could be ones that the transaction created
// without seeing their keys, or holds under another key.
func (l *Ledger) MayHoldByAnotherName(r *Request) bool {
	if r.Table.IsAdvisory() || !r.Named && !r.Single {
		return false
	}
	return l.MayHaveCreated(r) || l.findTop(asNamed, func(g *group, c *claimRecord) bool {
		sameKey := r.Named && g.key == r.Key.ID
		translated := c.aliased && r.Named && r.Key.ID == r.Table.Key.id()
		return g.table.ID == r.Table.ID && !sameKey && !translated && c.Mode.Covers(r.Mode)
	}).Exists()
}

// MayHaveCreated reports whether the rows of r could be ones that the transaction created without seeing their keys.
func (l *Ledger) MayHaveCreated(r *Request) bool {
	return (r.Named || r.Single) && l.findTop(createdUnseen, func(g *group, _ *claimRecord) bool {
		return g.table.ID == r.Table.ID && (!r.Named || g.key == r.Key.ID)
	}).Exists()
}

// OnlyMayPin reports whether a row is held by nothing but foreign key checks that may not have run, as an upsert's does not
// when it keeps the value.
func (l *Ledger) OnlyMayPin(t *Table, k *Key, row RowKey) bool {
	for i := l.first(t, k, row); i != none; i = l.same(l.entries[i].next, t, k, row) {
		e := &l.entries[i]
		if c := &l.claims[e.claim]; e.state.Counts() && (!c.Doubtful || !c.Origin.Traits().ByForeignKey) {
			return false
		}
	}
	return true
}

// HoldsUpOthers returns the first lock that can make other transactions' reads or writes wait.
func (l *Ledger) HoldsUpOthers() Lock {
	for i := range l.entries {
		if held := l.At(i); held.State.Counts() && (held.Mode.BlocksTraffic() || held.Mode <= ForUpdate) {
			return held
		}
	}
	return Lock{}
}
