package session

import (
	"pglockorder/internal/connection/ddl"
	"pglockorder/internal/sql/lexer"
	"pglockorder/wire"
)

// execute handles an Execute message.
func (s *Session) execute(m clientMessage) wait {
	fields := wire.Read(m.body)
	name := fields.Text()
	p := s.portals.find(name)
	switch {
	case !m.whole || p == nil || p.prepared == nil || p.prepared.refused:
		s.submitUnread(s.push(wire.Execute), "a statement or portal that was not followed")
	case len(p.prepared.statement.Shape) == 0:
		s.push(wire.Execute) // an empty statement begins no transaction
	case p.started.Started():
		r := s.push(wire.Execute)
		r.formats = p.formats
		s.tracker.SentAgain(p.started, &r.step)
	default:
		return s.startPortal(name, p, m.size)
	}
	s.pass(m.size)
	return notWaiting
}

// startPortal handles a portal's first Execute.
func (s *Session) startPortal(name []byte, p *portal, size int) wait {
	if len(p.values) > largeMessage && !s.call.mayBlock {
		return forGoroutine
	}
	x := p.prepared.execution()
	if reason := s.resolveAndAwaitCancel(&x); reason != notWaiting {
		return reason
	}
	p.prepared.plan = x.plan
	// PostgreSQL does not allow parameters in DDL, so a statement that has some needs no migration.
	if s.needsMigration(x.ddl) && !x.statement.HasParameters() {
		if reason := s.awaitReplies(); reason != notWaiting {
			return reason
		}
		if !ddl.IsDoomed(x.ddl, s.tracker.Sending()) {
			return s.migratePortal(name, p.prepared, x.ddl, size)
		}
	}
	if x.command.Verb == lexer.Ordinary {
		x.parameters = p.read(s.call.borrow(), s.planner.database.Schema())
	}
	if reason := s.confirmRejection(&x); reason != notWaiting {
		return reason
	}
	r := s.push(wire.Execute)
	r.formats = p.formats
	refusal := s.submit(&x, r)
	s.portals.started(p, r.step.Portal)
	s.prepared.unexecuted = nil
	if refusal != "" {
		s.sendToServer(refusal.Execute())
		s.fromClient.Skip(size)
		return notWaiting
	}
	s.pass(size)
	return notWaiting
}

func (s *Session) migratePortal(name []byte, source *prepared, what lexer.DDL, size int) wait {
	last, known := s.endsPipeline(size, what.MayCommit)
	if !known && !s.tracker.Sending().Exists() {
		return forBytes // the next message decides whether the statement is alone in its transaction
	}
	next, _, _ := s.fromClient.After(size)
	s.prepared.unexecuted = nil
	s.portals.close(name)
	return s.migrate(size, ddl.Execute(s.ddlSetup(), ddl.Execution{
		Portal:       string(name),
		SQL:          source.text,
		DDL:          what,
		Last:         last,
		SyncFollows:  next == wire.Sync,
		OtherPortals: len(s.portals.named) > 0,
	}))
}

// endsPipeline reports whether a Sync follows the next message. If lenient, a Close and a Flush may come between, as some drivers send them.
func (s *Session) endsPipeline(size int, lenient bool) (ends, known bool) {
	next, length, known := s.fromClient.After(size)
	if lenient && next == wire.Close && length <= prefixSize {
		size += length
		next, length, known = s.fromClient.After(size)
	}
	if lenient && next == wire.Flush && length == wire.HeaderSize {
		next, _, _ = s.fromClient.After(size + length) // the client may send nothing more until it has its reply
	}
	return next == wire.Sync, known
}
