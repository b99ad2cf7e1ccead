package proxy

import (
	"slices"

	"pglockorder/internal/audit/record"
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
)

// maxSavepoints bounds the open savepoints of a transaction. Past it the transaction is no longer judged.
const maxSavepoints = 100_000

type savepoint struct {
	name       uint64
	serial     uint32
	releasedBy uint32 // a RELEASE that is in flight
	mark       lock.Mark
	held       record.Steps
	hides      bool
	settings   settings
}

// commitFingerprint stands for the statements that run deferred checks.
const commitFingerprint = 1

// control applies a statement that needs no parser, as it is sent. The statement is nil for the proxy's own.
func (s *session) control(st *sqltext.Statement, cmd sqltext.Command, step *step) {
	t := step.txn
	switch cmd.Verb {
	case sqltext.Begin, sqltext.SetTransaction:
		t.explicit = t.explicit || cmd.Verb == sqltext.Begin
		if cmd.Isolation != sqltext.Unstated {
			t.fixedSnapshot = cmd.Isolation == sqltext.FixedSnapshot
		}
	case sqltext.Commit, sqltext.PrepareTransaction, sqltext.Rollback:
		if cmd.Verb != sqltext.Rollback {
			s.runsDeferredChecks(st, step)
		}
		s.sendEnd(cmd.Verb != sqltext.Rollback)
		if cmd.Chain {
			s.transaction().explicit = true
			s.sending.fixedSnapshot = t.fixedSnapshot
		}
	case sqltext.SetConstraints:
		t.deferring = cmd.Deferred || t.deferring && !cmd.All
		if !cmd.Deferred {
			s.runsDeferredChecks(st, step)
		}
	case sqltext.Savepoint:
		s.savepoint(cmd.Savepoint, step)
	case sqltext.Release:
		s.serial++
		step.savepoint = s.serial
		for i := t.findSavepoint(cmd.Savepoint); i < len(t.savepoints); i++ {
			if t.savepoints[i].releasedBy == 0 {
				t.savepoints[i].releasedBy = s.serial
			}
		}
	case sqltext.RollbackTo:
		s.rollBackTo(t, cmd.Savepoint)
	case sqltext.Set:
		to := st.Setting()
		s.set(to)
		if to.Name == "transaction_isolation" {
			t.fixedSnapshot = isFixedSnapshot(to.Value)
		}
	case sqltext.Prepare:
		s.prepareInSQL(st, step)
	case sqltext.Deallocate:
		s.deallocate(st, step)
	case sqltext.Discard:
		s.discard(st, step)
	}
}

func (s *session) runsDeferredChecks(st *sqltext.Statement, step *step) {
	if locks := step.locks; locks.statements > 0 && st != nil && !step.txn.failed {
		step.ref = locks.Open(lock.Statement{
			Number: locks.statements + 1, At: s.now, Fingerprint: commitFingerprint, Shape: "commit", Text: st.Text, Commits: true,
		})
	}
}

func (s *session) discard(st *sqltext.Statement, step *step) {
	switch name, all := st.Object(); {
	case all:
		s.settings = settings{}
		s.forgetPrepared(step)
		s.Session.Reset()
	case name == "temp" || name == "temporary":
		s.change(false, func(o *overrides) { o.temporary = nil })
	}
}

// findSavepoint gives the number of savepoints if there is none of that name.
func (t *transaction) findSavepoint(name uint64) int {
	for i := len(t.savepoints) - 1; i >= 0; i-- {
		if t.savepoints[i].name == name && t.savepoints[i].releasedBy == 0 {
			return i
		}
	}
	return len(t.savepoints)
}

// wraps reports whether t may be a test suite's wrapper rather than a transaction of the application.
func (s *session) wraps(t *transaction) bool { return s.epoch.SavepointDepth > 0 && t.explicit }

func (s *session) savepoint(name uint64, step *step) {
	t := step.txn
	if len(t.savepoints) >= maxSavepoints {
		t.unjudged = true
		return
	}
	t.nested = t.nested || name != ownSavepoint
	if name != ownSavepoint && len(t.savepoints)+1 == s.epoch.SavepointDepth {
		s.enterScope(t, &scope{})
	}
	s.serial++
	step.savepoint = s.serial
	t.savepoints = append(t.savepoints, savepoint{
		name: name, serial: s.serial, mark: t.locks.Mark(), held: t.locks.recorder.Held, hides: t.locks.hides, settings: s.settings,
	})
}

func (s *session) enterScope(t *transaction, locks *scope) {
	if t.locks != &t.own {
		s.audit(t.locks)
	}
	t.locks = locks
	if locks != &t.own {
		locks.Began = s.now
	}
	s.setRunning(s.running)
}

// leaveSavepoints drops the savepoints from index i on.
func (s *session) leaveSavepoints(t *transaction, i int) {
	t.savepoints = slices.Delete(t.savepoints, i, len(t.savepoints))
	if t.locks != &t.own && i < s.epoch.SavepointDepth {
		s.enterScope(t, &t.own)
	}
}

// rollBackTo takes effect as it is sent, so that statements behind it in a pipeline are judged without the locks
// that it frees. If the server skips it, the transaction has failed, and only another rollback can revive it.
func (s *session) rollBackTo(t *transaction, name uint64) {
	s.server.parties.Retract(&s.Party)
	i := t.findSavepoint(name)
	if i == len(t.savepoints) {
		t.unjudged = true
		return
	}
	// A savepoint that stood for a transaction is over, though the server keeps it.
	to := t.savepoints[i]
	standsIn := t.locks != &t.own && i+1 == s.epoch.SavepointDepth
	if standsIn {
		s.leaveSavepoints(t, i)
	} else {
		s.leaveSavepoints(t, i+1)
		t.locks.Rewind(to.mark)
		t.locks.recorder.Held = to.held
		t.locks.hides = to.hides
	}
	s.settings = to.settings
	t.failed = false
}

// controlDone finishes what control began, when the server has run the statement.
func (s *session) controlDone(step *step, tag []byte) {
	t := step.txn
	if t.finished {
		return
	}
	switch step.verb {
	case sqltext.Commit, sqltext.PrepareTransaction, sqltext.Rollback:
		s.finish(string(tag) != "ROLLBACK")
	case sqltext.RollbackTo:
		t.failed = false
	case sqltext.Release:
		for i := len(t.savepoints) - 1; i >= 0; i-- {
			if at := &t.savepoints[i]; at.releasedBy == step.savepoint {
				s.dropSavepoint(t, i)
			} else if at.serial < step.savepoint {
				break
			}
		}
	}
}

func (s *session) dropSavepoint(t *transaction, i int) {
	if i == len(t.savepoints)-1 {
		s.leaveSavepoints(t, i)
	} else {
		t.savepoints = slices.Delete(t.savepoints, i, i+1)
	}
}

// controlFailed undoes what control began.
func (s *session) controlFailed(step *step) {
	t := step.txn
	for i := len(t.savepoints) - 1; i >= 0 && step.savepoint != 0; i-- {
		if at := &t.savepoints[i]; at.releasedBy == step.savepoint {
			at.releasedBy = 0
		} else if at.serial == step.savepoint {
			s.dropSavepoint(t, i)
		} else if at.serial < step.savepoint {
			break
		}
	}
}
