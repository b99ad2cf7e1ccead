// Package session speaks the protocol of one client's connection: login, framing, prepared statements, portals and
// cancel requests. It is a state machine without I/O, which a relay.Driver feeds with bytes.
//
// A statement goes from client.go (framing) through query.go or execute.go to submit.go, which has it planned, judged
// and recorded by the tracker. Its replies come back through replies.go.
package session

import (
	"cmp"
	"net"
	"sync"
	"time"

	"pglockorder/config"
	"pglockorder/internal/connection/ddl"
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/waits/monitor"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// Limits of one connection.
const (
	// maxMessage bounds a message that is held whole to be read. A larger one is streamed unanalysed.
	maxMessage = 16 << 20
	// largeMessage is the size from which reading a message counts as slow work.
	largeMessage = 64 << 10
	// maxRequests bounds the requests in flight. Past it the client waits, as it would for a busy server.
	maxRequests = 50_000
	// longPipeline is the number of requests in flight from which a connection is handled on a goroutine, because on the
	// event loop it would delay other connections.
	longPipeline = 256
	// maxWaiting bounds what is read from a client whose messages have to wait.
	maxWaiting = 64 << 10
)

type phase uint8

const (
	loggingIn phase = iota
	following
	passing // bytes are relayed unread
	ended
)

// A wait says why the session cannot go on with the next message.
type wait uint8

const (
	notWaiting   wait = iota
	forGoroutine      // the work may block, so the driver must call again where that delays nobody else
	forLogin          // the server has not admitted the client yet
	forRoom           // too many requests are in flight
	forReplies        // all that is in flight must be answered first
	forDialogue       // the proxy is speaking to the server itself
	forCancel         // a cancel request is on its way, and must not hit the message
	forBytes          // more must arrive from the client
)

// A Session is the state machine of one connection. Its driver makes one call at a time, and holds the session's
// mutex during each, since the lock monitor and other sessions look at it too (inspect.go, interrupt.go).
type Session struct {
	shared     *Shared
	host       Host
	clientHost string

	mu      sync.Mutex // guards all that follows, but for what is atomic
	tracker track.Tracker
	wake    func()
	call    call

	phase        phase
	wait         wait
	login        *Login // until it has ended
	key          []byte // BackendKeyData
	fromClient   wire.Reader
	fromServer   wire.Reader
	clientClosed bool
	queue        wire.Queue[request]
	status       wire.TxStatus
	queryAt      int // byte offset at which to resume submitting a Query that had to pause; else 0
	cancel       cancelRequests
	dialogue     *dialogue.Dialogue
	migration    *ddl.Migration // set if the dialogue is running DDL

	config    *config.Config
	behaviour config.Behaviour
	encoding  message.Encoding
	values    keys.TextSettings
	planner   planning
	observer  observer
	counting  counting
	prepared  preparedStatements
	portals   portals
	memory    memory

	watch         monitor.Watch
	heard         bool          // the server has sent something since the watch was last updated
	timedOutAt    *monitor.Poll // the last poll before a migration's lock timeout
	serverVersion uint8         // major
}

// New returns the session for a client whose start-up packet has been forwarded. greeting is the server's first reply to it.
func New(shared *Shared, host Host, parameters map[string]string, greeting []byte, login Login) *Session {
	login.replication = isReplication(parameters["replication"])
	client := event.Client{
		Database:    cmp.Or(parameters["database"], parameters["user"]),
		Role:        parameters["user"],
		Application: parameters["application_name"],
	}
	s := &Session{shared: shared, host: host, login: &login}
	s.observer.session = s
	s.prepared.shared = shared
	s.memory.account.Budget = &shared.Budget
	s.tracker = track.New(client, &s.observer)
	if setsLockTimeout(parameters) {
		s.tracker.LoginLockTimeout = track.Chosen
	}
	s.clientHost, _, _ = net.SplitHostPort(login.Address) // it is a TCP address
	s.fromServer.Feed(greeting)
	s.fromServer.Keep()
	return s
}

// Wake makes the session check its deadlines and Shared.Draining. It may be called from any goroutine.
func (s *Session) Wake() { s.wake() }

// Tidy does the tracker's periodic work, unless the session is busy. Call it about once a second, from any goroutine.
func (s *Session) Tidy() {
	if s.mu.TryLock() {
		defer s.mu.Unlock()
		s.tracker.SetTime(event.Now())
		s.tracker.Tidy()
	}
}

// configure applies a config. It is also called with the current config when application_name changes.
func (s *Session) configure(c *config.Config) {
	client := s.tracker.Client
	s.config = c
	s.behaviour = c.For(config.ClientNames{Database: client.Database, Role: client.Role, Application: client.Application})
	s.tracker.View.Values = c.Values
	s.tracker.Rules = track.Rules{Policy: s.behaviour.Policy, Ignore: c.Ignore, SavepointDepth: c.SavepointDepth, Checking: c.Checking}
	if accepted := s.shared.Accepted.Load(); accepted != nil {
		s.tracker.Rules.Accepted = *accepted
	}
	if s.phase != loggingIn {
		s.observer.source = s.shared.Auditor.Source(client)
	}
}

// Close implements relay.Machine.
func (s *Session) Close() {
	s.shared.Container.Contain(panics.Closing, s.finish)
	s.shared.Container.Contain(panics.Closing, s.free)
	s.host.Left(s)
}

func (s *Session) finish() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.phase = ended
	s.login.stopTimer()
	if s.dialogue != nil {
		s.dialogue.Stop()
	}
	s.tracker.SetTime(event.Now())
	s.tracker.Close()
}

// free lets go of memory. The session itself is kept a little longer, since its ledgers may yet explain a deadlock.
func (s *Session) free() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.memory.account.Set(0)
	s.planner.endMakingWay()
	s.fromClient = wire.Reader{}
	s.fromServer = wire.Reader{}
	s.queue = wire.Queue[request]{}
	s.prepared.clear()
	s.prepared = preparedStatements{}
	s.portals = portals{}
}

// Start implements relay.Machine.
func (s *Session) Start(wake func()) {
	s.wake = wake
	if !s.login.Deadline.IsZero() {
		s.login.timer = time.AfterFunc(time.Until(s.login.Deadline), wake)
	}
	s.host.Started(s)
}
