package session

import (
	"sync/atomic"
	"time"
)

// cancelRequests tracks the client's cancel requests, which arrive on other connections.
//
// The server ignores a cancel request for a statement that the session has not forwarded yet, so the session fails that
// statement itself. A cancel request that arrives late would cancel the next statement instead, so nothing new is sent to
// the server while one is on its way.
type cancelRequests struct {
	begun        atomic.Uint32
	inFlight     atomic.Int32 // cancel requests on their way to the server, including the proxy's own
	interruption atomic.Pointer[Interruption]

	interruptedAt time.Duration // when the proxy last began a cancel of its own
	noticed       uint32        // the value of begun when noticeCancel last ran
	pending       bool          // a cancel request applies to the message being held back, or to the running migration
}

// BeginCancel notes a cancel request on its way to the server. Any goroutine may call it, and must then call EndCancel.
func (s *Session) BeginCancel() {
	s.cancel.inFlight.Add(1)
	s.cancel.begun.Add(1)
}

// EndCancel notes that the server has acted on the request.
func (s *Session) EndCancel() {
	s.cancel.inFlight.Add(-1)
	s.wake()
}

// noticeCancel checks for cancel requests that have begun since its last call. heldMessage says whether the session was
// holding back a client message during that time, in which case the request applies to that message.
func (s *Session) noticeCancel(heldMessage bool) {
	begun := s.cancel.begun.Load()
	if begun != s.cancel.noticed {
		s.cancel.noticed = begun
		s.cancel.pending = s.cancel.pending || heldMessage || s.migration != nil
	}
}

// awaitCancel holds back the client's next message while a cancel request is on its way to the server. If that request may
// apply to the held message, it also waits for outstanding replies, which show whether an earlier statement was cancelled
// instead.
func (s *Session) awaitCancel() wait {
	switch {
	case s.cancel.inFlight.Load() > 0:
		return forCancel
	case s.cancel.pending:
		return s.awaitReplies()
	}
	return notWaiting
}
