package session

import (
	"time"

	"pglockorder/config"
	"pglockorder/internal/waits/monitor"
)

// Watch returns what the lock monitor knows of the session.
func (s *Session) Watch() *monitor.Watch { return &s.watch }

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
		s.watch.Unanswered(now, s.tracker.MayCloseCycle())
	}
	s.heard = false
}

// soonerOf returns the shorter of two timeouts, where 0 means no timeout.
func soonerOf(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}
