package policy

import "pglockorder/policy/lock"

// Held is what a connection holds: its transaction's locks, and the advisory locks of its session.
type Held struct {
	Transaction, Session *lock.Ledger
}

func (h Held) holding(r *lock.Request, row lock.Value) (lock.Holding, *lock.Ledger) {
	holding := h.Transaction.Holding(r.Table, r.Key, row, r.Mode)
	if r.Table.IsAdvisory() && !holding.Enough {
		if session := h.Session.Holding(r.Table, r.Key, row, r.Mode); session.Enough || session.Shared.Exists() {
			return session, h.Session
		}
	}
	return holding, h.Transaction
}

// Guarded reports whether an exclusive lock is held in a table that guards t.
func (h Held) Guarded(t *lock.Table) bool { return h.Transaction.Guarded(t) || h.Session.Guarded(t) }

// A check is the judging of one request.
type check struct {
	*Policy
	Held
	request *lock.Request
	verdict *Verdict
}

func (c *check) report(rule Rule, row lock.Value, held lock.Lock, in *lock.Ledger) {
	found := Violation{Rule: rule, Claim: &c.request.Claim, Row: row, Held: held}
	found.Strengthens = row != nil && c.Transaction.Holding(c.request.Table, c.request.Key, row, c.request.Mode).Exclusive
	if in != nil {
		found.Holder = in.Statement(held.Statement)
	}
	byValue := rule == RowOrder || rule == ForeignKeyOrder && row != nil
	unsure := byValue && (c.request.Key.Order == lock.Linguistic || in != nil && c.mayHold(c.request.Mode))
	c.add(c.verdict, found, unsure || rule == LockUpgrade && held.Rewritten)
}

// Check judges a request before it is sent and adds what it finds to v. It reports whether the
// statement's outcome may show more, for CheckLearned and CheckCount to judge.
func (p *Policy) Check(held Held, r *lock.Request, v *Verdict) (watch bool) {
	tx := held.Transaction
	if r.NoWait || r.Deferred || r.Origin > lock.Cascade || r.Origin == lock.Recheck || tx.Full() {
		return false
	}
	c := check{p, held, r, v}
	if !r.Table.IsAdvisory() && !c.checkTableLock() {
		return false
	}
	switch {
	case r.Origin == lock.Cascade:
		if later := tx.ListedAfter(r.Table, tx.Statements()-1); later.Exists() && !tx.DeletedFrom(r.Table) {
			if _, lockedFirst, _ := tx.Searched(r); !lockedFirst {
				c.report(ForeignKeyOrder, nil, later, tx)
			}
		}
	case r.Origin == lock.ForeignKey:
		c.checkPins()
	case r.Origin == lock.LockTable && r.Ordered():
		c.checkTableOrder(nil)
	case r.Ordered():
		return c.checkRows()
	}
	return false
}

// checkTableLock looks for an upgrade of the table's own lock, and reports whether there is more to check.
func (c *check) checkTableLock() bool {
	r, tx := c.request, c.Transaction
	table := tx.Holding(r.Table, nil, nil, r.TableMode())
	if table.Exclusive {
		covering := lock.Exclusive
		if r.Mode.OnTable() {
			covering = r.Mode
		}
		return !tx.Holding(r.Table, nil, nil, covering).Enough
	}
	if !table.Shared.Exists() && r.Mode.OnTable() {
		table.Shared = tx.RowsBlocking(r.Table, r.Mode)
	}
	if table.Shared.Exists() && r.Origin != lock.Insert {
		c.report(LockUpgrade, nil, table.Shared, tx)
	}
	return !r.Mode.OnTable() || !table.Enough
}

func (c *check) checkTableOrder(row lock.Value) {
	for _, in := range [...]*lock.Ledger{c.Transaction, c.Session} {
		if later := in.ListedAfter(c.request.Table, in.Statements()); later.Exists() {
			if c.request.Mode.OnTable() || !c.Transaction.MayHoldByAnotherName(c.request) {
				c.report(TableOrder, row, later, in)
			}
			return
		}
	}
}

func (c *check) freeOfRowOrder() bool {
	return c.request.Table.AnyOrder || c.Guarded(c.request.Table)
}

func (c *check) checkPins() {
	r, tx := c.request, c.Transaction
	if !r.Named || c.freeOfRowOrder() {
		return
	}
	top := tx.Highest(r.Table, r.Key, lock.KeyUpdate)
	for _, row := range r.Rows {
		if top.Exists() && row.Before(top.Value) && !tx.Holding(r.Table, r.Key, row, r.Mode).Enough {
			if _, maybe, _ := tx.Searched(r); !maybe {
				c.report(ForeignKeyOrder, row, top, tx)
			}
			return
		}
	}
}

