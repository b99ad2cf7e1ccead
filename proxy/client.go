package proxy

import (
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
	"pglockorder/wire"
)

// prefixSize is how much of a message that is too large is read, for the names at its start.
const prefixSize = 1024

// readClient handles the client's messages until one has to wait.
func (s *session) readClient() {
	s.stalled = false
	for !s.slow {
		kind, size, ok := s.fromClient.Next(&s.out.ToServer)
		if !ok {
			return
		}
		if s.idleSince != 0 {
			s.checkIdle()
			s.idleSince = 0
		}
		s.stalled = s.mustWait(kind)
		if s.stalled {
			return
		}
		if size == wire.Endless {
			s.phase = passing // the server will say what is wrong with it
			return
		}
		if !s.clientMessage(kind, size) {
			return
		}
		s.cancelled = s.cancelled && s.migration != nil
	}
}

func (s *session) mustWait(kind byte) bool {
	if s.queue.Copying() {
		return false
	}
	s.emptying = s.emptying && s.queue.Len() > 0
	return s.emptying || s.migration != nil || s.queue.Len() >= maxRequests && kind != wire.CopyData || s.awaitsCancel()
}

// clientMessage reports whether it has used the message.
func (s *session) clientMessage(kind byte, size int) bool {
	switch {
	case kind == wire.CopyData:
		s.fromClient.PassAll(&s.out.ToServer, kind)
		return true
	case kind == wire.CopyDone || kind == wire.CopyFail:
		s.queue.EndCopy()
	case kind == wire.Sync:
		if !s.noteUnexecuted() {
			return false
		}
	case s.queue.Skipping():
	case kind == wire.FunctionCall:
		s.sync(kind, false)
	case kind == wire.Query, kind == wire.Parse, kind == wire.Bind, kind == wire.Describe, kind == wire.Execute, kind == wire.Close:
		return s.request(kind, size)
	}
	s.fromClient.Pass(&s.out.ToServer, size)
	return true
}

func (s *session) request(kind byte, size int) bool {
	whole := size <= maxMessage
	wanted := size
	if !whole {
		wanted = prefixSize
	}
	body, arrived := s.fromClient.Body(wanted)
	if !arrived || wanted > largeMessage && !s.canBlock() {
		return false
	}
	switch kind {
	case wire.Query:
		return s.query(body, size, whole)
	case wire.Execute:
		return s.execute(body, size)
	case wire.Parse:
		s.parse(body, whole)
	case wire.Bind:
		s.bind(body, whole)
	case wire.Describe:
		s.describe(body)
	case wire.Close:
		s.close(body)
	}
	s.fromClient.Pass(&s.out.ToServer, size)
	return true
}

// sync records a request that ReadyForQuery answers. Unless a transaction block is open, it ends the transaction.
func (s *session) sync(kind byte, hidden bool) *step {
	request := s.queue.Push(kind, hidden)
	if request == nil {
		return nil
	}
	request.Note.txn = s.sending
	if s.sending != nil && !s.sending.explicit {
		s.sendEnd(true)
	}
	return &request.Note
}

// noteUnexecuted records a Sync. A statement that was only parsed or bound before it has still
// locked its tables, and may be waiting for them.
func (s *session) noteUnexecuted() bool {
	p, t := s.unexecuted, s.sending
	if p == nil || p.command.Verb != sqltext.Other || t == nil || !t.explicit || t.failed || s.queue.Skipping() {
		s.unexecuted = nil
		s.sync(wire.Sync, false)
		return true
	}
	plan, ok := s.planOf(&p.statement, p.plan)
	if !ok {
		return false
	}
	s.unexecuted = nil
	p.plan = plan
	step := s.sync(wire.Sync, false)
	if step == nil || plan == nil || plan.Claim(0) == nil {
		return true
	}
	step.locks = t.locks
	step.ref = t.locks.Open(s.sourceOf(&p.statement, plan, t.locks.statements+1))
	for part := 0; plan.Claim(part) != nil; part++ {
		if c := plan.Claim(part); c.Origin == lock.Read || c.Origin <= lock.Insert && c.Origin != lock.Advisory && c.Origin != lock.LockTable {
			t.locks.Add(&lock.Request{Claim: lock.Claim{Table: c.Table, Mode: c.TableMode(), Origin: lock.Read, Proof: lock.Granted}})
		}
	}
	return true
}

func (s *session) execute(body []byte, size int) bool {
	c := wire.Read(body)
	name := c.Text()
	p := s.findPortal(name)
	switch {
	case p == nil || p.prepared == nil || p.prepared.refused:
		s.unread(&s.queue.Push(wire.Execute, false).Note, "a statement or portal that was not followed")
	case len(p.prepared.statement.Shape) == 0:
		s.queue.Push(wire.Execute, false) // an empty statement begins no transaction
	case p.started.txn != nil:
		// A suspended portal goes on locking rows as it returns them.
		step := &s.queue.Push(wire.Execute, false).Note
		if from := &p.started; from.txn == s.sending && p.begun == s.begun && from.plan != nil {
			step.txn = from.txn
			step.locks = from.locks
			step.plan = from.plan
			step.ref = from.ref
			step.formats = from.formats
		}
	default:
		return s.executePortal(name, p, size)
	}
	s.fromClient.Pass(&s.out.ToServer, size)
	return true
}

func (s *session) executePortal(name []byte, p *portal, size int) bool {
	if len(p.values) > largeMessage && !s.canBlock() {
		return false
	}
	x := execution{statement: &p.prepared.statement, command: p.prepared.command, plan: p.prepared.plan}
	if !s.resolve(&x) || s.awaitsCancel() {
		return false
	}
	p.prepared.plan = x.plan
	if ddl := s.ddlOf(&x); ddl.Blocks && s.governsDDL() {
		if how := s.governExecute(name, p.prepared, ddl, size); how != asUsual {
			return how == taken
		}
	}
	if x.command.Verb == sqltext.Other {
		x.parameters, x.formats = s.parameters(p, s.db.schema.Load())
	}
	step := s.submit(&x, wire.Execute)
	p.started.txn = step.txn
	p.begun = s.begun
	s.unexecuted = nil
	p.started.locks = step.locks
	p.started.plan = step.plan
	p.started.ref = step.ref
	p.started.formats = step.formats
	if p == &s.portal && cap(p.values) > reusable {
		p.values = nil
	}
	if r := step.rejection(); r != nil {
		s.out.ToServer = r.appendExecute(s.out.ToServer)
		s.fromClient.Skip(size)
	} else {
		s.fromClient.Pass(&s.out.ToServer, size)
	}
	return true
}
