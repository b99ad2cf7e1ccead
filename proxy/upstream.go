package proxy

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/catalog"
	"pglockorder/internal/relay"
	"pglockorder/wire"
)

const (
	// hostTimeout applies to each host of a DSN that has no connect_timeout.
	hostTimeout = 10 * time.Second
	// trustHostFor is how long the host that met target_session_attrs is taken to go on meeting it.
	trustHostFor = time.Second
	// maxCancels bounds the cancel requests that are relayed at once. The rest wait.
	maxCancels = 32
	// maxGreeting bounds the server's first message.
	maxGreeting = 64 << 10
)

// upstream opens connections to the server on behalf of clients. It takes only addresses and
// TLS settings from the DSN, never its credentials.
type upstream struct {
	cancels chan struct{}

	mu      sync.Mutex
	chosen  string
	checked time.Time
	under   *epoch
}

// A host is one way to reach the server. Under sslmode prefer or allow, an address has two.
type host struct{ *pgconn.FallbackConfig }

func (h host) address() string {
	_, address := pgconn.NetworkAddress(h.Host, h.Port)
	return address
}

func hostsOf(dsn *pgconn.Config) []host {
	hosts := []host{{&pgconn.FallbackConfig{Host: dsn.Host, Port: dsn.Port, TLSConfig: dsn.TLSConfig}}}
	for _, fallback := range dsn.Fallbacks {
		hosts = append(hosts, host{fallback})
	}
	return hosts
}

// A backend is a new server connection, with the first message that it sent.
type backend struct {
	relay.Leg
	host     host
	greeting []byte
}

// connect sends a start-up packet to the first host that will have it.
func (u *upstream) connect(ctx context.Context, e *epoch, packet []byte) (*backend, error) {
	hosts, err := u.eligible(ctx, e)
	if err != nil {
		return nil, err
	}
	var refused *backend
	var failures []string
	down := map[string]bool{}
	for _, h := range hosts {
		if down[h.address()] || refused != nil && refusalCode(refused) == "28000" && refused.host.address() != h.address() {
			continue
		}
		b := &backend{host: h}
		b.Leg, err = h.exchange(ctx, e.Upstream, packet, func(conn net.Conn) (err error) {
			b.greeting, err = wire.ReadMessage(conn, maxGreeting)
			return err
		})
		if err != nil {
			failures, down[h.address()] = append(failures, err.Error()), b.Socket == nil
			continue
		}
		if refused != nil {
			_ = refused.Socket.Close() // the server has closed its end
		}
		// As libpq does, try the other encryption after pg_hba.conf's refusal, and the next host if this one is starting or stopping.
		if code := refusalCode(b); code != "28000" && code != "57P03" {
			return b, nil
		}
		refused = b
	}
	if refused != nil {
		return refused, nil
	}
	return nil, errors.New(strings.Join(failures, "; "))
}

func refusalCode(b *backend) string {
	if b.greeting[0] != wire.ErrorResponse {
		return ""
	}
	return wire.ParseReport(b.greeting[wire.HeaderSize:]).Get(wire.Code)
}

// exchange connects, sends a packet and lets read take the answer. After an error the leg is closed;
// it has a Socket if the host could be reached.
func (h host) exchange(ctx context.Context, dsn *pgconn.Config, packet []byte, read func(net.Conn) error) (leg relay.Leg, err error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(dsn.ConnectTimeout, hostTimeout))
	defer cancel()
	network, address := pgconn.NetworkAddress(h.Host, h.Port)
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return leg, err
	}
	leg.Socket = relay.NewSocket(conn)
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if h.TLSConfig != nil {
		settings := h.TLSConfig.Clone()
		settings.Certificates, settings.GetClientCertificate, settings.DynamicRecordSizingDisabled = nil, nil, true
		leg.TLS, err = wire.RequestTLS(ctx, leg.Socket, settings, dsn.SSLNegotiation == "direct")
	}
	if err == nil {
		_, err = leg.Conn().Write(packet)
	}
	if err == nil {
		err = read(leg.Conn())
	}
	if !keep() {
		err = errors.New("no answer in time")
	}
	if err != nil {
		_ = conn.Close() // the first error is the one to report
		return leg, fmt.Errorf("%s: %w", address, err)
	}
	return leg, nil
}

// eligible narrows the hosts to the one that meets target_session_attrs. Only the proxy's own connection
// can ask, since a client's is the client's from its first query on.
func (u *upstream) eligible(ctx context.Context, e *epoch) ([]host, error) {
	hosts := hostsOf(e.Upstream)
	if e.Upstream.ValidateConnect == nil {
		return hosts, nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.under != e || time.Since(u.checked) > trustHostFor {
		chosen, err := probe(ctx, e.Upstream)
		if err != nil && (u.under != e || !errors.Is(err, catalog.ErrRefused)) {
			return nil, fmt.Errorf("no host meets target_session_attrs: %w", err)
		}
		u.chosen, u.checked, u.under = cmp.Or(chosen, u.chosen), time.Now(), e
	}
	return slices.DeleteFunc(hosts, func(h host) bool { return h.address() != u.chosen }), nil
}

func probe(ctx context.Context, dsn *pgconn.Config) (chosen string, err error) {
	dsn = dsn.Copy()
	dsn.ConnectTimeout = cmp.Or(dsn.ConnectTimeout, hostTimeout)
	dsn.LookupFunc = func(_ context.Context, name string) ([]string, error) { return []string{name}, nil }
	var mu sync.Mutex
	var dialled string
	dsn.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		mu.Lock()
		dialled = address
		mu.Unlock()
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	conn, err := catalog.Connect(ctx, dsn, "")
	if err != nil {
		return "", err
	}
	defer catalog.Close(conn)
	mu.Lock()
	defer mu.Unlock()
	return dialled, nil
}

// relayCancel passes on a cancel request: to its session's host if that came through this replica, else to all.
func (s *Server) relayCancel(ctx context.Context, request *wire.Startup) {
	s.mu.Lock()
	c := s.byPID[request.CancelPID()]
	s.mu.Unlock()
	dsn := s.epoch.Load().Upstream
	hosts := hostsOf(dsn)
	if c != nil && subtle.ConstantTimeCompare(c.key, request.CancelKey()) == 1 {
		hosts = []host{c.host}
		c.cancelled.Store(true)
		c.wake()
	}
	s.upstream.cancel(ctx, dsn, hosts, request.Packet)
}

// cancel returns when the server has acted, which keeps a late cancel from hitting the client's next query.
func (u *upstream) cancel(ctx context.Context, dsn *pgconn.Config, hosts []host, packet []byte) {
	select {
	case u.cancels <- struct{}{}:
		defer func() { <-u.cancels }()
	case <-ctx.Done():
		return
	}
	settled := map[string]bool{}
	for _, h := range hosts {
		if settled[h.address()] {
			continue
		}
		leg, err := h.exchange(ctx, dsn, packet, func(conn net.Conn) error {
			_, _ = io.CopyN(io.Discard, conn, maxGreeting) // the only answer is the close
			return nil
		})
		if settled[h.address()] = err == nil || leg.Socket == nil; err == nil {
			_ = leg.Socket.Close()
		}
	}
}
