package proxy

import (
	"context"
	"crypto/subtle"
	"io"
	"net"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/wire"
)

const (
	codeCancelled = "57014"
	// maxCancels bounds the cancel requests that are relayed at once. The rest wait.
	maxCancels = 32
)

func cancellation() *wire.Report {
	return wire.NewReport("ERROR", codeCancelled, "canceling statement due to user request")
}

// beginCancel notes a cancel request on its way to the server. It may be meant for a statement that the server does not have yet.
func (s *session) beginCancel() {
	s.Lock()
	defer s.Unlock()
	s.cancelsInFlight++
	holds := (s.slow || s.stalled || s.out != nil) && s.fromClient.Buffered() > 0
	s.cancelled = s.cancelled || holds || s.migration != nil
}

func (s *session) endCancel() {
	s.Lock()
	s.cancelsInFlight--
	s.Unlock()
	s.wake()
}

// awaitsCancel reports whether the client's next message has to wait: for a cancel request to land, which must not hit it
// by accident, and then for the replies that show whether that hit something earlier.
func (s *session) awaitsCancel() bool {
	s.stalled = s.cancelsInFlight > 0 || s.cancelled && !s.settled()
	return s.stalled
}

// relayCancel passes on a cancel request: to its session's host if that came through this replica, else to all.
func (s *Server) relayCancel(ctx context.Context, request *wire.Startup) {
	s.mu.Lock()
	c := s.byPID[request.CancelPID()]
	s.mu.Unlock()
	dsn := s.epoch.Load().Upstream
	groups := hostsOf(dsn)
	if c != nil && subtle.ConstantTimeCompare(c.key, request.CancelKey()) == 1 {
		groups = [][]host{{c.host}}
		c.beginCancel()
		defer c.endCancel()
	}
	var asking sync.WaitGroup
	for _, ways := range groups {
		asking.Go(func() { s.upstream.cancel(ctx, dsn, ways, request.Packet) })
	}
	asking.Wait()
}

// cancel returns when the server has acted, which keeps a late cancel from hitting the client's next query.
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
