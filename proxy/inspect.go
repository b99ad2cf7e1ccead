package proxy

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"pglockorder/config"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
)

const (
	// shownLocks is how many of a transaction's latest locks the admin pages show.
	shownLocks = 20
	// maxJoined bounds the waits for which ledgers are searched, in one answer.
	maxJoined = 200
)

// An inspector is the server as the admin pages see it.
type inspector struct{ server *Server }

func (i inspector) Config() *config.Config { return i.server.epoch.Load().Config }

func (i inspector) Ready() bool { return !i.server.shared.Draining.Load() }

func (i inspector) Dossier(pid uint32) *deadlock.Dossier { return i.server.dossier(pid) }

func (i inspector) Deadlocks() []*event.Deadlock {
	i.server.mu.Lock()
	defer i.server.mu.Unlock()
	newest := append([]*event.Deadlock{}, i.server.deadlocks...)
	slices.Reverse(newest)
	return newest
}

// Transactions joins the open transactions to the server's waits. After an error it has only the former.
func (i inspector) Transactions(ctx context.Context) ([]*event.Transaction, error) {
	s := i.server
	byPID := map[uint32]*event.Transaction{}
	for _, p := range s.shared.Parties.All() {
		if t := describeTransaction(p); t != nil {
			byPID[t.PID] = t
		}
	}
	backends, err := s.monitor.Waits(ctx)
	joined := 0
	for _, b := range backends {
		t := byPID[b.PID]
		if t == nil {
			t = &event.Transaction{Client: clientOf(b), TransactionAge: b.Age, Locks: []event.Lock{}, Running: queryOf(b, s.epoch.Load())}
			byPID[b.PID] = t
		}
		t.State = b.State
		blocking := slices.DeleteFunc(slices.Clone(backends), func(other monitor.Backend) bool { return !slices.Contains(b.BlockedBy, other.PID) })
		joined += len(blocking)
		if joined <= maxJoined {
			t.BlockedBy = s.blockers(b.PID, blocking)
			continue
		}
		for _, other := range blocking[:min(len(blocking), 1)] {
			t.BlockedBy = append(t.BlockedBy, event.Blocker{Client: clientOf(other), State: other.State, TransactionAge: other.Age})
		}
	}
	return slices.SortedFunc(maps.Values(byPID), func(a, b *event.Transaction) int { return cmp.Compare(b.TransactionAge, a.TransactionAge) }), err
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
			t.Locks = append(t.Locks, p.Tracker.View.Lock(event.ClaimOf(l.Claim), l.Value, p.Tracker.View.Statement(ledger.Statement(l.Statement), now)))
		}
	}
	for i := ledger.Statements() - 1; i >= 0 && ledger.Statement(i).Running; i-- {
		if i == 0 || !ledger.Statement(i-1).Running {
			t.Running = p.Tracker.View.Statement(ledger.Statement(i), now)
		}
	}
	return t
}
