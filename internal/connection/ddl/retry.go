package ddl

import (
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/waits/explain"
	"pglockorder/policy/lock"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

const (
	// The pause between attempts starts at the attempt's lock_timeout, clamped to these bounds, and grows to longestPause.
	shortestPause = 50 * time.Millisecond
	longestPause  = 2 * time.Second
	// heartbeat is how often a Sync is sent during a pause, so that the server's idle timeouts do not end the session.
	heartbeat = 100 * time.Millisecond
)

// retries follows the attempts at one statement.
type retries struct {
	start     int // the statement's byte offset, in a script
	count     int
	deadline  time.Time
	pauses    *backoff.ExponentialBackOff
	evict     bool     // only autovacuum was blocking, so the next attempt waits until the server cancels it
	outlasted []uint32 // PIDs of the autovacuum workers that have already had such an attempt
}

func (r *retries) note(at *attempt, retryFor time.Duration) {
	if r.count == 0 || r.start != at.start {
		*r = retries{start: at.start, deadline: time.Now().Add(retryFor - at.lockWait), pauses: backoff.NewExponentialBackOff()}
		r.pauses.InitialInterval = min(max(at.lockWait, shortestPause), longestPause)
		r.pauses.MaxInterval = longestPause
	}
	r.count++
}

// retry looks at the outcome of an attempt. After a lock timeout it reports the blockers. If the statement is
// to be tried again, it also pauses, clears the failure, and returns true.
func (m *Migration) retry() bool {
	d := m.Dialogue
	if !d.Failed() || d.Delivered {
		return false
	}
	at := m.failedAttempt()
	if at == nil || !message.IsLockTimeout(d.Failure) {
		return false
	}
	m.retries.note(at, m.Behaviour.DDL.RetryFor)
	var blockers []event.Blocker
	m.Conn.Unlocked(func() { blockers = m.Server.Blockers(m.Conn.TimedOutAt()) })
	detail := m.reportTimeout(at, blockers)
	if at.repeatable && at.saved && m.holdsTables() {
		at.repeatable = false
	}
	left := time.Until(m.retries.deadline)
	if !at.repeatable || left <= 0 {
		d.Failure.Extend(wire.Detail, "\n", detail).Extend(wire.Hint, " ", m.giveUpHint(at, left))
		return false
	}

	pause := min(m.retries.pauses.NextBackOff(), left)
	notice := message.Notice(message.LockNotAvailable,
		fmt.Sprintf("pglockorder: attempt %d got no lock within %s; retrying in %s", m.retries.count, at.lockWait, pause.Round(time.Millisecond)))
	notice.Detail = detail
	m.Conn.Tell(notice)
	if !m.pause(pause) {
		d.Failure = message.Cancellation()
		return false
	}
	m.Reporter.DDLRetries.Inc()
	m.retries.planEviction(blockers)
	d.FirstError = dialogue.FirstError{}
	return true
}

// reportTimeout logs an attempt that timed out, and returns a description of its blockers for the client.
func (m *Migration) reportTimeout(at *attempt, blockers []event.Blocker) string {
	timeout := event.NewLockTimeout(m.Tracker.Client, m.Tracker.View.Statement(&lock.LedgerStatement{Text: at.text}, 0), blockers)
	timeout.Attempt = m.retries.count
	m.Reporter.DDLTimeout(timeout)
	return m.Conn.Encoding().Encodable(explain.RenderBlockers(timeout))
}

// planEviction decides whether the next attempt waits long enough for the server to cancel a blocking autovacuum. Such a
// wait stalls other queries, so each worker gets only one. A worker that survives it is vacuuming to prevent wraparound,
// which the server does not cancel, and which not every role can see in pg_stat_activity.
func (r *retries) planEviction(blockers []event.Blocker) {
	stays := func(b event.Blocker) bool { return !b.Yields || slices.Contains(r.outlasted, b.PID) }
	r.evict = len(blockers) > 0 && !slices.ContainsFunc(blockers, stays)
	for _, b := range blockers {
		if r.evict {
			r.outlasted = append(r.outlasted, b.PID)
		}
	}
}

// pause waits between two attempts. It reports false if the client has cancelled or disconnected.
func (m *Migration) pause(length time.Duration) bool {
	interrupted := func() bool { return m.Conn.Cancelled() || m.Conn.Left() }
	end := time.Now().Add(length)
	for !interrupted() && time.Now().Before(end) {
		nap := min(heartbeat, time.Until(end))
		waking := time.Now().Add(nap)
		timer := time.AfterFunc(nap, m.Conn.Wake)
		m.Dialogue.Await(func() bool { return interrupted() || !time.Now().Before(waking) })
		timer.Stop()
		// A server that is skipping to a Sync does not count as idle.
		if !m.Conn.Skipping() {
			m.Dialogue.Sync()
		}
	}
	return !interrupted()
}

func (m *Migration) giveUpHint(at *attempt, left time.Duration) string {
	retryFor := m.Behaviour.DDL.RetryFor
	switch {
	case retryFor == 0:
		return "Try again once the blockers have ended, or set ddl.retry_for to have pglockorder keep trying."
	case left > 0 && !at.repeatable:
		return "pglockorder did not retry, since it cannot pause this transaction without holding up others, or cannot undo the attempt. " +
			"Try again, or give the statement a transaction of its own."
	}
	return fmt.Sprintf("pglockorder gave up after %d attempts in %s. Try again once the blockers have ended.", m.retries.count, retryFor)
}
