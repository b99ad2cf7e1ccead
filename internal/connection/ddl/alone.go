package ddl

import (
	"bytes"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/sql/lexer"
)

// QueryAlone starts the migration of a Query of one statement, outside any transaction.
func QueryAlone(setup MigrationSetup, sql []byte) *Migration {
	sql = bytes.Clone(sql)
	return start(setup, func(m *Migration) {
		st := m.scan(sql)
		m.runAlone(st, func(at *attempt) {
			text := dialogue.NewRewrite(sql, 0, m.Conn.Encoding())
			if refusal := m.Conn.Submit(st, Submission{InQuery: true, Mark: at.mark}); refusal != "" {
				text.Insert(st.Start, refusal.SQL())
			}
			m.Conn.SendQuery(text)
			m.Dialogue.AwaitReplies()
		})
		m.Dialogue.EndQuery()
	})
}

// runAlone runs a statement that is a transaction by itself. It may be one that cannot share a transaction,
// such as VACUUM FULL, so the timeouts are set for the session.
func (m *Migration) runAlone(st *lexer.Statement, send func(*attempt)) {
	d := m.Dialogue
	m.askTimeouts(d.Sync)
	for !d.Failed() {
		at := m.newAttempt(st)
		at.repeatable = at.ddl.Repeatable()
		d.Inject(at.apply(setForSession)...)
		d.Sync()
		if !d.Failed() {
			send(at)
		}
		m.restoreSession(at)
		if !m.retry() {
			return
		}
	}
}
