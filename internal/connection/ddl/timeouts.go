package ddl

import (
	"fmt"
	"time"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
)

const (
	transactionTimeout      = "transaction_timeout"
	transactionTimeoutSince = 17
)

// A tightening is a timeout that the proxy tightens for one statement.
type tightening struct {
	variable    track.Variable
	client, own time.Duration
}

// askTimeouts reads the session's timeouts with SHOW, since a function may have changed them without the proxy noticing.
// send must flush the queries and wait for their replies.
func (m *Migration) askTimeouts(send func()) {
	d := m.Dialogue
	questions := []dialogue.OwnStatement{
		dialogue.Show(track.LockTimeout.String()),
		dialogue.Show(track.StatementTimeout.String()),
		dialogue.Show("deadlock_timeout"),
		dialogue.Show("client_connection_check_interval"),
	}
	if m.Conn.ServerVersion() >= transactionTimeoutSince {
		questions = append(questions, dialogue.Show(transactionTimeout))
	}
	d.TakeValues()
	d.Inject(questions...)
	send()
	answers := d.TakeValues()
	if len(answers) < len(questions) {
		return
	}
	m.correct(track.LockTimeout, answers[0])
	m.correct(track.StatementTimeout, answers[1])
	m.deadlockTimeout = track.ParseTimeout(answers[2])
	m.checksClient = track.ParseTimeout(answers[3]) > 0
	if len(answers) > 4 {
		m.transactionTimeout = track.ParseTimeout(answers[4])
	}
}

func (m *Migration) correct(v track.Variable, shown string) {
	if track.ParseTimeout(shown) != m.Tracker.Timeout(v) {
		m.Tracker.Set(lexer.Setting{Name: v.String(), Value: shown, Local: m.Tracker.Sending().Exists()})
	}
}

// tighten lists the timeouts that the client has left looser than the proxy's, and gives the lock_timeout that will apply.
func (m *Migration) tighten(ownLockTimeout time.Duration) (limits []tightening, lockWait time.Duration) {
	lockWait = m.Tracker.Timeout(track.LockTimeout)
	for _, l := range []tightening{
		{variable: track.StatementTimeout, own: m.Behaviour.DDL.StatementTimeout},
		{variable: track.LockTimeout, own: ownLockTimeout},
	} {
		l.own = l.own.Truncate(time.Millisecond)
		l.client = m.Tracker.Timeout(l.variable)
		if l.own == 0 || l.client != 0 && l.client <= l.own {
			continue
		}
		limits = append(limits, l)
		if l.variable == track.LockTimeout {
			lockWait = l.own
		}
	}
	return limits, lockWait
}

// A setter is the format string of a statement that sets a timeout.
type setter string

const (
	setForSession setter = "SET %s = '%dms'"
	setInBlock    setter = "SET LOCAL %s = '%dms'"
	// Outside a transaction block, SET LOCAL draws a warning.
	setInPipeline setter = "SELECT pg_catalog.set_config('%s', '%dms', true)"
)

func (how setter) set(v track.Variable, to time.Duration) dialogue.OwnStatement {
	return dialogue.OwnStatement{SQL: fmt.Sprintf(string(how), v, to.Milliseconds())}
}

func (at *attempt) apply(how setter) (statements []dialogue.OwnStatement) {
	for _, l := range at.limits {
		statements = append(statements, how.set(l.variable, l.own))
	}
	return statements
}

// restore returns the statements that restore the client's timeouts inside a transaction. If a DO block has set a timeout
// itself, that value is kept.
func (at *attempt) restore(how setter) (statements []dialogue.OwnStatement) {
	const ifUnchanged = " WHERE pg_catalog.current_setting('%s')::pg_catalog.interval = '%dms'"
	for _, l := range at.limits {
		s := how.set(l.variable, l.client)
		if at.ddl.Procedural {
			s = setInPipeline.set(l.variable, l.client)
			s.SQL += fmt.Sprintf(ifUnchanged, l.variable, l.own.Milliseconds())
		}
		statements = append(statements, s)
	}
	return statements
}

// restoreSession undoes setForSession, and preserves the attempt's error, if any. A late cancel request can make the
// restoring statements fail, so it tries several times.
func (m *Migration) restoreSession(at *attempt) {
	const tries = 5
	d := m.Dialogue
	outcome := d.FirstError
	for _, l := range at.limits {
		for range tries {
			d.FirstError = dialogue.FirstError{}
			m.restoreVariable(l, at.ddl.Procedural)
			if !d.Failed() {
				break
			}
		}
	}
	d.FirstError = outcome
}

func (m *Migration) restoreVariable(l tightening, mayHaveChanged bool) {
	if mayHaveChanged && m.showAfter(l.variable) != l.own {
		return
	}
	// Try RESET before SET, so that a value that came from the server's configuration still changes when that is reloaded.
	reset := dialogue.OwnStatement{SQL: "RESET " + l.variable.String()}
	if m.Tracker.IsSet(l.variable) || m.showAfter(l.variable, reset) != l.client {
		m.showAfter(l.variable, setForSession.set(l.variable, l.client))
	}
}

// showAfter runs statements, and returns the value that a timeout then has.
func (m *Migration) showAfter(v track.Variable, statements ...dialogue.OwnStatement) time.Duration {
	d := m.Dialogue
	d.TakeValues()
	d.Inject(statements...)
	d.Inject(dialogue.Show(v.String()))
	d.Sync()
	answers := d.TakeValues()
	if len(answers) == 0 {
		return 0
	}
	return track.ParseTimeout(answers[0])
}
