package policy

import (
	"pglockorder/policy/lock"
)

// Held is what a connection holds: its transaction's locks, and the advisory locks of its session.
type Held struct {
	Transaction, Session *lock.Ledger
}

// Guarded reports whether an exclusive lock is held in a table that t's guarded_by names.
func (h Held) Guarded(t *lock.Table) bool { return h.Transaction.Guarded(t) || h.Session.Guarded(t) }

// A check holds the state for checking one request against the rules.
type check struct {
	*Policy
	Held
	request *lock.Request
	verdict *Verdict
}

// report records a violation. in is the ledger that has the held lock, or nil if the request is out of order by itself.
func (c *check) report(rule Rule, row lock.RowKey, held lock.Lock, in *lock.Ledger) {
	r := c.request
	found := Breach{Rule: rule, Claim: &r.Claim, Row: row, Held: held}
	if in != nil {
		found.Holder = in.Statement(held.Statement)
	}
	logOnly := rule == LockUpgrade && held.Rewritten
	if rule == RowOrder || rule == ForeignKeyOrder && row != nil {
		logOnly = lock.MayBeHeld(c.Transaction, r, r.Mode) || r.Key.Order == lock.Linguistic
	}
	c.add(c.verdict, found, logOnly || c.restsOnBody(&found))
}

// restsOnBody reports whether a violation depends on a lock that a function or a trigger takes or makes stronger. Such a
// violation is not rejected, since the proxy only infers those locks from the source, and the code may not take them.
// The same goes for any other held lock that is not firm.
func (c *check) restsOnBody(found *Breach) bool {
	r, held := c.request, found.Held
	if r.Via.InBody() || held.Exists() && !held.IsFirm() {
		return true
	}
	if r.Via == nil && (!held.Exists() || held.Via == nil) {
		return false
	}
	// A trigger has raised one of the two locks to FOR UPDATE. These are the violations that may depend on that.
	strengthens := found.Row != nil && c.Transaction.Holding(r.Table, r.Key, found.Row, r.Mode).Exclusive
	return found.Rule == ForeignKeyOrder || found.Rule == LockUpgrade && held.Mode == lock.ForKeyShare ||
		strengthens || r.Via != nil && lock.MayBeHeld(c.Transaction, r, lock.ForNoKeyUpdate)
}

// Check compares a request with the held locks before its statement is sent, and adds any violations to v. It reports
// whether the statement's result may reveal more, in which case the caller passes that to CheckLearned and CheckCount.
func (p *Policy) Check(held Held, r *lock.Request, v *Verdict) (watch bool) {
	tx := held.Transaction
	if !r.IsJudged() || tx.Full() {
		return false
	}
	c := check{p, held, r, v}
	if !r.Table.IsAdvisory() && !c.checkTableLock() {
		return false
	}
	switch {
	case r.Origin == lock.Cascade:
		c.checkCascade()
	case r.Origin == lock.ForeignKey:
		c.checkParents()
	case r.Origin == lock.LockTable && r.Ordered():
		c.checkTableOrder(nil)
	case r.Ordered():
		return c.checkRows()
	}
	return false
}

