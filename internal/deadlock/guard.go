package deadlock

import (
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/internal/need"
	"pglockorder/policy/lock"
)

// A wait is a request that is in flight, and that cannot finish while another transaction holds its row.
type wait struct {
	claim    lock.Claim
	row      lock.Value
	serial   uint32 // counts the party's waits
	advances bool
}

// SurelyWaits reports whether a request is bound to wait for any holder of its row.
func SurelyWaits(r *lock.Request) bool {
	return r.Named && len(r.Rows) == 1 && r.Exact && r.Plain && !r.NoWait && r.Sequence != lock.Fed &&
		(need.TraitsOf(r.Origin).Target && r.Origin != lock.Upsert && r.Key.Unique && r.Proof == lock.Counted || r.Origin == lock.Advisory)
}

// Publish tells others that p, whose mutex the caller holds, is about to send a request that SurelyWaits.
// It comes before the request is added to the ledger, and reports whether a cycle is possible at all.
func (r *Registry) Publish(p *Party, request *lock.Request) (suspect bool) {
	r.Retract(p)
	row := request.Rows[0]
	// Every cycle has a party that goes against any one order, so while none does, nobody need search.
	advances := p.Tracker.SessionLocks().Len() == 0 && request.Key.Order != lock.Computed && p.Tracker.Running().Advances(request.Table, request.Key, row)
	p.wait = wait{request.Claim, append(p.wait.row[:0], row...), p.wait.serial + 1, advances}
	p.waiting.Store(true)
	if !advances {
		r.outOfOrder.Add(1)
	}
	return r.outOfOrder.Load() > 0
}

// Retract withdraws the wait of p, whose mutex the caller holds.
func (r *Registry) Retract(p *Party) {
	if p.waiting.Load() {
		p.waiting.Store(false)
		if !p.wait.advances {
			r.outOfOrder.Add(-1)
		}
	}
}

// WaitsForSessionLock reports whether the published wait is for a lock that outlives its transaction.
func (p *Party) WaitsForSessionLock() bool { return p.wait.claim.Session }

// blocks returns the confirmed lock of p for which w must wait, and the ledger that has it.
func (p *Party) blocks(w *wait) (lock.Lock, *lock.Ledger) {
	if p.Tracker.Running() != nil {
		if held := p.Tracker.Running().SurelyBlocks(w.claim.Table, w.claim.Key, w.row, w.claim.SureMode()); held.Exists() {
			return held, &p.Tracker.Running().Ledger
		}
	}
	return p.Tracker.SessionLocks().SurelyBlocks(w.claim.Table, w.claim.Key, w.row, w.claim.SureMode()), p.Tracker.SessionLocks()
}

// A waiter is a party that is surely stuck behind the one that began the search.
type waiter struct {
	party  *Party
	wait   wait
	behind *waiter
}

// Break looks for a cycle that the published wait of victim closes. If there is one, it retracts that wait,
// so that no other party of the cycle finds it too. The caller does not hold the victim's mutex.
//
// The search runs backward. The victim's statement has not been sent, so whoever waits for its locks is stuck,
// and so is whoever waits for theirs: what the search has seen stays true while it goes on.
func (r *Registry) Break(victim *Party) *event.Deadlock {
	r.mu.Lock()
	defer r.mu.Unlock()
	var others []*waiter
	stuck := []*waiter{nil}
	for _, p := range r.parties {
		if w := p.published(); w != nil && p == victim {
			stuck[0] = w
		} else if w != nil && p.Tracker.Client.Database == victim.Tracker.Client.Database && p.Server == victim.Server {
			others = append(others, w)
		}
	}
	for i := 0; i < len(stuck) && stuck[0] != nil; i++ {
		holder := stuck[i]
		if i > 0 && holder.blocks(stuck[0]) {
			return r.convict(holder, stuck[0])
		}
		others = slices.DeleteFunc(others, func(w *waiter) bool {
			if holder.blocks(w) {
				w.behind, stuck = holder, append(stuck, w)
			}
			return w.behind != nil
		})
	}
	return nil
}

func (p *Party) published() *waiter {
	if !p.waiting.Load() {
		return nil
	}
	p.Lock()
	defer p.Unlock()
	if !p.waiting.Load() {
		return nil
	}
	w := &waiter{party: p, wait: p.wait}
	w.wait.row = slices.Clone(p.wait.row)
	return w
}

// still reports whether the party is still in the wait that was seen. The caller holds its mutex.
func (w *waiter) still() bool {
	return w.party.waiting.Load() && w.party.wait.serial == w.wait.serial
}

func (w *waiter) blocks(other *waiter) bool {
	w.party.Lock()
	defer w.party.Unlock()
	held, _ := w.party.blocks(&other.wait)
	return held.Exists() && w.still()
}

// convict describes the cycle in which the victim waits for first, and first for those that it is behind.
func (r *Registry) convict(first, victim *waiter) *event.Deadlock {
	ring := []*waiter{victim}
	for w := first; w != victim; w = w.behind {
		ring = append(ring, w)
	}
	members := make([]member, len(ring))
	for i, w := range ring {
		var ok bool
		members[i], ok = w.describe(ring[(i+len(ring)-1)%len(ring)])
		if !ok {
			return nil // it had its lock before the holder did, or has been cancelled
		}
	}
	victim.party.Lock()
	defer victim.party.Unlock()
	r.Retract(victim.party)
	return conclude(event.Proxy, members, time.Now())
}

func (w *waiter) describe(blocked *waiter) (m member, ok bool) {
	p := w.party
	p.Lock()
	defer p.Unlock()
	held, ledger := p.blocks(&blocked.wait)
	if !held.Exists() || !w.still() || p.Tracker.Running() == nil {
		return m, false
	}
	asking := p.Tracker.Running().Statements() - 1
	for asking > 0 && p.Tracker.Running().Statement(asking-1).Running {
		asking--
	}
	now := event.Now()
	m.Party = event.Party{
		Client: p.Tracker.Client, Certain: true,
		Holds: p.Tracker.View.Lock(event.ClaimOf(held.Claim), held.Value, p.Tracker.View.Statement(ledger.Statement(held.Statement), now)),
		Wants: p.Tracker.View.Lock(event.ClaimOf(&w.wait.claim), w.wait.row, p.Tracker.View.Statement(p.Tracker.Running().Statement(asking), now)),
	}
	m.held = placeOf(held.Claim, blocked.wait.row)
	m.wanted = placeOf(&w.wait.claim, w.wait.row)
	return m, true
}
