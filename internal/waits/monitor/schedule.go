package monitor

import (
	"math"
	"time"
)

// Polling is limited by a budget of server time; time on the network is not counted. Credit accrues at a steady rate, and
// each poll spends the time that it cost the server. Each new cycle adds credit, since more are then likely to follow.
const (
	timeShare    = 100 // polls take about 1/timeShare of elapsed time
	mostCredit   = 100 * time.Millisecond
	creditACycle = 20 * time.Millisecond
	// reserve is credit that is kept for the first poll of a statement that may close a cycle, the poll that most often
	// finds one. So repeated polls for a long query or for slow commits cannot use up the budget and delay the breaking of a
	// deadlock.
	reserve = mostCredit / 2
	// Polls that must come before a timeout fires are taken even without credit, for up to 1/urgentShare of elapsed time.
	urgentShare = 10
	// Those polls may exceed their share by allowedOverrun, so that one poll slowed by a busy machine does not delay the
	// next.
	allowedOverrun = 500 * time.Millisecond
)

const (
	// The monitor wakes at most once a tick, so that busy connections share the cost. The tick grows from shortestTick to
	// longestTick with the number of unanswered statements.
	shortestTick = time.Millisecond
	longestTick  = 10 * time.Millisecond
	// For hotFor after it has found a cycle, the monitor is hot: it polls sooner and more often.
	hotFor = time.Second
	// slowest bounds the time between two polls while a statement is unanswered, as does a quarter of deadlock_timeout.
	slowest = 250 * time.Millisecond
	never   = time.Duration(math.MaxInt64)
)

// A schedule decides when the next poll may be. It does no I/O.
type schedule struct {
	credit     time.Duration
	polledAt   time.Duration // when the last poll ended
	cost       time.Duration // of the last poll
	overrun    time.Duration // the time that recent polls have taken beyond urgentShare
	hotUntil   time.Duration
	lastClosed Microseconds // when the latest cycle that earned credit closed
}

func (s *schedule) isHot(now time.Duration) bool { return now < s.hotUntil }

// tick is how long nothing may wake the monitor, when so many statements are unanswered.
func (s *schedule) tick(now time.Duration, unanswered int) time.Duration {
	if s.isHot(now) {
		return shortestTick
	}
	return min(max(shortestTick, shortestTick*time.Duration(unanswered)/3), longestTick)
}

// affordable returns the earliest time at which the budget allows a poll: when the credit has grown to unspent, or maxPause
// after the last poll if that is sooner. It is later than that if urgent polls have overrun their share.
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
	s.credit = max(s.credit, -slowest/timeShare) // urgent polls leave no lasting debt
	s.overrun += s.cost - (ended-s.polledAt)/urgentShare
	s.overrun = min(max(s.overrun, 0), 2*allowedOverrun)
	s.polledAt = ended
}

// found adds credit and makes the monitor hot, if the cycle is new. A cycle that was seen before earns nothing, so that one
// which nobody can break does not keep the monitor busy.
func (s *schedule) found(cycle Cycle) {
	if closed := cycle.Closed(); closed > s.lastClosed {
		s.lastClosed = closed
		s.credit = min(mostCredit, s.credit+creditACycle)
		s.hotUntil = s.polledAt + hotFor
	}
}