// checkCascade reports a foreign key's cascade into a table that the order lists before a table that an earlier statement
// locked.
func (c *check) checkCascade() {
	r, tx := c.request, c.Transaction
	later := tx.ListedAfter(r.Table, tx.Statements()-1)
	if !later.Exists() || r.Rewritten || tx.DeletedFrom(r.Table) {
		return
	}
	if _, lockedFirst, _ := tx.Searched(r); !lockedFirst {
		c.report(ForeignKeyOrder, nil, later, tx)
	}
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

func (c *check) checkTableOrder(row lock.RowKey) {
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

// checkParents reports a foreign key check that takes FOR KEY SHARE on a parent row whose key is lower than that of a row
// already held FOR UPDATE.
func (c *check) checkParents() {
	r, tx := c.request, c.Transaction
	if !r.Named || c.freeOfRowOrder() {
		return
	}
	top := tx.Highest(r.Table, r.Key, lock.KeyUpdate)
	for _, row := range r.Rows {
		if top.Exists() && row.Before(top.Value) && lock.IsNew(tx, r, row) {
			if _, maybe, _ := tx.Searched(r); !maybe {
				c.report(ForeignKeyOrder, row, top, tx)
			}
			return
		}
	}
}

// checkRows judges a request for rows or advisory keys, and reports whether its result may show more.
func (c *check) checkRows() (watch bool) {
	r := c.request
	var rows lock.NewRows
	rows.Assess(c.Transaction, c.Session, r)
	if rows.AllHeld {
		return false
	}
	if rows.Upgraded != nil && !lock.MayBeHeld(c.Transaction, r, lock.ForNoKeyUpdate) {
		c.report(LockUpgrade, rows.Upgraded, rows.Shared, rows.SharedIn)
	}
	waits := r.Waits() == lock.WaitsNow
	if waits && !rows.MaybeFound {
		c.checkTableOrder(rows.Lowest)
	}
	if c.freeOfRowOrder() {
		return false
	}
	// Rows locked by a search may be touched in any order afterwards, even if their keys were never seen.
	prelocked := rows.MaybeFound && rows.FoundBy == lock.Select
	if r.Named && waits && r.Key.Order != lock.Computed && !prelocked {
		c.checkKeyOrder(&rows)
	}
	if r.Sequence == lock.Unordered && !r.Single && !r.Table.IsAdvisory() {
		strict := c.actions[UnorderedBulk] == Reject && r.Table.Rank > 0
		if rows.Count > 1 && (strict || !prelocked) || !r.Named && strict {
			c.report(UnorderedBulk, nil, lock.Lock{}, nil)
			return false
		}
	}
	return (!prelocked || !r.Named) && !r.Via.InBody() // the result does not show a function's or trigger's rows
}

func (c *check) checkKeyOrder(rows *lock.NewRows) {
	r, tx := c.request, c.Transaction
	rule := RowOrder
	if r.Table.IsAdvisory() {
		rule = AdvisoryOrder
		if top := c.Session.Highest(r.Table, r.Key, lock.InOrder); top.Exists() && rows.Lowest.Before(top.Value) {
			c.report(rule, rows.Lowest, top, c.Session)
		}
	}
	for _, class := range [...]lock.Class{lock.InOrder, lock.Infirm} {
		if top := tx.Highest(r.Table, r.Key, class); top.Exists() && rows.Lowest.Before(top.Value) {
			c.report(rule, rows.Lowest, top, tx)
		}
	}
	if rows.Fell != nil && !r.Single {
		c.report(rule, rows.Fell, lock.Lock{Claim: &r.Claim, Value: rows.After}, nil)
	}
	if r.Mode == lock.ForUpdate {
		if top := tx.Highest(r.Table, r.Key, lock.Pinned); top.Exists() && rows.Lowest.Before(top.Value) {
			c.report(ForeignKeyOrder, rows.Lowest, top, tx)
		}
	}
}

// CheckLearned checks the order of a row whose key became known only from the statement's result. top is the highest row
// that was held before the statement. The statement has already run, so a violation is never rejected.
func (p *Policy) CheckLearned(tx *lock.Ledger, learned, top lock.Lock, v *Verdict) {
	// Two rows that were both named by another key were judged by that key.
	if top.Exists() && learned.Value.Before(top.Value) && (!learned.Alias || !top.Alias) {
		p.add(v, Breach{Rule: RowOrder, Claim: learned.Claim, Row: learned.Value, Held: top, Holder: tx.Statement(top.Statement)}, true)
	}
}

// CheckCount checks a claim whose keys were not known, after Check has asked to watch it. rows is how many rows the
// statement locked that were not known to be held already. Two or more break a rule if they were locked in no set order, or
// in reverse.
func (p *Policy) CheckCount(c *lock.Claim, rows int64, v *Verdict) {
	if rows < 2 || c.Single || c.Table.IsAdvisory() {
		return
	}
	switch c.Sequence {
	case lock.Unordered:
		p.add(v, Breach{Rule: UnorderedBulk, Claim: c}, true)
	case lock.Reversed:
		p.add(v, Breach{Rule: RowOrder, Claim: c}, true)
	}
}
