package proxy

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/telemetry"
	"pglockorder/wire"
)

const (
	authOK        = 0
	authSASL      = 10
	authSASLFinal = 12
)

// login is what matters only until the server is first ready.
type login struct {
	address              string
	local                bool
	clientTLS, serverTLS bool
	replication          bool
	challenged           bool // the server is waiting for the client's answer
	proven               bool // it has had one
	deadline             time.Time
	timer                *time.Timer
}

// logIn relays authentication. The client's other messages wait until the server has admitted it.
func (s *session) logIn() {
	for s.phase == loggingIn {
		kind, size, ok := s.fromServer.Next(&s.out.ToClient)
		if ok && size > maxMessage {
			s.end(fatal("08P01", "the upstream server does not speak PostgreSQL's protocol"))
			return
		}
		body, whole := s.fromServer.Body(max(size, wire.HeaderSize))
		if !whole {
			break
		}
		if s.loginReply(kind, body) {
			s.out.ToClient = wire.Append(s.out.ToClient, kind, body)
		}
		s.fromServer.Skip(size)
	}
	if s.phase != loggingIn {
		return
	}
	// Whatever answers a challenge is the server's to judge, but only one message per challenge.
	_, size, ok := s.fromClient.Next(&s.out.ToServer)
	if ok && s.login.challenged {
		s.fromClient.Pass(&s.out.ToServer, size)
		s.login.challenged = false
		s.login.proven = true
	}
	s.stalled = s.fromClient.Buffered() > 0 && !s.login.challenged
	if l := s.login; !l.deadline.IsZero() && !time.Now().Before(l.deadline) {
		s.turnAway(telemetry.LoginTimeout, fatal("57014", "the login took longer than pglockorder's limits.login_timeout"))
	}
}

func (s *session) turnAway(reason telemetry.Refusal, why *wire.Report) {
	s.server.reporter.Refused(reason, s.login.address, why.Get(wire.Message))
	s.end(why)
}

// loginReply reports whether the message goes to the client as it is.
func (s *session) loginReply(kind byte, body []byte) bool {
	switch kind {
	case wire.Authentication:
		return s.authentication(body)
	case wire.ParameterStatus:
		s.parameterStatus(body)
	case wire.BackendKeyData:
		c := wire.Read(body)
		s.key = slices.Clone(body)
		s.PID = c.Uint32()
	case wire.ErrorResponse:
		s.out.ToClient = s.explainBinding(wire.ParseReport(body)).Append(s.out.ToClient, kind)
		return false
	case wire.ReadyForQuery:
		s.admitted()
	}
	return true
}

func (s *session) authentication(body []byte) bool {
	l, c := s.login, wire.Read(body)
	code := c.Uint32()
	l.challenged = code != authOK && code != authSASLFinal
	switch {
	case code == authOK && !l.proven && !l.local && !s.epoch.AllowTrust:
		s.turnAway(telemetry.Trust, fatal(codeNotAuthorized, "pglockorder refuses a login from another host that PostgreSQL admitted without a password").
			Set(wire.Detail, "pg_hba.conf sees the proxy's address, so its trust or peer line would admit anyone who can reach the proxy.").
			Set(wire.Hint, "Require a password for the proxy's address in pg_hba.conf, or set allow_trust."))
		return false
	case code == authSASL && !l.clientTLS:
		// Without TLS there is no channel to bind to, and libpq takes the offer for an attack.
		offers := slices.DeleteFunc(bytes.SplitAfter(c.Rest(), []byte{0}), func(name []byte) bool { return bytes.HasSuffix(name, []byte("-PLUS\x00")) })
		s.out.ToClient = wire.Append(s.out.ToClient, wire.Authentication, body[:4], bytes.Join(offers, nil))
		return false
	}
	return true
}

func (s *session) explainBinding(failure *wire.Report) *wire.Report {
	scram := strings.HasPrefix(failure.Get(wire.Routine), "read_client_")
	if scram && s.login.clientTLS && s.login.serverTLS {
		// Many drivers show only the message.
		failure.Extend(wire.Message, ": ", "channel binding cannot cross pglockorder, which ends TLS; connect with channel_binding=disable")
		failure.Extend(wire.Hint, " ", "Connect with channel_binding=disable, or give pglockorder the database's own certificate and key.")
	}
	return failure
}

func (s *session) admitted() {
	if s.login.timer != nil {
		s.login.timer.Stop()
	}
	s.phase = following
	s.status = wire.Idle
	s.stalled = false
	if s.login.replication {
		s.phase = passing
	} else {
		s.db = s.server.acquire(s.Database)
		s.stale = true
	}
	s.login = nil
	s.configure(s.epoch)
	s.unlocked(func() {
		s.server.parties.Join(&s.Party)
		s.server.mu.Lock()
		defer s.server.mu.Unlock()
		s.server.byPID[s.PID] = s
	})
}
