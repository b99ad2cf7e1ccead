package monitor

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
)

const (
	// pollTimeout bounds one poll, with what is done about it.
	pollTimeout = 5 * time.Second
	// describeAfter is how long a wait lasts before its blockers are described, unless its timeout calls for that sooner.
	describeAfter = 100 * time.Millisecond
	// The pause after a failure starts at the first of these, and grows to the second.
	firstPause   = 100 * time.Millisecond
	longestPause = time.Minute
)

var errPanicked = errors.New("a bug stopped the look")

// Hooks is what a monitor works with.
type Hooks struct {
	// Use lends the connection to the server.
	Use func(context.Context, func(context.Context, *pool.Conn) error) error
	// Act is called with each poll, on the monitor's goroutine. It returns the cycles that it has found.
	Act func(context.Context, *pool.Conn, *Poll) ([]Cycle, error)
	// Report is called after each attempt at a poll.
	Report    func(error)
	Container panics.Container
}

// A Monitor looks at one server while statements of this proxy are unanswered.
type Monitor struct {
	Hooks
	wake      chan struct{}
	retry     chan struct{}
	sleepsTo  atomic.Int64 // a statement that is due before then must wake it
	pause     atomic.Int64 // see longestPause
	roundTrip atomic.Int64
	hotUntil  atomic.Int64 // a copy of the schedule's, for the connections
	inOutage  atomic.Bool

	mu      sync.Mutex
	watches map[*Watch]bool

	schedule schedule
	size     int           // of the lock table, when it was last read
	pollBy   time.Duration // see LookWithin
}

// New returns a monitor, for Run.
func New(setup Hooks) *Monitor {
	m := &Monitor{Hooks: setup, wake: make(chan struct{}, 1), retry: make(chan struct{}, 1), watches: map[*Watch]bool{}}
	m.pause.Store(int64(slowest))
	m.pollBy = never
	return m
}

// Add starts watching the connection of a backend.
func (m *Monitor) Add(pid uint32, w *Watch) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w.pid = pid
	w.monitor.Store(m)
	m.watches[w] = true
	if m.inOutage.Swap(false) {
		m.Retry() // a client has got in, so the server is up again
	}
}

// Remove undoes Add.
func (m *Monitor) Remove(w *Watch) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.watches, w)
}

// Retry ends the pause after a failure.
func (m *Monitor) Retry() { signal(m.retry) }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (m *Monitor) longestPause() time.Duration { return time.Duration(m.pause.Load()) }

func (m *Monitor) pace(now time.Duration) pace {
	return pace{longest: m.longestPause(), roundTrip: m.RoundTrip(), hot: int64(now) < m.hotUntil.Load()}
}

// RoundTrip is the time that a message takes to the server and back. It is 0 before the first poll.
func (m *Monitor) RoundTrip() time.Duration { return time.Duration(m.roundTrip.Load()) }

// noteRoundTrip believes a shorter time at once, and a longer one slowly, since a busy machine only ever adds to it.
func (m *Monitor) noteRoundTrip(measured time.Duration) {
	if known := m.RoundTrip(); known != 0 && measured > known {
		measured = known + (measured-known)/16
	}
	m.roundTrip.Store(int64(max(measured, 1)))
}

// PollWithin asks for a poll within some time, whether or not any statement is due one. Only the monitor's goroutine may call it.
func (m *Monitor) PollWithin(d time.Duration) { m.pollBy = min(m.pollBy, event.Now()+d) }

func (m *Monitor) wakeBy(due time.Duration) {
	if int64(due) < m.sleepsTo.Load() {
		m.sleepsTo.Store(0)
		signal(m.wake)
	}
}

// Run looks until ctx ends. It takes a first poll whether or not anything waits, which tells deadlock_timeout and whether the monitor
// can run at all. That comes a moment late, so that its login does not compete with the catalog's, which the first client is waiting for.
func (m *Monitor) Run(ctx context.Context) {
	pauses := &backoff.ExponentialBackOff{InitialInterval: firstPause, MaxInterval: longestPause, Multiplier: 2, RandomizationFactor: 0.2}
	m.PollWithin(GuardedPause)
	unanswered := m.awaitDue(ctx)
	for ctx.Err() == nil {
		err := errPanicked
		m.Container.Contain(panics.Monitor, func() { err = m.poll(ctx, unanswered) })
		if ctx.Err() != nil {
			return
		}
		if !errors.Is(err, pool.ErrBarred) {
			m.Report(err)
		}
		if err == nil || errors.Is(err, pool.ErrBarred) {
			pauses.Reset()
			unanswered = m.awaitDue(ctx)
			continue
		}
		// It tries again even if nothing waits, so that it is known when it can run again.
		m.inOutage.Store(pool.IsOutage(err))
		unanswered = nil
		m.size = 0
		sleep(ctx, pauses.NextBackOff(), m.retry)
	}
}

