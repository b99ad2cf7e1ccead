package session

import (
	"cmp"
	"time"

	"pglockorder/config"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// Standing holds the facts that decide whether the proxy may cancel a session's running statement.
type Standing struct {
	Guarded bool
	// MayCatch is set if the statement may be running a function, trigger or DO block with an exception handler. EXCEPTION
	// WHEN OTHERS catches a deadlock error but not a cancellation, so cancelling would change the outcome.
	MayCatch bool
	// BodySetsTimeout is set if a function, trigger or DO block may have set a lock_timeout that LockTimeout does not
	// reflect.
	BodySetsTimeout bool
	// InSavepoint is set if an error would not free all of its transaction's locks.
	InSavepoint bool

	LockTimeout     time.Duration // the lock_timeout in force on the server; 0 if there is none
	DeadlockTimeout time.Duration // 0 if it is not known
	DDL             DDLStanding

	laterWorkSent bool // the server has been sent something of a later transaction
	mayCommit     bool // the server may commit without hearing any more from the client
}

// DDLStanding says how ddl.lock_timeout applies to a wait for a lock that blocks traffic.
type DDLStanding struct {
	Timeout   time.Duration // 0 if ddl.lock_timeout does not apply
	IsDefault bool
	Lifted    bool // the statement is part of a migration that changes lock_timeout itself
}

// IsSafeToCancel reports whether a cancel that came late could fail nothing but the present transaction.
//
// Any cancel can be late, since the wait may end by itself while the cancel is on its way. It could then hit the next transaction
// of a pipeline. Or it could hit a commit's wait for a synchronous standby, which the server then reports as a success.
func (s Standing) IsSafeToCancel(poll *monitor.Poll) bool {
	mayAwaitStandby := s.mayCommit && poll.SynchronousStandby
	return !s.laterWorkSent && !mayAwaitStandby
}

// Standing returns the session's current Standing. It may be called from any goroutine.
func (s *Session) Standing() Standing {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.standing()
}

func (s *Session) standing() Standing {
	if s.phase != following {
		return Standing{laterWorkSent: true} // the connection is not being tracked, so treat it as unsafe to cancel
	}
	standing := Standing{
		Guarded:         s.behaviour.Mode != config.Shadow,
		MayCatch:        s.tracker.MayCatch(),
		BodySetsTimeout: s.tracker.BodySetsTimeout(),
		InSavepoint:     s.tracker.HasSavepoint(),
		LockTimeout:     s.tracker.LockTimeout(),
		DeadlockTimeout: s.tracker.Timeout(track.DeadlockTimeout),
		DDL:             DDLStanding{Timeout: s.behaviour.DDL.LockTimeout, IsDefault: s.behaviour.DDL.IsDefault},
		laterWorkSent:   s.hasSentLaterWork(),
		mayCommit:       !s.tracker.IsInOpenBlock(),
	}
	if m := s.migration; m != nil {
		standing.DDL.Lifted = m.Unbounded
		standing.LockTimeout = cmp.Or(m.LockWait, standing.LockTimeout)
		if standing.DDL.Timeout > 0 {
			standing.DDL.Timeout = max(standing.DDL.Timeout, m.LockWait)
		}
	}
	if s.tracker.HasRewritten() || standing.DDL.IsDefault && (s.tracker.HasOwnLockTimeout() || standing.BodySetsTimeout || standing.DDL.Lifted) {
		standing.DDL.Timeout = 0
	}
	return standing
}

func (s *Session) hasSentLaterWork() bool {
	if s.tracker.HasSentLaterTransaction() || s.queryAt > 0 {
		return true
	}
	if s.tracker.Serving().ID == s.tracker.Sending().ID {
		return false
	}
	// The end of the transaction has been sent. The tracker learns of a Parse or Bind sent after that only at its Execute,
	// so look for one in the queue.
	for r := range s.queue.Newest {
		if r.Note.step.Started() {
			break
		}
		if r.Kind != wire.Sync && r.Kind != wire.Query && r.Kind != wire.Close {
			return true
		}
	}
	return false
}

// An Interruption is the reason for which the proxy cancels a statement.
type Interruption struct {
	Cycle *explain.ObservedCycle // nil for a lock timeout
	Poll  *monitor.Poll          // the poll that led to the decision

	transaction    track.TransactionID
	clientsCancels uint32 // how many cancel requests the client had begun by then
}

// BeginInterruption reports whether the statement in flight is still safe to cancel. If so, the session sends the server
// nothing new until EndInterruption, so that it stays safe. Any goroutine may call them.
func (s *Session) BeginInterruption(why *Interruption) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.standing().IsSafeToCancel(why.Poll) {
		return false
	}
	s.cancel.inFlight.Add(1)
	why.transaction = s.tracker.Serving().ID
	why.clientsCancels = s.cancel.begun.Load()
	s.cancel.interruption.Store(why)
	s.cancel.interruptedAt = event.Now()
	return true
}

// EndInterruption lets the session send to the server again. cancelled says whether the proxy did cancel the statement.
func (s *Session) EndInterruption(cancelled bool) {
	if !cancelled {
		s.cancel.interruption.Store(nil)
	}
	s.EndCancel()
}

// forgetInterruption drops an interruption whose cancel request reached the server after the statement had finished.
func (s *Session) forgetInterruption() {
	if why := s.cancel.interruption.Load(); why != nil && s.queue.Len() == 0 && s.cancel.inFlight.Load() == 0 {
		s.cancel.interruption.CompareAndSwap(why, nil)
	}
}

// interruptionOf returns the Interruption that caused an error, or nil if the proxy did not cause it. If the client has also
// sent a cancel request since, the error counts as the client's own cancellation.
func (s *Session) interruptionOf(failure *wire.ErrorFields) *Interruption {
	why := s.cancel.interruption.Load()
	if why == nil || message.CodeOf(failure) != message.QueryCancelled || why.clientsCancels != s.cancel.begun.Load() {
		return nil
	}
	if why.transaction != 0 && why.transaction != s.tracker.Serving().ID {
		return nil // the interruption was meant for another transaction
	}
	return why
}

// cancelMayLand reports whether the proxy sent a cancel request so recently that, if delayed, it could still reach the
// server.
func (s *Session) cancelMayLand() bool {
	const longestDelay = 30 * time.Second
	return s.cancel.interruptedAt != 0 && event.Now()-s.cancel.interruptedAt < longestDelay
}

// noticed checks whether a notice says that the proxy's cancel request interrupted a commit's wait for a synchronous
// standby.
//
// IsSafeToCancel relies on the last poll, and a standby can have become synchronous since. After such a notice the server
// reports the commit as a success, although a failover could lose it. Sending an error would be wrong too, since the commit
// has happened locally. So the connection is closed, which tells the client that the outcome is unknown.
func (s *Session) noticed(body []byte) {
	if wire.ParseErrorFields(body).Get(wire.Routine) != "SyncRepWaitForLSN" {
		return
	}
	s.shared.Reporter.Log.Error("closing a connection whose commit may not have reached the standby", telemetry.Who(s.tracker.Client)...)
	s.phase = ended
}
