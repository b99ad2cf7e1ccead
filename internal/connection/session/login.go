package session

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/telemetry"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// Login holds the state that is needed only until the server's first ReadyForQuery.
type Login struct {
	Address              string // the client's
	Trusted              bool   // it may log in without a challenge
	ClientTLS, ServerTLS bool
	Proven               bool      // the client has answered at least one challenge
	Deadline             time.Time // zero if there is none

	replication bool
	challenged  bool // the server is waiting for the client's answer
	timer       *time.Timer
}

func (l *Login) stopTimer() {
	if l != nil && l.timer != nil {
		l.timer.Stop()
	}
}

// isReplication parses the replication start-up parameter as the server does, which accepts prefixes such as "f" for
// "false".
func isReplication(value string) bool {
	value = strings.ToLower(value)
	return !strings.HasPrefix("false", value) && !strings.HasPrefix("no", value) && value != "of" && value != "off" && value != "0"
}

// lockTimeoutOption matches -c lock_timeout=5s and --lock-timeout=5s, but not deadlock_timeout.
var lockTimeoutOption = regexp.MustCompile(`(?i)(^|\s|-c|--)lock[_-]timeout=`)

func setsLockTimeout(parameters map[string]string) bool {
	return parameters["lock_timeout"] != "" || lockTimeoutOption.MatchString(parameters["options"])
}

// logIn relays authentication. The client's other messages wait until the server has admitted it.
func (s *Session) logIn() {
	s.readLoginReplies()
	if s.phase != loggingIn {
		return
	}
	l := s.login
	// Forward exactly one client message per authentication challenge, whatever its type. The server validates it.
	_, size, arrived := s.fromClient.Next(&s.call.out.ToServer)
	if arrived && l.challenged {
		s.fromClient.Pass(&s.call.out.ToServer, size)
		l.challenged = false
		l.Proven = true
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

func (s *Session) turnAway(reason telemetry.RefusalReason, why *pgproto3.ErrorResponse) {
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
		failure := wire.ParseErrorFields(body)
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
	var offer pgproto3.AuthenticationSASL
	isOffer := kind == pgproto3.AuthTypeSASL && offer.Decode(body) == nil
	switch {
	case s.config.RequiresSCRAM && !l.mayBind(kind, offer):
		s.turnAway(telemetry.Trust, message.Fatal(message.NotAuthorized,
			"channel_binding=require is set, but the server asks for a login without channel binding"))
		return kept
	case kind == pgproto3.AuthTypeOk && !l.Proven && !l.Trusted && !s.config.AllowTrust:
		s.turnAway(telemetry.Trust, trustRefusal())
		return kept
	case isOffer && !l.ClientTLS:
		// Without TLS there is no channel to bind to, and libpq takes the offer for an attack.
		offer.AuthMechanisms = slices.DeleteFunc(offer.AuthMechanisms, bindsChannel)
		s.sendToClient(&offer)
		return kept
	}
	return relayed
}

func bindsChannel(mechanism string) bool { return strings.HasSuffix(mechanism, "-PLUS") }

// mayBind reports whether a message of the server's is part of a SCRAM exchange that could have channel binding.
func (l *Login) mayBind(kind uint32, offer pgproto3.AuthenticationSASL) bool {
	switch kind {
	case pgproto3.AuthTypeSASL:
		return l.ServerTLS && slices.ContainsFunc(offer.AuthMechanisms, bindsChannel)
	case pgproto3.AuthTypeSASLContinue, pgproto3.AuthTypeSASLFinal, pgproto3.AuthTypeOk:
		return l.Proven
	}
	return false
}

func trustRefusal() *pgproto3.ErrorResponse {
	refusal := message.Fatal(message.NotAuthorized, "pglockorder refuses a login without a password from another host or OS user; "+
		"require a password in pg_hba.conf, or set allow_trust")
	refusal.Detail = "PostgreSQL sees the proxy's address and OS user, so its trust, peer or ident line would admit anyone who can reach the proxy."
	return refusal
}

func (s *Session) explainChannelBinding(failure *wire.ErrorFields) {
	inSCRAM := strings.HasPrefix(failure.Get(wire.Routine), "read_client_")
	if inSCRAM && s.login.ClientTLS && s.login.ServerTLS {
		// Many drivers show only the message.
		failure.Extend(wire.Message, ": ", "channel binding cannot cross pglockorder, which ends TLS; set login: password in its config, or connect with "+
			"channel_binding=disable (JDBC: channelBinding=disable; Npgsql: Channel Binding=Disable)")
		failure.Extend(wire.Hint, " ", "Or give pglockorder the database's own certificate and key.")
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
			s.planner = planning{database: s.host.Database(client)}
			s.counting.counters = s.planner.database.Counters()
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
// The query runs while ReadyForQuery and the client's first message are in transit.
func (s *Session) askDefaults(d *dialogue.Dialogue) {
	var questions []dialogue.OwnStatement
	for v := range track.VariableCount {
		questions = append(questions, dialogue.Show(v.String()))
	}
	// A cancel request or a tiny statement_timeout can fail it. Without an answer, the settings stay unknown.
	const tries = 3
	for range tries {
		asked := event.Now()
		d.Query(questions...)
		s.planner.firstRoundTrip = event.Now() - asked
		if answers := d.TakeValues(); len(answers) == len(questions) {
			s.tracker.SetDefaults(track.Defaults(answers))
			return
		}
	}
}
