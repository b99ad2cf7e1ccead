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

// noteCancel keeps a cancel request for a statement that the server does not have yet, and would so ignore.
// It reports whether the request is used up: relayed from a pause, it could hit the client's next statement.
func (s *session) noteCancel() (usedUp bool) {
	defer s.wake()
	s.Lock()
	defer s.Unlock()
	waiting := s.slow || s.stalled || s.out != nil
	s.cancelled = s.cancelled || s.migration != nil || waiting && s.busy == 0 && s.fromClient.Buffered() > 0
	return s.migration != nil && s.migration.pausing
}

// relayCancel passes on a cancel request: to its session's host if that came through this replica, else to all.
func (s *Server) relayCancel(ctx context.Context, request *wire.Startup) {
	s.mu.Lock()
	c := s.byPID[request.CancelPID()]
	s.mu.Unlock()
	dsn := s.epoch.Load().Upstream
	groups := hostsOf(dsn)
	if c != nil && subtle.ConstantTimeCompare(c.key, request.CancelKey()) == 1 {
		if groups = [][]host{{c.host}}; c.noteCancel() {
			return
		}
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
