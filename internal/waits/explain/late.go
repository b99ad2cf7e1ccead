package explain

import (
	"slices"
	"time"

	"pglockorder/policy/lock"
)

// replanFor bounds the wait for the catalog, over all the statements of one party.
const replanFor = 30 * time.Millisecond

// AddLateLocks plans again the statements that were sent before the proxy had read their tables' and functions' definitions,
// and adds the locks that the first plan missed.
func (d *Snapshot) AddLateLocks() {
	deadline := time.Now().Add(replanFor)
	before := len(d.Locks)
	for i := range d.Statements {
		s := &d.Statements[i]
		if s.source.Replan == nil {
			continue
		}
		found := s.source.Replan(deadline)
		requests := found.Requests
		s.Hidden = found.Hidden
		d.LacksDefinitions = d.LacksDefinitions || found.LacksDefinitions
		var late lock.Ledger
		ref := late.Open(lock.LedgerStatement{})
		for n := range requests {
			if !hasClaim(d.Locks[:before], i, &requests[n].Claim) {
				late.Add(&requests[n])
			}
		}
		if !s.source.Running {
			late.Settle(ref, lock.Outcome{Rows: s.source.Rows})
		}
		d.addLocks(&late, i)
	}
	if len(d.Locks) > before {
		slices.SortStableFunc(d.Locks, func(a, b SnapshotLock) int { return a.Statement - b.Statement })
	}
}

// hasClaim reports whether the first analysis of a statement has already found a claim. The locks are in statement order.
func hasClaim(locks []SnapshotLock, statement int, c *lock.Claim) bool {
	first, _ := slices.BinarySearchFunc(locks, statement, func(l SnapshotLock, statement int) int { return l.Statement - statement })
	for _, l := range locks[first:] {
		if l.Statement != statement {
			break
		}
		if l.ID == c.Table.ID && l.Mode == c.Mode && l.Origin == c.Origin {
			return true
		}
	}
	return false
}
