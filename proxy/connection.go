package proxy

import (
	"context"
	"time"

	"pglockorder/internal/catalog"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/session"
	"pglockorder/internal/track"
	"pglockorder/wire"
)

// A connection is the server's side of one session. It implements session.Host.
type connection struct {
	server  *Server
	host    host
	session *session.Session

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

func (c *connection) Database(name string) session.Database {
	c.database = c.server.acquire(name)
	return c.database
}

func (c *connection) Admitted(s *session.Session, client event.Client, key []byte) {
	c.pid = client.PID
	c.key = key
	c.server.shared.Parties.Join(c.pid, s.Party())
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.byPID[c.pid] = c
}

func (c *connection) Left(s *session.Session) {
	if c.database != nil {
		c.server.releaseDatabase(c.database)
	}
	// A deadlock's survivor may leave before the victim's error is read.
	time.AfterFunc(track.KeepFinished, func() { c.server.shared.Parties.Leave(c.pid, s.Party()) })
	c.server.leave(c)
}

func (c *connection) Explain(edges []deadlock.Edge) (*event.Deadlock, []deadlock.Bulk) {
	return deadlock.Explain(edges, c.server.witnesses(edges, c.database.Monitor), time.Now())
}

func (c *connection) Deadlocked(d *event.Deadlock) { c.server.recordDeadlock(d) }

func (c *connection) Blockers(ctx context.Context) ([]catalog.Backend, error) {
	return c.server.catalogs.Monitor.Blockers(ctx, c.pid)
}

func (c *connection) Describe(backends []catalog.Backend) []event.Blocker {
	return c.server.blockers(c.pid, backends)
}

func (c *connection) QueuesTraffic(ctx context.Context) (bool, error) {
	return c.server.catalogs.Monitor.QueuesTraffic(ctx, c.pid)
}

func (c *connection) BlocksTraffic(ctx context.Context) (bool, error) {
	return c.database.Monitor.BlocksTraffic(ctx, c.pid)
}

func (c *connection) TableSize(ctx context.Context, table uint32) (int64, error) {
	return c.database.Monitor.Size(ctx, table)
}

func (c *connection) Cancel(ctx context.Context) {
	c.server.upstream.cancel(ctx, c.server.epoch.Load().Upstream, []host{c.host}, wire.CancelRequest(c.key))
}
