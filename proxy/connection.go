package proxy

import (
	"context"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/event"
	"pglockorder/internal/guard"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
	"pglockorder/wire"
)

// A connection links one client's session to the Server. It implements session.Host.
type connection struct {
	server  *Server
	host    host
	session *session.Session
	// endLogin lets the proxy's own connections back into the database. It may be called twice.
	endLogin func()

	// These are set once PostgreSQL has admitted the client.
	pid      uint32
	key      []byte
	database *database
	cluster  *watched
	member   *guard.Member
}

func (c *connection) Started(s *session.Session) {
	c.session = s
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.connections[c] = true
}

func (c *connection) Database(client event.Client) session.SchemaSource {
	c.database = c.server.acquire(client.Database)
	if c.database.counters != nil {
		c.database.counters.Logins.Add(1)
	}
	// Nearly every search_path begins with the role's own schema.
	c.database.Find(catalog.EntryKey{Kind: catalog.Schema, Name: client.Role})
	return c.database
}

func (c *connection) MakeWay(databases []string) (done func()) { return c.server.makeWay(databases) }

func (c *connection) Admitted(s *session.Session, client event.Client, key []byte) {
	c.endLogin()
	c.pid = client.PID
	c.key = key
	c.member = &guard.Member{Session: s, Client: client, SendCancel: c.sendCancel}
	c.cluster = c.server.join(c.host, c.member)
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.byPID[c.pid] = c
}

func (c *connection) Left(*session.Session) {
	c.endLogin()
	if c.cluster != nil {
		c.server.part(c.cluster, c.member)
	}
	if c.database != nil {
		c.server.container.Contain(panics.Closing, func() { c.server.releaseDatabase(c.database) })
	}
	c.server.leave(c)
}

func (c *connection) Explain(cycle *explain.ObservedCycle, poll *monitor.Poll) (*event.Deadlock, []explain.Bulk) {
	found, bulks := c.cluster.Explain(c.member, cycle, poll)
	c.server.recordDeadlock(found)
	return found, bulks
}

func (c *connection) Blockers(poll *monitor.Poll) []event.Blocker {
	return c.cluster.Blockers(poll, c.pid)
}

func (c *connection) UseDatabase(ctx context.Context, work func(context.Context, *pool.Conn) error) error {
	return c.database.Use(ctx, work)
}

func (c *connection) sendCancel(ctx context.Context) {
	c.server.upstream.cancel(ctx, c.server.epoch.Load().Upstream, []host{c.host}, wire.CancelRequest(c.key))
}
