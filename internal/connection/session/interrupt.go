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

// Standing is what decides whether the statement that a session has in flight may be cancelled.
type Standing struct {
	Guarded bool
	// MayCatch is set if it may be running a body with an exception handler. WHEN OTHERS catches a deadlock, and not a cancel.
	MayCatch bool
	// BodySetsTimeout is set if it may be under a lock_timeout that a body has set, and LockTimeout does not show.
	BodySetsTimeout bool
	// InSavepoint is set if an error would not free all of its transaction's locks.
	InSavepoint bool

	LockTimeout     time.Duration // the server's; 0 if there is none
	DeadlockTimeout time.Duration // 0 if it is not known
	DDL             DDLStanding

	laterWorkSent bool // the server has been sent something of a later transaction
	mayCommit     bool // the server may commit without hearing any more from the client
}

// DDLStanding says how ddl.lock_timeout applies to a wait for a lock that blocks traffic.
type DDLStanding struct {
	Timeout   time.Duration // 0 if it does not
	IsDefault bool
	Lifted    bool // it is a migration that changes lock_timeout itself
}

// IsSafeToCancel reports whether a cancel that came late could fail nothing but the present transaction.
//
// Any cancel can be late, since the wait may end by itself while the cancel is on its way. It could then hit the next transaction
// of a pipeline. Or it could hit a commit's wait for a synchronous standby, which the server then reports as a success.
func (s Standing) IsSafeToCancel(poll *monitor.Poll) bool {
	return !s.laterWorkSent && !(s.mayCommit && poll.SynchronousStandby)
}

// Standing may be called from any goroutine.
func (s *Session) Standing() Standing {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.standing()
}

func (s *Session) standing() Standing {
	if s.phase != following {
		return Standing{laterWorkSent: true} // nothing is known of it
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
	if standing.DDL.IsDefault && (s.tracker.HasOwnLockTimeout() || standing.BodySetsTimeout || standing.DDL.Lifted) {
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
	// The end of the transaction has been sent. The tracker does not hear of a Parse or a Bind behind that until its Execute.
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
	Poll  *monitor.Poll          // at which it was decided

	transaction    track.TransactionID
	clientsCancels uint32 // begun before it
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

// EndInterruption says whether the statement has been cancelled.
func (s *Session) EndInterruption(cancelled bool) {
	if !cancelled {
		s.cancel.interruption.Store(nil)
	}
	s.EndCancel()
}

// forgetInterruption drops one that came too late to hit anything.
func (s *Session) forgetInterruption() {
	if why := s.cancel.interruption.Load(); why != nil && s.queue.Len() == 0 && s.cancel.inFlight.Load() == 0 {
		s.cancel.interruption.CompareAndSwap(why, nil)
	}
}

// interruptionOf returns the reason behind an error that the proxy has caused, or nil. A client's own cancel stays one.
func (s *Session) interruptionOf(failure *wire.ErrorFields) *Interruption {
	why := s.cancel.interruption.Load()
	if why == nil || message.CodeOf(failure) != message.QueryCancelled || why.clientsCancels != s.cancel.begun.Load() {
		return nil
	}
	if why.transaction != 0 && why.transaction != s.tracker.Serving().ID {
		return nil // its description is of another transaction
	}
	return why
}

// cancelMayLand reports whether a cancel of the proxy's is recent enough that it may yet arrive, however long it was held up.
func (s *Session) cancelMayLand() bool {
	const longestDelay = 30 * time.Second
	return s.cancel.interruptedAt != 0 && event.Now()-s.cancel.interruptedAt < longestDelay
}

// noticed handles a notice that has followed a cancel of the proxy's.
//
// IsSafeToCancel goes by the last poll, and a standby can have become synchronous since. If the server now says that it has
// given up waiting for one, its next word is a success that a failover could lose. An error would be untrue as well,
// since the commit has happened. So the connection ends, which tells the client that the outcome is unknown.
func (s *Session) noticed(body []byte) {
	if wire.ParseErrorFields(body).Get(wire.Routine) != "SyncRepWaitForLSN" {
		return
	}
	s.shared.Reporter.Log.Error("closing a connection whose commit may not have reached the standby", telemetry.Who(s.tracker.Client)...)
	s.phase = ended
}
