package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"pglockorder/config"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/connection/osuser"
	"pglockorder/internal/connection/relay"
	"pglockorder/internal/connection/session"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/telemetry"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// spareArrivals is how many connections past the limit may be starting up, so that cancel requests still get through.
const spareArrivals = 256

// lastCall is how long the proxy waits for a start-up packet when it is shutting down or out of file descriptors. The packet
// may be a cancel request, which is still served.
const lastCall = time.Second

func (s *Server) accept() {
	var spare spareFiles
	spare.refill()
	defer spare.freeAll()
	for failing := false; ; {
		conn, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if isOutOfFiles(err) && spare.free() {
			continue
		}
		if err != nil && !failing {
			s.log.Error("cannot accept connections; if files have run out, raise the limit to twice limits.connections", zap.Error(err))
		}
		failing = err != nil
		if failing {
			time.Sleep(20 * time.Millisecond)
			continue
		}
		hasFiles := spare.refill()
		s.open.Go(func() {
			handedOver := false
			s.container.Contain(panics.Login, func() { handedOver = s.greet(conn, hasFiles) })
			if !handedOver {
				_ = conn.Close() // the client learns of the end either way
			}
		})
	}
}

// greet takes a connection through its start-up, and reports whether the driver has taken it over.
func (s *Server) greet(conn net.Conn, hasFiles bool) (handedOver bool) {
	e := s.epoch.Load()
	client := relay.Leg{Socket: relay.NewSocket(conn)}
	ctx, cancel := s.ctx, func() {}
	if !hasFiles {
		ctx, cancel = context.WithTimeout(ctx, lastCall) // other clients are waiting for its file descriptor
	} else if e.Limits.LoginTimeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, e.Limits.LoginTimeout)
	}
	defer cancel()

	startup := s.readStartup(ctx, &client, e)
	switch {
	case startup == nil:
	case startup.Cancel:
		s.relayCancel(ctx, startup)
	case s.shared.Draining.Load():
		// With this code, a client that knows another replica tries it.
		sendLast(client, message.Fatal(message.CannotConnectNow, "pglockorder is shutting down"))
	case e.TLS.IsRequiredOfAll() && client.TLS == nil:
		refusal := message.Fatal(message.NotAuthorized, "pglockorder requires TLS")
		refusal.Hint = "Connect with sslmode=require or stricter."
		s.refuse(client, telemetry.Plaintext, refusal)
	case !hasFiles:
		s.refuse(client, telemetry.OutOfFiles, outOfFiles())
	case !s.admit(e):
		s.refuse(client, telemetry.TooMany, tooMany(e))
	default:
		return s.connect(ctx, e, client, startup)
	}
	return false
}

// connect gives a client that has been admitted its server connection, and hands both to the driver.
func (s *Server) connect(ctx context.Context, e *epoch, client relay.Leg, startup *wire.Startup) (handedOver bool) {
	c := &connection{server: s, endLogin: func() {}}
	defer func() {
		if !handedOver {
			c.endLogin()
			s.leave(nil)
		}
	}()
	caller := s.callers.Identify(client.Socket.Conn)
	var listener *tape.Listener
	if recorder := s.recorder.Load(); recorder != nil && *recorder != nil {
		listener = (*recorder).Login(ctx, startup.Parameters, s.makeWay)
	}
	c.endLogin = s.makeWayForLogin(cmp.Or(startup.Parameters["database"], startup.Parameters["user"]))
	server, err := s.upstream.connect(ctx, e, startup.Packet)
	if isOutOfFiles(err) {
		s.refuse(client, telemetry.OutOfFiles, outOfFiles())
		return false
	}
	if err != nil {
		s.refuse(client, telemetry.Unreachable, message.Fatal(message.CannotConnectNow, "pglockorder cannot reach the PostgreSQL server: "+err.Error()))
		return false
	}
	if caller == osuser.OtherHost && client.TLS == nil && server.TLS != nil && !e.TLS.IsWaived() {
		server.close()
		s.refuse(client, telemetry.Plaintext, plaintextRefusal(e))
		return false
	}
	asksPassword := e.Login == config.PasswordLogin && client.TLS != nil && server.bindingOffer() >= 0
	if asksPassword {
		if err := logInWithPassword(ctx, client, server); err != nil {
			server.close()
			s.refuseAfterPassword(client, err)
			return false
		}
	}
	c.host = server.host
	deadline, _ := ctx.Deadline()
	login := session.Login{
		Address:   client.Socket.RemoteAddr().String(),
		Trusted:   isTrusted(caller, server.Socket.RemoteAddr()),
		ClientTLS: client.TLS != nil,
		ServerTLS: server.TLS != nil,
		Proven:    asksPassword,
		Deadline:  deadline,
	}
	var machine relay.Machine = session.New(&s.shared, c, startup.Parameters, server.greeting, login)
	if listener != nil {
		machine = tap{machine, listener}
	}
	s.driver.Relay(client, server.Leg, machine)
	return true
}

