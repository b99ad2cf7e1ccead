package proxy

import (
	"strings"

	"pglockorder/internal/advice"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/policy"
	"pglockorder/policy/lock"
	"pglockorder/wire"
)

const (
	codeRejected = "LK001"
	codeDeadlock = "40P01"
	// maxDeferred bounds the violations that wait to see whether their transaction was a test's wrapper.
	maxDeferred = 100
)

// A rejection is a statement that must not run. The server is made to fail in its place, so that the
// transaction really ends, and that failure is then reworded.
type rejection struct {
	violation *event.Violation
	deadlock  *event.Deadlock
	cancelled bool
}

// reason is what the server's log shows.
func (r *rejection) reason() string {
	switch {
	case r.cancelled:
		return "pglockorder: cancelled by the client"
	case r.deadlock != nil:
		return "pglockorder: deadlock detected"
	}
	return "pglockorder: rejected by " + r.violation.Rule.String()
}

func (r *rejection) sql() string { return "SELECT '" + r.reason() + "'::pg_catalog.int4" }

func (r *rejection) appendExecute(out []byte) []byte { return appendFailure(out, r.reason()) }

// appendFailure appends an Execute of a portal that does not exist.
func appendFailure(out []byte, reason string) []byte {
	return wire.Append(out, wire.Execute, reason, "\x00\x00\x00\x00\x00")
}

// caused reports whether an error is the one that was asked for.
func (r *rejection) caused(failure *wire.Report) bool {
	code := failure.Get(wire.Code)
	return (code == "34000" || code == "22P02") && strings.Contains(failure.Get(wire.Message), r.reason())
}

// act reports a statement's violations, or marks it to be rejected.
func (s *session) act(verdict *policy.Verdict, source *lock.Statement, step *step) {
	t := step.txn
	refusal := verdict.Rejection()
	asking := s.View.Statement(source, s.now)
	for i := range verdict.Violations {
		found := &verdict.Violations[i]
		v := s.violation(found, asking)
		if v.Rule == policy.UnorderedBulk && step.locks.LockedEarlier(found.Claim.Table, source.Number) {
			v.Fix += advice.BulkComesLate
		}
		if s.wraps(t) && step.locks == &t.own && found.Holder != nil {
			// If this is a test's wrapper, the two statements would have been in different transactions.
			v.Action = policy.Log
			if len(t.ifCommitted) < maxDeferred {
				t.ifCommitted = append(t.ifCommitted, v)
			}
			continue
		}
		step.locks.rejectable = step.locks.rejectable || v.Rejectable
		if found == refusal {
			step.extra().rejection = &rejection{violation: v}
			continue
		}
		s.report(v)
		if v.Action == policy.Warn {
			step.extra().notices = s.violationReport("WARNING", "01000", v).Append(step.extra().notices, wire.NoticeResponse)
		}
	}
}

func (s *session) violation(found *policy.Violation, asking event.Statement) *event.Violation {
	v := &event.Violation{
		Client: s.Client, Rule: found.Rule, Action: found.Action, Rejectable: found.Rejectable,
		Requested: s.View.Lock(event.ClaimOf(found.Claim), found.Row, asking),
	}
	var held event.Claim
	if found.Held.Exists() {
		holder := asking
		held = event.ClaimOf(found.Held.Claim)
		if found.Holder != nil {
			holder = s.View.Statement(found.Holder, s.now)
		}
		v.Held = new(s.View.Lock(held, found.Held.Value, holder))
	}
	v.Fix = advice.ForRule(v.Rule, v.Requested.Claim, held)
	if v.Rule == policy.TableOrder && v.Held.Statement == asking {
		v.Fix = advice.ForOneStatement(v.Requested.Claim, held)
	}
	if found.Strengthens {
		v.Fix = advice.Strengthened + v.Fix
	}
	return v
}

func (s *session) report(v *event.Violation) {
	s.server.reporter.Violation(v)
	s.server.auditor.Violation(v)
}

func (s *session) violationReport(severity, code string, v *event.Violation) *wire.Report {
	detail := "This transaction"
	if v.Held != nil {
		detail += "\n  holds  " + deadlock.Since(*v.Held)
	}
	detail += "\n  wants  " + deadlock.In(v.Requested)
	return wire.NewReport(severity, code, s.encodable("lock order violation ("+v.Rule.String()+"): "+v.Summary())).
		Set(wire.Detail, s.encodable(detail)).Set(wire.Hint, s.encodable(v.Fix)).Set(wire.Constraint, v.Rule.String()).
		Set(wire.SchemaName, s.encodable(v.Requested.Claim.Schema)).Set(wire.TableName, s.encodable(v.Requested.Claim.Name))
}

func (s *session) breakCycle(step *step) {
	var found *event.Deadlock
	s.unlocked(func() { found = s.server.parties.Break(&s.Party) })
	if found != nil {
		step.extra().rejection = &rejection{deadlock: found}
	}
}

// reword gives the error that the client gets for a rejection, now that the transaction has failed.
func (s *session) reword(r *rejection) *wire.Report {
	switch {
	case r.cancelled:
		return cancellation()
	case r.deadlock != nil:
		return s.annotate(wire.NewReport("ERROR", codeDeadlock, "deadlock detected"), r.deadlock)
	}
	s.report(r.violation)
	return s.violationReport("ERROR", codeRejected, r.violation)
}
