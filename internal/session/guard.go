package session

import (
	"pglockorder/config"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/statement"
)

// guard is a session's part in finding cycles as they close.
type guard struct {
	busy int // statements in flight that may take locks or fail
}

// publishWait tells other sessions of a request that is bound to wait for any holder of its row, and reports whether it may close a cycle.
func (s *Session) publishWait(bound *statement.Bound, r *request) (suspect bool) {
	if len(bound.Unlocks) > 0 {
		s.retractWait()
		return false
	}
	in := s.tracker.Sending()
	running := s.tracker.Running()
	holdsLocks := s.tracker.SessionLocks().Len() > 0 || running != nil && running.Len() > 0
	if s.guard.busy > 0 || in.ID != s.tracker.Serving().ID || in.Unjudged || !holdsLocks || len(bound.Requests) == 0 {
		return false
	}
	// With a fixed snapshot, the row may be one that the statement cannot see.
	first := &bound.Requests[0]
	if !deadlock.SurelyWaits(first) || in.FixedSnapshot && !first.Table.IsAdvisory() {
		return false
	}
	r.published = true
	return s.shared.Parties.Publish(&s.party, first) && s.behaviour.Mode != config.Shadow
}

func (s *Session) retractWait() { s.shared.Parties.Retract(&s.party) }

// reviewWait withdraws the wait of a transaction whose end has been sent: its locks may be gone before its replies are read.
func (s *Session) reviewWait() {
	if s.guard.busy > 0 && s.tracker.Sending().ID != s.tracker.Serving().ID && !s.party.WaitsForSessionLock() {
		s.retractWait()
	}
}

func (s *Session) answered(r *request) {
	if r.busy {
		s.guard.busy--
	}
	if r.published {
		s.retractWait()
	}
}

func (s *Session) breakCycle(r *request) dialogue.Refusal {
	var found *event.Deadlock
	s.unlocked(func() { found = s.shared.Parties.Break(&s.party) })
	if found == nil {
		return ""
	}
	return r.reject(&rejection{deadlock: found})
}
