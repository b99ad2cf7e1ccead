package session

import (
	"time"

	"pglockorder/config"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/message"
	"pglockorder/internal/monitor"
	"pglockorder/wire"
)

// Standing is what decides whether the statement that a session has in flight may be cancelled.
type Standing struct {
	Guarded bool
	// MayCatch is set if it may be running a body with an exception handler. WHEN OTHERS catches a deadlock, and not a cancel.
	MayCatch bool
	// BodySetsTimeout is set if it may be under a lock_timeout that a body has set, and LockTimeout does not show.
	BodySetsTimeout bool
	// Pipelined is set if another statement, or a commit, follows it without the client's doing anything more.
	Pipelined bool

	LockTimeout time.Duration // the server's; 0 if there is none
	DDLTimeout  time.Duration // how long it may wait for a lock that blocks traffic; 0 if ddl.lock_timeout does not apply
	Unbounded   bool          // it is a migration that changes lock_timeout itself
}

// An Interruption is the reason for which the proxy cancels a statement.
type Interruption struct {
	Cycle *deadlock.Cycle // nil for a lock timeout
	Look  *monitor.Look   // at which it was decided

	clientsCancels uint32 // begun before it
}

// Watch returns what the lock monitor knows of the session.
func (s *Session) Watch() *monitor.Watch { return &s.watch }

// Standing may be called from any goroutine.
func (s *Session) Standing() Standing {
	s.party.Lock()
	defer s.party.Unlock()
	if s.phase != following {
		return Standing{}
	}
	standing := Standing{
		Guarded:         s.behaviour.Mode != config.Shadow,
		MayCatch:        s.tracker.MayCatch(),
		BodySetsTimeout: s.tracker.BodySetsTimeout(),
		Pipelined:       s.tracker.HasMoreInFlight(),
		LockTimeout:     s.tracker.LockTimeout(),
		DDLTimeout:      s.behaviour.DDL.LockTimeout,
	}
	if m := s.migration; m != nil && m.LockWait > 0 {
		standing.LockTimeout = m.LockWait
		standing.Unbounded = m.Unbounded
		if standing.DDLTimeout > 0 {
			standing.DDLTimeout = max(standing.DDLTimeout, m.LockWait)
		}
	}
	return standing
}

// BeginInterruption notes that the proxy is about to cancel the statement in flight. Until EndInterruption,
// the session sends the server nothing new. Any goroutine may call them.
func (s *Session) BeginInterruption(why *Interruption) {
	s.cancel.inFlight.Add(1)
	why.clientsCancels = s.cancel.begun.Load()
	s.cancel.interruption.Store(why)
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
func (s *Session) interruptionOf(failure *wire.Report) *Interruption {
	why := s.cancel.interruption.Load()
	if why == nil || message.CodeOf(failure) != message.QueryCancelled || why.clientsCancels != s.cancel.begun.Load() {
		return nil
	}
	return why
}

// updateWatch tells the monitor whether the server owes a reply, and since when it has been silent.
func (s *Session) updateWatch(now time.Duration) {
	watched := s.watch.Since() != 0
	switch {
	case s.phase != following || s.queue.Len() == 0:
		if watched {
			s.watch.Answered()
		}
	case !watched || s.heard:
		timeout := soonerOf(s.tracker.LockTimeout(), s.behaviour.DDL.LockTimeout)
		if s.migration != nil {
			timeout = soonerOf(timeout, s.migration.LockWait)
		}
		s.watch.Configure(s.behaviour.Mode != config.Shadow, timeout)
		s.watch.Unanswered(now)
	}
	s.heard = false
}

// soonerOf compares two timeouts, of which 0 is none.
func soonerOf(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}

// parsing implements Party.Parsing.
func (s *Session) parsing() []byte {
	if s.queue.Len() == 0 || s.prepared.latest == nil {
		return nil
	}
	if kind := s.queue.Head().Kind; kind != wire.Parse && kind != wire.Bind {
		return nil
	}
	return s.prepared.latest.text
}
