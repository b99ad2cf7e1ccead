// Package guard is the proxy's view of one PostgreSQL server. It joins what the lock monitor sees there to this
// replica's connections, and acts on that: it breaks cycles (cycles.go, victim.go), ends DDL that queues traffic (timeout.go),
// reports long waits (waits.go), and gathers what explains a deadlock (explain.go).
package guard

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"pglockorder/config"
	"pglockorder/internal/connection/session"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
)

// Setup is what all the clusters of a proxy share.
type Setup struct {
	Config    func() *config.Config
	Reporter  *telemetry.Reporter
	Container panics.Container
	// AskPeers returns what other replicas know of some processes.
	AskPeers func(context.Context, *config.Config, []uint32) map[uint32]*explain.Snapshot
	// Order returns the audit's present order.
	Order func() explain.TableOrder
	// Catalog returns that of a database, or nil if no client uses it.
	Catalog func(database string) *catalog.Catalog
}

// A Member is a connection of this replica.
type Member struct {
	*session.Session
	Client event.Client // as it logged in
	// SendCancel sends a cancel request, and returns when the server has acted on it.
	SendCancel func(context.Context)
}

// A Cluster is one server.
type Cluster struct {
	Setup
	Address string
	Monitor *monitor.Monitor

	use     func(context.Context, func(context.Context, *pool.Conn) error) error
	failing atomic.Bool

	mu      sync.Mutex
	members map[uint32]*Member

	// Only the monitor's goroutine uses these.
	cancels  cancels
	reported map[uint32]time.Duration // when each statement whose wait has been logged was sent
}

// New returns a cluster whose monitor is yet to be run. Use lends the proxy's own connection to it.
func New(setup Setup, address string, use func(context.Context, func(context.Context, *pool.Conn) error) error) *Cluster {
	c := &Cluster{
		Setup:    setup,
		Address:  address,
		use:      use,
		members:  map[uint32]*Member{},
		reported: map[uint32]time.Duration{},
		cancels:  cancels{ending: map[uint32]monitor.Microseconds{}, deniedTill: map[string]time.Time{}},
	}
	c.Monitor = monitor.New(monitor.Hooks{Use: use, Act: c.act, Report: c.report, Container: setup.Container})
	return c
}

// Run watches the server until ctx ends.
func (c *Cluster) Run(ctx context.Context) {
	c.Monitor.Run(ctx)
	c.cancels.requests.Wait()
}

// Join lists a connection, in place of any that had its process id before.
func (c *Cluster) Join(m *Member) {
	c.Monitor.Add(m.Client.PID, m.Watch())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members[m.Client.PID] = m
}

// Leave undoes Join a little later, since a deadlock's survivor may leave before the victim's error is read.
func (c *Cluster) Leave(m *Member) {
	c.Monitor.Remove(m.Watch())
	time.AfterFunc(track.KeepFinished, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.members[m.Client.PID] == m {
			delete(c.members, m.Client.PID)
		}
	})
}

// Member returns the connection with a process id, or nil.
func (c *Cluster) Member(pid uint32) *Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.members[pid]
}

// Members returns all the connections.
func (c *Cluster) Members() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.members))
}

// Snapshot returns nil for a process that is not this replica's.
func (c *Cluster) Snapshot(pid uint32) *explain.Snapshot {
	if m := c.Member(pid); m != nil {
		return m.Snapshot()
	}
	return nil
}

// IsFailing reports whether the monitor's last attempt at a poll failed.
func (c *Cluster) IsFailing() bool { return c.failing.Load() }

func (c *Cluster) report(err error) {
	wasFailing := c.failing.Swap(err != nil)
	switch {
	case err == nil && wasFailing:
		c.Reporter.Log.Info("watching locks again", zap.String("server", c.Address))
	case err != nil && !wasFailing:
		c.Reporter.Log.Warn("cannot watch locks", zap.String("server", c.Address), zap.Error(err))
	}
	if err == nil {
		c.Reporter.Polls.Inc()
	}
}

// act does what one poll calls for, the most urgent first.
func (c *Cluster) act(ctx context.Context, conn *pool.Conn, poll *monitor.Poll) (cycles []monitor.Cycle, err error) {
	c.forgetEnded(poll)
	for cycle := range poll.Cycles(c.isEnding) {
		cycles = append(cycles, cycle)
		err = errors.Join(err, c.breakCycle(ctx, conn, poll, cycle))
	}
	if poll.Backends != nil {
		err = errors.Join(err, c.endQueues(ctx, conn, poll))
		c.reportWaits(poll)
	}
	return cycles, errors.Join(err, c.releaseClaims(ctx, conn))
}
