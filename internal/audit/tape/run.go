package tape

import (
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

// maxSettings bounds the statements that set a session up. Past it the oldest are forgotten.
const maxSettings = 200

// Split returns the statements of some SQL.
func Split(sql string) (statements []Sent) {
	var scanned lexer.Statement
	text := []byte(sql)
	for from := 0; from < len(text); {
		from = scanned.Scan(text, from, lexer.Dialect{})
		if len(scanned.Shape) > 0 || scanned.Flaw != "" {
			statements = append(statements, Sent{
				SQL:         strings.TrimSpace(string(scanned.Text)),
				Fingerprint: event.Fingerprint(scanned.Fingerprint()),
				Verb:        scanned.Command().Verb,
			})
		}
	}
	return statements
}

// makesValues reports whether a statement may return values that the server has made up, such as the keys of new rows.
func makesValues(sql string) bool {
	return rewrite.Mentions(sql, "returning") || rewrite.Mentions(sql, "select") && !rewrite.Mentions(sql, "from")
}

// A runMaker gathers one session's statements into runs.
type runMaker struct {
	tape         *Tape
	run          Run
	bytes        int
	begun        int // the index of the open transaction's first statement
	sessionLocks int
	initial      []string // the settings at login
}

// charge counts some bytes against the limit of a run, and reports whether they fit.
func (m *runMaker) charge(bytes int) bool {
	m.bytes += bytes
	if m.bytes > maxRunBytes {
		m.tape.cut()
	}
	return m.bytes <= maxRunBytes
}

func (m *runMaker) add(sent Sent) {
	const overhead = 32
	size := overhead + len(sent.SQL)
	for _, cell := range slices.Concat(sent.Parameters, slices.Concat(sent.Returned...)) {
		size += len(cell.Data) + overhead
	}
	if sent.SQL == "" || !m.charge(size) {
		return
	}
	m.run.Statements = append(m.run.Statements, sent)
	if sent.Error == "" && strings.Contains(strings.ToLower(sent.SQL), "advisory") {
		m.countSessionLocks(sent.SQL)
	}
	if sent.Error == "" && len(m.run.Statements) == 1 {
		m.tape.noteTemplate(sent.SQL)
	}
	if sent.Verb == lexer.Commit || sent.Verb == lexer.Rollback {
		m.endTransaction()
	}
}

func (m *runMaker) countSessionLocks(sql string) {
	calls := func(name string) bool { return rewrite.Mentions(sql, name) || rewrite.Mentions(sql, name+"_shared") }
	switch {
	case calls("pg_advisory_lock") || calls("pg_try_advisory_lock"):
		m.sessionLocks++
	case calls("pg_advisory_unlock"):
		m.sessionLocks = max(0, m.sessionLocks-1)
	case calls("pg_advisory_unlock_all"):
		m.sessionLocks = 0
	}
}

// endTransaction gives the open transaction any BEGIN and end that it lacks. It ends the run too, unless a session lock is held.
func (m *runMaker) endTransaction() {
	open := m.run.Statements[m.begun:]
	if len(open) == 0 {
		return
	}
	last := open[len(open)-1]
	if len(open) > 1 && last.Verb != lexer.Commit && last.Verb != lexer.Rollback {
		end := "COMMIT"
		if last.Error != "" || open[0].Verb == lexer.Begin {
			end = "ROLLBACK"
		}
		m.run.Statements = append(m.run.Statements, Split(end)...)
	}
	if len(open) > 1 && open[0].Verb != lexer.Begin {
		m.run.Statements = slices.Insert(m.run.Statements, m.begun, Split("BEGIN")...)
	}
	m.begun = len(m.run.Statements)
	if m.sessionLocks == 0 || m.bytes > maxRunBytes/2 {
		m.flush()
	}
}

func (m *runMaker) flush() {
	if len(m.run.Statements) > 0 {
		m.tape.add(m.run, m.bytes+len(strings.Join(m.run.Settings, "")))
	}
	if n := len(m.run.Statements); n > 0 && m.run.Statements[n-1].Verb != lexer.Rollback {
		for _, sent := range m.run.Statements {
			m.noteSetting(sent)
		}
	}
	m.run.Statements = nil
	m.bytes = 0
	m.begun = 0
}

func (m *runMaker) noteSetting(sent Sent) {
	isLocal := rewrite.Mentions(sent.SQL, "set local") || rewrite.Mentions(sent.SQL, "set transaction")
	isSetting := sent.Verb == lexer.Set && !isLocal || sent.Verb == lexer.Prepare || sent.Verb == lexer.Deallocate
	isSetting = isSetting || rewrite.Mentions(sent.SQL, "set_config") && rewrite.Mentions(sent.SQL, "false") && len(sent.Parameters) == 0
	switch {
	case sent.Error != "":
	case sent.Verb == lexer.Discard && rewrite.Mentions(sent.SQL, "all"):
		m.run.Settings = m.initial
	case isSetting:
		kept := slices.DeleteFunc(slices.Clone(m.run.Settings), func(sql string) bool { return sql == sent.SQL })
		m.run.Settings = append(kept[max(0, len(kept)-maxSettings):], sent.SQL)
	}
}

func (m *runMaker) close() {
	m.endTransaction()
	m.flush()
	m.tape.add(Run{Session: m.run.Session, Database: m.run.Database, Closes: true}, 0)
}
