package track

import (
	"time"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// inFlight yields the statements that have been sent and not answered, with their transactions. A pipeline's replies
// come in bursts, so the server may be in any of them.
func (t *Tracker) inFlight(yield func(*transaction, *lock.LedgerStatement) bool) {
	for txn := t.running; txn != nil; txn = txn.next {
		first := txn.scope.Statements()
		for first > 0 && txn.scope.Statement(first-1).Running {
			first--
		}
		for i := first; i < txn.scope.Statements(); i++ {
			if !yield(txn, txn.scope.Statement(i)) {
				return
			}
		}
	}
}

// MayCatch reports whether the server may be running a function, trigger or DO block that has an exception handler, or whose
// code the proxy could not read.
func (t *Tracker) MayCatch() bool {
	known := false
	for txn, s := range t.inFlight {
		if s.Hidden || txn.unread > 0 || txn.catching > 0 || txn.mayCatchAtCommit() && (s.Commits || !txn.explicit) {
			return true
		}
		known = true
	}
	// With no ledger statement in flight, the server is running a FETCH, or the deferred triggers of an implicit
	// transaction.
	return !known && t.running != nil && (t.running.catching > 0 || t.running.mayCatchAtCommit())
}

// BodySetsTimeout reports whether the running transaction has run a function, trigger or DO block that sets lock_timeout.
func (t *Tracker) BodySetsTimeout() bool { return t.running != nil && t.running.bodySetsTimeout }

// HasRewritten reports whether the running transaction is a REPACK (CONCURRENTLY); see lexer.DDL.RewritesFirst.
func (t *Tracker) HasRewritten() bool { return t.running != nil && t.running.rewritesFirst }

func (txn *transaction) mayCatchAtCommit() bool { return txn.scope.hides || txn.catchesAtCommit }

// MayCloseCycle guesses whether the running statement could complete a deadlock, by waiting for one lock while its session
// holds another. A COMMIT waits for a lock only if a check was deferred. A transaction that has asked for just one row holds
// nothing while it waits for that row.
func (t *Tracker) MayCloseCycle() bool {
	if t.running == nil {
		return false
	}
	in := t.running.scope
	switch last := in.Statements() - 1; {
	case last < 0 || !in.Statement(last).Running:
		return false
	case in.Statement(last).Commits:
		return in.recorder.HasDeferred() || last > 0 && in.Statement(last-1).Running
	case in.hides || in.Len() > 1 || t.sessionLocks.Len() > 0:
		return true
	}
	return in.Len() == 1 && !in.At(0).Single && !in.At(0).Mode.OnTable()
}

// HasSentLaterTransaction reports whether a statement has been sent that is not of the transaction which the server is in.
func (t *Tracker) HasSentLaterTransaction() bool { return t.running != nil && t.running.next != nil }

// IsInOpenBlock reports whether the server is in a transaction block whose end has not been sent.
func (t *Tracker) IsInOpenBlock() bool {
	return t.running != nil && t.running == t.sending && t.running.explicit
}

// HasSavepoint reports whether an error would leave the running transaction some of its locks.
func (t *Tracker) HasSavepoint() bool { return t.running != nil && t.running.savepoint != nil }

// RunningStatement describes the first statement in flight.
func (t *Tracker) RunningStatement() event.ShownStatement {
	for _, s := range t.inFlight {
		return t.View.Statement(s, t.now)
	}
	return event.ShownStatement{}
}

// Statements is the number of statements that the running transaction has sent.
func (t *Tracker) Statements() int {
	if t.running == nil {
		return 0
	}
	return t.running.scope.statements
}

// Age is how long the running transaction has been open.
func (t *Tracker) Age() time.Duration {
	if t.running == nil {
		return 0
	}
	return t.now - t.running.own.Began
}
