package proxy

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/connection/relay"
	"pglockorder/internal/pool"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

const (
	// hostTimeout applies to each host of a DSN that has no connect_timeout.
	hostTimeout = 10 * time.Second
	// trustHostFor is how long the host found to meet target_session_attrs is used before the hosts are probed again.
	trustHostFor = time.Second
	// maxGreeting bounds the server's first message.
	maxGreeting = 64 << 10

	// negotiateVersion is the type of NegotiateProtocolVersion.
	negotiateVersion = 'v'
)

// upstream opens connections to the server on behalf of clients. It takes only addresses and
// TLS settings from the DSN, never its credentials.
type upstream struct {
	cancels chan struct{}

	probing chan struct{} // a mutex for target that can be waited for with a context
	target  target
}

// A target is the outcome of the latest search for the host that meets target_session_attrs.
type target struct {
	address string // of the host that last met it
	err     error
	found   time.Time
	under   *epoch
}

// A host is one way to reach the server. Under sslmode prefer or allow, an address has two.
type host struct {
	*pgconn.FallbackConfig
	connected  string // the address that its name resolved to; set once it has been connected to
	prefersTLS bool   // plaintext will do, if the server offers nothing else
}

func (h host) address() string {
	_, address := pgconn.NetworkAddress(h.Host, h.Port)
	return address
}

// hostsOf lists the DSN's ways to reach a server, grouped by address.
func hostsOf(dsn *pgconn.Config) (groups [][]host) {
	first := &pgconn.FallbackConfig{Host: dsn.Host, Port: dsn.Port, TLSConfig: dsn.TLSConfig}
	for _, way := range append([]*pgconn.FallbackConfig{first}, dsn.Fallbacks...) {
		h := host{FallbackConfig: way}
		if at := indexOf(groups, h.address()); at < 0 {
			groups = append(groups, []host{h})
		} else if len(groups[at]) == 1 {
			groups[at][0].prefersTLS = h.TLSConfig == nil
			groups[at] = append(groups[at], h)
		}
	}
	return groups
}

func indexOf(groups [][]host, address string) int {
	return slices.IndexFunc(groups, func(ways []host) bool { return ways[0].address() == address })
}

// A backend is a new server connection, with the first messages that it sent.
type backend struct {
	relay.Leg
	host     host
	greeting []byte
	refusal  message.Code // the SQLSTATE, if the greeting is an error
}

// connect sends a client's start-up packet to the first host that accepts it, or to the host that meets
// target_session_attrs.
func (u *upstream) connect(ctx context.Context, e *epoch, packet []byte) (*backend, error) {
	groups := hostsOf(e.Upstream)
	if e.Upstream.ValidateConnect == nil {
		return connectAny(ctx, e.Upstream, groups, packet)
	}
	began := time.Now()
	at, err := u.eligible(ctx, e, groups, began.Add(-trustHostFor))
	if err != nil {
		return nil, err
	}
	b, err := connectAny(ctx, e.Upstream, groups[at:at+1], packet)
	if err != nil || b.refusal == message.CannotConnectNow {
		// There may have been a failover since the last search.
		if next, searchErr := u.eligible(ctx, e, groups, began); searchErr == nil && next != at {
			b.close()
			return connectAny(ctx, e.Upstream, groups[next:next+1], packet)
		}
	}
	return b, err
}

// connectAny tries the hosts as libpq does. If pg_hba.conf refuses the connection, it tries the same host with TLS switched
// on or off, where sslmode allows both. If a host is unreachable, starting up or shutting down, it tries the next.
func connectAny(ctx context.Context, dsn *pgconn.Config, groups [][]host, packet []byte) (*backend, error) {
	var latest *backend
	var failures []string
	for _, ways := range groups {
		for _, h := range ways {
			b := &backend{host: h}
			var err error
			b.Leg, err = h.exchange(ctx, dsn, packet, b.readGreeting)
			if isOutOfFiles(err) {
				latest.close()
				return nil, err
			}
			if err != nil {
				failures = append(failures, err.Error())
				if b.Socket == nil {
					break
				}
				continue
			}
			b.host.connected = b.Socket.RemoteAddr().String()
			latest.close()
			latest = b
			if b.refusal != message.NotAuthorized {
				break
			}
		}
		if latest != nil && latest.refusal != message.CannotConnectNow {
			break
		}
	}
	if latest == nil {
		return nil, errors.New(strings.Join(failures, "; "))
	}
	return latest, nil
}

func (b *backend) readGreeting(conn net.Conn) error {
	reply, err := wire.ReadMessage(conn, maxGreeting)
	if err == nil && reply[0] == negotiateVersion {
		b.greeting = reply
		reply, err = wire.ReadMessage(conn, maxGreeting)
	}
	b.greeting = append(b.greeting, reply...)
	if err == nil && reply[0] == wire.ErrorResponse {
		b.refusal = message.CodeOf(wire.ParseErrorFields(reply[wire.HeaderSize:]))
	}
	return err
}

func (b *backend) close() {
	if b != nil {
		_ = b.Socket.Close() // nothing is left to send on it
	}
}

