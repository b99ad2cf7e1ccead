package proxy

import (
	"fmt"
	"time"

	"pglockorder/internal/sqltext"
)

// A limit is a timeout that the proxy tightens for one statement.
type limit struct {
	variable
	client, own time.Duration
}

func (l limit) name() string { return variableNames[l.variable] }

// askTimeouts reads the client's values, which a function may have changed unseen. SHOW takes no snapshot.
func (m *migration) askTimeouts(send func()) {
	m.values = nil
	names := []string{"lock_timeout", "statement_timeout", "deadlock_timeout", "client_connection_check_interval"}
	for _, name := range names {
		m.inject(aside{sql: "SHOW " + name})
	}
	send()
	if len(m.values) < len(names) {
		return
	}
	m.deadlockTimeout = parseTimeout(m.values[2])
	m.checksClient = parseTimeout(m.values[3]) > 0
	for i, v := range []variable{lockTimeout, statementTimeout} {
		if parseTimeout(m.values[i]) != m.clientTimeout(v) {
			m.set(sqltext.Setting{Name: variableNames[v], Value: m.values[i], Local: m.sending != nil})
		}
	}
}

func (m *migration) clientTimeout(v variable) time.Duration { return parseTimeout(m.value(v)) }

// tighten lists the timeouts that the client has left looser than the proxy's, and gives the lock_timeout that will apply.
func (m *migration) tighten(ownLockTimeout time.Duration) (limits []limit, lockWait time.Duration) {
	lockWait = m.clientTimeout(lockTimeout)
	for _, l := range []limit{{variable: statementTimeout, own: m.limits.StatementTimeout}, {variable: lockTimeout, own: ownLockTimeout}} {
		l.own = l.own.Truncate(time.Millisecond)
		l.client = m.clientTimeout(l.variable)
		if l.own > 0 && (l.client == 0 || l.client > l.own) {
			limits = append(limits, l)
			if l.variable == lockTimeout {
				lockWait = l.own
			}
		}
	}
	return limits, lockWait
}

// A setter spells the statement that gives a timeout a value.
type setter string

const (
	setForSession setter = "SET %s = '%dms'"
	setInBlock    setter = "SET LOCAL %s = '%dms'"
	// Outside a transaction block, SET LOCAL draws a warning.
	setInPipeline setter = "SELECT pg_catalog.set_config('%s', '%dms', true)"
)

func (how setter) set(l limit, to time.Duration) aside {
	return aside{sql: fmt.Sprintf(string(how), l.name(), to.Milliseconds())}
}

func (at *attempt) apply(how setter) (asides []aside) {
	for _, l := range at.limits {
		asides = append(asides, how.set(l, l.own))
	}
	return asides
}

// restore brings back the client's values inside a transaction. A DO block that sets one itself has the last word.
func (at *attempt) restore(how setter) (asides []aside) {
	for _, l := range at.limits {
		a := how.set(l, l.client)
		if at.ddl.Procedural {
			a = setInPipeline.set(l, l.client)
			a.sql += fmt.Sprintf(" WHERE pg_catalog.current_setting('%s')::pg_catalog.interval = '%dms'", l.name(), l.own.Milliseconds())
		}
		asides = append(asides, a)
	}
	return asides
}

// restoreSession undoes setForSession. A late cancel request can fail it, so it insists.
func (m *migration) restoreSession(at *attempt) {
	const tries = 5
	kept := m.outcome
	for _, l := range at.limits {
		for range tries {
			m.outcome = (outcome{})
			if m.restoreVariable(l, at.ddl.Procedural) {
				break
			}
		}
	}
	m.outcome = kept
}

func (m *migration) restoreVariable(l limit, mayHaveChanged bool) (done bool) {
	show := func(first ...aside) time.Duration {
		m.values = []string{""}
		m.inject(append(first, aside{sql: "SHOW " + l.name()})...)
		m.sendSync()
		return parseTimeout(m.values[len(m.values)-1])
	}
	if mayHaveChanged && show() != l.own {
		return m.failure == nil
	}
	// RESET is tried first, so that a value from the server's config goes on following that.
	if m.overridden(l.variable) || show(aside{sql: "RESET " + l.name()}) != l.client {
		show(setForSession.set(l, l.client))
	}
	return m.failure == nil
}
