package proxy

import (
	"context"
	"crypto/subtle"
	"io"
	"net"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/limit/panics"
	"pglockorder/wire"
)

// maxCancels bounds the cancel requests that are relayed at once. The rest wait.
const maxCancels = 32

// relayCancel passes on a cancel request: to its session's host if that came through this replica, else to all.
func (s *Server) relayCancel(ctx context.Context, request *wire.Startup) {
	s.mu.Lock()
	c := s.byPID[request.CancelPID()]
	s.mu.Unlock()
	dsn := s.epoch.Load().Upstream
	groups := hostsOf(dsn)
	if c != nil && subtle.ConstantTimeCompare(c.key, request.CancelKey()) == 1 {
		groups = [][]host{{c.host}}
		c.session.BeginCancel()
		defer c.session.EndCancel()
	}
	var asking sync.WaitGroup
	for _, ways := range groups {
		asking.Go(func() {
			s.container.Contain(panics.Login, func() { s.upstream.cancel(ctx, dsn, ways, request.Packet) })
		})
	}
	asking.Wait()
}

// cancel sends a CancelRequest and waits for the server to close the connection, which shows that it has acted. That keeps a
// late cancel from hitting the client's next query.
func (u *upstream) cancel(ctx context.Context, dsn *pgconn.Config, hosts []host, packet []byte) {
	select {
	case u.cancels <- struct{}{}:
		defer func() { <-u.cancels }()
	case <-ctx.Done():
		return
	}
	for _, h := range hosts {
		leg, err := h.exchange(ctx, dsn, packet, func(conn net.Conn) error {
			_, _ = io.CopyN(io.Discard, conn, maxGreeting) // the only answer is the close
			return nil
		})
		if err == nil {
			_ = leg.Socket.Close()
		}
		if err == nil || leg.Socket == nil {
			return
		}
	}
}
