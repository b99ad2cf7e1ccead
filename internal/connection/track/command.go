package track

import (
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// commitFingerprint is the fingerprint recorded for statements that run deferred checks, such as COMMIT and SET CONSTRAINTS.
const commitFingerprint = 1

// SentCommand records a statement that needs no plan: transaction control, SET and the like. st is nil if the proxy has sent
// the command itself.
func (t *Tracker) SentCommand(command lexer.Command, st *lexer.Statement, step *InFlight) {
	txn := t.join(step)
	step.verb = command.Verb
	switch command.Verb {
	case lexer.Begin:
		txn.explicit = true
	case lexer.Commit, lexer.PrepareTransaction:
		t.sentDeferredChecks(st, step)
		t.sentEnd(true)
		t.chain(command)
	case lexer.Rollback:
		t.sentEnd(false)
		t.chain(command)
	case lexer.SetConstraints:
		txn.deferring = command.Deferred || txn.deferring && !command.All
		if !command.Deferred {
			t.sentDeferredChecks(st, step)
		}
	case lexer.Savepoint:
		t.sentSavepoint(command.Savepoint, step)
	case lexer.Release:
		t.sentRelease(command.Savepoint, step)
	case lexer.RollbackTo:
		t.sentRollbackTo(command.Savepoint, txn)
	case lexer.Set:
		t.Set(st.Setting())
	case lexer.Discard:
		t.sentDiscard(st)
	}
}

// chain starts the next transaction of COMMIT AND CHAIN.
func (t *Tracker) chain(command lexer.Command) {
	if command.Chain {
		t.transaction().explicit = true
	}
}

// sentDeferredChecks adds a COMMIT or the like to the ledger, since it can wait for locks as it runs deferred foreign key
// checks and triggers.
func (t *Tracker) sentDeferredChecks(st *lexer.Statement, step *InFlight) {
	if st == nil || step.scope.statements == 0 || step.txn.failed {
		return
	}
	step.ref = step.scope.Open(lock.LedgerStatement{
		Number:      step.scope.statements + 1,
		At:          t.now,
		Fingerprint: commitFingerprint,
		Shape:       "commit",
		Text:        st.Text,
		Commits:     true,
	})
}

func (t *Tracker) sentDiscard(st *lexer.Statement) {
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
func (t *Tracker) commandDone(step *InFlight, rolledBack bool) {
	if step.txn.finished {
		return
	}
	switch step.verb {
	case lexer.Commit, lexer.PrepareTransaction, lexer.Rollback:
		t.finish(!rolledBack)
	case lexer.RollbackTo:
		step.txn.failed = false
	case lexer.Release:
		t.released(step)
	}
}
