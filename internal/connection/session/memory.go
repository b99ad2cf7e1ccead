package session

import "pglockorder/internal/limit/budget"

// overBudget is the reason given for a statement that there was no memory to follow.
const overBudget = "the memory budget is used up"

// Estimates, in bytes.
const (
	perRequest  = 600 // per request in flight, including the transaction that it may start
	perPrepared = 160 // apart from its source, which is shared
	perPortal   = 200
)

// memory is a session's share of the budget.
type memory struct {
	account budget.Account
	// reserved is the memory set aside for a large message that is still arriving, so that the budget cannot run out half
	// way.
	reserved int
	// inTransit is the size of the large messages that the server has not answered, and so may not have read.
	inTransit int
	huge      bool // the running transaction's ledger is too large to handle on the event loop
}

// footprint estimates the memory that the session holds for messages and statements.
func (s *Session) footprint() int {
	messages := max(s.memory.reserved, s.fromClient.Buffered()) + s.memory.inTransit + s.fromServer.Buffered() + perRequest*s.queue.Len()
	statements := perPrepared*len(s.prepared.named) + s.prepared.unnamed.size()
	portals := perPortal*len(s.portals.named) + s.portals.bytes + cap(s.portals.unnamed.values)
	return messages + statements + portals + s.tracker.Size()
}

func (s *Session) countMemory() {
	const hugeLedger = 4 << 20
	s.memory.account.Set(s.footprint())
	s.memory.huge = s.tracker.Running() != nil && s.tracker.Running().Size() > hugeLedger
}

// affords reports whether the session may hold so many more bytes.
func (s *Session) affords(bytes int) bool {
	return bytes <= largeMessage && s.shared.Budget.IsAmple() || s.memory.account.Affords(s.footprint()+bytes)
}

// mayGather reports whether the client's next message may be held until it is whole, and reserves the memory for that.
func (s *Session) mayGather(size int) bool {
	if size <= largeMessage || s.memory.reserved == size {
		return true
	}
	if size > maxMessage || !s.affords(size) {
		return false
	}
	s.memory.reserved = size
	s.memory.account.Set(s.footprint())
	return true
}

// passed notes that the client's next message has been dealt with.
func (m *memory) passed() {
	m.inTransit += m.reserved
	m.reserved = 0
}
