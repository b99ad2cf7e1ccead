package ddl

import (
	"fmt"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
	"pglockorder/wire/message"
)

const (
	// evictionTime is how long an autovacuum worker gets to exit after the server cancels it, which happens once a wait for
	// its lock reaches deadlock_timeout.
	evictionTime = 500 * time.Millisecond
	// largeTable is the size in bytes from which building an index blocks writes for long enough to mention.
	largeTable = 2 << 20
)

// An attempt is one run of a DDL statement under the timeouts.
type attempt struct {
	mark       dialogue.StatementTag
	text       []byte
	ddl        lexer.DDL
	limits     []tightening
	lockWait   time.Duration // the lock_timeout in force; 0 if none is
	repeatable bool
	saved      bool // a hidden savepoint comes before it

	// In a script: where the statement starts, and the settings there.
	start    int
	settings track.Settings
}

func (m *Migration) newAttempt(st *lexer.Statement) *attempt {
	ddl, indexed := m.Conn.Classify(st)
	own := m.Behaviour.DDL.LockTimeout
	if m.Behaviour.DDL.IsDefault && (ddl.Everyday || ddl.Unbounded || m.Tracker.HasOwnLockTimeout()) {
		own = 0
	}
	if m.retries.evict && own > 0 {
		// Only a wait that reaches deadlock_timeout makes the server cancel autovacuum.
		own = max(own, m.deadlockTimeout+evictionTime)
	}
	m.retries.evict = false
	at := &attempt{mark: dialogue.StatementTag(len(m.attempts) + 1), text: st.Text, ddl: ddl, settings: m.Tracker.Settings()}
	at.limits, at.lockWait = m.tighten(own)
	m.attempts = append(m.attempts, at)
	m.LockWait = at.lockWait
	m.Unbounded = m.Unbounded || ddl.Unbounded
	if indexed != nil {
		m.suggestConcurrently(indexed)
	}
	return at
}

// failedAttempt returns the attempt that failed. It returns nil if there was no error, or if the failed statement was not
// DDL.
func (m *Migration) failedAttempt() *attempt {
	if m.Dialogue.Mark == 0 {
		return nil
	}
	return m.attempts[m.Dialogue.Mark-1]
}

// suggestConcurrently tells the client of a plain CREATE INDEX on a large table.
func (m *Migration) suggestConcurrently(table *lock.Table) {
	if m.Behaviour.Mode == config.Shadow || slices.Contains(m.advised, table.ID) {
		return
	}
	m.advised = append(m.advised, table.ID)
	size := m.tableSize(table.ID)
	if size < largeTable {
		return
	}
	text := fmt.Sprintf("CREATE INDEX blocks writes to %s (%d MB) until it is built; CREATE INDEX CONCURRENTLY does not", table, size>>20)
	notice := message.Notice(message.Success, m.Conn.Encoding().Encodable(text))
	notice.Hint = "Run CREATE INDEX CONCURRENTLY outside a transaction block."
	m.Conn.Tell(notice)
}