func (s *Server) refuseAfterPassword(client relay.Leg, err error) {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		s.reporter.Refused(telemetry.LoginTimeout, client.Socket.RemoteAddr().String(), "the login took longer than limits.login_timeout")
	case !errors.Is(err, errClientLeft) && !errors.Is(err, context.Canceled):
		s.refuse(client, telemetry.Unreachable, message.Fatal(message.CannotConnectNow, "pglockorder cannot log in to the PostgreSQL server: "+err.Error()))
	}
}

// isTrusted reports whether a client may log in when the server asks for no password, as under trust or peer authentication.
// The server sees only the proxy's address and OS user, so it cannot decide that itself.
func isTrusted(caller osuser.Caller, server net.Addr) bool {
	if caller == osuser.UnknownUser {
		// The client is on this host, and its OS user is not known. If the server is on loopback TCP, the client could
		// connect to it directly and match the same trust line of pg_hba.conf.
		tcp, isTCP := server.(*net.TCPAddr)
		return isTCP && tcp.IP.IsLoopback()
	}
	return caller == osuser.OwnUser
}

// plaintextRefusal is the error for a client without TLS whose connection the server would see as encrypted. The remedy is
// in the message rather than the hint, since many drivers show only the message.
func plaintextRefusal(e *epoch) *pgproto3.ErrorResponse {
	remedy := "connect with sslmode=require"
	if e.TLS.Certificate == nil {
		remedy = "give pglockorder a certificate with tls.cert and tls.key"
	}
	refusal := message.Fatal(message.NotAuthorized,
		"pglockorder requires TLS of a client on another host; "+remedy+", or set tls.required: false")
	refusal.Detail = "The proxy reaches PostgreSQL over TLS, so pg_hba.conf and pg_stat_ssl would take this connection to be encrypted."
	return refusal
}

func tooMany(e *epoch) *pgproto3.ErrorResponse {
	return message.Fatal(message.TooManyConnections, fmt.Sprintf("too many clients for pglockorder: limits.connections is %d", e.Limits.Connections))
}

func (s *Server) readStartup(ctx context.Context, client *relay.Leg, e *epoch) *wire.Startup {
	defer s.arriving.Add(-1)
	if int(s.arriving.Add(1)) > e.Limits.Connections+spareArrivals {
		s.refuse(*client, telemetry.TooMany, tooMany(e))
		return nil
	}
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	defer context.AfterFunc(s.closing, func() { time.AfterFunc(lastCall, giveUp) })()
	socket := client.Socket
	keep := context.AfterFunc(ctx, func() { _ = socket.Close() })
	startup, err := wire.Accept(ctx, socket, e.TLS.Certificate)
	client.TLS = startup.TLS
	if !keep() {
		err = ctx.Err()
	}
	address := client.Socket.RemoteAddr().String()
	var refusal wire.StartupError
	var network *net.OpError
	switch {
	case err == nil:
		return startup
	case errors.As(err, &refusal):
		s.refuse(*client, telemetry.BadStartup, message.Fatal(message.ProtocolViolation, refusal.Error()))
	case errors.Is(err, context.DeadlineExceeded):
		s.reporter.Refused(telemetry.LoginTimeout, address, "no start-up packet within limits.login_timeout")
	case errors.Is(err, context.Canceled), errors.Is(err, io.EOF), errors.As(err, &network) && network.Op == "read":
		// A shutdown, or a health check that only connects.
	default:
		s.reporter.Refused(telemetry.BadStartup, address, err.Error())
	}
	return nil
}

func (s *Server) refuse(client relay.Leg, reason telemetry.RefusalReason, why *pgproto3.ErrorResponse) {
	s.reporter.Refused(reason, client.Socket.RemoteAddr().String(), why.Message)
	sendLast(client, why)
}

// sendLast sends a last error, which is small enough never to wait for the client to read.
func sendLast(client relay.Leg, why *pgproto3.ErrorResponse) {
	_, _ = client.Conn().Write(message.Append(nil, why)) // the connection ends either way
}

func (s *Server) admit(e *epoch) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients >= e.Limits.Connections {
		return false
	}
	s.clients++
	s.open.Add(1)
	return true
}

// leave undoes admit. The connection is nil if it never got a session.
func (s *Server) leave(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clients--
	delete(s.connections, c)
	if c != nil && s.byPID[c.pid] == c {
		delete(s.byPID, c.pid)
	}
	s.open.Done()
}
