package monitor

import (
	"sync/atomic"
	"time"
)

const (
	// soonest is how long a guarded statement is overdue before the first poll, and the least time between two.
	soonest = time.Millisecond
	// GuardedPause is the longest time between two looks at a guarded statement, while the budget allows.
	// A cycle's victim has usually been waiting for some time, and another replica's client may be the one that closes the cycle.
	GuardedPause = 50 * time.Millisecond
	// pollsPerTimeout makes sure of a poll before a timeout fires, after which the server no longer knows who was in the way.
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

// Configure says whether the connection's deadlocks are to be found at once, and after what time its waits may be ended; 0 for never.
func (w *Watch) Configure(guarded bool, timeout time.Duration) {
	if w.guarded.Load() != guarded || w.timeout.Load() != int64(timeout) {
		w.guarded.Store(guarded)
		w.timeout.Store(int64(timeout))
	}
}

// Since returns the time from which the server has owed a reply and sent nothing, or 0.
func (w *Watch) Since() time.Duration { return time.Duration(w.since.Load()) }

// Unanswered notes that the server owes a reply from now on. A statement that may close a cycle is looked at
// sooner than others, and even when the budget is short.
func (w *Watch) Unanswered(now time.Duration, mayCloseCycle bool) {
	w.mayClose.Store(mayCloseCycle)
	w.since.Store(int64(now))
	if m := w.monitor.Load(); m != nil {
		m.wakeBy(now + w.firstPoll(m.pace(now)))
	}
}

// RoundTrip is the monitor's, or 0 if that is not known.
func (w *Watch) RoundTrip() time.Duration {
	if m := w.monitor.Load(); m != nil {
		return m.RoundTrip()
	}
	return 0
}

// Answered notes that the server owes nothing.
func (w *Watch) Answered() { w.since.Store(0) }

// TakeSeen returns the last look in which the connection was waiting, or nil, and forgets it.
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

// firstPoll is how long a statement may be unanswered before it is looked at. No answer is overdue before a round trip
// has passed. But while cycles are being found it pays not to wait for that: the poll follows the statement down the wire.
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

// due says when a statement that has been unanswered since some time should next be looked at.
// The pauses grow with its age, by half each time, or by an eighth while the monitor is hot.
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
