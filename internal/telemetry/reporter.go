package telemetry

import (
	"fmt"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/telemetry/history"
	"pglockorder/policy"
)

const (
	// repeatEvery is how often one kind of violation, or one reason for refusing connections, is logged.
	repeatEvery = 10 * time.Second
	// maxKinds bounds the kinds of event whose last log time is remembered. At the limit all are forgotten, so each may be
	// logged again early.
	maxKinds = 50_000
	// maxTables bounds the values of the table label. Later tables count as "other".
	maxTables = 2000
)

// A Reporter sends each event to the log and the metrics.
type Reporter struct {
	*Metrics
	Log     *zap.Logger
	History history.History

	mu     sync.Mutex
	kinds  map[kind]repeat
	tables map[string]bool
}

type kind struct {
	rule            policy.Rule
	action          policy.Action
	requested, held event.Fingerprint
	refusal         RefusalReason
	panicked        panics.Work
}

type repeat struct {
	logged  time.Duration
	skipped int
}

// NewReporter returns a reporter with metrics of its own.
func NewReporter(log *Log, sources Sources) *Reporter {
	r := &Reporter{Metrics: newMetrics(sources, log), Log: log.Logger, kinds: map[kind]repeat{}, tables: map[string]bool{}}
	r.History.Began = time.Now()
	return r
}

// admit rate-limits the log. It reports whether to log this event, and how many of its kind were skipped since the last one
// that was logged.
func (r *Reporter) admit(k kind) (skipped int, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	last, seen := r.kinds[k]
	now := event.Now()
	if seen && now-last.logged < repeatEvery {
		r.kinds[k] = repeat{last.logged, last.skipped + 1}
		return 0, false
	}
	if len(r.kinds) >= maxKinds {
		clear(r.kinds)
	}
	r.kinds[k] = repeat{logged: now}
	return last.skipped, true
}

func (r *Reporter) tableLabel(table string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.tables[table] && len(r.tables) >= maxTables {
		return "other"
	}
	r.tables[table] = true
	return strings.ToValidUTF8(table, "?")
}

// Who gives the log fields that name a connection.
func Who(c event.Client, more ...zap.Field) []zap.Field {
	return append([]zap.Field{
		zap.Uint32("pid", c.PID), zap.String("database", c.Database), zap.String("role", c.Role), zap.String("application", c.Application),
	}, more...)
}

// Violation counts a violation, and logs it unless its kind was logged lately.
func (r *Reporter) Violation(v *event.Violation) {
	r.violations.WithLabelValues(v.Rule.String(), r.tableLabel(v.Requested.Table), v.Action.String()).Inc()
	k := kind{rule: v.Rule, action: v.Action, requested: v.Requested.Fingerprint}
	held := zap.Skip()
	if v.Held != nil {
		k.held = v.Held.Fingerprint
		held = zap.Reflect("held", v.Held)
	}
	if skipped, ok := r.admit(k); ok {
		r.Log.Warn("lock order violation", Who(v.Client, zap.Stringer("rule", v.Rule), zap.Stringer("action", v.Action),
			zap.Reflect("requested", v.Requested), held, zap.String("fix", v.Fix), zap.Reflect("changes", v.Changes), zap.Int("skipped", skipped))...)
	}
}

// UnexplainedDeadlock counts a deadlock whose error does not say who was in it.
func (r *Reporter) UnexplainedDeadlock() {
	r.deadlocks.WithLabelValues(string(event.Postgres)).Inc()
	r.History.Deadlock()
}

// Deadlock counts and logs a deadlock.
func (r *Reporter) Deadlock(d *event.Deadlock) {
	r.deadlocks.WithLabelValues(string(d.Source)).Inc()
	r.History.Deadlock()
	r.Log.Warn("deadlock", zap.String("id", string(d.ID)), zap.String("source", string(d.Source)), zap.Uint32("victim", d.Victim),
		zap.Reflect("cycle", d.Cycle), zap.String("fix", d.Fix), zap.Reflect("changes", d.Changes))
}

// DDLTimeout counts and logs an attempt at DDL that timed out.
func (r *Reporter) DDLTimeout(t *event.LockTimeout) {
	r.ddlTimeouts.Inc()
	r.History.LockTimeout(t)
	r.Log.Warn("ddl lock timeout", append(timeoutFields(t), zap.Int("attempt", t.Attempt))...)
}

// LockTimeout logs a statement that the client's own lock_timeout has ended.
func (r *Reporter) LockTimeout(t *event.LockTimeout) {
	r.History.LockTimeout(t)
	r.Log.Info("lock timeout", timeoutFields(t)...)
}

func timeoutFields(t *event.LockTimeout) []zap.Field {
	return Who(t.Client, zap.String("id", string(t.ID)), zap.String("statement", t.Statement.Text),
		zap.Reflect("blockers", append([]event.Blocker{}, t.Blockers...)))
}

// LockWait counts and logs a long wait.
func (r *Reporter) LockWait(w event.Waiter, root event.RootBlocker) {
	r.lockWaits.Inc()
	r.Log.Warn("lock wait", Who(w.Client, zap.Reflect("wants", w.Wants), zap.Float64("waited", w.Waited), zap.Reflect("root", root))...)
}

// UnboundedDDL logs DDL that runs with no lock_timeout, unless the same was logged lately.
func (r *Reporter) UnboundedDDL(c event.Client, s event.ShownStatement) {
	if skipped, ok := r.admit(kind{requested: s.Fingerprint}); ok {
		r.Log.Warn("ddl without timeout", Who(c, zap.String("statement", s.Text), zap.Int("skipped", skipped))...)
	}
}

// Refused counts a connection that was turned away, and logs it unless its reason was logged lately.
func (r *Reporter) Refused(reason RefusalReason, client, message string) {
	r.refusals.WithLabelValues(string(reason)).Inc()
	if skipped, ok := r.admit(kind{refusal: reason}); ok {
		r.Log.Warn("connection refused", zap.String("reason", string(reason)), zap.String("client", client),
			zap.String("error", message), zap.Int("skipped", skipped))
	}
}

// Contain implements panics.Container: it runs do, and recovers from any panic. It counts the panic, and logs it unless one
// in the same kind of work was logged recently.
func (r *Reporter) Contain(work panics.Work, do func()) (finished bool) {
	defer func() {
		if finished {
			return
		}
		cause := recover()
		r.panics.WithLabelValues(string(work)).Inc()
		if skipped, ok := r.admit(kind{panicked: work}); ok {
			r.Log.Error("work panicked", zap.String("work", string(work)), zap.String("panic", fmt.Sprint(cause)),
				zap.ByteString("stack", debug.Stack()), zap.Int("skipped", skipped))
		}
	}()
	do()
	return true
}
