package session

import (
	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/wire"
)

// prefixSize is how many bytes are read of a message too large to buffer: enough for the statement and portal names at its
// start.
const prefixSize = 1024

// A request is what the session remembers of a message until its reply.
type request struct {
	step    track.InFlight
	formats planner.ResultFormats // of its result
	gap     gap

	// The statement or portal that a Parse, Bind or Describe refers to. The structs of the unnamed statement and portal are
	// reused, so edition records which use of the struct this request meant.
	prepared *prepared
	portal   *portal
	edition  uint32

	rare *rareRequest
}

// rareRequest holds the fields that most requests do not need, to keep request small.
type rareRequest struct {
	undo      *undo
	rejection *rejection
	rewrite   *dialogue.Rewrite
	mark      dialogue.StatementTag
	withhold  bool
}

func (r *request) extra() *rareRequest {
	if r.rare == nil {
		r.rare = &rareRequest{}
	}
	return r.rare
}

// push records a request of the client's. The result is valid until the queue changes.
func (s *Session) push(kind byte) *request { return &s.queue.Push(kind, false).Note }

// A clientMessage is a message from the client. Unless whole is set, body holds only its first bytes.
type clientMessage struct {
	body  []byte
	size  int // with the header
	whole bool
}

// readClient handles the client's messages, and says why it has stopped. A handler that returns anything but
// notWaiting has left its message where it was, and is called with it again.
func (s *Session) readClient() wait {
	for s.phase == following {
		kind, size, arrived := s.fromClient.Next(&s.call.out.ToServer)
		if !arrived {
			return notWaiting
		}
		s.tracker.Active()
		if reason := s.reasonToHold(kind); reason != notWaiting {
			return reason
		}
		s.wait = notWaiting
		if size == wire.Endless {
			s.phase = passing // the server will say what is wrong with it
			break
		}
		if reason := s.handleClient(kind, size); reason != notWaiting {
			return reason
		}
		s.memory.passed()
		if s.migration == nil {
			s.cancel.pending = false
		}
		// Handle at least one message before moving to a goroutine, so that the connection always advances.
		if s.queue.Len() >= longPipeline && !s.call.mayBlock && s.fromClient.Buffered() > 0 {
			return forGoroutine
		}
	}
	return notWaiting
}

// reasonToHold returns why the client's next message must wait regardless of its contents, or notWaiting.
func (s *Session) reasonToHold(kind byte) wait {
	switch {
	case s.queue.Copying() || s.queryAt > 0:
		return notWaiting // the server needs the COPY data, or the queue already holds part of this Query
	case s.dialogue != nil:
		return forDialogue
	case s.wait == forReplies && s.queue.Len() > 0:
		return forReplies
	case s.queue.Len() >= maxRequests && kind != wire.CopyData:
		return forRoom
	}
	return s.awaitCancel()
}

// awaitReplies sends a Flush and returns forReplies if any request is still unanswered.
func (s *Session) awaitReplies() wait {
	if s.queue.Len() == 0 {
		return notWaiting
	}
	s.sendToServer(&pgproto3.Flush{})
	return forReplies
}

func (s *Session) handleClient(kind byte, size int) wait {
	switch kind {
	case wire.CopyData:
		s.fromClient.PassAll(&s.call.out.ToServer, kind)
		return notWaiting
	case wire.CopyDone, wire.CopyFail:
		s.queue.EndCopy()
	case wire.Sync:
		return s.sync(size)
	case wire.FunctionCall:
		if !s.queue.Skipping() {
			s.pushSync(kind, false)
		}
	case wire.Query, wire.Parse, wire.Bind, wire.Describe, wire.Execute, wire.Close:
		if !s.queue.Skipping() {
			return s.readRequest(kind, size)
		}
	}
	s.pass(size)
	return notWaiting
}

func (s *Session) readRequest(kind byte, size int) wait {
	m := clientMessage{size: size, whole: s.mayGather(size)}
	wanted := size
	if !m.whole {
		wanted = prefixSize
	}
	var arrived bool
	m.body, arrived = s.fromClient.Body(wanted)
	if !arrived {
		return forBytes
	}
	if wanted > largeMessage && !s.call.mayBlock {
		return forGoroutine
	}
	switch kind {
	case wire.Query:
		return s.query(m)
	case wire.Execute:
		return s.execute(m)
	case wire.Parse:
		s.parse(m)
	case wire.Bind:
		s.bind(m)
	case wire.Describe:
		s.describe(m)
	case wire.Close:
		s.close(m)
	}
	s.pass(size)
	return notWaiting
}

// pass sends the client's next message to the server as it is.
func (s *Session) pass(size int) { s.fromClient.Pass(&s.call.out.ToServer, size) }

// pushSync records a request that ReadyForQuery answers. It returns nil for a Sync sent during COPY, which the server
// ignores.
func (s *Session) pushSync(kind byte, hidden bool) *request {
	pushed := s.queue.Push(kind, hidden)
	if pushed == nil {
		return nil
	}
	s.tracker.SentSync(&pushed.Note.step)
	return &pushed.Note
}

// sync handles a Sync. A statement that was only parsed or bound before it has still locked its tables,
// and can be a party to a deadlock even outside a transaction block.
func (s *Session) sync(size int) wait {
	var x execution
	p := s.prepared.unexecuted
	if in := s.tracker.Sending(); p != nil && p.command.Verb == lexer.Ordinary && !in.Failed && !s.queue.Skipping() {
		x = p.execution()
		if reason := s.resolve(&x); reason != notWaiting {
			return reason
		}
		p.plan = x.plan
	}
	s.prepared.unexecuted = nil
	if r := s.pushSync(wire.Sync, false); r != nil && x.plan != nil {
		s.tracker.SentUnexecuted(x.plan, x.statement.Text, &r.step)
	}
	s.pass(size)
	return notWaiting
}
