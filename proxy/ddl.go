package proxy

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/sqltext"
	"pglockorder/wire"
)

// largeTable is the size in bytes from which building an index blocks writes for long enough to mention.
const largeTable = 2 << 20

// A handling says what became of a message that holds DDL.
type handling uint8

const (
	asUsual handling = iota // it is relayed like any other
	later                   // it has to wait
	taken                   // a migration has it
)

func (s *session) governsDDL() bool {
	b := s.behaviour
	return (b.Mode != config.Shadow || b.DDL.LockTimeout > 0 || b.DDL.StatementTimeout > 0) && !s.queue.Copying()
}

// settled reports whether nothing is in flight. If something is, it holds the client back until that changes.
func (s *session) settled() bool {
	if s.queue.Len() == 0 {
		return true
	}
	s.out.ToServer = wire.Append[string](s.out.ToServer, wire.Flush)
	s.emptying = true
	s.stalled = true
	return false
}

// doomed reports whether the server will refuse a statement before it locks anything. Wrapping it could change that.
func (s *session) doomed(ddl sqltext.DDL) bool {
	if t := s.sending; t != nil {
		return t.failed
	}
	return ddl.Lock
}

// governQuery handles a Query of one statement.
func (s *session) governQuery(sql []byte, ddl sqltext.DDL, size int) handling {
	switch {
	case !s.settled():
		return later
	case s.doomed(ddl):
		return asUsual
	case s.sending != nil:
		return s.governScript(sql, survey{last: s.scratch.statement.Start, lastControl: -1}, size)
	}
	p := new(prepared).read(sql, s.View.Dialect)
	s.migrate(size, func(m *migration) {
		m.runAlone(p, func(x *execution, at *attempt) {
			step := m.submit(x, wire.Statement)
			text := p.text
			step.extra().attempt = at
			if step.rejection() != nil {
				text = []byte(step.rejection().sql())
			}
			m.sync(wire.Query, false)
			m.out.ToServer = wire.Append(m.out.ToServer, wire.Query, text, []byte{0})
			m.awaitReplies()
		})
		m.endQuery()
	})
	return taken
}

// governExecute handles an Execute. The proxy runs a copy of the statement, since a portal can run only once
// and does not outlive a Sync.
func (s *session) governExecute(name []byte, source *prepared, ddl sqltext.DDL, size int) handling {
	next, _, _ := s.fromClient.After(size)
	last, known := s.endsPipeline(size, ddl.MayCommit)
	switch {
	case !s.settled(), s.sending == nil && !known:
		return later
	case s.doomed(ddl), source.statement.HasParameters(): // real DDL can have none
		return asUsual
	}
	p := new(prepared).read(source.text, s.View.Dialect)
	portal := string(name)
	s.unexecuted = nil
	s.closePortal(name)
	s.migrate(size, func(m *migration) {
		// The copy may run only if the portal would have: the end of a transaction or a rollback can drop that unseen.
		m.sendHidden(wire.Describe, "P", portal, "\x00")
		m.sendHidden(wire.Close, "P", portal, "\x00")
		switch m.sendFlush(); {
		case m.failure != nil:
			m.deliver()
		case m.sending != nil || !last && !ddl.Commits:
			m.runInTransaction(p)
			m.resumeSkipping()
			m.deliver()
		default:
			m.runAlone(p, func(x *execution, at *attempt) {
				m.executeCopy(p, x, at)
				m.sendSync()
			})
			m.deliver()
			if next != wire.Sync {
				m.rejoinPipeline()
			}
		}
	})
	return taken
}

