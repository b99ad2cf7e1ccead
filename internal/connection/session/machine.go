package session

import (
	"fmt"
	"runtime/debug"
	"sync"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"pglockorder/internal/connection/relay"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/telemetry"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// A call holds the state that exists only for the duration of one call from the relay driver.
type call struct {
	out      *relay.Output
	mayBlock bool
	scratch  *scratch
}

// scratch is memory that sessions borrow for one call, so that an idle one needs none.
type scratch struct {
	statement  lexer.Statement
	binder     planner.Binder
	args       planner.Args
	parameters []planner.Parameter
	verdict    track.Ruling
	row        [][]byte
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func (c *call) borrow() *scratch {
	if c.scratch == nil {
		c.scratch = scratches.Get().(*scratch)
	}
	return c.scratch
}

func (c *call) end() {
	if sc := c.scratch; sc != nil {
		sc.statement.Shrink()
		sc.binder.Shrink()
		sc.args = planner.Args{}
		clear(sc.parameters)
		sc.parameters = sc.parameters[:0]
		clear(sc.row)
		sc.row = sc.row[:0]
		scratches.Put(sc)
	}
	*c = call{}
}

// FromClient implements relay.Machine.
func (s *Session) FromClient(data []byte, out *relay.Output) {
	s.noticeCancel(s.holdsMessage())
	s.fromClient.Feed(data)
	s.received(out)
}

// FromServer implements relay.Machine.
func (s *Session) FromServer(data []byte, out *relay.Output) {
	s.noticeCancel(s.holdsMessage())
	s.fromServer.Feed(data)
	s.heard = true
	s.received(out)
}

// received processes newly fed bytes. With a huge ledger or a long pipeline it moves the work from the event loop to a
// goroutine, since growing or ending either takes milliseconds, which would delay other connections.
func (s *Session) received(out *relay.Output) {
	if s.memory.huge || s.queue.Len() >= longPipeline {
		s.wait = forGoroutine
	}
	s.run(false, out)
}

// ClientClosed implements relay.Machine.
func (s *Session) ClientClosed(out *relay.Output) {
	s.clientClosed = true
	s.Resume(false, out)
}

// Resume implements relay.Machine.
func (s *Session) Resume(mayBlock bool, out *relay.Output) {
	s.noticeCancel(s.holdsMessage())
	s.run(mayBlock, out)
}

// run takes both directions as far as they can go.
func (s *Session) run(mayBlock bool, out *relay.Output) {
	if s.enter(mayBlock) {
		s.call = call{out: out, mayBlock: mayBlock}
		now := event.Now()
		s.tracker.SetTime(now)
		s.forgetInterruption()
		s.advanceOrGiveUp()
		s.call.end()
		s.countMemory()
		if mayBlock {
			now = event.Now()
		}
		s.updateWatch(now)
		s.mu.Unlock()
	}
	s.fromClient.Keep()
	s.fromServer.Keep()
	out.Needs = relay.Needs{
		Slow:   s.wait == forGoroutine,
		Full:   s.holdsMessage() && s.fromClient.Buffered() >= maxWaiting,
		Hangup: s.clientClosed && s.hasSentAll(),
		Done:   s.phase == ended,
	}
}

// enter locks the session's mutex and reports true. A call that may not block gets false instead, and is repeated on a
// goroutine, if the mutex is already held or if the session is already waiting for such a goroutine.
func (s *Session) enter(mayBlock bool) bool {
	switch {
	case mayBlock:
		s.mu.Lock()
		if s.wait == forGoroutine {
			s.wait = notWaiting
		}
	case s.wait == forGoroutine || !s.mu.TryLock():
		s.wait = forGoroutine
		return false
	}
	return true
}

// holdsMessage reports whether the client has sent something that the session keeps from the server on purpose.
func (s *Session) holdsMessage() bool {
	return s.wait != notWaiting && s.wait != forBytes && s.fromClient.Buffered() > 0
}

// hasSentAll reports whether the server may be told that the client has left.
func (s *Session) hasSentAll() bool {
	switch {
	case s.wait == forGoroutine:
		return false
	case s.migration != nil:
		return s.migration.ServerChecksClient()
	}
	return s.dialogue == nil && !s.holdsMessage()
}

// advanceOrGiveUp calls advance and recovers from a panic in it, so that a bug in the proxy need not close the connection.
func (s *Session) advanceOrGiveUp() {
	defer func() {
		if cause := recover(); cause != nil {
			s.giveUp(cause)
		}
	}()
	s.advance()
}

// advance handles all that has arrived from both sides, as far as it can.
func (s *Session) advance() {
	if c := s.shared.Config.Load(); c != s.config {
		s.configure(c)
	}
	if s.phase == loggingIn {
		s.logIn()
	}
	if s.phase == following {
		s.follow()
	}
	if s.phase == passing {
		s.passEverything()
	}
	if s.shared.Draining.Load() && s.isIdle() {
		s.sendToServer(&pgproto3.Terminate{})
		s.end(message.Fatal(message.AdminShutdown, "terminating connection because pglockorder is shutting down"))
	}
}

func (s *Session) passEverything() {
	s.wait = notWaiting
	s.fromServer.Pass(&s.call.out.ToClient, wire.Endless)
	s.fromClient.Pass(&s.call.out.ToServer, wire.Endless)
}

// follow handles the server's messages, then any dialogue, then the client's messages, which may start a dialogue.
func (s *Session) follow() {
	if s.queryAt > 0 {
		// The queue holds part of a Query that the server has not seen, so no reply may be matched to it yet.
		s.wait = s.readClient()
		if s.wait == forGoroutine {
			return
		}
	}
	for {
		if s.readServer() == forGoroutine || s.resumeDialogue() == forGoroutine {
			s.wait = forGoroutine
			return
		}
		s.wait = s.readClient()
		if s.wait == forGoroutine || !s.isDialogueDue() {
			return
		}
	}
}

func (s *Session) isIdle() bool {
	quiet := func(r *wire.Reader) bool { return r.Buffered() == 0 && !r.Streaming() }
	return s.phase == following && s.status == wire.Idle && s.dialogue == nil &&
		s.queue.Len() == 0 && !s.queue.Unsynced() && quiet(&s.fromClient) && quiet(&s.fromServer)
}

// unlocked runs work with the session's mutex released. It is for work that blocks or that locks other sessions.
func (s *Session) unlocked(work func()) {
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		s.tracker.SetTime(event.Now())
		s.noticeCancel(s.fromClient.Buffered() > 0)
	}()
	work()
}

func (s *Session) sendToServer(m pgproto3.FrontendMessage) {
	s.call.out.ToServer = message.Append(s.call.out.ToServer, m)
}

// sendToClient sends a message of the proxy's own. It must not be called while a server message is only partly relayed.
func (s *Session) sendToClient(m pgproto3.BackendMessage) {
	s.call.out.ToClient = message.Append(s.call.out.ToClient, m)
}

func (s *Session) sendFailure(failure *wire.ErrorFields) {
	s.call.out.ToClient = failure.Append(s.call.out.ToClient, wire.ErrorResponse)
}

func (s *Session) end(why *pgproto3.ErrorResponse) {
	s.phase = ended
	if !s.fromServer.Streaming() {
		s.sendToClient(why)
	}
}

func (s *Session) notePanic(cause any) {
	s.planner.off = true
	s.shared.Reporter.Panics.Inc()
	s.shared.Reporter.Log.Error("analysis panicked and is off for this connection",
		telemetry.Who(s.tracker.Client, zap.String("panic", fmt.Sprint(cause)), zap.ByteString("stack", debug.Stack()))...)
}

// giveUp stops all analysis after a panic and relays raw bytes from then on. No message is lost or sent twice, because each
// is analysed before it is passed on.
func (s *Session) giveUp(cause any) {
	s.notePanic(cause)
	s.planner.endMakingWay()
	s.tracker = track.New(s.tracker.Client, &s.observer)
	s.call.scratch = nil
	s.wait = notWaiting
	if s.phase == following && s.dialogue == nil {
		s.phase = passing
		s.passEverything()
		return
	}
	// Relaying is not safe: either the login has not been checked yet, or replies to the proxy's hidden statements are still
	// due.
	s.end(message.Fatal(message.InternalError, "internal error in pglockorder; see its log"))
}
