package ddl

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"pglockorder/internal/deadlock"
	"pglockorder/internal/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/message"
	"pglockorder/internal/monitor"
	"pglockorder/policy/lock"
	"pglockorder/wire"
)

const (
	// The pause between attempts starts at the timeout, within these bounds, and grows to the longer.
	shortestPause = 50 * time.Millisecond
	longestPause  = 2 * time.Second
	// heartbeat is how often a pause shows the server that the session is not idle, which it may have a timeout for.
	heartbeat = 100 * time.Millisecond
)

// retries follows the attempts at one statement.
type retries struct {
	start    int // of the statement, in a script
	count    int
	deadline time.Time
	pauses   *backoff.ExponentialBackOff
	evict    bool // only autovacuum was in the way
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
	if m.watcher.cancelled.Swap(false) && message.CodeOf(d.Failure) == message.QueryCancelled && !m.Conn.Cancelled() {
		d.Failure.Set(wire.Code, string(message.LockNotAvailable)).Set(wire.Message, "canceling statement due to lock timeout")
	}
	at := m.failedAttempt()
	if at == nil || !isLockTimeout(d.Failure) {
		return false
	}
	m.retries.note(at, m.Behaviour.DDL.RetryFor)
	backends := m.watcher.take()
	detail := m.reportTimeout(at, backends)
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
	m.retries.evict = len(backends) > 0 && !slices.ContainsFunc(backends, stays)
	d.Outcome = dialogue.Outcome{}
	return true
}

// isLockTimeout tells a timeout from the same SQLSTATE for NOWAIT.
func isLockTimeout(failure *wire.Report) bool {
	return message.CodeOf(failure) == message.LockNotAvailable && failure.Get(wire.Routine) == "ProcessInterrupts"
}

// reportTimeout logs an attempt, and words its blockers for the client.
func (m *Migration) reportTimeout(at *attempt, backends []monitor.Backend) string {
	var blockers []event.Blocker
	m.Conn.Unlocked(func() { blockers = m.Server.Describe(backends) })
	m.Reporter.DDLTimeout(&event.DDLTimeout{
		Client:    m.Tracker.Client,
		Statement: m.Tracker.View.Statement(&lock.Statement{Text: at.text}, 0),
		Attempt:   m.retries.count,
		Blockers:  blockers,
	})
	return m.Conn.Encoding().Encodable(deadlock.RenderBlockers(m.Tracker.Client, blockers))
}

// holdsTables asks the server what the ledger cannot know of tables that the catalog lacks. Without an answer, the ledger stands.
func (m *Migration) holdsTables() (holds bool) {
	m.Conn.Unlocked(func() {
		ctx, cancel := context.WithTimeout(context.Background(), lookTimeout)
		defer cancel()
		holds, _ = m.Server.BlocksTraffic(ctx)
	})
	return holds
}

// stays reports whether a blocker is anything but an autovacuum that the server cancels for a waiter.
func stays(b monitor.Backend) bool {
	return !b.Autovacuum || strings.Contains(b.Query, "to prevent wraparound")
}

// pause reports false if the client has cancelled or left.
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
