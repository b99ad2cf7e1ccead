// Package ddl runs a client's DDL under the configured timeouts, and tries it again where that is safe.
//
// DDL that waits for a lock makes every later query on that table wait behind it. So the proxy sets a lock_timeout
// before the statement and puts the client's value back after it, in a hidden dialogue. DDL is rare: round trips
// are spent freely on keeping the connection just as it would have been.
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
	// Wake may be called from any goroutine, to have the dialogue's condition looked at.
	Wake()
	// Unlocked runs work that blocks, or that looks at other connections.
	Unlocked(work func())
}

// A Submission says how a statement is sent.
type Submission struct {
	InQuery  bool // else by Execute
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

// A Migration is the dialogue around one message of the client's that holds DDL.
type Migration struct {
	MigrationSetup
	Dialogue *dialogue.Dialogue
	// LockWait is the lock_timeout of the latest attempt, and Unbounded is set if any may lift its own.
	LockWait  time.Duration
	Unbounded bool

	deadlockTimeout    time.Duration
	transactionTimeout time.Duration
	checksClient       bool
	attempts           []*attempt // by their marks, from 1
	retries            retries
	advised            []uint32 // tables that a notice has been about
}

// Governs reports whether a connection's DDL needs migrations at all.
func Governs(b config.Behaviour) bool {
	return b.Mode != config.Shadow || b.DDL.LockTimeout > 0 || b.DDL.StatementTimeout > 0
}

// IsLeftAlone reports whether a migration would do nothing for a statement. The lock monitor still ends it if traffic queues behind it.
func IsLeftAlone(ddl lexer.DDL, limits config.DDLLimits) bool {
	return ddl.Everyday && limits.IsDefault && limits.StatementTimeout == 0 && limits.RetryFor == 0
}

// IsDoomed reports whether the server will refuse a statement before it locks anything. A migration could change that,
// so the statement must be relayed as it is.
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

// ServerChecksClient reports whether the server ends a statement whose client has left. It then has to see it leave.
func (m *Migration) ServerChecksClient() bool { return m.checksClient }

// maySave reports whether the open transaction can pause at a savepoint without holding anyone up.
func (m *Migration) maySave() bool {
	return m.Behaviour.DDL.RetryFor > 0 && !m.Tracker.Sending().Failed && m.Tracker.HoldsUpNobody()
}

// rollBack undoes an attempt. Its error has stopped the timer of transaction_timeout, which a SET starts again,
// unless it is running. So the first SET gives it the time that is left, and the second only puts the value back.
func (m *Migration) rollBack() []dialogue.OwnStatement {
	statements := []dialogue.OwnStatement{dialogue.RollbackTo}
	if m.transactionTimeout > 0 {
		for _, value := range []time.Duration{max(time.Millisecond, m.transactionTimeout-m.Tracker.Age()), m.transactionTimeout} {
			statements = append(statements, dialogue.OwnStatement{SQL: fmt.Sprintf(string(setInBlock), transactionTimeout, value.Milliseconds())})
		}
	}
	return statements
}

// failPastSavepoint extends a failure to what came before the hidden savepoint, whose locks an error would have freed.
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
