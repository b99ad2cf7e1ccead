package proxy

import (
	"bytes"
	"strconv"
	"unicode/utf8"

	"pglockorder/internal/sqltext"
	"pglockorder/wire"
)

// maxStatements bounds the statements of one Query that is analysed.
const maxStatements = 100_000

// A survey is what a first look at a Query shows, before anything is recorded.
type survey struct {
	statements  int
	ddl         bool // some statement may need the DDL timeouts
	broken      bool // the server will run none of it
	last        int  // where the last statement starts
	lastControl int  // and the last that begins or ends a transaction; -1 if none does
}

// query handles a Query message, and reports whether it has used it.
func (s *session) query(body []byte, size int, whole bool) bool {
	sql := body[:max(0, len(body)-1)]
	if !whole || !s.readable(sql) || bytes.IndexByte(body, 0) != len(sql) {
		return s.passUnread(size, "a Query that is too large, or in an encoding that cannot be read")
	}
	st := &s.borrow().statement
	if next := st.Scan(sql, 0, s.View.Dialect); len(st.Shape) > 0 && len(bytes.TrimSpace(sql[next:])) == 0 {
		return s.querySingle(sql, size)
	}
	found, ok := s.survey(sql)
	switch {
	case !ok:
		return false
	case found.statements > maxStatements:
		return s.passUnread(size, "a Query with too many statements")
	case found.statements == 1:
		st.Scan(sql, found.last, s.View.Dialect)
		return s.querySingle(sql, size)
	case found.ddl && !found.broken && s.governsDDL():
		return s.governScript(sql, found, size) == taken
	}
	var changed *rewrite
	for at := 0; at < len(sql) && changed == nil; {
		at = st.Scan(sql, at, s.View.Dialect)
		if len(st.Shape) > 0 {
			x := s.resolveNow(st)
			changed = s.submitStatement(&x, sql)
		}
	}
	s.sendQuery(changed, size)
	return true
}

func (s *session) passUnread(size int, why string) bool {
	var unread step
	s.unread(&unread, why)
	step := s.sync(wire.Query, false)
	step.locks = unread.locks
	step.ref = unread.ref
	s.fromClient.Pass(&s.out.ToServer, size)
	return true
}

// survey reports false if the Query needs slow work, which cannot be done now.
func (s *session) survey(sql []byte) (found survey, ok bool) {
	st := &s.borrow().statement
	found.lastControl = -1
	for at := 0; at < len(sql) && found.statements <= maxStatements; {
		at = st.Scan(sql, at, s.View.Dialect)
		found.broken = found.broken || st.Flaw == sqltext.Unterminated
		if len(st.Shape) == 0 {
			continue
		}
		found.statements = found.statements + 1
		found.last = st.Start
		x := execution{statement: st, command: st.Command()}
		if x.command.Controls() {
			found.lastControl = st.Start
		}
		if !s.mayBlock && !s.resolve(&x) {
			return found, false
		}
		found.ddl = found.ddl || s.ddlOf(&x).Blocks
	}
	return found, true
}

// querySingle handles a Query whose one statement has been scanned.
func (s *session) querySingle(sql []byte, size int) bool {
	st := &s.scratch.statement
	x := execution{statement: st, command: st.Command()}
	if !s.resolve(&x) || s.awaitsCancel() {
		return false
	}
	if ddl := s.ddlOf(&x); ddl.Blocks && s.governsDDL() && st.Flaw != sqltext.Unterminated {
		if how := s.governQuery(sql, ddl, size); how != asUsual {
			return how == taken
		}
	}
	s.sendQuery(s.submitStatement(&x, sql), size)
	return true
}

// submitStatement records one statement of a Query. If that is rejected, it returns the Query to send instead.
func (s *session) submitStatement(x *execution, sql []byte) *rewrite {
	r := s.submit(x, wire.Statement).rejection()
	if r == nil {
		return nil
	}
	changed := s.rewrite(sql, 0)
	changed.insert(x.statement.Start, r.sql())
	return changed
}

func (s *session) sendQuery(changed *rewrite, size int) {
	step := s.sync(wire.Query, false)
	if changed == nil {
		s.fromClient.Pass(&s.out.ToServer, size)
		return
	}
	step.extra().rewrite = changed
	s.out.ToServer = changed.appendQuery(s.out.ToServer)
	s.fromClient.Skip(size)
}

// A rewrite is a Query with statements of the proxy's put in front of some of its own.
type rewrite struct {
	rest, text []byte
	offset     int // of rest in the client's Query
	inBytes    bool

	// Error positions count characters.
	skipped, written int
	insertions       [][2]int // start and length
}

// rewrite starts on the part of a Query from an offset on.
func (s *session) rewrite(sql []byte, from int) *rewrite {
	r := &rewrite{rest: sql[from:], offset: from, inBytes: s.values.ASCIIOnly || s.serverASCII}
	r.skipped = r.count(sql[:from])
	return r
}

func (r *rewrite) count(text []byte) int {
	if r.inBytes {
		return len(text)
	}
	return utf8.RuneCount(text)
}

// insert puts a statement, in ASCII, before the one that starts at an offset.
func (r *rewrite) insert(at int, sql string) {
	kept := r.rest[:at-r.offset]
	sql += "; "
	r.text = append(append(r.text, kept...), sql...)
	r.rest = r.rest[len(kept):]
	r.offset = at
	r.written += r.count(kept)
	r.insertions = append(r.insertions, [2]int{r.written, len(sql)})
	r.written += len(sql)
}

func (r *rewrite) appendQuery(out []byte) []byte {
	out = wire.Append(out, wire.Query, r.text, r.rest, []byte{0})
	r.text = nil
	r.rest = nil
	return out
}

// restorePosition makes an error's position refer to the Query that the client sent.
func (r *rewrite) restorePosition(failure *wire.Report) {
	position, err := strconv.Atoi(failure.Get(wire.Position))
	if err != nil {
		return
	}
	original := position + r.skipped
	for _, in := range r.insertions {
		original -= max(0, min(in[1], position-1-in[0]))
	}
	failure.Set(wire.Position, strconv.Itoa(original))
}
