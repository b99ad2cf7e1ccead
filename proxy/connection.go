package proxy

import (
	"context"

	"pglockorder/internal/catalog"
	"pglockorder/internal/cluster"
	"pglockorder/internal/contain"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
	"pglockorder/internal/own"
	"pglockorder/internal/session"
	"pglockorder/wire"
)

// A connection is the server's side of one session. It implements session.Host.
type connection struct {
	server  *Server
	host    host
	session *session.Session
	// endLogin lets the proxy's own connections back into the database. It may be called twice.
	endLogin func()

	// These are set once the server has admitted the client.
	pid      uint32
	key      []byte
	database *database
	cluster  *watched
	member   *cluster.Member
}

func (c *connection) Started(s *session.Session) {
	c.session = s
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.connections[c] = true
}

func (c *connection) Database(client event.Client) session.Database {
	c.database = c.server.acquire(client.Database)
	if c.database.tally != nil {
		c.database.tally.Logins.Add(1)
	}
	// Nearly every search_path begins with the role's own schema.
	c.database.Find(catalog.Key{Kind: catalog.Schema, Name: client.Role})
	return c.database
}

func (c *connection) MakeWay(databases []string) (done func()) { return c.server.makeWay(databases) }

func (c *connection) Admitted(s *session.Session, client event.Client, key []byte) {
	c.endLogin()
	c.pid = client.PID
	c.key = key
	c.member = &cluster.Member{Session: s, Client: client, SendCancel: c.sendCancel}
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
		c.server.container.Contain(contain.Closing, func() { c.server.releaseDatabase(c.database) })
	}
	c.server.leave(c)
}

func (c *connection) Explain(cycle *deadlock.Cycle, look *monitor.Look) (*event.Deadlock, []deadlock.Bulk) {
	found, bulks := c.cluster.Explain(c.member, cycle, look)
	c.server.recordDeadlock(found)
	return found, bulks
}

func (c *connection) Blockers(look *monitor.Look) []event.Blocker {
	return c.cluster.Blockers(look, c.pid)
}

func (c *connection) UseDatabase(ctx context.Context, work func(context.Context, *own.Conn) error) error {
	return c.database.Use(ctx, work)
}

func (c *connection) sendCancel(ctx context.Context) {
	c.server.upstream.cancel(ctx, c.server.epoch.Load().Upstream, []host{c.host}, wire.CancelRequest(c.key))
}