// endsPipeline reports whether a Sync follows the next message. If lenient, a Close and a Flush may come between, as some drivers send them.
func (s *session) endsPipeline(size int, lenient bool) (ends, known bool) {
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

// resumeSkipping leaves the server as an error of the client's statement would have: failed, and skipping to the client's Sync.
func (m *migration) resumeSkipping() {
	switch {
	case m.hasSavepoint():
		m.failPastSavepoint()
	case m.failure != nil && !m.queue.Skipping():
		m.failAgain()
	default:
		return
	}
	m.sendFlush()
}

// rejoinPipeline undoes the proxy's Syncs, as far as the rest of the client's pipeline can tell.
func (m *migration) rejoinPipeline() {
	if m.failure != nil {
		m.failAgain()
		m.sendFlush()
		return
	}
	m.transaction()
	m.inject(aside{sql: "SHOW lock_timeout"})
	m.sendFlush()
	m.deliver()
}

func (m *migration) executeCopy(p *prepared, x *execution, at *attempt) {
	m.runNamed(string(p.text), func(portal string) {
		step := m.submit(x, wire.Execute)
		step.extra().attempt = at
		if step.rejection() != nil {
			m.out.ToServer = step.rejection().appendExecute(m.out.ToServer)
		} else {
			m.out.ToServer = wire.Append(m.out.ToServer, wire.Execute, portal)
		}
	})
}

// runAlone runs a statement that is a transaction by itself. It may be one that cannot share a transaction,
// so the timeouts are set for the session.
func (m *migration) runAlone(p *prepared, send func(*execution, *attempt)) {
	for m.askTimeouts(m.sendSync); m.failure == nil; m.retry() {
		x := m.resolveNow(&p.statement)
		at := m.newAttempt(&x)
		at.repeatable = at.ddl.Repeatable()
		m.inject(at.apply(setForSession)...)
		m.sendSync()
		if m.failure == nil {
			send(&x, at)
		}
		m.restoreSession(at)
		if m.failure == nil {
			return
		}
	}
}

// runInTransaction runs an Execute that shares its transaction.
func (m *migration) runInTransaction(p *prepared) {
	first := m.sending == nil
	inBlock := m.sending != nil && m.sending.explicit
	how := setInPipeline
	saves := inBlock && m.maySave()
	if inBlock {
		how = setInBlock
	}
	m.askTimeouts(m.sendFlush)
	if saves && m.failure == nil {
		m.inject(savepointAside)
	}
	for m.failure == nil {
		x := m.resolveNow(&p.statement)
		at := m.newAttempt(&x)
		at.saved, at.repeatable = saves, saves || first && len(m.portals) == 0 && at.ddl.Repeatable()
		m.inject(at.apply(how)...)
		m.executeCopy(p, &x, at)
		m.inject(at.restore(how)...)
		if saves {
			m.inject(releaseAside)
		}
		m.sendFlush()
		if saves && m.failure != nil {
			m.sendSync() // the error comes before the attempt's locks are released
		}
		if !m.retry() {
			return
		}
		if saves {
			m.inject(rollbackToAside)
		} else {
			m.sendSync()
		}
	}
}

// maySave reports whether the transaction can pause at a savepoint without holding anyone up.
func (m *migration) maySave() bool {
	t := m.sending
	return m.limits.RetryFor > 0 && !t.failed && !t.unjudged && !t.locks.hides && !t.locks.Full() && !t.locks.HoldsUpOthers().Exists()
}

// suggestConcurrently tells the client of a plain CREATE INDEX on a large table.
func (m *migration) suggestConcurrently(x *execution) {
	if x.plan == nil || x.plan.IndexedTable == nil || m.behaviour.Mode == config.Shadow {
		return
	}
	table := x.plan.IndexedTable
	if slices.Contains(m.retries.mentioned, table.ID) {
		return
	}
	m.retries.mentioned = append(m.retries.mentioned, table.ID)
	var size int64
	m.unlocked(func() {
		ctx, cancel := context.WithTimeout(m.server.ctx, time.Second)
		defer cancel()
		size, _ = m.db.Monitor.Size(ctx, table.ID) // advice can be done without
	})
	if size >= largeTable {
		message := fmt.Sprintf("CREATE INDEX blocks writes to %s (%d MB) until it is built; CREATE INDEX CONCURRENTLY does not", table, size>>20)
		m.tell(wire.NewReport("NOTICE", "00000", m.encodable(message)).Set(wire.Hint, "Run CREATE INDEX CONCURRENTLY outside a transaction block."))
	}
}

// governScript handles a Query whose statements share transactions.
func (s *session) governScript(sql []byte, found survey, size int) handling {
	if !s.settled() {
		return later
	}
	sc := &script{sql: bytes.Clone(sql), survey: found}
	s.migrate(size, sc.run)
	return taken
}
