package cluster

import (
	"cmp"
	"context"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/catalog"
	"pglockorder/internal/contain"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
	"pglockorder/internal/own"
	"pglockorder/internal/redact"
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
)

const (
	// askOthersFor bounds the wait for replicas and pg_stat_activity, and catalogFor that for the names of tables.
	// With the work around them, an error is held for about a tenth of a second and five round trips at most.
	askOthersFor = 80 * time.Millisecond
	catalogFor   = 30 * time.Millisecond
)

// witness records a cycle before it is broken, while every party is still in the statement that waits.
func (c *Cluster) witness(ctx context.Context, conn *own.Conn, look *monitor.Look, waits monitor.Cycle) (*deadlock.Cycle, error) {
	cycle := &deadlock.Cycle{Source: event.Proxy}
	for _, w := range waits {
		cycle.Edges = append(cycle.Edges, deadlock.EdgeOf(w))
	}
	strangers := c.addDossiers(cycle)
	backends := look.Backends
	var err error
	if len(strangers) > 0 && backends == nil {
		backends, err = monitor.Describe(ctx, conn, strangers)
	}
	c.addBackends(cycle, backends)
	return cycle, err
}

// addDossiers gives a cycle its witnesses, and returns the processes that are not this replica's.
func (c *Cluster) addDossiers(cycle *deadlock.Cycle) (strangers []uint32) {
	cycle.Witnesses = make([]deadlock.Witness, len(cycle.Edges))
	// The victim comes last, since the others may be free to move on.
	for i, e := range slices.Backward(cycle.Edges) {
		cycle.Witnesses[i] = deadlock.Witness{Dossier: c.Dossier(e.PID), Client: event.Client{PID: e.PID}}
		if cycle.Witnesses[i].Dossier == nil {
			strangers = append(strangers, e.PID)
		}
	}
	return strangers
}

func (c *Cluster) addBackends(cycle *deadlock.Cycle, backends map[uint32]monitor.Backend) {
	for i := range cycle.Witnesses {
		w := &cycle.Witnesses[i]
		if b, described := backends[w.Client.PID]; described && w.Dossier == nil {
			w.Client = clientOf(b)
			w.Query = c.queryOf(b)
		}
	}
}

// Explain finds the locks of a cycle whose victim is a member. The look is the last in which that was waiting, or nil. It blocks.
func (c *Cluster) Explain(victim *Member, cycle *deadlock.Cycle, look *monitor.Look) (*event.Deadlock, []deadlock.Bulk) {
	if cycle.Source == event.Postgres {
		c.addDossiers(cycle)
		if w := &cycle.Witnesses[0]; w.Dossier == nil {
			// The server knows it by another id: that of a parallel worker, or the true one behind a pooler.
			w.Dossier = victim.Dossier()
			w.Dossier.PID = w.Client.PID
		}
	}
	c.askAboutStrangers(cycle, look)
	find := c.finder(victim.Client.Database)
	for i := range cycle.Edges {
		if look != nil {
			cycle.Edges[i].ReadLook(look)
		}
		cycle.Edges[i].Resolve(find, cycle.Witnesses[i].Dossier, cycle.Witnesses[(i+1)%len(cycle.Edges)].Dossier)
	}
	return cycle.Explain(c.Order(), time.Now())
}

// askAboutStrangers asks other replicas, and meanwhile the server, of the parties that did not come through this one.
func (c *Cluster) askAboutStrangers(cycle *deadlock.Cycle, look *monitor.Look) {
	var strangers []uint32
	for _, w := range cycle.Witnesses {
		if w.Dossier == nil {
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
		go func() { described <- c.describe(strangers, look) }()
	} else {
		described <- nil
	}
	dossiers := c.AskPeers(ctx, c.Config(), strangers)
	for i := range cycle.Witnesses {
		w := &cycle.Witnesses[i]
		w.Dossier = cmp.Or(w.Dossier, dossiers[w.Client.PID])
	}
	if len(dossiers) == len(strangers) {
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

// describe prefers a look from while the processes were waiting, since they have moved on by now. Without an answer they stay nameless.
func (c *Cluster) describe(pids []uint32, look *monitor.Look) (backends map[uint32]monitor.Backend) {
	unseen := func(pid uint32) bool { return look.Waits[pid] == nil || look.Backends[pid].PID == 0 }
	if look != nil && !slices.ContainsFunc(pids, unseen) {
		return look.Backends
	}
	// It may outlast its caller, since giving up would cost the monitor its connection.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	c.Container.Contain(contain.Monitor, func() {
		_ = c.use(ctx, func(ctx context.Context, conn *own.Conn) (err error) {
			backends, err = monitor.Describe(ctx, conn, pids)
			return err
		})
	})
	return backends
}

// finder returns a function that looks things up in a database's catalog, and waits for catalogFor in all.
func (c *Cluster) finder(database string) func(catalog.Key) catalog.Definition {
	known := c.Catalog(database)
	deadline := time.Now().Add(catalogFor + 3*c.Monitor.RoundTrip())
	return func(key catalog.Key) catalog.Definition {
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
func (c *Cluster) queryOf(b monitor.Backend) event.Statement {
	view := redact.View{Values: c.Config().Values}
	sql := []byte(b.Query)
	if b.State == "idle in transaction (aborted)" {
		sql = []byte(sqltext.LeadingKeywords(sql)) // it may have failed for its syntax
	}
	if view.Values != config.AllValues {
		sql = sqltext.Unambiguous(sql)
	}
	shown := view.Statement(&lock.Statement{Text: sql}, 0)
	shown.Redacted = redact.View{}.Statement(&lock.Statement{Text: sqltext.Unambiguous(sql)}, 0).Redacted
	return shown
}
