package lock

import (
	"slices"
	"time"
)

// An Outcome is what the server reported of a statement that succeeded.
type Outcome struct {
	Rows    int64 // from the command tag; negative if it gave none
	Learned bool  // Learn saw every result row
	At      time.Duration
}

func (l *Ledger) claimsOf(statement int) []claimRecord {
	end := len(l.claims)
	if statement+1 < len(l.statements) {
		end = int(l.statements[statement+1].firstClaim)
	}
	return l.claims[l.statements[statement].firstClaim:end]
}

func (l *Ledger) claimOf(ref Ref, part uint16) int32 {
	if i, ok := l.Find(ref); ok {
		first := l.statements[i].firstClaim
		for n := range l.claimsOf(i) {
			if c := &l.claims[int(first)+n]; c.Part == part && int(c.statement) == i && !c.alias {
				return first + int32(n)
			}
		}
	}
	return none
}

// Learn records the key of a locked row, read from a statement's result, as with RETURNING id. part says which of the
// statement's claims locked it. Learn returns the new lock, or the zero Lock if the ledger already had the row or cannot
// record it.
func (l *Ledger) Learn(ref Ref, part uint16, k *Key, row RowKey) Lock {
	at := l.claimOf(ref, part)
	if at == none || l.full {
		return Lock{}
	}
	c := &l.claims[at]
	c.learned++
	for i := l.first(c.Table, k, row); i != none; i = l.same(l.entries[i].next, c.Table, k, row) {
		if l.entries[i].claim == at {
			l.entries[i].state = Held
			return Lock{}
		}
	}
	sameKey := c.Key.id() == k.ID
	if c.named && sameKey {
		return Lock{}
	}
	before := l.heldBefore(c, k, row)
	if !sameKey {
		c.aliased = true
		at = l.aliasOf(c, k)
	}
	if before {
		return Lock{}
	}
	return l.pushLearned(at, row)
}

// aliasOf returns the index of the alias record that holds c's rows under the key k, and adds that record if need be. It is
// for a statement that names rows by one key, such as email, and returns another, such as id.
func (l *Ledger) aliasOf(c *claimRecord, k *Key) int32 {
	last := &l.claims[len(l.claims)-1]
	if !last.alias || last.statement != c.statement || last.Part != c.Part {
		alias := claimRecord{Claim: c.Claim, statement: c.statement, named: true, alias: true}
		alias.Key = k
		l.claims = append(l.claims, alias)
	}
	return int32(len(l.claims) - 1)
}

func (l *Ledger) pushLearned(claim int32, row RowKey) Lock {
	if !l.push(claim, row, Held) {
		return Lock{}
	}
	l.entries[len(l.entries)-1].learned = true
	return l.At(len(l.entries) - 1)
}

// heldBefore reports whether the row is already held at least as strongly as c asks: by an earlier statement, which may have
// inserted it, or by an entry that was learned from a result.
func (l *Ledger) heldBefore(c *claimRecord, k *Key, row RowKey) bool {
	for i := l.first(c.Table, k, row); i != none; i = l.same(l.entries[i].next, c.Table, k, row) {
		e := &l.entries[i]
		if other := &l.claims[e.claim]; e.state.Counts() && other.Mode.Covers(c.Mode) &&
			(other.statement < c.statement || e.learned) {
			return true
		}
	}
	return false
}

// Settle records that a statement succeeded.
func (l *Ledger) Settle(ref Ref, o Outcome) {
	i, ok := l.Find(ref)
	if !ok {
		return
	}
	l.statements[i].Running = false
	l.statements[i].Done = o.At
	l.statements[i].Rows = o.Rows
	claims := l.claimsOf(i)
	for n := range claims {
		c := &claims[n]
		if int(c.statement) != i {
			continue
		}
		c.aliased = c.aliased && o.Learned
		seen := o
		seen.Learned = o.Learned && !c.crowded
		l.conclude(c, c.stateAfter(seen))
	}
}

func (l *Ledger) conclude(c *claimRecord, state HoldState) {
	for i := c.first; i < c.end; i++ {
		if l.entries[i].state == Pending {
			l.entries[i].state = state
		}
		l.review(i)
	}
}

// stateAfter returns the state that the claim's pending locks get when their statement succeeds. Those that a result row has
// confirmed are Held already.
func (c *claimRecord) stateAfter(o Outcome) HoldState {
	switch {
	case c.Proof == Queried:
		return Missed
	case c.Proof == Unknown || c.Proof != Granted && o.Rows < 0:
		return Likely
	case c.Proof != Granted && o.Rows == 0:
		return Missed
	case o.Learned && c.learned > 0 && !c.aliased && !c.named:
		return Resolved
	case c.Doubtful:
		return Likely
	case c.Proof == Granted || !c.named || c.asked == 1:
		return Held
	case o.Learned && c.learned > 0 && !c.aliased && c.Exact:
		return Absent
	case o.Learned && c.learned > 0 && !c.aliased:
		return Missed
	case c.Proof == Counted && c.Key.Unique && o.Rows == int64(c.asked):
		return Held
	}
	return Likely
}

// Confirm records that a try-lock of a statement succeeded.
func (l *Ledger) Confirm(ref Ref, part uint16) {
	if at := l.claimOf(ref, part); at != none {
		l.conclude(&l.claims[at], Held)
	}
}

// Abandon records that a statement failed or never ran. Its locks stay in the ledger as Missed, so that the explanation of a
// deadlock can still consider them.
func (l *Ledger) Abandon(ref Ref, at time.Duration) {
	if i, ok := l.Find(ref); ok {
		l.statements[i].Running = false
		l.statements[i].Done = at
		claims := l.claimsOf(i)
		for n := range claims {
			l.conclude(&claims[n], Missed)
		}
	}
}

// Release gives up one session advisory lock, as pg_advisory_unlock does, and reports whether it was held.
func (l *Ledger) Release(t *Table, k *Key, row RowKey, mode Mode) bool {
	for i := l.first(t, k, row); i != none; i = l.same(l.entries[i].next, t, k, row) {
		if e := &l.entries[i]; e.state.Counts() && l.claims[e.claim].Mode == mode && l.claims[e.claim].Session {
			if e.extra > 0 {
				e.extra--
				return true
			}
			e.state = Released
			l.unlink(i)
			l.DropReleased()
			return true
		}
	}
	return false
}

// DropReleased removes finished statements from the end of the ledger, until it reaches one that is running or still holds a
// lock.
func (l *Ledger) DropReleased() {
	for n := len(l.statements) - 1; n >= 0; n-- {
		s := &l.statements[n]
		rest := l.entries[s.firstEntry:]
		if s.Running || slices.ContainsFunc(rest, func(e entry) bool { return e.state.Counts() }) {
			return
		}
		m := Mark{claims: int(s.firstClaim), entries: int(s.firstEntry), values: len(l.values), filters: len(l.filters)}
		if len(rest) > 0 {
			m.values = int(rest[0].start)
		}
		l.truncate(m, n)
	}
}
