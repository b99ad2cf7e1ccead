package session

import (
	"bytes"

	"pglockorder/internal/connection/ddl"
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/sql/lexer"
	"pglockorder/wire"
)

// maxStatements bounds the statements of one Query that is analysed.
const maxStatements = 100_000

// query handles a Query message.
func (s *Session) query(m clientMessage) wait {
	sql := m.body[:max(0, len(m.body)-1)]
	if s.queryAt > 0 {
		return s.queryOfSeveral(sql, m.size)
	}
	if !m.whole || !s.encoding.CanRead(sql) || bytes.IndexByte(m.body, 0) != len(sql) {
		return s.passUnreadQuery(m.size, "a Query that is too large, or in an encoding that cannot be read")
	}
	st := &s.call.borrow().statement
	dialect := s.tracker.View.Dialect
	next := st.Scan(sql, 0, dialect)
	if len(st.Shape) > 0 && len(bytes.TrimSpace(sql[next:])) == 0 {
		return s.queryOfOne(st, sql, m.size)
	}
	outline := st.Outline(sql, maxStatements, dialect)
	switch {
	case outline.Statements > maxStatements:
		return s.passUnreadQuery(m.size, "a Query with too many statements")
	case outline.Statements == 1:
		st.Scan(sql, outline.Last, dialect)
		return s.queryOfOne(st, sql, m.size)
	case outline.MayBlock && !outline.Broken && s.governsDDL():
		if reason := s.awaitReplies(); reason != notWaiting {
			return reason
		}
		return s.migrate(m.size, ddl.Script(s.ddlSetup(), sql, outline))
	}
	return s.queryOfSeveral(sql, m.size)
}

func (s *Session) queryOfOne(st *lexer.Statement, sql []byte, size int) wait {
	x := execution{statement: st, command: st.Command()}
	if reason := s.resolveAndAwaitCancel(&x); reason != notWaiting {
		return reason
	}
	if s.needsMigration(x.ddl) && st.Flaw != lexer.Unterminated {
		if reason := s.awaitReplies(); reason != notWaiting {
			return reason
		}
		switch in := s.tracker.Sending(); {
		case ddl.IsDoomed(x.ddl, in):
		case in.Exists():
			return s.migrate(size, ddl.Script(s.ddlSetup(), sql, lexer.Outline{Last: st.Start, LastControl: -1}))
		default:
			return s.migrate(size, ddl.QueryAlone(s.ddlSetup(), sql))
		}
	}
	if reason := s.confirmRejection(&x); reason != notWaiting {
		return reason
	}
	if refusal := s.submit(&x, s.push(wire.Statement)); refusal != "" {
		return s.refuseQuery(sql, size, st.Start, refusal)
	}
	return s.passQuery(size)
}

// queryOfSeveral submits a Query's statements one by one. If one has to wait for slow work, the next call resumes at
// s.queryAt.
func (s *Session) queryOfSeveral(sql []byte, size int) wait {
	st := &s.call.borrow().statement
	for s.queryAt < len(sql) {
		next := st.Scan(sql, s.queryAt, s.tracker.View.Dialect)
		if len(st.Shape) > 0 {
			x := execution{statement: st, command: st.Command()}
			if reason := s.resolve(&x); reason != notWaiting {
				return reason
			}
			if reason := s.confirmRejection(&x); reason != notWaiting {
				return reason
			}
			if refusal := s.submit(&x, s.push(wire.Statement)); refusal != "" {
				return s.refuseQuery(sql, size, st.Start, refusal)
			}
		}
		s.queryAt = next
	}
	return s.passQuery(size)
}

func (s *Session) passQuery(size int) wait {
	s.queryAt = 0
	s.pushSync(wire.Query, false)
	s.pass(size)
	return notWaiting
}

// refuseQuery sends the Query with a failing statement inserted at byte offset at. The statements before it run as usual.
func (s *Session) refuseQuery(sql []byte, size, at int, refusal dialogue.ForcedError) wait {
	s.queryAt = 0
	text := dialogue.NewRewrite(sql, 0, s.encoding)
	text.Insert(at, refusal.SQL())
	s.sendRewritten(text)
	s.fromClient.Skip(size)
	return notWaiting
}

func (s *Session) sendRewritten(text *dialogue.Rewrite) {
	s.pushSync(wire.Query, false).extra().rewrite = text
	s.sendToServer(text.Query())
}

func (s *Session) passUnreadQuery(size int, why string) wait {
	r := s.push(wire.Query)
	s.submitUnread(r, why)
	s.tracker.SentSync(&r.step)
	s.pass(size)
	return notWaiting
}
