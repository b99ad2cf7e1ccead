package session

import (
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/waits/explain"
	"pglockorder/policy/lock"
	"pglockorder/wire"
)

// This file holds the methods through which other goroutines read a session's state.

// shownLocks is how many of a transaction's latest locks are listed.
const shownLocks = 20

// ClientHost is the address that the client has connected from.
func (s *Session) ClientHost() string { return s.clientHost }

// Snapshot copies the session's ledgers, for use in explaining a deadlock or a lock wait.
func (s *Session) Snapshot() *explain.Snapshot {
	d := s.copyLedgers()
	d.AddLateLocks() // it may wait for the catalog, so it must not hold the mutex
	return d
}

func (s *Session) copyLedgers() *explain.Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := explain.NewSnapshot(s.tracker.Client, s.tracker.View)
	d.AddSessionLocks(s.tracker.SessionLocks())
	recent := s.tracker.Recent()
	for _, ledger := range []*track.TimedLedger{recent[0], recent[1], s.tracker.Running()} {
		if ledger != nil {
			d.AddTransaction(&ledger.Ledger, ledger.Ended)
		}
	}
	if sql := s.parsing(); sql != nil {
		d.AddParsing(s.tracker.Statements()+1, sql)
	}
	return d
}

// parsing returns the SQL of a Parse or a Bind that the server has not answered, or nil.
func (s *Session) parsing() []byte {
	if s.queue.Len() == 0 || s.prepared.latest == nil {
		return nil
	}
	if kind := s.queue.Head().Kind; kind != wire.Parse && kind != wire.Bind {
		return nil
	}
	return s.prepared.latest.text
}

// OpenTransaction describes the transaction that the server is in, or returns nil.
func (s *Session) OpenTransaction() *event.OpenTransaction {
	s.mu.Lock()
	defer s.mu.Unlock()
	ledger, now := s.tracker.Running(), event.Now()
	if ledger == nil {
		return nil
	}
	t := &event.OpenTransaction{
		Client: s.tracker.Client, Proxied: true, TransactionAge: (now - ledger.Began).Seconds(), LockCount: ledger.Len(),
		Locks: []event.ShownLock{}, BlockedBy: []event.Blocker{},
	}
	for i := max(0, ledger.Len()-shownLocks); i < ledger.Len(); i++ {
		if l := ledger.At(i); l.State.Counts() {
			taken := s.tracker.View.Statement(ledger.Statement(l.Statement), now)
			shown := s.tracker.View.Lock(event.ClaimOf(l.Claim), l.Value, taken)
			shown.Pending = l.State == lock.Pending
			t.Locks = append(t.Locks, shown)
		}
	}
	for i := ledger.Statements() - 1; i >= 0 && ledger.Statement(i).Running; i-- {
		if i == 0 || !ledger.Statement(i-1).Running {
			t.Running = s.tracker.View.Statement(ledger.Statement(i), now)
		}
	}
	return t
}
