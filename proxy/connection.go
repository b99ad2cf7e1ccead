package proxy

import (
	"context"
	"time"

	"pglockorder/internal/catalog"
	"pglockorder/internal/contain"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/monitor"
	"pglockorder/internal/session"
	"pglockorder/internal/track"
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
}

func (c *connection) Started(s *session.Session) {
	c.session = s
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.connections[c] = true
}

func (c *connection) Database(client event.Client) session.Database {
	c.database = c.server.acquire(client.Database)
	// Nearly every search_path begins with the role's own schema.
	c.database.Find(catalog.Key{Kind: catalog.Schema, Name: client.Role})
	return c.database
}

func (c *connection) MakeWay(databases []string) (done func()) { return c.server.makeWay(databases) }

func (c *connection) Admitted(s *session.Session, client event.Client, key []byte) {
	c.endLogin()
	c.pid = client.PID
	c.key = key
	c.server.shared.Parties.Join(c.pid, s.Party())
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.byPID[c.pid] = c
}

func (c *connection) Left(s *session.Session) {
	c.endLogin()
	if c.database != nil {
		c.server.container.Contain(contain.Closing, func() { c.server.releaseDatabase(c.database) })
	}
	// A deadlock's survivor may leave before the victim's error is read.
	time.AfterFunc(track.KeepFinished, func() { c.server.shared.Parties.Leave(c.pid, s.Party()) })
	c.server.leave(c)
}

func (c *connection) Explain(edges []deadlock.Edge) (*event.Deadlock, []deadlock.Bulk) {
	return deadlock.Explain(edges, c.server.witnesses(edges), time.Now())
}

func (c *connection) Deadlocked(d *event.Deadlock) { c.server.recordDeadlock(d) }

func (c *connection) Blockers(ctx context.Context) ([]monitor.Backend, error) {
	return c.server.monitor.Blockers(ctx, c.pid)
}

func (c *connection) Describe(backends []monitor.Backend) []event.Blocker {
	return c.server.blockers(c.pid, backends)
}

func (c *connection) QueuesTraffic(ctx context.Context) (bool, error) {
	return c.server.monitor.QueuesTraffic(ctx, c.pid)
}

func (c *connection) BlocksTraffic(ctx context.Context) (bool, error) {
	return (&monitor.Monitor{Use: c.database.Use}).BlocksTraffic(ctx, c.pid)
}

func (c *connection) TableSize(ctx context.Context, table uint32) (int64, error) {
	return (&monitor.Monitor{Use: c.database.Use}).Size(ctx, table)
}

func (c *connection) Cancel(ctx context.Context) {
	c.server.upstream.cancel(ctx, c.server.epoch.Load().Upstream, []host{c.host}, wire.CancelRequest(c.key))
}
