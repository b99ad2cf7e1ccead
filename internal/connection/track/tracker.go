// Package track follows one connection's transactions, savepoints, settings and locks. It has no socket and no clock,
// and it never waits: its caller tells it what was sent and what the server answered.
//
// One UPDATE takes these calls:
//
//	Judge   compares its locks with those held. It leaves the ledgers as they were.
//	Sent    records them as pending, and fills in an InFlight, which the caller keeps until the reply.
//	Row     for each result row, if InFlight.Learns.
//	Done    settles them. After an error, Failed and then Dropped come instead.
//	Ready   for the ReadyForQuery, with the InFlight that SentSync gave.
//
// In a pipeline, many statements are Sent before the first is Done.
package track

import (
	"time"

	"pglockorder/internal/audit/record"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/redact"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// Rules is what a connection's statements are judged by.
type Rules struct {
	Policy policy.Policy
	Ignore map[uint64]bool // fingerprints
	// SavepointDepth, if not 0, makes savepoints at that depth count as transactions.
	SavepointDepth int
	// Accepted holds the steps that the baseline accepts. Each maps to its gate, a table in which the transaction must
	// already hold a lock, or to "" if it has none.
	Accepted map[event.Step]string
	Checking bool // running under the check command, where the audit's limits are higher
}

// An Observer receives a tracker's events. Its methods must not call the tracker.
type Observer interface {
	// Violation reports a statement that broke a rule, and was not rejected.
	Violation(*event.Violation)
	// Finished reports a transaction that has ended, however it did. Its parts are valid only during the call.
	Finished(record.EndedTransaction)
	// Wrapper reports a transaction that looked like one that a test suite puts around each test.
	Wrapper()
	// Idle reports a lock that was held while the client sent nothing for longer than limit.
	Idle(held event.ShownLock, limit time.Duration)
	// CatalogChanged reports DDL that has committed.
	CatalogChanged(*catalog.Changes)
}

// A Tracker follows one connection. It is not safe for concurrent use.
type Tracker struct {
	Client event.Client
	View   redact.View
	Rules  Rules
	// LoginLockTimeout says where the lock_timeout that the session began with has come from.
	LoginLockTimeout Provenance

	observer     Observer
	now          time.Duration
	idleSince    time.Duration // 0 unless the client is idle in a transaction
	variables    variables
	awaited      awaitedSettings
	sessionLocks lock.Ledger // advisory locks that outlive transactions

	// Transactions form a list, from the one that the server is in to the latest that was sent.
	running, latest *transaction
	sending         *transaction // the one that the next statement belongs to; nil if that starts a new one
	begun           TransactionID
	// recent keeps two finished transactions, since a deadlock's survivor may commit before its victim's error is read.
	recent [2]*transaction
}

// New returns the tracker of a connection that has sent nothing yet.
func New(client event.Client, observer Observer) Tracker {
	t := Tracker{Client: client, observer: observer}
	t.SetDefaults(Defaults{})
	return t
}

// SetTime gives the time of the calls that follow, on any clock that starts above 0.
func (t *Tracker) SetTime(now time.Duration) { t.now = now }

// A TimedLedger is the locks of one transaction, with its lifetime. Ended is 0 while it runs.
type TimedLedger struct {
	lock.Ledger
	Began, Ended time.Duration
	textBytes    int
}

// Size estimates the memory that the ledger holds.
func (l *TimedLedger) Size() int {
	const perStatement, perLock, mostText = 250, 80, 4 << 20
	return perStatement*l.Statements() + perLock*l.Len() + min(l.textBytes, mostText)
}

// Size estimates the memory of the ledgers, apart from those of transactions in the middle of a pipeline.
func (t *Tracker) Size() (bytes int) {
	if t.running != nil {
		bytes = t.running.scope.Size()
	}
	if t.sending != nil && t.sending != t.running {
		bytes += t.sending.scope.Size()
	}
	return bytes
}

// Running returns the ledger of the transaction that the server is in, or nil.
func (t *Tracker) Running() *TimedLedger {
	if t.running == nil {
		return nil
	}
	return &t.running.scope.TimedLedger
}

// Recent returns the ledgers of the transactions that have just ended. Either may be nil.
func (t *Tracker) Recent() (ledgers [2]*TimedLedger) {
	for i, txn := range t.recent {
		if txn != nil {
			ledgers[i] = &txn.own.TimedLedger
		}
	}
	return ledgers
}

// SessionLocks returns the ledger of the advisory locks that outlive transactions.
func (t *Tracker) SessionLocks() *lock.Ledger { return &t.sessionLocks }

// A TransactionID numbers a connection's transactions, from 1.
type TransactionID uint32

// A Position describes a transaction. Its zero value means that there is none.
type Position struct {
	ID             TransactionID
	Explicit       bool // it is a transaction block
	Failed         bool
	Unjudged       bool // something unread may have taken or released locks
	ChangesCatalog bool // it has run DDL
}

// Exists reports whether there is a transaction.
func (p Position) Exists() bool { return p.ID != 0 }

// Sending describes the transaction that the next statement will join.
func (t *Tracker) Sending() Position { return t.sending.position() }

// Serving describes the transaction that the server is in. In a pipeline, that can be an earlier one.
func (t *Tracker) Serving() Position { return t.running.position() }

// HoldsUpOthers reports whether the open transaction is known to hold a lock that others' reads or writes can wait for.
func (t *Tracker) HoldsUpOthers() bool {
	return t.running != nil && t.running.scope.HoldsUpOthers().Exists()
}

// HoldsUpNobody reports whether the open transaction is known to hold no lock that others' reads or writes can wait for.
func (t *Tracker) HoldsUpNobody() bool {
	txn := t.sending
	return !txn.unjudged && !txn.scope.hides && !txn.scope.Full() && !txn.scope.HoldsUpOthers().Exists()
}

func (t *Tracker) held(s *scope) policy.Held {
	return policy.Held{Transaction: &s.Ledger, Session: &t.sessionLocks}
}
