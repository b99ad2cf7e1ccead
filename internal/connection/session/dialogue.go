package session

import (
	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/connection/ddl"
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/waits/monitor"
	"pglockorder/policy/lock"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

func (s *Session) governsDDL() bool { return ddl.Governs(s.behaviour) && !s.queue.Copying() }

func (s *Session) needsMigration(what lexer.DDL) bool {
	return what.Blocks && s.governsDDL() && !ddl.IsLeftAlone(what, s.behaviour.DDL)
}

func (s *Session) ddlSetup() ddl.MigrationSetup {
	return ddl.MigrationSetup{Conn: conn{s}, Tracker: &s.tracker, Server: s.host, Reporter: s.shared.Reporter, Behaviour: s.behaviour}
}

// migrate consumes the client's next message, which contains DDL, and lets m run it. Later messages wait until m has
// finished.
func (s *Session) migrate(size int, m *ddl.Migration) wait {
	s.fromClient.Skip(size)
	s.migration = m
	s.dialogue = m.Dialogue
	return notWaiting
}

// isDialogueDue reports whether the dialogue can be resumed. A dialogue writes to both sockets, so neither may be in the
// middle of a message. No cancel request may be on its way either, since that could cancel what the dialogue sends next.
func (s *Session) isDialogueDue() bool {
	return s.dialogue != nil && s.phase != ended && s.cancel.inFlight.Load() == 0 && !s.fromServer.Streaming() && !s.fromClient.Streaming() && s.dialogue.Due()
}

func (s *Session) resumeDialogue() wait {
	for s.isDialogueDue() {
		if s.migration != nil && !s.call.mayBlock {
			return forGoroutine
		}
		if s.dialogue.Resume() {
			continue
		}
		if s.migration != nil {
			s.cancel.pending = false
		}
		s.dialogue = nil
		s.migration = nil
		s.timedOutAt = nil
	}
	return notWaiting
}

// A conn is a session as a dialogue sees it. It implements ddl.ClientConn.
type conn struct{ s *Session }

func (c conn) SendHidden(m pgproto3.FrontendMessage, command lexer.Command) {
	s := c.s
	start := len(s.call.out.ToServer)
	s.sendToServer(m)
	switch kind := s.call.out.ToServer[start]; kind {
	case wire.Flush:
	case wire.Sync, wire.Query:
		s.pushSync(kind, true)
	default:
		c.pushHidden(kind, command)
	}
}

func (c conn) ExpectHidden(command lexer.Command) { c.pushHidden(wire.Statement, command) }

func (c conn) pushHidden(kind byte, command lexer.Command) {
	r := &c.s.queue.Push(kind, true).Note
	if command.Controls() {
		c.s.tracker.SentCommand(command, nil, &r.step)
	}
}

func (c conn) Classify(st *lexer.Statement) (lexer.DDL, *lock.Table) {
	x := c.resolved(st)
	if x.plan == nil {
		return x.ddl, nil
	}
	return x.ddl, x.plan.IndexedTable
}

func (c conn) Submit(st *lexer.Statement, as ddl.Submission) dialogue.ForcedError {
	x := c.resolved(st)
	kind := byte(wire.Execute)
	if as.InQuery {
		kind = wire.Statement
	}
	r := c.s.push(kind)
	if as.Mark != 0 || as.Withhold {
		r.extra().mark = as.Mark
		r.extra().withhold = as.Withhold
	}
	return c.s.submit(&x, r)
}

func (c conn) resolved(st *lexer.Statement) execution {
	x := execution{statement: st, command: st.Command()}
	c.s.resolve(&x) // never has to wait: a migration always runs with mayBlock set
	return x
}

func (c conn) SendQuery(text *dialogue.Rewrite) { c.s.sendRewritten(text) }
func (c conn) SendExecute(m *pgproto3.Execute)  { c.s.sendToServer(m) }
func (c conn) Tell(m pgproto3.BackendMessage)   { c.s.sendToClient(m) }
func (c conn) Fail(failure *wire.ErrorFields)   { c.s.sendFailure(failure) }
func (c conn) Answered() bool                   { return c.s.queue.Len() == 0 }
func (c conn) Skipping() bool                   { return c.s.queue.Skipping() }
func (c conn) Status() wire.TxStatus            { return c.s.status }
func (c conn) Encoding() message.Encoding       { return c.s.encoding }
func (c conn) Cancelled() bool                  { return c.s.cancel.pending }
func (c conn) Left() bool                       { return c.s.clientClosed }
func (c conn) TimedOutAt() *monitor.Poll        { return c.s.timedOutAt }
func (c conn) ServerVersion() int               { return int(c.s.serverVersion) }
func (c conn) Wake()                            { c.s.wake() }
func (c conn) Unlocked(work func())             { c.s.unlocked(work) }
