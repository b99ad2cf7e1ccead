package cluster

import (
	"context"
	"maps"
	"slices"

	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

const (
	// shownLocks is how many of a transaction's latest locks are listed.
	shownLocks = 20
	// maxJoined bounds the blockers for which ledgers are searched, in one answer.
	maxJoined = 200
)

// Transactions joins the open transactions to the server's waits. After an error it has only the former.
func (c *Cluster) Transactions(ctx context.Context) ([]*event.Transaction, error) {
	byPID := map[uint32]*event.Transaction{}
	for _, m := range c.Members() {
		if t := describeTransaction(m.Party()); t != nil {
			byPID[t.PID] = t
		}
	}
	s, err := c.lookNow(ctx)
	if err == nil {
		s.joinWaits(byPID)
	}
	return slices.Collect(maps.Values(byPID)), err
}

func (s *scene) joinWaits(byPID map[uint32]*event.Transaction) {
	list := func(pid uint32) {
		b := s.look.Backends[pid]
		if byPID[pid] == nil {
			byPID[pid] = &event.Transaction{Client: s.client(pid), TransactionAge: b.Age, Locks: []event.Lock{}, Running: s.queryOf(b)}
		}
		byPID[pid].State = b.State
	}
	joined := 0
	for pid, w := range s.look.Waits {
		list(pid)
		for i, holder := range w.Blockers() {
			if holder.PID != 0 {
				list(holder.PID)
			}
			joined++
			if joined <= maxJoined {
				byPID[pid].BlockedBy = append(byPID[pid].BlockedBy, s.blocker(holder, w))
			} else if b := s.look.Backends[holder.PID]; i == 0 {
				byPID[pid].BlockedBy = []event.Blocker{{Client: clientOf(b), GID: holder.GID, State: b.State, TransactionAge: b.Age}}
			}
		}
	}
}

func describeTransaction(p *deadlock.Party) *event.Transaction {
	p.Lock()
	defer p.Unlock()
	ledger, now := p.Tracker.Running(), event.Now()
	if ledger == nil {
		return nil
	}
	t := &event.Transaction{
		Client: p.Tracker.Client, Proxied: true, TransactionAge: (now - ledger.Began).Seconds(), LockCount: ledger.Len(),
		Locks: []event.Lock{}, BlockedBy: []event.Blocker{},
	}
	for i := max(0, ledger.Len()-shownLocks); i < ledger.Len(); i++ {
		if l := ledger.At(i); l.State.Counts() {
			taken := p.Tracker.View.Statement(ledger.Statement(l.Statement), now)
			shown := p.Tracker.View.Lock(event.ClaimOf(l.Claim), l.Value, taken)
			shown.Pending = l.State == lock.Pending
			t.Locks = append(t.Locks, shown)
		}
	}
	for i := ledger.Statements() - 1; i >= 0 && ledger.Statement(i).Running; i-- {
		if i == 0 || !ledger.Statement(i-1).Running {
			t.Running = p.Tracker.View.Statement(ledger.Statement(i), now)
		}
	}
	return t
}
