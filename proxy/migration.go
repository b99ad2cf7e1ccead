package proxy

import (
	"iter"
	"time"

	"pglockorder/config"
	"pglockorder/internal/sqltext"
	"pglockorder/wire"
)

const (
	// ownName names the proxy's own prepared statement, portal and savepoint.
	ownName = "pglockorder"
	// ownSavepoint stands for the hash of that savepoint's name.
	ownSavepoint uint64 = 1
)

// A migration is a dialogue with the server around one message that holds DDL. It takes several round trips,
// so it is written as a coroutine. Meanwhile the client's messages wait, and errors and ReadyForQuery are kept back.
type migration struct {
	*session
	limits config.DDL

	resume  func() (struct{}, bool)
	abandon func()
	yield   func(struct{}) bool
	until   func() bool

	values   []string // the first column of each hidden result row
	withheld []byte   // a CommandComplete that waits for a hidden COMMIT
	strays   int      // answers to Syncs among a failed COPY's data, which must follow its error
	outcome

	deadlockTimeout time.Duration
	checksClient    bool // the server ends a statement whose client has left
	retries         retries
	watch           *watcher
}

// An outcome is the first error of the requests sent since it was cleared.
type outcome struct {
	failure   *wire.Report
	attempt   *attempt // nil if it was not DDL that failed
	delivered bool     // it was too large to keep back
}

// abandoned unwinds the coroutine of a connection that has closed.
type abandoned struct{}

// migrate takes the client's next message, and hands the connection to a script.
func (s *session) migrate(size int, script func(*migration)) {
	s.fromClient.Skip(size)
	m := &migration{session: s, limits: s.behaviour.DDL, until: func() bool { return true }, watch: s.watchBlockers()}
	m.resume, m.abandon = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); cause != nil && cause != (abandoned{}) {
				panic(cause)
			}
		}()
		m.yield = yield
		script(m)
	})
	s.migration = m
}

// resumeMigration reports false if the script can go on, but not where it may block.
func (s *session) resumeMigration() bool {
	for s.migration.due() {
		if !s.canBlock() {
			return false
		}
		if _, running := s.migration.resume(); !running {
			s.migration.stop()
			s.migration = nil
			s.cancelled = false
		}
	}
	return true
}

// due reports whether the script can go on. It writes to both sides, so neither may be in the middle of a message,
// and a cancel request must not hit what it sends next.
func (m *migration) due() bool {
	return m != nil && m.cancelsInFlight == 0 && !m.fromServer.Streaming() && !m.fromClient.Streaming() && m.until()
}

func (m *migration) stop() {
	m.abandon()
	m.watch.stop()
}

func (m *migration) await(condition func() bool) {
	m.until = condition
	if !m.yield(struct{}{}) {
		panic(abandoned{})
	}
}

func (m *migration) awaitReplies() { m.await(func() bool { return m.queue.Len() == 0 }) }

func (m *migration) noteFailure(failure *wire.Report, at *attempt, delivered bool) {
	if m.failure == nil {
		m.outcome = outcome{failure, at, delivered}
	}
}

// sendSync sends a Sync and waits for all replies.
func (m *migration) sendSync() {
	m.out.ToServer = wire.Append[string](m.out.ToServer, wire.Sync)
	m.sync(wire.Sync, true)
	m.awaitReplies()
}

// sendFlush waits for all replies without ending an implicit transaction.
func (m *migration) sendFlush() {
	m.out.ToServer = wire.Append[string](m.out.ToServer, wire.Flush)
	m.awaitReplies()
}

func (m *migration) sendHidden(kind byte, parts ...string) *step {
	m.out.ToServer = wire.Append(m.out.ToServer, kind, parts...)
	return &m.queue.Push(kind, true).Note
}

// runNamed runs SQL under the proxy's own name, which leaves the client's unnamed statement and portal alone.
// An error skips the last Close messages, so they also come first.
func (m *migration) runNamed(sql string, execute func(portal string)) {
	const name = ownName + "\x00"
	closeBoth := func() {
		m.sendHidden(wire.Close, "P", name)
		m.sendHidden(wire.Close, "S", name)
	}
	closeBoth()
	m.sendHidden(wire.Parse, name, sql, "\x00", "\x00\x00")
	m.sendHidden(wire.Bind, name, name, "\x00\x00\x00\x00\x00\x00")
	execute(name + "\x00\x00\x00\x00")
	closeBoth()
}

// An aside is a statement of the proxy's own.
type aside struct {
	sql     string
	command sqltext.Command
}

var (
	beginAside      = aside{"BEGIN", sqltext.Command{Verb: sqltext.Begin}}
	commitAside     = aside{"COMMIT", sqltext.Command{Verb: sqltext.Commit}}
	rollbackAside   = aside{"ROLLBACK", sqltext.Command{Verb: sqltext.Rollback}}
	savepointAside  = aside{"SAVEPOINT " + ownName, sqltext.Command{Verb: sqltext.Savepoint, Savepoint: ownSavepoint}}
	releaseAside    = aside{"RELEASE " + ownName, sqltext.Command{Verb: sqltext.Release, Savepoint: ownSavepoint}}
	rollbackToAside = aside{"ROLLBACK TO " + ownName, sqltext.Command{Verb: sqltext.RollbackTo, Savepoint: ownSavepoint}}
)

// inject sends asides by the extended protocol. A Sync must follow before any Query: PostgreSQL 18 otherwise loses writes.
func (m *migration) inject(asides ...aside) {
	for _, a := range asides {
		m.runNamed(a.sql, func(portal string) { m.follow(a, m.sendHidden(wire.Execute, portal)) })
	}
}

// splice puts asides into a Query, before the statement that starts at an offset.
func (m *migration) splice(into *rewrite, at int, asides ...aside) {
	for _, a := range asides {
		into.insert(at, a.sql)
		m.follow(a, &m.queue.Push(wire.Statement, true).Note)
	}
}

func (m *migration) follow(a aside, step *step) {
	if a.command.Controls() {
		t := m.transaction()
		step.txn = t
		step.locks = t.locks
		step.verb = a.command.Verb
		m.control(nil, a.command, step)
	}
}

// failAgain makes the server fail, after the proxy has had to clear the failure that the client is about to get.
func (m *migration) failAgain() {
	m.out.ToServer = appendFailure(m.out.ToServer, "pglockorder: an earlier statement failed")
	m.queue.Push(wire.Execute, true)
}

func (m *migration) hasSavepoint() bool {
	t := m.running
	return t != nil && t.findSavepoint(ownSavepoint) < len(t.savepoints)
}

// failPastSavepoint extends a failure to what came before the hidden savepoint, whose locks an error would have freed.
func (m *migration) failPastSavepoint() {
	m.inject(rollbackToAside, releaseAside)
	m.failAgain()
}

// deliver gives the client the error that was kept back, if there is one.
func (m *migration) deliver() {
	if m.failure != nil && !m.delivered {
		m.out.ToClient = m.failure.Append(m.out.ToClient, wire.ErrorResponse)
	}
}

// endQuery completes the answer to a Query.
func (m *migration) endQuery() {
	m.deliver()
	for range 1 + m.strays {
		m.out.ToClient = wire.Append(m.out.ToClient, wire.ReadyForQuery, []byte{byte(m.status)})
	}
}
