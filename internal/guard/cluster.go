// Package guard acts on the lock waits of one PostgreSQL server. It matches the waits that package monitor sees in pg_locks
// to the connections of this replica, meaning this process of the proxy. It breaks deadlocks (cycles.go, victim.go), cancels
// DDL that keeps other queries queued (timeout.go), logs long waits (waits.go), and gathers what package explain needs to
// explain a deadlock (explain.go).
//
// A member is a session that comes through this replica. A stranger is any other: another replica's client, or one that
// bypasses the proxy.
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
	"pglockorder/internal/audit/store"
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
	// AskPeers asks the other replicas for their snapshots of the given process IDs.
	AskPeers func(context.Context, *config.Config, []uint32) map[uint32]*explain.Snapshot
	// NoteIncident keeps a pile-up, as it stands.
	NoteIncident func(*store.Incident)
	// Order returns the lock order that the audit has worked out so far.
	Order func() explain.TableOrder
	// Catalog returns a database's catalog, or nil if no client uses the database.
	Catalog func(database string) *catalog.Catalog
}

// A Member is a connection of this replica.
type Member struct {
	*session.Session
	Client event.Client // as it logged in
	// SendCancel sends a cancel request, and returns when the server has acted on it.
	SendCancel func(context.Context)
}

// A Cluster is one PostgreSQL server, with its monitor and this replica's connections to it.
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
	pileUps  []*pileUp
	reported map[uint32]time.Duration // by PID: when the statement whose wait has been logged was sent
}

// New returns a cluster whose monitor starts when Run is called. The function use lends the proxy's own connection to the
// server.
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

// Join registers a connection, replacing any earlier one with the same process ID.
func (c *Cluster) Join(m *Member) {
	c.Monitor.Add(m.Client.PID, m.Watch())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members[m.Client.PID] = m
}

// Leave undoes Join. The member stays listed a little longer, since a deadlock's survivor may disconnect before the victim's
// error is read, and its snapshot is needed to explain that.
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

// Snapshot copies the ledgers of the connection with a process ID. It returns nil for a process that is not this replica's.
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