// exchange connects, sends a packet and calls read to take the answer. After an error the connection is closed. leg.Socket
// is then still set if the host was reached, which tells the caller that a try with or without TLS may succeed.
func (h host) exchange(ctx context.Context, dsn *pgconn.Config, packet []byte, read func(net.Conn) error) (leg relay.Leg, err error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(dsn.ConnectTimeout, hostTimeout))
	defer cancel()
	network, address := pgconn.NetworkAddress(h.Host, h.Port)
	conn, err := new(net.Dialer).DialContext(ctx, network, cmp.Or(h.connected, address))
	if err != nil {
		return leg, err
	}
	leg.Socket = relay.NewSocket(conn)
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if h.TLSConfig != nil {
		// Drop the DSN's client certificate and TLS session cache. Either would authenticate every client as the proxy's own
		// role.
		settings := h.TLSConfig.Clone()
		settings.Certificates = nil
		settings.GetClientCertificate = nil
		settings.ClientSessionCache = nil
		settings.DynamicRecordSizingDisabled = true
		leg.TLS, err = wire.RequestTLS(ctx, leg.Socket, settings, dsn.SSLNegotiation == "direct")
		if name, isWrong := errors.AsType[x509.HostnameError](err); isWrong && len(name.Certificate.DNSNames)+len(name.Certificate.IPAddresses) == 0 {
			err = errors.New("its certificate has only a Common Name, which verify-full does not go by here; give it a subjectAltName, or use sslmode=verify-ca")
		}
		if h.prefersTLS && errors.Is(err, wire.ErrNoTLS) {
			err = nil // a second connection would cost the server a second process
		}
	}
	if err == nil {
		_, err = leg.Conn().Write(packet)
	}
	if err == nil {
		err = read(leg.Conn())
	}
	if !keep() {
		leg = relay.Leg{}
		err = errors.New("no answer in time")
	}
	if err != nil {
		_ = conn.Close() // the first error is the one to report
		return leg, fmt.Errorf("%s: %w", address, err)
	}
	return leg, nil
}

// eligible returns the index of the group that meets target_session_attrs. It probes the hosts again unless the last probe
// ended after since. The probe uses the proxy's own login, because the proxy cannot run the check on a client's connection.
func (u *upstream) eligible(ctx context.Context, e *epoch, groups [][]host, since time.Time) (int, error) {
	select {
	case u.probing <- struct{}{}:
		defer func() { <-u.probing }()
	case <-ctx.Done():
		return 0, errors.New("no host met target_session_attrs in time")
	}
	t := &u.target
	if t.under != e || t.found.Before(since) {
		dsn := e.Upstream.Copy()
		dsn.Password = e.Password()
		address, err := probe(ctx, dsn, groups, t.address)
		if ctx.Err() != nil {
			return 0, errors.New("no host met target_session_attrs in time")
		}
		*t = target{cmp.Or(address, t.address), err, time.Now(), e}
	}
	// If the server refuses only the proxy's own login, still let clients through to the last known host, or to the only
	// one.
	at := indexOf(groups, t.address)
	if len(groups) == 1 {
		at = 0
	}
	if at < 0 || t.err != nil && !isOwnRefusal(t.err) {
		return 0, fmt.Errorf("no host meets target_session_attrs: %w", t.err)
	}
	return at, nil
}

// isOwnRefusal reports whether the server is up but refused the proxy's own connection, for example for its user or
// database.
func isOwnRefusal(err error) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return errors.Is(err, pool.ErrRefused) || ok && message.Code(refusal.Code) != message.CannotConnectNow
}

// probe returns the address of the host that meets target_session_attrs. It tries likely, the last such host, first, so that
// after a failover later probes do not wait for the dead one.
func probe(ctx context.Context, dsn *pgconn.Config, groups [][]host, likely string) (chosen string, err error) {
	at := max(0, indexOf(groups, likely))
	dsn = byWays(dsn, slices.Concat(slices.Concat(groups[at:], groups[:at])...))
	dsn.LookupFunc = func(_ context.Context, name string) ([]string, error) { return []string{name}, nil }
	var mu sync.Mutex
	var dialled string
	dsn.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		mu.Lock()
		dialled = address
		mu.Unlock()
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	conn, err := pool.Connect(ctx, dsn, "")
	if err != nil {
		return "", err
	}
	defer conn.Close()
	mu.Lock()
	defer mu.Unlock()
	return dialled, nil
}

// byWays returns a copy of the DSN that tries only the given hosts and TLS settings, in that order.
func byWays(dsn *pgconn.Config, ways []host) *pgconn.Config {
	dsn = dsn.Copy()
	dsn.Host = ways[0].Host
	dsn.Port = ways[0].Port
	dsn.TLSConfig = ways[0].TLSConfig
	dsn.Fallbacks = nil
	for _, h := range ways[1:] {
		dsn.Fallbacks = append(dsn.Fallbacks, h.FallbackConfig)
	}
	dsn.ConnectTimeout = cmp.Or(dsn.ConnectTimeout, hostTimeout)
	return dsn
}

// pinned returns a DSN that leads only to the server that a host was connected to. It returns nil if the DSN lacks that host.
func pinned(dsn *pgconn.Config, h host) *pgconn.Config {
	groups := hostsOf(dsn)
	at := indexOf(groups, h.address())
	if at < 0 {
		return nil
	}
	dsn = byWays(dsn, groups[at])
	dsn.ValidateConnect = nil // keep watching this server for its clients, even if it has become a standby
	if ip, _, err := net.SplitHostPort(h.connected); err == nil {
		dsn.LookupFunc = func(context.Context, string) ([]string, error) { return []string{ip}, nil }
	}
	return dsn
}
