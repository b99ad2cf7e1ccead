package monitor

import (
	"math"
	"time"
)

// The monitor's budget is of the server's time; time on the network is free. Credit comes in at a steady rate,
// each poll spends what it cost the server, and each new cycle adds some, since more are then likely to follow.
const (
	timeShare    = 100 // looks take one part in so many
	mostCredit   = 100 * time.Millisecond
	creditACycle = 20 * time.Millisecond
	// reserve is kept for the first look at a statement that may close a cycle, which is the poll that most often finds one.
	// So neither a long query, looked at again and again, nor slow commits make guard slow.
	reserve = mostCredit / 2
	// Polls that a timeout calls for are taken without credit, for up to a tenth of the time.
	urgentShare = 10
	// They may overrun that by this much, so that one poll which a busy machine has held up does not put off the next.
	allowedOverrun = 500 * time.Millisecond
)

const (
	// The monitor wakes at most once a tick, so that busy connections share the cost. With many, the tick is the longer.
	shortestTick = time.Millisecond
	longestTick  = 10 * time.Millisecond
	// For hotFor after it has found a cycle, the monitor is hot: it looks sooner and more often.
	hotFor = time.Second
	// slowest bounds the time between two looks at a statement, as does a quarter of deadlock_timeout.
	slowest = 250 * time.Millisecond
	never   = time.Duration(math.MaxInt64)
)

// A schedule decides when the next poll may be. It does no I/O.
type schedule struct {
	credit     time.Duration
	polledAt   time.Duration // when the last poll ended
	cost       time.Duration // of the last poll
	overrun    time.Duration // what looks have lately taken beyond urgentShare
	hotUntil   time.Duration
	lastClosed Microseconds // of the cycles that have earned credit
}

func (s *schedule) isHot(now time.Duration) bool { return now < s.hotUntil }

// tick is how long nothing may wake the monitor, when so many statements are unanswered.
func (s *schedule) tick(now time.Duration, unanswered int) time.Duration {
	if s.isHot(now) {
		return shortestTick
	}
	return min(max(shortestTick, shortestTick*time.Duration(unanswered)/3), longestTick)
}

// affordable returns the earliest time for a poll that leaves some credit unspent, on behalf of a connection with some patience.
func (s *schedule) affordable(unspent, maxPause time.Duration) time.Duration {
	if s.credit >= unspent {
		return s.polledAt
	}
	pause := min((unspent-s.credit)*timeShare, maxPause)
	if s.overrun > allowedOverrun {
		pause = max(pause, s.cost*(urgentShare-1))
	}
	return s.polledAt + pause
}

// spend records a poll that has cost the server some time.
func (s *schedule) spend(cost, ended time.Duration) {
	s.cost = cost
	s.credit = min(mostCredit, s.credit+(ended-s.polledAt)/timeShare) - s.cost
	s.credit = max(s.credit, -slowest/timeShare) // looks that were urgent leave no lasting debt
	s.overrun += s.cost - (ended-s.polledAt)/urgentShare
	s.overrun = min(max(s.overrun, 0), 2*allowedOverrun)
	s.polledAt = ended
}

// found rewards a cycle that is new. One that nobody can break must not keep the monitor busy.
func (s *schedule) found(cycle Cycle) {
	if closed := cycle.Closed(); closed > s.lastClosed {
		s.lastClosed = closed
		s.credit = min(mostCredit, s.credit+creditACycle)
		s.hotUntil = s.polledAt + hotFor
	}
}
