package session

import (
	"sync/atomic"
	"time"
)

// cancelRequests follows the client's cancel requests, which arrive on other connections.
//
// The server ignores one for a statement that the session still holds, so the session fails that statement itself.
// And it would apply one that is late to the next statement, so nothing new is sent while one is on its way.
type cancelRequests struct {
	begun        atomic.Uint32
	inFlight     atomic.Int32 // the proxy's own too
	interruption atomic.Pointer[Interruption]

	interruptedAt time.Duration // when the proxy last began a cancel of its own
	noticed       uint32        // of those begun
	pending       bool          // one is meant for the message that the session holds, or for its migration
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

// noticeCancel looks for cancel requests since it last did, during all of which time a message was held, or none.
func (s *Session) noticeCancel(heldMessage bool) {
	begun := s.cancel.begun.Load()
	if begun != s.cancel.noticed {
		s.cancel.noticed = begun
		s.cancel.pending = s.cancel.pending || heldMessage || s.migration != nil
	}
}

// awaitCancel holds the next message until a cancel request has landed, and then until the replies show whether it hit something earlier.
func (s *Session) awaitCancel() wait {
	switch {
	case s.cancel.inFlight.Load() > 0:
		return forCancel
	case s.cancel.pending:
		return s.awaitReplies()
	}
	return notWaiting
}
