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
	// askOthersFor bounds the wait for other replicas and pg_stat_activity, and catalogFor the wait for the names of tables.
	// In all, explaining a deadlock delays its error by at most about a tenth of a second plus five round trips.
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
	// Copy the victim's snapshot last, since the other parties may already be unblocked and running further statements.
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

// Explain finds the locks and statements of a cycle whose victim is a member. poll is the last poll in which the victim was
// waiting, or nil. Explain blocks while it asks other replicas, the server and the catalog.
func (c *Cluster) Explain(victim *Member, cycle *explain.ObservedCycle, poll *monitor.Poll) (*event.Deadlock, []explain.Bulk) {
	if cycle.Source == event.Postgres {
		c.addSnapshots(cycle)
		if w := &cycle.Witnesses[0]; w.Snapshot == nil {
			// The error names the victim by another PID: that of a parallel worker, or the real one behind a connection
			// pooler.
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

// askAboutStrangers fills in the parties that did not come through this replica. It asks the other replicas for snapshots,
// and reads pg_stat_activity at the same time in case they have none.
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

// describe returns the pg_stat_activity rows of some processes. It prefers those of a poll taken while they were waiting,
// since they may be running other statements by this time. It returns nil if the server does not answer.
func (c *Cluster) describe(pids []uint32, poll *monitor.Poll) (backends map[uint32]monitor.Backend) {
	unseen := func(pid uint32) bool { return poll.Waits[pid] == nil || poll.Backends[pid].PID == 0 }
	if poll != nil && !slices.ContainsFunc(pids, unseen) {
		return poll.Backends
	}
	// The query has its own timeout and may outlast the caller's, since cancelling it would close the monitor's connection.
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

// finder returns a function that looks up definitions in a database's catalog. All its calls share one deadline: catalogFor
// plus three round trips from now.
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

// queryOf returns a session's latest statement from pg_stat_activity, redacted as the config says. It is not known how that
// session quotes strings (standard_conforming_strings), so the redaction must be safe either way.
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
