package track

import (
	"sync"
	"time"

	"pglockorder/internal/audit/record"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
)

// KeepFinished is how long a finished transaction stays available to explain a deadlock.
const KeepFinished = time.Second

// A scope is what the rules treat as one transaction: a real one or, under Rules.SavepointDepth, a savepoint.
type scope struct {
	TimedLedger
	recorder   record.Recorder
	statements int
	rejectable bool // enforce mode would reject one of its statements
	hides      bool // a statement that was sent may take unseen locks
	isImplicit bool // it had no BEGIN; set when it ends
	doubted    bool // its ledger may be wrong for another reason
}

// isUnsure reports whether the scope may hold other locks than its ledger says. Its violations are then only logged.
func (s *scope) isUnsure() bool { return s.hides || s.doubted }

// DoubtLedger notes that the locks of the open transaction, if there is one, may have been worked out from stale definitions.
func (t *Tracker) DoubtLedger() {
	if t.sending != nil {
		t.sending.scope.doubted = true
	}
}

// A transaction is followed from the moment its first statement is sent, which in a pipeline
// can be long before the server begins it.
type transaction struct {
	own scope
	progress
}

// progress is the part of a transaction that starts afresh when its memory is reused.
type progress struct {
	id        TransactionID
	next      *transaction
	scope     *scope     // own, unless a savepoint stands in for the transaction
	savepoint *savepoint // the innermost

	explicit       bool
	failed         bool
	finished       bool
	unjudged       bool // something unread may have taken or released locks
	referenced     bool // an InFlight may outlive it (after an error or unread SQL), so it is not recycled
	deferring      bool // SET CONSTRAINTS ... DEFERRED is in force
	wasIdle        bool // it has already been reported as idle
	usedSavepoints bool

	changes []*catalog.Changes // what its DDL may change
	unread  int                // statements that could not be read

	catching        int  // statements in flight that run a body with an exception handler
	catchesAtCommit bool // a deferred trigger has an exception handler
	bodySetsTimeout bool // a body has set lock_timeout
	rewritesFirst   bool // see lexer.DDL.RewritesFirst

	settingsBefore *overrides // the lasting settings at its start
	settingsAfter  *overrides // the lasting settings when its end was sent
	// ifCommitted holds violations to report only on commit, which shows that the transaction is not a test suite's wrapper.
	ifCommitted []*event.Violation
}

func (txn *transaction) position() Position {
	if txn == nil {
		return Position{}
	}
	return Position{
		ID:             txn.id,
		Explicit:       txn.explicit,
		Failed:         txn.failed,
		Unjudged:       txn.unjudged,
		ChangesCatalog: len(txn.changes) > 0,
	}
}

var spareTransactions = sync.Pool{New: func() any { return new(transaction) }}

func blankTransaction() *transaction {
	txn := spareTransactions.Get().(*transaction)
	txn.scope = &txn.own
	return txn
}

func recycle(txn *transaction) {
	if txn == nil || txn.referenced {
		return
	}
	txn.own.Reset()
	txn.own.recorder.Reset()
	txn.own.Ended = 0
	txn.own.textBytes = 0
	txn.own.statements = 0
	txn.own.rejectable = false
	txn.own.hides = false
	txn.own.doubted = false
	txn.progress = progress{}
	spareTransactions.Put(txn)
}

// transaction returns the one that a statement joins as it is sent, starting it if need be.
func (t *Tracker) transaction() *transaction {
	if t.sending != nil {
		return t.sending
	}
	txn := blankTransaction()
	t.begun++
	txn.id = t.begun
	txn.own.Began = t.now
	txn.settingsBefore = t.variables.lasting
	txn.settingsAfter = t.variables.lasting
	if t.running == nil {
		t.running = txn
	} else {
		t.latest.next = txn
	}
	t.latest = txn
	t.sending = txn
	return txn
}

// sentEnd notes that what is sent from now on belongs to another transaction.
func (t *Tracker) sentEnd(commits bool) {
	txn := t.sending
	if !commits || txn.failed {
		t.variables.lasting = txn.settingsBefore
	}
	t.variables.local = t.variables.lasting
	txn.settingsAfter = t.variables.lasting
	t.sending = nil
}

// reach notes that the server has got to txn, so that all before it have ended.
func (t *Tracker) reach(txn *transaction) {
	for !txn.finished && t.running != txn && t.running != nil {
		t.finish(!t.running.failed)
	}
}

// finish ends the running transaction.
func (t *Tracker) finish(committed bool) {
	txn := t.running
	if txn == t.sending {
		t.sentEnd(committed)
	}
	if !committed && t.variables.lasting == txn.settingsAfter && txn.settingsAfter != txn.settingsBefore {
		// sentEnd assumed that the commit would succeed and kept the transaction's settings. It failed, so revert them.
		t.variables.Settings = Settings{local: txn.settingsBefore, lasting: txn.settingsBefore}
	}
	t.leaveStandIn(txn)
	if t.mayBeWrapper(txn) && !committed {
		txn.own.recorder.Reset() // outside the tests, each of these statements would be its own transaction
	}
	if txn.usedSavepoints && !committed && !txn.failed {
		t.observer.Wrapper()
	}
	txn.own.isImplicit = !txn.explicit
	t.audit(&txn.own)
	if committed {
		for _, v := range txn.ifCommitted {
			t.observer.Violation(v)
		}
		for _, changes := range txn.changes {
			t.observer.CatalogChanged(changes)
		}
	}
	txn.finished = true
	txn.own.Ended = t.now
	t.running = txn.next
	txn.next = nil
	t.remember(txn)
}

func (t *Tracker) audit(s *scope) {
	if s.statements > 0 {
		t.observer.Finished(record.EndedTransaction{
			Recorder:   &s.recorder,
			Held:       t.held(s),
			View:       t.View,
			Rejectable: s.rejectable,
			Autocommit: s.isImplicit && s.statements == 1,
			Ended:      t.now,
		})
	}
}

// remember keeps txn in t.recent, along with the longest-running of the transactions just before it, which is the likeliest
// to have waited in a deadlock.
func (t *Tracker) remember(txn *transaction) {
	spare, slowest := t.recent[0], t.recent[1]
	if spare != nil && (slowest == nil || spare.length() > slowest.length() || t.isOld(slowest)) {
		spare, slowest = slowest, spare
	}
	t.recent = [2]*transaction{txn, slowest}
	recycle(spare)
}

func (txn *transaction) length() time.Duration { return txn.own.Ended - txn.own.Began }

func (t *Tracker) isOld(txn *transaction) bool { return t.now-txn.own.Ended > KeepFinished }

// Close ends every transaction as the loss of the connection does.
func (t *Tracker) Close() {
	t.checkIdle()
	for t.running != nil {
		t.finish(false)
	}
}
