package proxy

import (
	"cmp"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"pglockorder/config"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/relay"
	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
	"pglockorder/internal/telemetry"
	"pglockorder/policy"
	"pglockorder/wire"
)

// Limits of one connection.
const (
	// maxMessage bounds a message that is held whole to be read. A larger one is streamed unanalysed.
	maxMessage = 16 << 20
	// largeMessage is the size from which reading a message counts as slow work.
	largeMessage = 64 << 10
	// maxRequests bounds the requests in flight. Past it the client waits, as it would for a busy server.
	maxRequests = 50_000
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

// A session is the state machine of one connection. It does no I/O: the driver gives it bytes and takes bytes from it.
// For slow work it sets slow and returns, and the driver calls it again where it may block.
type session struct {
	deadlock.Party // its mutex guards the whole session

	server *Server
	host   host
	key    []byte // BackendKeyData
	wake   func()

	// For the length of one call.
	out            *relay.Output
	mayBlock, slow bool
	impatient      bool // it may parse, but not wait
	now            time.Duration
	scratch        *scratch

	phase           phase
	login           *login
	fromClient      wire.Reader
	fromServer      wire.Reader
	queue           wire.Queue[step]
	status          wire.Status
	clientClosed    bool
	stalled         bool // the client's next message must wait for the server
	emptying        bool // and for the queue to empty
	cancelled       bool // a cancel request is for a message that the proxy holds, or for a migration
	cancelsInFlight int
	idleSince       time.Duration
	migration       *migration

	epoch     *epoch
	behaviour config.Behaviour
	source    record.Source
	db        *database
	stale     bool // the catalog may lack something that this session knows of
	blind     bool // analysis has been turned off

	environment
	transactions
	statements
}

// scratch is memory that sessions borrow for one call.
type scratch struct {
	statement  sqltext.Statement
	binder     statement.Binder
	args       statement.Args
	parameters []statement.Parameter
	verdict    policy.Verdict
	row        [][]byte
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func (s *session) borrow() *scratch {
	if s.scratch == nil {
		s.scratch = scratches.Get().(*scratch)
	}
	return s.scratch
}

func (s *session) giveBack() {
	if sc := s.scratch; sc != nil {
		sc.statement.Shrink()
		sc.binder.Shrink()
		clear(sc.parameters)
		clear(sc.row)
		s.scratch = nil
		sc.args = statement.Args{}
		sc.parameters = sc.parameters[:0]
		sc.row = sc.row[:0]
		scratches.Put(sc)
	}
}

func (s *Server) newSession(startup *wire.Startup, b *backend, l login) *session {
	asked := startup.Parameters
	l.replication = asked["replication"] != "" && !slices.Contains([]string{"false", "off", "no", "0"}, strings.ToLower(asked["replication"]))
	c := &session{server: s, host: b.host, login: &l}
	c.Client = event.Client{Database: cmp.Or(asked["database"], asked["user"]), Role: asked["user"], Application: asked["application_name"]}
	c.Server = b.host.address()
	c.startWith(asked)
	c.fromServer.Feed(b.greeting)
	c.fromServer.Keep()
	return c
}

// Start implements relay.Machine.
func (s *session) Start(wake func()) {
	s.wake = wake
	if !s.login.deadline.IsZero() {
		s.login.timer = time.AfterFunc(time.Until(s.login.deadline), wake)
	}
	s.server.mu.Lock()
	s.server.sessions[s] = true
	s.server.mu.Unlock()
}

// FromClient implements relay.Machine.
func (s *session) FromClient(data []byte, out *relay.Output) {
	s.Lock()
	s.fromClient.Feed(data)
	s.run(false, out)
}

// FromServer implements relay.Machine.
func (s *session) FromServer(data []byte, out *relay.Output) {
	s.Lock()
	s.fromServer.Feed(data)
	s.run(false, out)
}

// ClientClosed implements relay.Machine.
func (s *session) ClientClosed(out *relay.Output) {
	s.Lock()
	s.clientClosed = true
	s.run(false, out)
}

// Resume implements relay.Machine.
func (s *session) Resume(mayBlock bool, out *relay.Output) {
	s.Lock()
	s.run(mayBlock, out)
}

// run takes both directions as far as they can go, and unlocks the session.
func (s *session) run(mayBlock bool, out *relay.Output) {
	defer s.Unlock()
	s.out = out
	s.mayBlock = mayBlock
	s.slow = false
	s.now = event.Now()
	if !s.advance() {
		s.advance()
	}
	if s.server.draining.Load() && s.isIdle() {
		out.ToServer = wire.Append[string](out.ToServer, wire.Terminate)
		s.end(fatal("57P01", "terminating connection because pglockorder is shutting down"))
	}
	s.fromClient.Keep()
	s.fromServer.Keep()
	s.giveBack()
	out.State = relay.State{
		Slow:   s.slow,
		Full:   s.stalled && s.fromClient.Buffered() >= maxWaiting,
		Hangup: s.clientClosed && !s.slow && (s.migration == nil && !s.stalled || s.migration != nil && s.migration.checksClient),
		Done:   s.phase == ended,
	}
	s.out = nil
}

// advance reports false if a panic cut it short.
func (s *session) advance() (finished bool) {
	defer func() {
		if !finished {
			s.giveUp(recover())
		}
	}()
	if e := s.server.epoch.Load(); e != s.epoch {
		s.configure(e)
	}
	if s.phase == loggingIn {
		s.logIn()
	}
	for more := true; more && s.phase == following && s.readServer() && s.resumeMigration(); {
		s.readClient()
		more = !s.slow && s.migration.due()
	}
	if s.phase == passing {
		s.fromServer.Pass(&s.out.ToClient, wire.Endless)
		s.fromClient.Pass(&s.out.ToServer, wire.Endless)
	}
	return true
}

func (s *session) configure(e *epoch) {
	s.epoch = e
	s.View.Values = e.Values
	s.behaviour = e.For(config.Client{Database: s.Database, Role: s.Role, Application: s.Application})
	if s.phase != loggingIn {
		s.source = s.server.auditor.Source(s.Client)
	}
}

func (s *session) notePanic(cause any) {
	s.blind = true
	s.server.reporter.Panics.Inc()
	s.server.log.Error("analysis panicked and is off for this connection",
		telemetry.Who(s.Client, zap.String("panic", fmt.Sprint(cause)), zap.ByteString("stack", debug.Stack()))...)
}

// giveUp falls back on relaying bytes. Messages are read before they are passed on, so none is lost or doubled.
func (s *session) giveUp(cause any) {
	s.notePanic(cause)
	s.server.parties.Retract(&s.Party)
	s.scratch = nil
	s.Running = nil
	s.slow = false
	s.stalled = false
	if s.phase == following && s.migration == nil {
		s.phase = passing
		return
	}
	// The login is not yet checked, or the server owes replies that the client never asked for.
	s.end(fatal("XX000", "internal error in pglockorder; see its log"))
}

func (s *session) end(why *wire.Report) {
	s.phase = ended
	if !s.fromServer.Streaming() {
		s.out.ToClient = why.Append(s.out.ToClient, wire.ErrorResponse)
	}
}

func (s *session) isIdle() bool {
	return s.phase == following && s.status == wire.Idle && s.queue.Len() == 0 && !s.queue.Unsynced() && s.migration == nil &&
		s.fromClient.Buffered()+s.fromServer.Buffered() == 0 && !s.fromClient.Streaming() && !s.fromServer.Streaming()
}

// canBlock reports whether slow work may be done now. If not, the caller must return without using its message.
func (s *session) canBlock() bool {
	s.slow = !s.mayBlock
	return s.mayBlock
}

// unlocked runs work that blocks, or that locks other sessions.
func (s *session) unlocked(work func()) {
	s.Unlock()
	defer func() {
		s.Lock()
		s.now = event.Now()
	}()
	work()
}

// tell sends the client a notice, at a point between two of the server's messages.
func (s *session) tell(notice *wire.Report) {
	s.out.ToClient = notice.Append(s.out.ToClient, wire.NoticeResponse)
}

// Close implements relay.Machine.
func (s *session) Close() {
	s.Lock()
	s.phase = ended
	s.now = event.Now()
	if s.login != nil && s.login.timer != nil {
		s.login.timer.Stop()
	}
	if s.migration != nil {
		s.migration.stop()
	}
	s.server.parties.Retract(&s.Party)
	holder := s.Running != nil || s.Session.Len() > 0 || s.Recent[0] != nil
	if !s.blind {
		s.checkIdle()
		s.finishAll()
	}
	s.fromClient = wire.Reader{}
	s.fromServer = wire.Reader{}
	s.queue = wire.Queue[step]{}
	s.statements = statements{}
	s.Unlock()

	if s.db != nil {
		s.server.releaseDatabase(s.db)
	}
	if holder {
		// A survivor may leave before the victim's error is read.
		time.AfterFunc(keepFinished, func() { s.server.parties.Leave(&s.Party) })
	} else {
		s.server.parties.Leave(&s.Party)
	}
	s.server.leave(s)
}
