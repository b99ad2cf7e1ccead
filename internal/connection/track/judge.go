package track

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// maxIfCommitted bounds transaction.ifCommitted: the violations that are reported only if their transaction commits.
const maxIfCommitted = 100

// A Ruling is what the rules say of one statement. Judge reuses its memory.
type Ruling struct {
	// Rejection is the violation for which the statement must not run, or nil. It is the caller's to report.
	Rejection *event.Violation

	others      []*event.Violation
	ifCommitted []*event.Violation
	rejectable  bool
	heldTable   *lock.Table
	watched     partSet // the requests to check again when the statement's result arrives
	found       policy.Verdict
}

// HeldTable returns the table of the held lock that a Rejection rests on, or nil if there is none.
func (v *Ruling) HeldTable() *lock.Table { return v.heldTable }

func (v *Ruling) reset() {
	*v = Ruling{found: policy.Verdict{Violations: v.found.Violations[:0]}}
}

// A partSet is a bit set of a statement's claims, indexed by their Part. It has room for the first 64.
type partSet uint64

func (s partSet) has(part uint16) bool { return s&(1<<part) != 0 }

// Judge compares the locks that a statement asks for with those that are held or pending. It leaves the ledgers as they were.
func (t *Tracker) Judge(b *planner.Bound, v *Ruling) {
	v.reset()
	txn := t.sending
	if txn == nil {
		txn = blankTransaction()
		defer recycle(txn)
	}
	if !t.judges(txn, b.Plan) {
		return
	}
	requests := b.Requests
	for len(requests) > 0 && !requests[len(requests)-1].IsJudged() {
		requests = requests[:len(requests)-1]
	}
	if len(requests) == 0 {
		return
	}
	held := t.held(txn.scope)
	if len(requests) > 1 || requests[0].Origin == lock.Cascade {
		// Each request is also judged against the statement's earlier ones, so add them to the ledgers until Judge returns.
		defer held.Transaction.Rewind(held.Transaction.Mark())
		defer held.Session.Rewind(held.Session.Mark())
		asking := lock.LedgerStatement{Number: txn.scope.statements + 1, At: t.now, Fingerprint: b.Plan.Fingerprint, Shape: b.Plan.Shape}
		held.Transaction.Open(asking)
		if slices.ContainsFunc(requests, isSessionLock) {
			held.Session.Open(asking)
		}
	}
	earlier := newReplay(held, requests)
	for i := range requests {
		earlier.addBefore(i)
		r := &requests[i]
		if t.Rules.Policy.Check(held, r, &v.found) {
			v.watched |= 1 << r.Part
		}
	}
	if len(v.found.Violations) > 0 {
		t.word(v, txn, txn.scope, new(t.source(b, txn.scope.statements+1)), b.Plan.Source.ShortForm)
	}
}

func (t *Tracker) judges(txn *transaction, plan *planner.Plan) bool {
	return !txn.unjudged && (t.Rules.Ignore == nil || !t.Rules.Ignore[plan.Fingerprint])
}

func isSessionLock(r lock.Request) bool { return r.Session }

func ledgerFor(held policy.Held, r *lock.Request) *lock.Ledger {
	if r.Session {
		return held.Session
	}
	return held.Transaction
}

// source builds the ledger's record of a statement.
func (t *Tracker) source(b *planner.Bound, number int) lock.LedgerStatement {
	text := b.Text
	if len(text) > 2*lexer.MaxShown {
		// Redact long SQL before it is truncated: a cut inside a literal could leave a value that is not recognised as one.
		text = lexer.Redact(nil, text, t.View.Dialect)
	}
	return lock.LedgerStatement{Number: number, At: t.now, Fingerprint: b.Plan.Fingerprint, Shape: b.Plan.Shape, Text: text, Hidden: b.Plan.Hidden, Replan: b.Replan}
}

// word converts the policy's findings, which point into the ledgers, to self-contained event.Violations, and stores them in
// v.
func (t *Tracker) word(v *Ruling, txn *transaction, in *scope, source *lock.LedgerStatement, shortForm string) {
	steps := make([][]event.Step, len(v.found.Violations))
	for i := range v.found.Violations {
		found := &v.found.Violations[i]
		if found.Rejectable && (in.isUnsure() || t.awaited.dialect) {
			found.Spare()
		}
		if found.Rejectable {
			steps[i] = stepsOf(found, shortForm, in)
			t.spare(found, steps[i], in)
		}
	}
	refusal := v.found.Rejection()
	asking := t.View.Statement(source, t.now)
	for i := range v.found.Violations {
		found := &v.found.Violations[i]
		violation := t.violation(found, asking)
		violation.Steps = steps[i]
		violation.Remedy = t.remedyFor(found, violation, txn, in)
		if t.inWrapper(txn, in) && found.Holder != nil {
			// If a test suite wraps each test in this transaction, the two statements would be in separate transactions in
			// production. Such a wrapper is rolled back, so report the violation only on commit.
			violation.Action = policy.Log
			v.ifCommitted = append(v.ifCommitted, violation)
			continue
		}
		v.rejectable = v.rejectable || violation.Rejectable
		if found == refusal {
			v.Rejection = violation
			if found.Held.Exists() {
				v.heldTable = found.Held.Table
			}
		} else {
			v.others = append(v.others, violation)
		}
	}
}

func (t *Tracker) violation(found *policy.Breach, asking event.ShownStatement) *event.Violation {
	v := &event.Violation{
		Client:     t.Client,
		Rule:       found.Rule,
		Action:     found.Action,
		Rejectable: found.Rejectable,
		Requested:  t.View.Lock(event.ClaimOf(found.Claim), found.Row, asking),
	}
	if found.Held.Exists() {
		holder := asking
		if found.Holder != nil && !isAsking(found.Holder, asking) {
			holder = t.View.Statement(found.Holder, t.now)
		}
		v.Held = new(t.View.Lock(event.ClaimOf(found.Held.Claim), found.Held.Value, holder))
	}
	return v
}

// isAsking reports whether s is the temporary ledger entry, without text, that Judge makes for the statement being judged.
func isAsking(s *lock.LedgerStatement, asking event.ShownStatement) bool {
	return len(s.Text) == 0 && s.Number == asking.Number && event.Fingerprint(s.Fingerprint) == asking.Fingerprint
}

// carryOut reports a ruling's violations, once its statement has been sent.
func (t *Tracker) carryOut(v *Ruling, step *InFlight) {
	step.scope.rejectable = step.scope.rejectable || v.rejectable
	if len(step.txn.ifCommitted) < maxIfCommitted {
		step.txn.ifCommitted = append(step.txn.ifCommitted, v.ifCommitted...)
	}
	for _, violation := range v.others {
		t.observer.Violation(violation)
		if violation.Action == policy.Warn {
			step.extra().warnings = append(step.extra().warnings, violation)
		}
	}
}
