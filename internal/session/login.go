package session

import (
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/dialogue"
	"pglockorder/internal/message"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/track"
	"pglockorder/wire"
)

// Login is what matters only until the server is first ready.
type Login struct {
	Address              string // the client's
	Local                bool   // the client is on this host
	ClientTLS, ServerTLS bool
	Deadline             time.Time // zero if there is none

	replication bool
	challenged  bool // the server is waiting for the client's answer
	proven      bool // it has had one
	timer       *time.Timer
}

func (l *Login) stopTimer() {
	if l != nil && l.timer != nil {
		l.timer.Stop()
	}
}

// isReplication reads the start-up parameter as the server does, which takes any start of a word for the whole.
func isReplication(value string) bool {
	value = strings.ToLower(value)
	return !strings.HasPrefix("false", value) && !strings.HasPrefix("no", value) && value != "of" && value != "off" && value != "0"
}

// logIn relays authentication. The client's other messages wait until the server has admitted it.
func (s *Session) logIn() {
	s.readLoginReplies()
	if s.phase != loggingIn {
		return
	}
	l := s.login
	// Whatever answers a challenge is the server's to judge, but only one message per challenge.
	_, size, arrived := s.fromClient.Next(&s.call.out.ToServer)
	if arrived && l.challenged {
		s.fromClient.Pass(&s.call.out.ToServer, size)
		l.challenged = false
		l.proven = true
	}
	s.wait = forLogin
	if l.challenged {
		s.wait = forBytes
	}
	if !l.Deadline.IsZero() && !time.Now().Before(l.Deadline) {
		s.turnAway(telemetry.LoginTimeout, message.Fatal(message.QueryCancelled, "the login took longer than pglockorder's limits.login_timeout"))
	}
}

func (s *Session) readLoginReplies() {
	for s.phase == loggingIn {
		kind, size, arrived := s.fromServer.Next(&s.call.out.ToClient)
		if !arrived {
			return
		}
		if size > maxMessage {
			s.end(message.Fatal(message.ProtocolViolation, "the upstream server does not speak PostgreSQL's protocol"))
			return
		}
		body, whole := s.fromServer.Body(size)
		if !whole {
			return
		}
		if s.loginReply(kind, body) == relayed {
			s.fromServer.Pass(&s.call.out.ToClient, size)
		} else {
			s.fromServer.Skip(size)
		}
	}
}

func (s *Session) turnAway(reason telemetry.Refusal, why *pgproto3.ErrorResponse) {
	s.shared.Reporter.Refused(reason, s.login.Address, why.Message)
	s.end(why)
}

func (s *Session) loginReply(kind byte, body []byte) fate {
	switch kind {
	case wire.Authentication:
		return s.authentication(body)
	case wire.ParameterStatus:
		s.parameterStatus(body)
	case wire.BackendKeyData:
		fields := wire.Read(body)
		s.tracker.Client.PID = fields.Uint32()
		s.key = slices.Clone(body)
	case wire.ErrorResponse:
		failure := wire.ParseReport(body)
		s.explainChannelBinding(failure)
		s.sendFailure(failure)
		return kept
	case wire.ReadyForQuery:
		s.admitted()
	}
	return relayed
}

func (s *Session) authentication(body []byte) fate {
	l := s.login
	fields := wire.Read(body)
	kind := fields.Uint32()
	l.challenged = kind != pgproto3.AuthTypeOk && kind != pgproto3.AuthTypeSASLFinal
	if kind == pgproto3.AuthTypeOk && !l.proven && !l.Local && !s.config.AllowTrust {
		refusal := message.Fatal(message.NotAuthorized, "pglockorder refuses a login from another host that PostgreSQL admitted without a password")
		refusal.Detail = "pg_hba.conf sees the proxy's address, so its trust or peer line would admit anyone who can reach the proxy."
		refusal.Hint = "Require a password for the proxy's address in pg_hba.conf, or set allow_trust."
		s.turnAway(telemetry.Trust, refusal)
		return kept
	}
	var offer pgproto3.AuthenticationSASL
	if kind == pgproto3.AuthTypeSASL && !l.ClientTLS && offer.Decode(body) == nil {
		// Without TLS there is no channel to bind to, and libpq takes the offer for an attack.
		offer.AuthMechanisms = slices.DeleteFunc(offer.AuthMechanisms, func(name string) bool { return strings.HasSuffix(name, "-PLUS") })
		s.sendToClient(&offer)
		return kept
	}
	return relayed
}

func (s *Session) explainChannelBinding(failure *wire.Report) {
	inSCRAM := strings.HasPrefix(failure.Get(wire.Routine), "read_client_")
	if inSCRAM && s.login.ClientTLS && s.login.ServerTLS {
		// Many drivers show only the message.
		failure.Extend(wire.Message, ": ", "channel binding cannot cross pglockorder, which ends TLS; connect with channel_binding=disable")
		failure.Extend(wire.Hint, " ", "Connect with channel_binding=disable, or give pglockorder the database's own certificate and key.")
	}
}

func (s *Session) admitted() {
	replication := s.login.replication
	s.login.stopTimer()
	s.login = nil
	s.phase = following
	s.status = wire.Idle
	s.wait = notWaiting
	s.configure(s.config)
	client := s.tracker.Client
	s.unlocked(func() {
		if !replication {
			s.planner = planner{database: s.host.Database(client)}
		}
		s.host.Admitted(s, client, s.key)
	})
	if replication {
		s.phase = passing
		return
	}
	s.dialogue = dialogue.Start(conn{s}, s.askDefaults)
}

// askDefaults reads the settings that the session has started with. They can come from the server's config, the role,
// the database, the start-up packet or a login trigger, so only the session itself knows them for sure.
// It overlaps the client's first round trip.
func (s *Session) askDefaults(d *dialogue.Dialogue) {
	var questions []dialogue.Statement
	for v := range track.VariableCount {
		questions = append(questions, dialogue.Show(v.String()))
	}
	// A cancel request or a tiny statement_timeout can fail it. Without an answer, the settings stay unknown.
	const tries = 3
	for range tries {
		d.Query(questions...)
		if answers := d.TakeValues(); len(answers) == len(questions) {
			s.tracker.SetDefaults(track.Defaults(answers))
			return
		}
	}
}
