package guard

import (
	"cmp"
	"context"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/redact"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
	"pglockorder/policy/lock"
)

const (
	// askOthersFor bounds the wait for replicas and pg_stat_activity, and catalogFor that for the names of tables.
	// With the work around them, an error is held for about a tenth of a second and five round trips at most.
	askOthersFor = 80 * time.Millisecond
	catalogFor   = 30 * time.Millisecond
)

// witness records a cycle before it is broken, while every party is still in the statement that waits.
func (c *Cluster) witness(ctx context.Context, conn *pool.Conn, poll *monitor.Poll, waits monitor.Cycle) (*explain.ObservedCycle, error) {
	cycle := &explain.ObservedCycle{Source: event.Proxy}
	for _, w := range waits {
		cycle.Edges = append(cycle.Edges, explain.EdgeOf(w))
	}
	strangers := c.addSnapshots(cycle)
	backends := poll.Backends
	var err error
	if len(strangers) > 0 && backends == nil {
		backends, err = monitor.Describe(ctx, conn, strangers)
	}
	c.addBackends(cycle, backends)
	return cycle, err
}

// addSnapshots gives a cycle its witnesses, and returns the processes that are not this replica's.
func (c *Cluster) addSnapshots(cycle *explain.ObservedCycle) (strangers []uint32) {
	cycle.Witnesses = make([]explain.Witness, len(cycle.Edges))
	// The victim comes last, since the others may be free to move on.
	for i, e := range slices.Backward(cycle.Edges) {
		cycle.Witnesses[i] = explain.Witness{Snapshot: c.Snapshot(e.PID), Client: event.Client{PID: e.PID}}
		if cycle.Witnesses[i].Snapshot == nil {
			strangers = append(strangers, e.PID)
		}
	}
	return strangers
}

func (c *Cluster) addBackends(cycle *explain.ObservedCycle, backends map[uint32]monitor.Backend) {
	for i := range cycle.Witnesses {
		w := &cycle.Witnesses[i]
		if b, described := backends[w.Client.PID]; described && w.Snapshot == nil {
			w.Client = clientOf(b)
			w.Query = c.queryOf(b)
		}
	}
}

// Explain finds the locks of a cycle whose victim is a member. The poll is the last in which that was waiting, or nil. It blocks.
func (c *Cluster) Explain(victim *Member, cycle *explain.ObservedCycle, poll *monitor.Poll) (*event.Deadlock, []explain.Bulk) {
	if cycle.Source == event.Postgres {
		c.addSnapshots(cycle)
		if w := &cycle.Witnesses[0]; w.Snapshot == nil {
			// The server knows it by another id: that of a parallel worker, or the true one behind a pooler.
			w.Snapshot = victim.Snapshot()
			w.Snapshot.PID = w.Client.PID
		}
	}
	c.askAboutStrangers(cycle, poll)
	find := c.finder(victim.Client.Database)
	for i := range cycle.Edges {
		if poll != nil {
			cycle.Edges[i].ReadPoll(poll)
		}
		cycle.Edges[i].Resolve(find, cycle.Witnesses[i].Snapshot, cycle.Witnesses[(i+1)%len(cycle.Edges)].Snapshot)
	}
	return cycle.Explain(c.Order(), time.Now())
}

// askAboutStrangers asks other replicas, and meanwhile the server, of the parties that did not come through this one.
func (c *Cluster) askAboutStrangers(cycle *explain.ObservedCycle, poll *monitor.Poll) {
	var strangers []uint32
	for _, w := range cycle.Witnesses {
		if w.Snapshot == nil {
			strangers = append(strangers, w.Client.PID)
		}
	}
	if len(strangers) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), askOthersFor+2*c.Monitor.RoundTrip())
	defer cancel()
	described := make(chan map[uint32]monitor.Backend, 1)
	if cycle.Source == event.Postgres {
		go func() { described <- c.describe(strangers, poll) }()
	} else {
		described <- nil
	}
	snapshots := c.AskPeers(ctx, c.Config(), strangers)
	for i := range cycle.Witnesses {
		w := &cycle.Witnesses[i]
		w.Snapshot = cmp.Or(w.Snapshot, snapshots[w.Client.PID])
	}
	if len(snapshots) == len(strangers) {
		return
	}
	select {
	case backends := <-described:
		c.addBackends(cycle, backends)
	case <-ctx.Done():
		if len(described) > 0 {
			c.addBackends(cycle, <-described)
		}
	}
}

// describe prefers a poll from while the processes were waiting, since they have moved on by now. Without an answer they stay nameless.
func (c *Cluster) describe(pids []uint32, poll *monitor.Poll) (backends map[uint32]monitor.Backend) {
	unseen := func(pid uint32) bool { return poll.Waits[pid] == nil || poll.Backends[pid].PID == 0 }
	if poll != nil && !slices.ContainsFunc(pids, unseen) {
		return poll.Backends
	}
	// It may outlast its caller, since giving up would cost the monitor its connection.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	c.Container.Contain(panics.Monitor, func() {
		_ = c.use(ctx, func(ctx context.Context, conn *pool.Conn) (err error) {
			backends, err = monitor.Describe(ctx, conn, pids)
			return err
		})
	})
	return backends
}

// finder returns a function that looks things up in a database's catalog, and waits for catalogFor in all.
func (c *Cluster) finder(database string) func(catalog.EntryKey) catalog.Definition {
	known := c.Catalog(database)
	deadline := time.Now().Add(catalogFor + 3*c.Monitor.RoundTrip())
	return func(key catalog.EntryKey) catalog.Definition {
		if known == nil {
			return catalog.Definition{}
		}
		return known.Lookup(key, time.Until(deadline))
	}
}

func clientOf(b monitor.Backend) event.Client {
	return event.Client{PID: b.PID, Database: b.Database, Role: b.Role, Application: b.Application}
}

// queryOf gives a session's latest statement, which may be in either dialect.
func (c *Cluster) queryOf(b monitor.Backend) event.ShownStatement {
	view := redact.View{Values: c.Config().Values}
	sql := []byte(b.Query)
	if b.State == "idle in transaction (aborted)" {
		sql = []byte(lexer.LeadingKeywords(sql)) // it may have failed for its syntax
	}
	if view.Values != config.AllValues {
		sql = lexer.Unambiguous(sql)
	}
	shown := view.Statement(&lock.LedgerStatement{Text: sql}, 0)
	shown.Redacted = redact.View{}.Statement(&lock.LedgerStatement{Text: lexer.Unambiguous(sql)}, 0).Redacted
	return shown
}
