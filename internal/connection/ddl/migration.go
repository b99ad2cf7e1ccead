// Package ddl runs a client's DDL under the configured timeouts, and tries it again where that is safe.
//
// DDL that waits for a lock makes every later query on that table wait behind it. So the proxy sets a lock_timeout
// before the statement and puts the client's value back after it, in a hidden dialogue. DDL is rare, so extra round trips
// are an acceptable price for leaving the connection in the state that it would have had without the proxy.
package ddl

import (
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/config"
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/waits/monitor"
	"pglockorder/policy/lock"
	"pglockorder/wire/message"
)

// A ClientConn is the client's connection. Its methods may block.
type ClientConn interface {
	dialogue.Channel
	// Classify says what a statement does to tables, and on which table, if any, it builds an index that blocks writes.
	Classify(*lexer.Statement) (lexer.DDL, *lock.Table)
	// Submit judges and records one of the client's statements. If it returns a refusal, that must be sent in its place.
	Submit(*lexer.Statement, Submission) dialogue.ForcedError
	// SendQuery and SendExecute send what has been submitted.
	SendQuery(*dialogue.Rewrite)
	SendExecute(*pgproto3.Execute)

	Encoding() message.Encoding
	ServerVersion() int
	// TimedOutAt returns the last poll before the latest lock timeout, or nil.
	TimedOutAt() *monitor.Poll
	// Cancelled reports whether the client has sent a cancel request, and Left whether it will send no more.
	Cancelled() bool
	Left() bool
	// Wake makes the connection test the condition that the dialogue is waiting for. It may be called from any goroutine.
	Wake()
	// Unlocked runs work with the connection's mutex released. It is for work that blocks or that inspects other
	// connections.
	Unlocked(work func())
}

// A Submission says how a statement is sent.
type Submission struct {
	InQuery  bool // as part of a simple Query, rather than by an Execute
	Mark     dialogue.StatementTag
	Withhold bool // its CommandComplete is kept back
}

// MigrationSetup is what a migration works with.
type MigrationSetup struct {
	Conn      ClientConn
	Tracker   *track.Tracker
	Server    ServerView
	Reporter  *telemetry.Reporter
	Behaviour config.Behaviour
}

// A Migration runs one client message that contains DDL, with the hidden statements that set timeouts and retry it.
type Migration struct {
	MigrationSetup
	Dialogue *dialogue.Dialogue
	// LockWait is the lock_timeout of the latest attempt. Unbounded is set if any attempted statement may change
	// lock_timeout itself.
	LockWait  time.Duration
	Unbounded bool

	deadlockTimeout    time.Duration
	transactionTimeout time.Duration
	checksClient       bool
	attempts           []*attempt // attempts[i] has mark i+1
	retries            retries
	advised            []uint32 // OIDs of the tables already considered for the CREATE INDEX CONCURRENTLY notice
}

// Governs reports whether a connection's DDL needs migrations at all.
func Governs(b config.Behaviour) bool {
	return b.Mode != config.Shadow || b.DDL.LockTimeout > 0 || b.DDL.StatementTimeout > 0
}

// IsLeftAlone reports whether a statement can be relayed directly, because a migration would neither set a timeout for it
// nor retry it. The lock monitor still cancels it if other queries queue behind it.
func IsLeftAlone(ddl lexer.DDL, limits config.DDLLimits) bool {
	return ddl.Everyday && limits.IsDefault && limits.StatementTimeout == 0 && limits.RetryFor == 0
}

// IsDoomed reports whether the server will refuse a statement before it locks anything: in a failed transaction, or LOCK
// outside a transaction block. A migration could change that outcome, so the statement must be relayed as it is.
func IsDoomed(ddl lexer.DDL, in track.Position) bool {
	if in.Exists() {
		return in.Failed
	}
	return ddl.Lock
}

func start(setup MigrationSetup, script func(*Migration)) *Migration {
	m := &Migration{MigrationSetup: setup}
	m.Dialogue = dialogue.Start(setup.Conn, func(*dialogue.Dialogue) {
		if m.Behaviour.DDL.IsDefault && m.Tracker.LoginLockTimeout == track.NotAsked {
			m.askForRolesTimeout()
		}
		script(m)
	})
	return m
}

// ServerChecksClient reports whether client_connection_check_interval is set, so that the server aborts a statement whose
// client has disconnected. The proxy must then pass a disconnect on at once.
func (m *Migration) ServerChecksClient() bool { return m.checksClient }

// maySave reports whether DDL in the open transaction may be retried from a savepoint: retries are on, and the transaction
// holds no lock that would block others during the pauses.
func (m *Migration) maySave() bool {
	return m.Behaviour.DDL.RetryFor > 0 && !m.Tracker.Sending().Failed && m.Tracker.HoldsUpNobody()
}

// rollBack returns the statements that undo a failed attempt.
//
// The attempt's error has stopped the server's transaction_timeout timer. A SET of that setting starts the timer only if it
// is not running. So the first SET restarts it with the time that is left, and the second only restores the setting's value.
func (m *Migration) rollBack() []dialogue.OwnStatement {
	statements := []dialogue.OwnStatement{dialogue.RollbackTo}
	if m.transactionTimeout > 0 {
		for _, value := range []time.Duration{max(time.Millisecond, m.transactionTimeout-m.Tracker.Age()), m.transactionTimeout} {
			statements = append(statements, dialogue.OwnStatement{SQL: fmt.Sprintf(string(setInBlock), transactionTimeout, value.Milliseconds())})
		}
	}
	return statements
}

// failPastSavepoint removes the hidden savepoint and makes the server fail again outside it. That releases the locks taken
// before the savepoint, as the client's error would have done without the proxy.
func (m *Migration) failPastSavepoint() {
	m.Dialogue.Inject(dialogue.RollbackTo, dialogue.Release)
	m.Dialogue.FailAgain()
}

// scan reads the one statement in some SQL, which may begin with empty ones.
func (m *Migration) scan(sql []byte) *lexer.Statement {
	st := new(lexer.Statement)
	st.ScanFirst(sql, m.Tracker.View.Dialect)
	return st
}
