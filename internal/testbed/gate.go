package testbed

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"pglockorder/config"
)

// A Gate stands between a proxy and the server, on the proxy's own connections only. It counts what passes, and can hold it up.
type Gate struct {
	Writes atomic.Int64 // about one for each query

	closed atomic.Pointer[chan struct{}]
	mu     sync.Mutex
	dials  []time.Time
	open   int
	most   int
}

// Hook is for Database.Proxy.
func (g *Gate) Hook(cfg *config.Config) { cfg.Upstream.DialFunc = g.dial }

// Close makes new connections hang until open is called.
func (g *Gate) Close() (open func()) {
	opened := make(chan struct{})
	g.closed.Store(&opened)
	return sync.OnceFunc(func() { close(opened) })
}

// Dials returns the time of each attempt to connect.
func (g *Gate) Dials() []time.Time {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.dials)
}

// Most is the greatest number of connections that have been open at once.
func (g *Gate) Most() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.most
}

func (g *Gate) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if opened := g.closed.Load(); opened != nil {
		select {
		case <-*opened:
		case <-ctx.Done():
		}
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.dials = append(g.dials, time.Now())
	g.open++
	g.most = max(g.most, g.open)
	return &gatedConn{Conn: conn, gate: g}, nil
}

type gatedConn struct {
	net.Conn
	gate    *Gate
	closing sync.Once
}

func (c *gatedConn) Write(data []byte) (int, error) {
	c.gate.Writes.Add(1)
	return c.Conn.Write(data)
}

func (c *gatedConn) Close() error {
	c.closing.Do(func() {
		c.gate.mu.Lock()
		defer c.gate.mu.Unlock()
		c.gate.open--
	})
	return c.Conn.Close()
}