func sleep(ctx context.Context, length time.Duration, wake <-chan struct{}) {
	timer := time.NewTimer(length)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-wake:
	case <-ctx.Done():
	}
}

// awaitDue returns the connections that are unanswered, once one of them is due.
func (m *Monitor) awaitDue(ctx context.Context) []*Watch {
	for ctx.Err() == nil {
		// This comes before the scan, so that no statement can slip between the two.
		m.sleepsTo.Store(int64(never))
		now := event.Now()
		unanswered, due := m.scan(now)
		if due <= now {
			m.sleepsTo.Store(0)
			return unanswered
		}
		// Nothing wakes it during a tick, so that busy connections cost one wake-up a tick between them.
		tick := m.schedule.tick(now, len(unanswered))
		m.sleepsTo.CompareAndSwap(int64(never), int64(due))
		sleep(ctx, tick, nil)
		if due > now+tick {
			sleep(ctx, due-now-tick, m.wake)
		}
	}
	return nil
}

// scan lists the connections that are unanswered, and says when the first is due.
func (m *Monitor) scan(now time.Duration) (unanswered []*Watch, due time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pace(now)
	due = max(m.pollBy, m.schedule.affordable(0, p.longest))
	for w := range m.watches {
		since := w.Since()
		if since == 0 {
			continue
		}
		unanswered = append(unanswered, w)
		unspent := reserve
		if p.hot || w.polledAt < since && w.mayClose.Load() {
			unspent = 0
		}
		due = min(due, max(w.due(since, p), m.schedule.affordable(unspent, w.maxPause(p.longest))))
	}
	return unanswered, due
}

func (m *Monitor) poll(ctx context.Context, unanswered []*Watch) error {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	return m.Use(ctx, func(ctx context.Context, conn *pool.Conn) error {
		began := event.Now()
		for _, w := range unanswered {
			w.polledAt = began
		}
		poll, cost, err := m.read(ctx, conn, unanswered)
		m.schedule.spend(cost, event.Now())
		if poll == nil || err != nil {
			return err
		}
		for _, w := range unanswered {
			if poll.Waits[w.pid] != nil {
				w.seen.Store(poll)
			}
		}
		cycles, err := m.Act(ctx, conn, poll)
		for _, cycle := range cycles {
			m.schedule.found(cycle)
		}
		m.hotUntil.Store(int64(m.schedule.hotUntil))
		return err
	})
}

// read also says what it has cost the server. The poll is nil if a cheaper question shows that there is nothing to see.
func (m *Monitor) read(ctx context.Context, conn *pool.Conn, unanswered []*Watch) (poll *Poll, cost time.Duration, err error) {
	// perQuery is about what the server spends on a query outside the time that it can measure itself.
	const perQuery = 100 * time.Microsecond
	costSince := func(began time.Duration) time.Duration { return max(event.Now()-began-m.RoundTrip(), 0) + perQuery }

	if began := event.Now(); began < m.pollBy && isCheaperByProcess(m.size, len(unanswered)) {
		worth, err := m.isWorthReading(ctx, conn, unanswered)
		cost = costSince(began)
		if !worth {
			return nil, cost, err
		}
	}
	m.pollBy = never
	began := event.Now()
	poll, err = Read(ctx, conn)
	if err != nil {
		return nil, cost + costSince(began), err
	}
	cost += poll.took + perQuery
	m.noteRoundTrip(event.Now() - began - poll.took)
	m.size = poll.size
	m.pause.Store(int64(max(soonest, min(slowest, poll.DeadlockTimeout/pollsPerTimeout))))

	isLasting := func(w *Watch) bool {
		wait := poll.Waits[w.pid]
		return wait != nil && (poll.Waited(wait) >= describeAfter || w.timeout.Load() > 0 && m.hasLasted(w))
	}
	isGuarded := func(w *Watch) bool { return w.guarded.Load() }
	isUrgent := slices.ContainsFunc(unanswered, isGuarded) && poll.hasCycleSince(m.schedule.lastClosed)
	if slices.ContainsFunc(unanswered, isLasting) && !isUrgent {
		began = event.Now()
		err = poll.Describe(ctx, conn)
		cost += costSince(began)
	}
	return poll, cost, err
}

// hasLasted reports whether a statement may time out, or be reported, within a few more polls.
func (m *Monitor) hasLasted(w *Watch) bool {
	since := w.Since()
	return since != 0 && w.polledAt-since >= w.maxPause(m.longestPause())/2
}
