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
	// describeAfter is how long a wait lasts before a poll also reads pg_stat_activity to describe its blockers. A statement
	// with a short timeout has them described sooner.
	describeAfter = 100 * time.Millisecond
	// After a failed poll the monitor backs off, from firstPause up to longestPause.
	firstPause   = 100 * time.Millisecond
	longestPause = time.Minute
)

var errPanicked = errors.New("a bug stopped the poll")

// Hooks are the callbacks through which a Monitor reaches the server and reports to its owner.
type Hooks struct {
	// Use lends the connection to the server.
	Use func(context.Context, func(context.Context, *pool.Conn) error) error
	// Act is called with each poll, on the monitor's goroutine. It returns the cycles that it has found.
	Act func(context.Context, *pool.Conn, *Poll) ([]Cycle, error)
	// Report is called after each attempt at a poll.
	Report    func(error)
	Container panics.Container
}

// A Monitor polls pg_locks on one server while statements sent through this proxy are unanswered.
type Monitor struct {
	Hooks
	wake      chan struct{}
	retry     chan struct{}
	sleepsTo  atomic.Int64 // when the sleep ends; a statement due a poll before then must wake the monitor
	pause     atomic.Int64 // see longestPause
	roundTrip atomic.Int64
	hotUntil  atomic.Int64 // a copy of the schedule's, for the connections
	inOutage  atomic.Bool

	mu      sync.Mutex
	watches map[*Watch]bool

	schedule schedule
	size     int           // the number of rows in pg_locks at the last poll
	pollBy   time.Duration // see PollWithin
}

// New returns a monitor. It does nothing until Run is called.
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

// noteRoundTrip updates the estimate of the round trip. A shorter measurement replaces it at once. A longer one moves it
// only a sixteenth of the way, since load on the machine can only make a measurement too long.
func (m *Monitor) noteRoundTrip(measured time.Duration) {
	if known := m.RoundTrip(); known != 0 && measured > known {
		measured = known + (measured-known)/16
	}
	m.roundTrip.Store(int64(max(measured, 1)))
}

// PollWithin asks for a poll within d, even if no statement is due one. Only the monitor's goroutine may call it.
func (m *Monitor) PollWithin(d time.Duration) { m.pollBy = min(m.pollBy, event.Now()+d) }

func (m *Monitor) wakeBy(due time.Duration) {
	if int64(due) < m.sleepsTo.Load() {
		m.sleepsTo.Store(0)
		signal(m.wake)
	}
}

// Run polls until ctx ends. It takes a first poll even if nothing waits, to learn deadlock_timeout and whether polling works
// at all. That poll is delayed a moment, so that its login does not compete with the catalog reader's, which the first
// client is waiting for.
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
		// Retry even if nothing waits, so that Report hears when polling works again.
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

// awaitDue sleeps until a poll is due, and returns the connections that have an unanswered statement.
func (m *Monitor) awaitDue(ctx context.Context) []*Watch {
	for ctx.Err() == nil {
		// Set sleepsTo before the scan, so that a statement which the scan misses still wakes the monitor.
		m.sleepsTo.Store(int64(never))
		now := event.Now()
		unanswered, due := m.scan(now)
		if due <= now {
			m.sleepsTo.Store(0)
			return unanswered
		}
		// Sleep one tick without listening for wake-ups, so that all busy connections together wake the monitor at most once
		// a tick.
		tick := m.schedule.tick(now, len(unanswered))
		m.sleepsTo.CompareAndSwap(int64(never), int64(due))
		sleep(ctx, tick, nil)
		if due > now+tick {
			sleep(ctx, due-now-tick, m.wake)
		}
	}
	return nil
}

// scan lists the connections that are unanswered, and says when the next poll is due.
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

// read polls pg_locks, and returns the server time that this has cost. If pg_locks is large it first asks pg_blocking_pids,
// and returns a nil poll if that shows neither a cycle nor a long wait.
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

// hasLasted reports whether a statement has been unanswered for so long that it may time out, or be logged as a long wait,
// within a few more polls.
func (m *Monitor) hasLasted(w *Watch) bool {
	since := w.Since()
	return since != 0 && w.polledAt-since >= w.maxPause(m.longestPause())/2
}
