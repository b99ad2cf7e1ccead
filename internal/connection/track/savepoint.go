package track

import (
	"pglockorder/internal/audit/record"
	"pglockorder/policy/lock"
)

const (
	// maxSavepoints bounds the open savepoints of a transaction. Past it the transaction is no longer judged.
	maxSavepoints = 100_000
	// OwnSavepoint stands for the hashed name of the savepoint that the proxy makes for itself.
	OwnSavepoint uint64 = 1
)

// A savepoint is never changed, and points to the one around it. So the innermost stands for them all,
// and a command that the server skips is undone by going back to the innermost before it.
type savepoint struct {
	name  uint64
	outer *savepoint
	depth int // 1 for the outermost

	// What ROLLBACK TO goes back to.
	scope    *scope
	mark     lock.Mark
	held     record.RecorderMark
	hides    bool
	settings Settings
}

// A stackChange is what a savepoint command did, for when the server has run or skipped it.
type stackChange struct {
	before, after *savepoint
	scopeBefore   *scope
}

func (txn *transaction) findSavepoint(name uint64) *savepoint {
	at := txn.savepoint
	for at != nil && at.name != name {
		at = at.outer
	}
	return at
}

// HasOwnSavepoint reports whether the server's transaction is inside the proxy's own savepoint.
func (t *Tracker) HasOwnSavepoint() bool {
	return t.running != nil && t.running.findSavepoint(OwnSavepoint) != nil
}

// mayBeWrapper reports whether txn may be what a test suite puts around a test, rather than the application's own.
func (t *Tracker) mayBeWrapper(txn *transaction) bool {
	return t.Rules.SavepointDepth > 0 && txn.explicit
}

// inWrapper reports whether a scope may be a test's wrapper itself, and not a savepoint inside it.
func (t *Tracker) inWrapper(txn *transaction, s *scope) bool {
	return t.mayBeWrapper(txn) && s == &txn.own
}

func (t *Tracker) sentSavepoint(name uint64, step *InFlight) {
	txn := step.txn
	depth := 1
	if txn.savepoint != nil {
		depth = txn.savepoint.depth + 1
	}
	if depth > maxSavepoints {
		txn.unjudged = true
		return
	}
	scopeBefore := txn.scope
	if name != OwnSavepoint {
		txn.usedSavepoints = true
		if depth == t.Rules.SavepointDepth {
			txn.scope = &scope{TimedLedger: TimedLedger{Began: t.now}}
		}
	}
	made := &savepoint{
		name:     name,
		outer:    txn.savepoint,
		depth:    depth,
		scope:    txn.scope,
		mark:     txn.scope.Mark(),
		held:     txn.scope.recorder.Mark(),
		hides:    txn.scope.hides,
		settings: t.variables.Settings,
	}
	step.extra().stack = &stackChange{before: txn.savepoint, after: made, scopeBefore: scopeBefore}
	txn.savepoint = made
}

func (t *Tracker) sentRelease(name uint64, step *InFlight) {
	txn := step.txn
	released := txn.findSavepoint(name)
	if released == nil {
		return // the server will refuse it
	}
	step.extra().stack = &stackChange{before: txn.savepoint, after: released.outer, scopeBefore: txn.scope}
	txn.savepoint = released.outer
	txn.scope = &txn.own
	if released.outer != nil {
		txn.scope = released.outer.scope
	}
}

// released ends the scope of a savepoint that stood in for a transaction, now that all its statements are settled.
func (t *Tracker) released(step *InFlight) {
	change := step.stackChange()
	if change == nil || change.scopeBefore == &step.txn.own {
		return
	}
	if change.after == nil || change.after.scope != change.scopeBefore {
		t.audit(change.scopeBefore)
	}
}

// undoStackChange follows a SAVEPOINT or RELEASE that the server has refused or skipped.
func (t *Tracker) undoStackChange(step *InFlight) {
	txn, change := step.txn, step.stackChange()
	switch {
	case change == nil:
	case txn.savepoint == change.after:
		txn.savepoint = change.before
		txn.scope = change.scopeBefore
	default:
		txn.unjudged = true // later commands have built on it
	}
}

// sentRollbackTo takes effect at once, so that statements behind it in a pipeline are judged without the locks
// that it frees. If the server skips it, the transaction has failed, and only another rollback can revive it.
func (t *Tracker) sentRollbackTo(name uint64, txn *transaction) {
	to := txn.findSavepoint(name)
	if to == nil {
		txn.unjudged = true
		return
	}
	t.variables.Settings = to.settings
	txn.failed = false
	if to.scope != &txn.own && (to.outer == nil || to.outer.scope != to.scope) {
		// A savepoint that stood in for a transaction is over, though the server keeps it.
		t.leaveStandIn(txn)
		txn.savepoint = to.outer
		return
	}
	if to.scope != txn.scope {
		t.leaveStandIn(txn)
	}
	txn.scope.Rewind(to.mark)
	txn.scope.recorder.Rewind(to.held)
	txn.scope.hides = to.hides
	// The ledger may have kept rows from behind the mark, which the next rollback need not look at again.
	again := *to
	again.mark = txn.scope.Mark()
	txn.savepoint = &again
}

// leaveStandIn ends the scope of the savepoint that stands in for txn, if there is one.
func (t *Tracker) leaveStandIn(txn *transaction) {
	if txn.scope != &txn.own {
		t.audit(txn.scope)
		txn.scope = &txn.own
	}
}
