package track

import (
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
)

// commitFingerprint stands for the statements that run deferred checks.
const commitFingerprint = 1

// SentCommand records a statement that its keywords explain: transaction control, SET and the like.
// The statement is nil if the proxy has sent the command itself.
func (t *Tracker) SentCommand(command sqltext.Command, st *sqltext.Statement, step *Step) {
	txn := t.join(step)
	step.verb = command.Verb
	switch command.Verb {
	case sqltext.Begin:
		txn.explicit = true
	case sqltext.Commit, sqltext.PrepareTransaction:
		t.sentDeferredChecks(st, step)
		t.sentEnd(true)
		t.chain(command)
	case sqltext.Rollback:
		t.sentEnd(false)
		t.chain(command)
	case sqltext.SetConstraints:
		txn.deferring = command.Deferred || txn.deferring && !command.All
		if !command.Deferred {
			t.sentDeferredChecks(st, step)
		}
	case sqltext.Savepoint:
		t.sentSavepoint(command.Savepoint, step)
	case sqltext.Release:
		t.sentRelease(command.Savepoint, step)
	case sqltext.RollbackTo:
		t.sentRollbackTo(command.Savepoint, txn)
	case sqltext.Set:
		t.Set(st.Setting())
	case sqltext.Discard:
		t.sentDiscard(st)
	}
}

// chain starts the next transaction of COMMIT AND CHAIN.
func (t *Tracker) chain(command sqltext.Command) {
	if command.Chain {
		t.transaction().explicit = true
	}
}

// sentDeferredChecks records the statement in which deferred foreign keys and triggers can wait.
func (t *Tracker) sentDeferredChecks(st *sqltext.Statement, step *Step) {
	if st == nil || step.scope.statements == 0 || step.txn.failed {
		return
	}
	step.ref = step.scope.Open(lock.Statement{
		Number:      step.scope.statements + 1,
		At:          t.now,
		Fingerprint: commitFingerprint,
		Shape:       "commit",
		Text:        st.Text,
		Commits:     true,
	})
}

func (t *Tracker) sentDiscard(st *sqltext.Statement) {
	name, all := st.Object()
	switch {
	case all:
		t.variables.Settings = Settings{}
		t.sessionLocks.Reset()
	case name == "temp" || name == "temporary":
		t.variables.change(false, func(o *overrides) { o.temporary = nil })
	}
}

// commandDone finishes what SentCommand began.
func (t *Tracker) commandDone(step *Step, rolledBack bool) {
	if step.txn.finished {
		return
	}
	switch step.verb {
	case sqltext.Commit, sqltext.PrepareTransaction, sqltext.Rollback:
		t.finish(!rolledBack)
	case sqltext.RollbackTo:
		step.txn.failed = false
	case sqltext.Release:
		t.released(step)
	}
}
