package cluster

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"pglockorder/internal/catalog"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
	"pglockorder/internal/own"
)

const (
	// longWait is the time after which a wait is logged.
	longWait = time.Second
	// maxRoots bounds the roots of one answer, and maxWaiters the waiters that are listed under each. All are counted.
	maxRoots   = 100
	maxWaiters = 200
)

// A scene words the sessions of one look. It copies each one's ledgers at most once.
type scene struct {
	*Cluster
	look     *monitor.Look
	dossiers map[uint32]*deadlock.Dossier
	finders  map[string]func(catalog.Key) catalog.Definition
}

func (c *Cluster) newScene(look *monitor.Look) *scene {
	return &scene{Cluster: c, look: look, dossiers: map[uint32]*deadlock.Dossier{}, finders: map[string]func(catalog.Key) catalog.Definition{}}
}

func (s *scene) dossier(pid uint32) *deadlock.Dossier {
	d, copied := s.dossiers[pid]
	if !copied {
		d = s.Dossier(pid)
		s.dossiers[pid] = d
	}
	return d
}

func (s *scene) client(pid uint32) event.Client {
	if d := s.dossier(pid); d != nil {
		return d.Client
	}
	client := clientOf(s.look.Backends[pid])
	client.PID = pid
	return client
}

func (s *scene) edge(w *monitor.Wait, holder *deadlock.Dossier) deadlock.Edge {
	database := s.client(w.PID).Database
	if s.finders[database] == nil {
		s.finders[database] = s.finder(database)
	}
	e := deadlock.EdgeOf(w)
	e.Resolve(s.finders[database], s.dossier(w.PID), holder)
	return e
}

func (s *scene) waiter(w *monitor.Wait) event.Waiter {
	d := s.dossier(w.PID)
	waiter := event.Waiter{Client: s.client(w.PID), Wants: s.edge(w, nil).Wants(d), Waited: s.look.Waited(w).Seconds()}
	if d == nil {
		waiter.Wants.Statement = s.queryOf(s.look.Backends[w.PID])
	}
	if w.Type == monitor.OnRelation && waiter.Wants.Table != "" {
		// A statement that waits for its table has not got to its rows.
		waiter.Wants.Mode = w.Mode
		waiter.Wants.Key = nil
		waiter.Wants.Claim.Whole = false
	}
	return waiter
}

// blocker describes one that a wait is for.
func (s *scene) blocker(holder monitor.Holder, w *monitor.Wait) event.Blocker {
	if holder.PID == 0 {
		return event.Blocker{Client: event.Client{Database: s.client(w.PID).Database}, GID: holder.GID, State: "prepared"}
	}
	backend := s.look.Backends[holder.PID]
	b := event.Blocker{Client: s.client(holder.PID), State: backend.State, TransactionAge: backend.Age, Queued: s.look.Waits[holder.PID] != nil}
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
	d := s.dossier(holder.PID)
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
		b.Holds, b.Certain = s.edge(w, d).Holds(s.dossier(w.PID), d)
	}
	return b
}

// isSameClient reports whether a blocker is idle, and may belong to the very request that waits for it.
func (s *scene) isSameClient(b event.Blocker, waiter uint32) bool {
	blocking, waiting := s.Member(b.PID), s.Member(waiter)
	return blocking != nil && waiting != nil && strings.HasPrefix(b.State, "idle") &&
		blocking.ClientHost() == waiting.ClientHost() && b.Application == s.client(waiter).Application
}

func (s *scene) root(root monitor.Root) event.Root {
	return event.Root{Blocker: s.blocker(root.Holder, root.Behind[0]), Waiting: len(root.Behind)}
}

// reportWaits logs each statement of this replica that has come to wait for longWait. Those in a cycle have no root, and get a deadlock instead.
func (c *Cluster) reportWaits(look *monitor.Look) {
	c.Reporter.History.Waiting(len(look.Waits))
	maps.DeleteFunc(c.reported, func(pid uint32, since time.Duration) bool {
		m := c.Member(pid)
		return m == nil || m.Watch().Since() != since
	})
	isDue := func(w *monitor.Wait) bool {
		_, reported := c.reported[w.PID]
		return !reported && look.Waited(w) >= longWait && c.Member(w.PID) != nil
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(look.Waits)), isDue) {
		return
	}
	s := c.newScene(look)
	for _, found := range look.Roots() {
		describe := sync.OnceValue(func() event.Root { return s.root(found) })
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

// Blockers describes those that a process was waiting for at a look, which may be nil, and then the roots behind those.
func (c *Cluster) Blockers(look *monitor.Look, pid uint32) []event.Blocker {
	if look == nil || look.Waits[pid] == nil {
		return nil
	}
	s, w := c.newScene(look), look.Waits[pid]
	blockers := s.blockers(w)
	for _, root := range look.Roots() {
		if slices.Contains(root.Behind, w) && !slices.Contains(w.Holders, root.Holder) {
			blockers = append(blockers, s.root(root).Blocker)
		}
	}
	for i := range blockers {
		blockers[i].SameClient = s.isSameClient(blockers[i], pid)
	}
	return blockers
}

func (s *scene) blockers(w *monitor.Wait) (blockers []event.Blocker) {
	for _, holder := range w.Blockers() {
		blockers = append(blockers, s.blocker(holder, w))
	}
	return blockers
}

// lookNow takes a look for someone who has asked, whether or not anything of this replica's is waiting.
func (c *Cluster) lookNow(ctx context.Context) (s *scene, err error) {
	err = c.use(ctx, func(ctx context.Context, conn *own.Conn) error {
		look, err := monitor.Read(ctx, conn)
		if err != nil {
			return err
		}
		s = c.newScene(look)
		return look.Describe(ctx, conn)
	})
	return s, err
}

// Roots returns the root blockers as they are now.
func (c *Cluster) Roots(ctx context.Context) (roots []event.Root, err error) {
	s, err := c.lookNow(ctx)
	if err != nil {
		return nil, err
	}
	all := s.look.Roots()
	for _, found := range all[:min(len(all), maxRoots)] {
		root := s.root(found)
		for _, w := range found.Behind[:min(len(found.Behind), maxWaiters)] {
			root.Waiters = append(root.Waiters, s.waiter(w))
			root.SameClient = root.SameClient || s.isSameClient(root.Blocker, w.PID)
		}
		roots = append(roots, root)
	}
	return roots, nil
}
