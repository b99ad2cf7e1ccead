package monitor

import (
	"math"
	"time"
)

// The monitor's budget. Looks take a hundredth of its time, and each cycle that it finds earns it more.
const (
	timeShare    = 100
	mostCredit   = 100 * time.Millisecond
	creditACycle = 20 * time.Millisecond
	// Looks that a timeout calls for are taken without credit, for up to a tenth of the time.
	urgentShare = 10
	// They may overrun that by this much, so that one look which a busy machine has held up does not put off the next.
	allowedOverrun = 500 * time.Millisecond
)

const (
	// The monitor wakes at most once a tick. For hotFor after a cycle, it is the shorter.
	calmTick = 10 * time.Millisecond
	hotTick  = time.Millisecond
	hotFor   = time.Second
	// slowest bounds the time between two looks at a statement, as does a quarter of deadlock_timeout.
	slowest = 250 * time.Millisecond
	never   = time.Duration(math.MaxInt64)
)

// A schedule decides when the next look may be. It does no I/O.
type schedule struct {
	credit     time.Duration
	lookedAt   time.Duration // when the last look ended
	cost       time.Duration // of the last look
	overrun    time.Duration // what looks have lately taken beyond urgentShare
	hotUntil   time.Duration
	lastClosed Microseconds // of the cycles that have earned credit
}

func (s *schedule) isHot(now time.Duration) bool { return now < s.hotUntil }

func (s *schedule) tick(now time.Duration) time.Duration {
	if s.isHot(now) {
		return hotTick
	}
	return calmTick
}

// affordable returns the earliest time for a look, on behalf of a connection with some patience.
func (s *schedule) affordable(patience time.Duration) time.Duration {
	if s.credit >= 0 {
		return s.lookedAt
	}
	pause := min(-s.credit*timeShare, patience)
	if s.overrun > allowedOverrun {
		pause = max(pause, s.cost*(urgentShare-1))
	}
	return s.lookedAt + pause
}

func (s *schedule) spend(began, ended time.Duration) {
	s.cost = ended - began
	s.credit = min(mostCredit, s.credit+(ended-s.lookedAt)/timeShare) - s.cost
	s.credit = max(s.credit, -slowest/timeShare) // looks that were urgent leave no lasting debt
	s.overrun += s.cost - (ended-s.lookedAt)/urgentShare
	s.overrun = min(max(s.overrun, 0), 2*allowedOverrun)
	s.lookedAt = ended
}

// found rewards a cycle that is new. One that nobody can break must not keep the monitor busy.
func (s *schedule) found(cycle Cycle) {
	if closed := cycle.Closed(); closed > s.lastClosed {
		s.lastClosed = closed
		s.credit = min(mostCredit, s.credit+creditACycle)
		s.hotUntil = s.lookedAt + hotFor
	}
}
