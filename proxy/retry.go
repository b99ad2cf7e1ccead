package proxy

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"pglockorder/internal/catalog"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
	"pglockorder/wire"
)

const (
	codeLockTimeout = "55P03"

	// The pause between attempts starts at the timeout, within these bounds, and grows to the longer.
	shortestPause = 50 * time.Millisecond
	longestPause  = 2 * time.Second
	// heartbeat is how often a pause shows the server that the session is not idle, which it may have a timeout for.
	heartbeat = 100 * time.Millisecond
	// evictionTime is how long autovacuum gets to leave, once a wait has reached deadlock_timeout.
	evictionTime = 500 * time.Millisecond
	// shownBlockers bounds the blockers that an error names. The log has all.
	shownBlockers = 10
)

// An attempt is one run of a DDL statement under the timeouts.
type attempt struct {
	text       []byte
	ddl        sqltext.DDL
	limits     []limit
	lockWait   time.Duration // the lock_timeout in force; 0 if none is
	repeatable bool
	saved      bool // a hidden savepoint comes before it

	// In a script.
	start    int
	settings settings
}

// retries follows the attempts at one statement.
type retries struct {
	start     int
	count     int
	deadline  time.Time
	pauses    *backoff.ExponentialBackOff
	evict     bool     // only autovacuum was in the way
	mentioned []uint32 // tables that a notice has been about
}

func (m *migration) newAttempt(x *execution) *attempt {
	own := m.limits.LockTimeout
	if m.retries.evict && own > 0 {
		// Only a wait that reaches deadlock_timeout makes the server cancel autovacuum.
		own = max(own, m.deadlockTimeout+evictionTime)
	}
	m.retries.evict = false
	at := &attempt{text: x.statement.Text, ddl: m.ddlOf(x), settings: m.settings}
	at.limits, at.lockWait = m.tighten(own)
	m.watch.expect(at.lockWait, at.ddl.Unbounded && own > 0)
	m.suggestConcurrently(x)
	return at
}

// timedOut reports whether the failure is DDL's lock timeout, which includes the watcher's cancel in its place.
func (m *migration) timedOut() bool {
	if m.failure == nil || m.delivered {
		return false
	}
	if m.watch.overruled.Swap(false) && m.failure.Get(wire.Code) == codeCancelled && !m.cancelled {
		m.failure.Set(wire.Code, codeLockTimeout).Set(wire.Message, "canceling statement due to lock timeout")
	}
	return m.attempt != nil && m.failure.Get(wire.Code) == codeLockTimeout && m.failure.Get(wire.Routine) == "ProcessInterrupts"
}

// retry reports a lock timeout, and pauses if the statement is to be tried again. It then clears the failure.
func (m *migration) retry() bool {
	if !m.timedOut() {
		return false
	}
	at, r := m.attempt, &m.retries
	if r.count == 0 || r.start != at.start {
		r.start = at.start
		r.count = 0
		r.deadline = time.Now().Add(m.limits.RetryFor - at.lockWait)
		r.pauses = backoff.NewExponentialBackOff()
		r.pauses.InitialInterval = min(max(at.lockWait, shortestPause), longestPause)
		r.pauses.MaxInterval = longestPause
	}
	r.count++
	backends := m.watch.take()
	var blockers []event.Blocker
	m.unlocked(func() {
		blockers = m.server.blockers(m.PID, backends)
		at.repeatable = at.repeatable && (!at.saved || !m.holdsTables())
	})
	m.server.reporter.DDLTimeout(&event.DDLTimeout{
		Client: m.Client, Statement: m.View.Statement(&lock.Statement{Text: at.text}, 0), Attempt: r.count, Blockers: blockers,
	})
	detail := m.encodable(m.describeBlockers(blockers))
	left := time.Until(r.deadline)
	if !at.repeatable || left <= 0 {
		m.failure.Extend(wire.Detail, "\n", detail).Extend(wire.Hint, " ", m.giveUpHint(at, left))
		return false
	}

	pause := min(r.pauses.NextBackOff(), left)
	m.tell(wire.NewReport("NOTICE", codeLockTimeout, fmt.Sprintf("pglockorder: attempt %d got no lock within %s; retrying in %s",
		r.count, at.lockWait, pause.Round(time.Millisecond))).Set(wire.Detail, detail))
	if !m.pause(pause) {
		m.failure = cancellation()
		return false
	}
	m.server.reporter.DDLRetries.Inc()
	r.evict = len(backends) > 0 && !slices.ContainsFunc(backends, stays)
	m.outcome = outcome{}
	return true
}

// holdsTables asks the server what the ledger cannot know of tables that the catalog lacks. Without an answer, the ledger stands.
func (m *migration) holdsTables() bool {
	ctx, cancel := context.WithTimeout(m.server.ctx, lookTimeout)
	defer cancel()
	holds, _ := m.db.Monitor.BlocksTraffic(ctx, m.PID)
	return holds
}

// stays reports whether a blocker is anything but an autovacuum that the server cancels for a waiter.
func stays(b catalog.Backend) bool {
	return !b.Autovacuum || strings.Contains(b.Query, "to prevent wraparound")
}

// pause reports false if the client has cancelled or left.
func (m *migration) pause(length time.Duration) bool {
	interrupted := func() bool { return m.cancelled || m.clientClosed }
	for end := time.Now().Add(length); !interrupted() && time.Now().Before(end); {
		nap := min(heartbeat, time.Until(end))
		waking := time.Now().Add(nap)
		timer := time.AfterFunc(nap, m.wake)
		m.await(func() bool { return interrupted() || !time.Now().Before(waking) })
		// A server that is skipping to a Sync does not count as idle.
		timer.Stop()
		if !m.queue.Skipping() {
			m.sendSync()
		}
	}
	return !interrupted()
}

func (m *migration) giveUpHint(at *attempt, left time.Duration) string {
	switch {
	case m.limits.RetryFor == 0:
		return "Try again once the blockers have ended, or set ddl.retry_for to have pglockorder keep trying."
	case left > 0 && !at.repeatable:
		return "pglockorder did not retry, since it cannot pause this transaction without holding up others, or cannot undo the attempt. " +
			"Try again, or give the statement a transaction of its own."
	}
	return fmt.Sprintf("pglockorder gave up after %d attempts in %s. Try again once the blockers have ended.", m.retries.count, m.limits.RetryFor)
}

func (m *migration) describeBlockers(blockers []event.Blocker) string {
	if len(blockers) == 0 {
		return "pglockorder could not see who held the lock."
	}
	var text strings.Builder
	text.WriteString("Blocked by:")
	for _, b := range blockers[:min(len(blockers), shownBlockers)] {
		text.WriteString("\n" + b.Title())
		if b.State != "" {
			fmt.Fprintf(&text, ", %s, transaction open for %s", b.State, event.Ago(b.TransactionAge))
		}
		if b.Holds != nil {
			held := deadlock.Withhold(*b.Holds, m.Trusts(b.Client))
			held.Key = nil
			text.WriteString("\n  holds  " + deadlock.Since(held))
		}
	}
	if more := len(blockers) - shownBlockers; more > 0 {
		fmt.Fprintf(&text, "\nand %d more: see pglockorder's log.", more)
	}
	return text.String()
}