// fresh sums up the rows of a request that are not held yet.
type fresh struct {
	count           int
	lowest, highest lock.Value
	fell, after     lock.Value // the first row listed after a higher one, and that one
}

func (c *check) freshRows() (f fresh) {
	for _, row := range c.request.Rows {
		holding, in := c.holding(c.request, row)
		if holding.Enough {
			continue
		}
		if holding.Shared.Exists() && !holding.Exclusive && !c.mayHold(lock.ForNoKeyUpdate) {
			c.report(LockUpgrade, row, holding.Shared, in)
		}
		f.count++
		if f.count == 1 || row.Before(f.lowest) {
			f.lowest = row
		}
		if !row.Before(f.highest) {
			f.highest = row
		} else if f.fell == nil {
			f.fell = row
			f.after = f.highest
		}
	}
	return f
}

// mayHold reports whether the request's rows may be among those locked in a mode, or made, without their keys being seen.
func (c *check) mayHold(mode lock.Mode) bool {
	if c.request.Table.IsAdvisory() {
		return false
	}
	r := *c.request
	r.Mode = mode
	_, searched, _ := c.Transaction.Searched(&r)
	return searched || c.Transaction.MayHoldByAnotherName(&r)
}

func (c *check) checkRows() (watch bool) {
	r := c.request
	covered, maybeHeld, by := c.Transaction.Searched(r)
	if covered {
		return false
	}
	rows := c.freshRows()
	if r.Named && rows.count == 0 {
		return false
	}
	if r.Sequence != lock.Fed && !maybeHeld {
		c.checkTableOrder(rows.lowest)
	}
	if c.freeOfRowOrder() {
		return false
	}
	// Rows locked by a search may be touched in any order afterwards, even if their keys were never seen.
	prelocked := maybeHeld && by == lock.Select
	if r.Named && r.Sequence != lock.Fed && r.Key.Order != lock.Computed && !prelocked {
		c.checkKeyOrder(rows)
	}
	if r.Sequence == lock.Unordered && !r.Single && !r.Table.IsAdvisory() {
		strict := c.actions[UnorderedBulk] == Reject && r.Table.Rank > 0
		if rows.count > 1 && (strict || !prelocked) || !r.Named && strict {
			c.report(UnorderedBulk, nil, lock.Lock{}, nil)
			return false
		}
	}
	return !prelocked || !r.Named
}

func (c *check) checkKeyOrder(rows fresh) {
	r, tx := c.request, c.Transaction
	rule := RowOrder
	if r.Table.IsAdvisory() {
		rule = AdvisoryOrder
		if top := c.Session.Highest(r.Table, r.Key, lock.InOrder); top.Exists() && rows.lowest.Before(top.Value) {
			c.report(rule, rows.lowest, top, c.Session)
		}
	}
	if top := tx.Highest(r.Table, r.Key, lock.InOrder); top.Exists() && rows.lowest.Before(top.Value) {
		c.report(rule, rows.lowest, top, tx)
	}
	if rows.fell != nil && !r.Single {
		c.report(rule, rows.fell, lock.Lock{Claim: &r.Claim, Value: rows.after}, nil)
	}
	if r.Mode == lock.ForUpdate {
		if top := tx.Highest(r.Table, r.Key, lock.Pinned); top.Exists() && rows.lowest.Before(top.Value) {
			c.report(ForeignKeyOrder, rows.lowest, top, tx)
		}
	}
}

// CheckLearned judges a row that only a result has named, against top: the highest row that was held
// before the statement. It is too late to reject.
func (p *Policy) CheckLearned(tx *lock.Ledger, learned, top lock.Lock, v *Verdict) {
	// Two rows that were both named by another key were judged by that key.
	if top.Exists() && learned.Value.Before(top.Value) && (!learned.Alias || !top.Alias) {
		p.add(v, Violation{Rule: RowOrder, Claim: learned.Claim, Row: learned.Value, Held: top, Holder: tx.Statement(top.Statement)}, true)
	}
}

// CheckCount judges a watched claim without keys that turned out to lock so many rows not known to be held.
func (p *Policy) CheckCount(c *lock.Claim, rows int64, v *Verdict) {
	if rows < 2 || c.Single || c.Table.IsAdvisory() {
		return
	}
	switch c.Sequence {
	case lock.Unordered:
		p.add(v, Violation{Rule: UnorderedBulk, Claim: c}, true)
	case lock.Reversed:
		p.add(v, Violation{Rule: RowOrder, Claim: c}, true)
	}
}
