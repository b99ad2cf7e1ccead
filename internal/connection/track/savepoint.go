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

// A savepoint is an immutable node in a linked stack, and points to the enclosing savepoint. A pointer to the innermost one
// therefore captures the whole stack, and a command that the server skips is undone by restoring the earlier pointer.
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

// A stackChange records how a SAVEPOINT or RELEASE changed the savepoint stack, so that the change can be completed or
// undone when the server replies.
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

// mayBeWrapper reports whether txn may be a wrapper: a transaction that a test suite opens around each test and then rolls
// back, with the application's own transactions turned into savepoints.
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

// released completes a RELEASE. If the savepoint counted as a transaction (Rules.SavepointDepth), its scope goes to the
// audit.
func (t *Tracker) released(step *InFlight) {
	change := step.stackChange()
	if change == nil || change.scopeBefore == &step.txn.own {
		return
	}
	if change.after == nil || change.after.scope != change.scopeBefore {
		t.audit(change.scopeBefore)
	}
}

// undoStackChange reverts the effect of a SAVEPOINT or RELEASE that the server has refused or skipped.
func (t *Tracker) undoStackChange(step *InFlight) {
	txn, change := step.txn, step.stackChange()
	switch {
	case change == nil:
	case txn.savepoint == change.after:
		txn.savepoint = change.before
		txn.scope = change.scopeBefore
	default:
		txn.unjudged = true // later savepoint commands depend on this one, so the stack is uncertain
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
		// The savepoint counted as a transaction (Rules.SavepointDepth). Treat that as ended, though the server keeps the
		// savepoint.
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
	// Rewind may have kept some rows that were added after the mark. Move the mark past them, so that the next ROLLBACK TO
	// need not scan them again.
	again := *to
	again.mark = txn.scope.Mark()
	txn.savepoint = &again
}

// leaveStandIn ends the scope of the open savepoint that counts as a transaction (Rules.SavepointDepth), if there is one.
func (t *Tracker) leaveStandIn(txn *transaction) {
	if txn.scope != &txn.own {
		t.audit(txn.scope)
		txn.scope = &txn.own
	}
}
