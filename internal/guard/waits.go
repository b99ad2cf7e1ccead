package guard

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"pglockorder/internal/event"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
)

const (
	// longWait is the time after which a wait is logged.
	longWait = time.Second
	// maxRoots bounds the roots of one answer, and maxWaiters the waiters that are listed under each. All are counted.
	maxRoots   = 100
	maxWaiters = 200
)

// A scene describes the waiters and blockers of one poll, for logs, errors and the admin pages. It takes at most one
// snapshot of each session.
type scene struct {
	*Cluster
	poll      *monitor.Poll
	snapshots map[uint32]*explain.Snapshot
	finders   map[string]func(catalog.EntryKey) catalog.Definition
}

func (c *Cluster) newScene(poll *monitor.Poll) *scene {
	return &scene{Cluster: c, poll: poll, snapshots: map[uint32]*explain.Snapshot{}, finders: map[string]func(catalog.EntryKey) catalog.Definition{}}
}

func (s *scene) snapshot(pid uint32) *explain.Snapshot {
	d, copied := s.snapshots[pid]
	if !copied {
		d = s.Snapshot(pid)
		s.snapshots[pid] = d
	}
	return d
}

func (s *scene) client(pid uint32) event.Client {
	if d := s.snapshot(pid); d != nil {
		return d.Client
	}
	client := clientOf(s.poll.Backends[pid])
	client.PID = pid
	return client
}

func (s *scene) edge(w *monitor.Wait, holder *explain.Snapshot) explain.WaitEdge {
	database := s.client(w.PID).Database
	if s.finders[database] == nil {
		s.finders[database] = s.finder(database)
	}
	e := explain.EdgeOf(w)
	e.Resolve(s.finders[database], s.snapshot(w.PID), holder)
	return e
}

func (s *scene) waiter(w *monitor.Wait) event.Waiter {
	d := s.snapshot(w.PID)
	waiter := event.Waiter{Client: s.client(w.PID), Wants: s.edge(w, nil).Wants(d), Waited: s.poll.Waited(w).Seconds()}
	if d == nil {
		waiter.Wants.ShownStatement = s.queryOf(s.poll.Backends[w.PID])
	}
	if w.Type == monitor.OnRelation && waiter.Wants.Table != "" {
		// A statement that waits for its table has not got to its rows.
		waiter.Wants.Mode = w.Mode
		waiter.Wants.Key = nil
		waiter.Wants.Claim.Whole = false
	}
	return waiter
}

// blocker describes a session, or a prepared transaction, that blocks w.
func (s *scene) blocker(holder monitor.Holder, w *monitor.Wait) event.Blocker {
	if holder.PID == 0 {
		return event.Blocker{Client: event.Client{Database: s.client(w.PID).Database}, GID: holder.GID, State: "prepared"}
	}
	backend := s.poll.Backends[holder.PID]
	b := event.Blocker{Client: s.client(holder.PID), State: backend.State, TransactionAge: backend.Age, Queued: s.poll.Waits[holder.PID] != nil}
	b.Ahead = w.Type == monitor.OnTuple && b.Queued
	if strings.HasPrefix(b.State, "idle") {
		b.Idle = backend.InState
	}
	if backend.Autovacuum {
		b.Application = "autovacuum"
		b.Yields = !strings.Contains(backend.Query, "to prevent wraparound")
	}
	if backend.Replay {
		b.Application = "replay of the primary's WAL"
		b.Database = s.client(w.PID).Database
		b.State = "replaying"
		b.Replay = true
	}
	d := s.snapshot(holder.PID)
	if d == nil {
		b.Query = s.queryOf(backend).Text
		return b
	}
	if b.State == "" {
		// The server hides these from a role without pg_read_all_stats.
		b.State, b.TransactionAge = d.Activity()
		b.Idle = d.Idle()
	}
	if slices.Contains(w.Holders, holder) {
		b.Holds, b.Certain = s.edge(w, d).Holds(s.snapshot(w.PID), d)
	}
	return b
}

// isSameClient reports whether a blocker is idle and has the same client host and application as the waiter. One request of
// the application may then be waiting, on one connection, for a lock that it holds on another.
func (s *scene) isSameClient(b event.Blocker, waiter uint32) bool {
	blocking, waiting := s.Member(b.PID), s.Member(waiter)
	return blocking != nil && waiting != nil && strings.HasPrefix(b.State, "idle") &&
		blocking.ClientHost() == waiting.ClientHost() && b.Application == s.client(waiter).Application
}

func (s *scene) root(root monitor.RootHolder) event.RootBlocker {
	return event.RootBlocker{Blocker: s.blocker(root.Holder, root.Behind[0]), Waiting: len(root.Behind)}
}

