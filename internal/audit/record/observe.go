package record

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/policy"
)

const (
	// retryWindow is the longest time between two deadlocks with the same victim for the second to count as a retry.
	retryWindow = 30 * time.Second
	maxVictims  = 10_000
)

func (a *Auditor) observe(c event.Client, o store.Observation, locks ...event.ShownLock) {
	identity := []string{string(o.Kind)}
	for _, l := range locks {
		// The tables identify the finding, and so do the statements, except for DDL without a timeout. A restore runs
		// thousands of such statements, and one setting fixes them all, so they make one finding per table.
		identity = append(identity, l.Table)
		if o.Kind != store.DDLWithoutTimeout {
			identity = append(identity, l.Fingerprint.String())
		}
		if l.Table != "" && !slices.Contains(o.Tables, l.Table) {
			o.Tables = append(o.Tables, l.Table)
		}
		if text := store.Shorten(l.Redacted); text != "" && !slices.Contains(o.Statements, text) {
			o.Statements = append(o.Statements, text)
		}
	}
	a.add(store.Hash(identity...).String(), c, o)
}

func (a *Auditor) add(id string, c event.Client, o store.Observation) {
	now := time.Now().UTC().Truncate(time.Second)
	o.Databases = []string{c.Database}
	o.Tally = store.Tally{Count: 1, First: now, Last: now, Applications: []string{c.Application}}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.batch.AddObservation(id, &o)
}

// Violation notes a statement that broke a rule.
func (a *Auditor) Violation(v *event.Violation) {
	o := store.Observation{Kind: store.FindingKind(v.Rule.String()), Severity: store.Advice, Summary: v.Summary(), Remedy: v.Remedy, Fingerprints: []event.Fingerprint{v.Requested.Fingerprint}}
	o.Steps = v.Steps
	if v.Rejectable {
		o.Severity = store.Error
	}
	if v.Held == nil || v.Rule == policy.UnorderedBulk {
		a.observe(v.Client, o, v.Requested)
	} else {
		a.observe(v.Client, o, *v.Held, v.Requested)
	}
}

// Deadlock records a deadlock. It reports whether this looks like a retry: the same application, with the same statements
// and rows, was also a victim within retryWindow.
func (a *Auditor) Deadlock(d *event.Deadlock) (retried bool) {
	a.noteDeadlock(d)
	victim, now := d.Cycle[0], event.Now()
	signature := store.Hash(victim.Database, victim.Application, victim.Holds.Subject(), victim.Holds.Fingerprint.String(),
		victim.Wants.Subject(), victim.Wants.Fingerprint.String())
	a.mu.Lock()
	last, seen := a.victims[signature]
	if len(a.victims) >= maxVictims {
		clear(a.victims)
	}
	a.victims[signature] = now
	a.mu.Unlock()
	retried = seen && now-last < retryWindow
	if retried {
		a.observe(victim.Client, store.Observation{
			Kind: store.RetryStorm, Severity: store.Advice, Summary: "the same transaction keeps coming back as a deadlock's victim",
			Remedy: event.Remedy{Fix: "Retry with backoff and jitter, a bounded number of times. To end the deadlock itself: " + d.Fix, FixSQL: d.FixSQL},
		}, victim.Holds, victim.Wants)
	}
	return retried
}

// Idle records a session that was idle in transaction for longer than limit while it held a lock.
func (a *Auditor) Idle(c event.Client, held event.ShownLock, limit time.Duration) {
	a.observe(c, store.Observation{
		Kind: store.IdleHoldingLocks, Severity: store.Advice,
		Summary: fmt.Sprintf("a transaction holds locks in %s while its client sends nothing for over %s", held.Table, limit),
		Remedy:  event.Remedy{Fix: "Do slow work, such as network calls, before this statement or after COMMIT. Set idle_in_transaction_session_timeout as a backstop."},
	}, held)
}

// UnboundedDDL notes DDL that ran with no lock_timeout.
func (a *Auditor) UnboundedDDL(c event.Client, asked event.ShownLock) {
	a.observe(c, store.Observation{
		Kind: store.DDLWithoutTimeout, Severity: store.Advice, Summary: "DDL ran with no lock_timeout, so traffic can queue behind it without limit",
		Remedy: event.Remedy{Fix: "Set ddl.lock_timeout in pglockorder's config, or run SET lock_timeout = '2s' before the migration."},
	}, asked)
}

// Wrapper counts a transaction that used savepoints and was then rolled back although nothing had failed. Test frameworks
// wrap each test in such a transaction.
func (a *Auditor) Wrapper() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.batch.Wrappers++
}

// noteDeadlock keeps a deadlock as a finding, without its key values. All deadlocks on the same set of tables make one
// finding.
func (a *Auditor) noteDeadlock(d *event.Deadlock) {
	o := store.Observation{Kind: store.Deadlock, Severity: store.Error, Remedy: d.Remedy}
	move := func(l event.ShownLock) store.Move {
		m := store.MoveOf(l)
		if m.Statement != "" {
			o.Statements = store.Union(o.Statements, []string{m.Statement}, 2*len(d.Cycle))
		}
		if l.Table != "" {
			o.Tables = store.Union(o.Tables, []string{l.Table}, 2*len(d.Cycle))
		}
		return m
	}
	for _, p := range d.Cycle {
		if p.Holds.Number == p.Wants.Number && p.Holds.Subject() == p.Wants.Subject() && p.Certain && len(d.Cycle) > 2 {
			continue // this party only stood in the queue for a row
		}
		column := store.Participant{Name: callsite.Of(p.Wants.Redacted).Name, Applications: []string{p.Application}, Change: p.Change}
		column.Takes = move(p.Holds)
		column.WaitsFor = move(p.Wants)
		o.Interleaving = append(o.Interleaving, column)
		o.Steps = append(o.Steps, event.NewStep(p.Wants.ShortForm, p.Wants.Claim, p.Holds.Claim))
	}
	slices.Sort(o.Tables)
	o.Summary = "a deadlock happened on " + cmp.Or(strings.Join(o.Tables, ", "), "locks that were not seen")
	a.add(store.DeadlockID(o.Tables), d.Cycle[0].Client, o)
	incident := &store.Incident{ID: d.ID, Start: d.At.UTC(), End: d.At.UTC(), Database: d.Cycle[0].Database, Source: d.Source, Parties: o.Interleaving, Fix: d.Fix}
	for _, p := range d.Cycle {
		incident.PIDs = append(incident.PIDs, p.PID)
	}
	a.Incident(incident)
}

// Incident keeps an incident, or its latest form.
func (a *Auditor) Incident(incident *store.Incident) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.batch.AddIncident(incident)
}
