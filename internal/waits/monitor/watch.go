package monitor

import (
	"sync/atomic"
	"time"
)

const (
	// soonest is how long a guarded statement's reply is overdue before the first poll, and the least time between two
	// polls. A statement is guarded if the proxy is to break its deadlocks, as in modes guard and enforce.
	soonest = time.Millisecond
	// GuardedPause is the longest time between two polls while a guarded statement is unanswered, if the budget in
	// schedule.go allows. Polls must go on because a cycle's victim has usually been waiting for some time when the cycle
	// closes, and the statement that closes it may come through another replica.
	GuardedPause = 50 * time.Millisecond
	// pollsPerTimeout is how many polls fit into a timeout. At least one must come before the timeout fires, since after
	// that the server no longer knows who was blocking the statement.
	pollsPerTimeout = 4
)

// A Watch is what a monitor knows of one connection. The connection sets it without taking any lock.
type Watch struct {
	since    atomic.Int64 // on the clock of event.Now; 0 if the server owes nothing
	timeout  atomic.Int64
	guarded  atomic.Bool
	mayClose atomic.Bool
	seen     atomic.Pointer[Poll]
	monitor  atomic.Pointer[Monitor]

	// Only the monitor uses these.
	pid      uint32
	polledAt time.Duration
}

// Configure says whether the connection's deadlocks are to be found at once, and the timeout that may end its waits; 0 for
// none.
func (w *Watch) Configure(guarded bool, timeout time.Duration) {
	if w.guarded.Load() != guarded || w.timeout.Load() != int64(timeout) {
		w.guarded.Store(guarded)
		w.timeout.Store(int64(timeout))
	}
}

// Since returns the time since which the connection has been waiting for a reply with nothing from the server, or 0 if it is
// not.
func (w *Watch) Since() time.Duration { return time.Duration(w.since.Load()) }

// Unanswered notes that the connection is waiting for a reply from now on. A statement that may close a cycle gets its first
// poll sooner than others, and may spend the budget's reserve.
func (w *Watch) Unanswered(now time.Duration, mayCloseCycle bool) {
	w.mayClose.Store(mayCloseCycle)
	w.since.Store(int64(now))
	if m := w.monitor.Load(); m != nil {
		m.wakeBy(now + w.firstPoll(m.pace(now)))
	}
}

// RoundTrip is the monitor's estimate of the round trip to the server, or 0 if there is none.
func (w *Watch) RoundTrip() time.Duration {
	if m := w.monitor.Load(); m != nil {
		return m.RoundTrip()
	}
	return 0
}

// Answered notes that the connection is not waiting for any reply.
func (w *Watch) Answered() { w.since.Store(0) }

// TakeSeen returns the last poll in which the connection was waiting, or nil, and forgets it.
func (w *Watch) TakeSeen() *Poll {
	if w.seen.Load() == nil {
		return nil
	}
	return w.seen.Swap(nil)
}

// maxPause is the longest time between two polls that suits the connection.
func (w *Watch) maxPause(longest time.Duration) time.Duration {
	if timeout := time.Duration(w.timeout.Load()); timeout > 0 {
		return min(longest, max(soonest, timeout/pollsPerTimeout))
	}
	return longest
}

// A pace is what the times of polls depend on, besides the statement.
type pace struct {
	longest   time.Duration // pause between two polls
	roundTrip time.Duration // to the server
	hot       bool
}

// firstPoll is how long a statement may be unanswered before the first poll. A guarded statement that may close a cycle is
// normally given a round trip, since no reply can come sooner. While the monitor is hot (it has just found a cycle), the
// poll is sent right behind the statement instead.
func (w *Watch) firstPoll(p pace) time.Duration {
	switch {
	case !w.guarded.Load():
		return w.maxPause(p.longest)
	case p.hot:
		return soonest
	case !w.mayClose.Load():
		return GuardedPause
	}
	return soonest + p.roundTrip
}

// due returns the time of the next poll for a statement that has been unanswered since the given time. The pause is half the
// statement's age at the last poll, or an eighth while the monitor is hot, within the bounds above.
func (w *Watch) due(since time.Duration, p pace) time.Duration {
	pause := (w.polledAt - since) / 2
	if p.hot {
		pause /= 4
	}
	if w.guarded.Load() {
		pause = min(pause, GuardedPause)
	}
	return max(since, w.polledAt) + min(max(w.firstPoll(p), pause), w.maxPause(p.longest))
}