// reportWaits logs, once, each statement of this replica that has waited for longWait, with its root blocker. A wait in a
// cycle has no root blocker, and is reported as a deadlock instead.
func (c *Cluster) reportWaits(poll *monitor.Poll) {
	c.Reporter.History.Waiting(len(poll.Waits))
	c.followPileUps(poll)
	maps.DeleteFunc(c.reported, func(pid uint32, since time.Duration) bool {
		m := c.Member(pid)
		return m == nil || m.Watch().Since() != since
	})
	isDue := func(w *monitor.Wait) bool {
		_, reported := c.reported[w.PID]
		return !reported && poll.Waited(w) >= longWait && c.Member(w.PID) != nil
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(poll.Waits)), isDue) {
		return
	}
	s := c.newScene(poll)
	for _, found := range poll.Roots() {
		describe := sync.OnceValue(func() event.RootBlocker { return s.root(found) })
		for _, w := range found.Behind {
			if m := c.Member(w.PID); m != nil && isDue(w) {
				c.reported[w.PID] = m.Watch().Since()
				root := describe()
				root.SameClient = s.isSameClient(root.Blocker, w.PID)
				c.Reporter.LockWait(s.waiter(w), root)
			}
		}
	}
}

// Blockers describes the sessions that blocked a process in a poll, followed by the root blockers of its chain of waits. The
// poll may be nil.
func (c *Cluster) Blockers(poll *monitor.Poll, pid uint32) []event.Blocker {
	if poll == nil || poll.Waits[pid] == nil {
		return nil
	}
	if poll.Backends == nil {
		poll = c.withStrangers(poll, pid)
	}
	s, w := c.newScene(poll), poll.Waits[pid]
	blockers := s.blockers(w)
	for _, root := range poll.Roots() {
		if slices.Contains(root.Behind, w) && !slices.Contains(w.Holders, root.Holder) {
			blockers = append(blockers, s.root(root).Blocker)
		}
	}
	for i := range blockers {
		blockers[i].SameClient = s.isSameClient(blockers[i], pid)
	}
	return blockers
}

// withStrangers returns a copy of a poll that has pg_stat_activity's rows for those blockers of a process that are not this
// replica's clients. The monitor skips that query while a wait is young, or a cycle is urgent.
func (c *Cluster) withStrangers(poll *monitor.Poll, pid uint32) *monitor.Poll {
	w := poll.Waits[pid]
	holders := slices.Clone(w.Blockers())
	for _, root := range poll.Roots() {
		if slices.Contains(root.Behind, w) {
			holders = append(holders, root.Holder)
		}
	}
	var strangers []uint32
	for _, holder := range holders {
		if holder.PID != 0 && c.Member(holder.PID) == nil {
			strangers = append(strangers, holder.PID)
		}
	}
	if len(strangers) == 0 {
		return poll
	}
	described := *poll // the poll is shared with other waiters
	described.Backends = c.describe(strangers, nil)
	return &described
}

func (s *scene) blockers(w *monitor.Wait) (blockers []event.Blocker) {
	for _, holder := range w.Blockers() {
		blockers = append(blockers, s.blocker(holder, w))
	}
	return blockers
}

// pollNow polls on demand, as for an admin page, even if no statement of this replica is waiting.
func (c *Cluster) pollNow(ctx context.Context) (s *scene, err error) {
	err = c.use(ctx, func(ctx context.Context, conn *pool.Conn) error {
		poll, err := monitor.Read(ctx, conn)
		if err != nil {
			return err
		}
		s = c.newScene(poll)
		return poll.Describe(ctx, conn)
	})
	return s, err
}

// Roots returns the root blockers as they are now.
func (c *Cluster) Roots(ctx context.Context) (roots []event.RootBlocker, err error) {
	s, err := c.pollNow(ctx)
	if err != nil {
		return nil, err
	}
	all := s.poll.Roots()
	for _, found := range all[:min(len(all), maxRoots)] {
		root := s.root(found)
		for _, w := range found.Behind[:min(len(found.Behind), maxWaiters)] {
			root.Waiters = append(root.Waiters, s.waiter(w))
			root.SameClient = root.SameClient || s.isSameClient(root.Blocker, w.PID)
			s.addHeldLock(&root, found.Holder, w)
		}
		if m := c.Member(root.PID); m != nil && root.State == "active" {
			if t := m.OpenTransaction(); t != nil {
				root.Running = t.Running.Text
			}
		}
		root.Obstruction = obstructionIn(found)
		roots = append(roots, root)
	}
	return roots, nil
}

// addHeldLock lists the lock of a root's that a session waits for, if it is not listed yet.
func (s *scene) addHeldLock(root *event.RootBlocker, holder monitor.Holder, w *monitor.Wait) {
	const most = 8
	if root.Holds == nil || !slices.Contains(w.Holders, holder) || len(root.AlsoHolds) == most {
		return
	}
	held := s.blocker(holder, w).Holds
	isListed := func(l event.ShownLock) bool { return l.Subject() == held.Subject() }
	if held != nil && !isListed(*root.Holds) && !slices.ContainsFunc(root.AlsoHolds, isListed) {
		root.AlsoHolds = append(root.AlsoHolds, *held)
	}
}

// obstructionIn finds a request for a table lock, such as an ALTER TABLE's, that others wait for only because it is ahead of them.
func obstructionIn(root monitor.RootHolder) *event.Obstruction {
	var worst *event.Obstruction
	queued := map[uint32]int{}
	for _, w := range root.Behind {
		blockers := w.Blockers()
		if w.Type != monitor.OnRelation || len(w.Holders) > 0 || len(blockers) == 0 {
			continue
		}
		ahead := blockers[0].PID
		if queued[ahead]++; worst == nil || queued[ahead] > worst.Behind {
			worst = &event.Obstruction{PID: ahead, Behind: queued[ahead]}
		}
	}
	return worst
}
