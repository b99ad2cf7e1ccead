package track

import (
	"slices"

	"pglockorder/internal/audit/record"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy/lock"
)

const (
	// maxSessionLocks bounds a session's ledger of advisory locks. Past it they are forgotten.
	maxSessionLocks = 10_000
	// maxChanges bounds the DDL statements per transaction whose catalog changes are recorded separately. Beyond it, the
	// whole catalog is assumed to have changed.
	maxChanges = 200
	// maxUnread bounds the statements of a transaction that are recorded as unread.
	maxUnread = 100
)

// An InFlight is what the tracker needs to remember of a request until its reply. The zero value stands for a request that
// the tracker was not told about.
type InFlight struct {
	Portal
	inSession lock.Ref // its statement in the ledger of session locks
	verb      lexer.Verb
	resumed   bool // it goes on with a suspended portal
	result    result
	rare      *rareFields
}

// A Portal ties a statement to its entry in a ledger. The session keeps it between the Executes of a suspended portal.
type Portal struct {
	txn   *transaction
	id    TransactionID // of txn, whose memory may since have been reused
	scope *scope
	plan  *planner.Plan
	ref   lock.Ref
}

// Started reports whether the statement has been sent.
func (p Portal) Started() bool { return p.txn != nil }

// rareFields holds the fields that most InFlight values do not need, to keep InFlight small.
type rareFields struct {
	warnings []*event.Violation
	stack    *stackChange
}

func (s *InFlight) extra() *rareFields {
	if s.rare == nil {
		s.rare = &rareFields{}
	}
	return s.rare
}

// Warnings lists the statement's violations of which the client is to be told.
func (s *InFlight) Warnings() []*event.Violation {
	if s.rare == nil {
		return nil
	}
	return s.rare.warnings
}

func (s *InFlight) stackChange() *stackChange {
	if s.rare == nil {
		return nil
	}
	return s.rare.stack
}

func (t *Tracker) join(step *InFlight) *transaction {
	txn := t.transaction()
	step.txn = txn
	step.id = txn.id
	step.scope = txn.scope
	return txn
}

// Sent records a statement's locks as pending, and reports what Judge found of it. If it was rejected,
// something that fails was sent in its place.
func (t *Tracker) Sent(b *planner.Bound, v *Ruling, step *InFlight) {
	txn := t.join(step)
	in := txn.scope
	in.statements++
	source := t.source(b, in.statements)
	source.Implicit = !txn.explicit
	step.plan = b.Plan
	step.ref = in.Open(source)
	in.textBytes += len(source.Text)

	if slices.ContainsFunc(b.Requests, isSessionLock) {
		step.inSession = t.sessionLocks.Open(source)
	}
	if b.Plan.Catches {
		txn.catching++
	}
	txn.catchesAtCommit = txn.catchesAtCommit || b.Plan.CatchesAtCommit
	txn.bodySetsTimeout = txn.bodySetsTimeout || b.Plan.SetsTimeout

	txn.rewritesFirst = b.Plan.DDL.RewritesFirst
	in.doubted = in.doubted || t.awaited.dialect

	held := t.held(in)
	audited := t.judges(txn, b.Plan)
	in.recorder.Checking = t.Rules.Checking
	in.recorder.OnlyLogged = in.isUnsure()
	earlier := newReplay(held, b.Requests)
	for i := range b.Requests {
		earlier.addBefore(i)
		r := &b.Requests[i]
		if v.watched.has(r.Part) {
			step.watch(r)
		}
		if audited {
			in.recorder.Note(held, record.HintedRequest{Request: r, Hint: &b.Hints[i], Statement: step.ref})
		}
	}
	earlier.addAll()
	if len(v.found.Violations) > 0 {
		t.carryOut(v, step)
	}
	if v.Rejection == nil {
		t.applyEffects(b, in)
	}
}

// applyEffects follows what a statement does besides taking locks.
func (t *Tracker) applyEffects(b *planner.Bound, in *scope) {
	for i := range b.Unlocks {
		t.unlock(&b.Unlocks[i])
	}
	if t.sessionLocks.Len() > maxSessionLocks {
		t.sessionLocks.Reset()
	}
	if b.Plan.Hidden {
		in.hides = true
	}
	if b.Plan.CoversUnknownRows {
		in.doubted = true
	}
	if b.MaySetRole {
		t.Client.ChangedRole = true
	}
	if b.Plan.Unseen {
		t.sending.unjudged = true // its locks are unknown, so later statements would wrongly seem to take them first
	}
	if b.Plan.CreatesTemporary != "" || len(b.Plan.DropsTemporary) > 0 {
		t.followTemporary(planner.TemporaryTable{Name: b.Plan.CreatesTemporary, UntilCommit: b.Plan.UntilCommit}, b.Plan.DropsTemporary)
	}
	for _, created := range b.Plan.TemporaryInBodies {
		t.followTemporary(created, nil)
	}
	for _, to := range b.Settings {
		t.Set(to)
	}
}

// unlock handles pg_advisory_unlock and the like. If it cannot tell which lock is meant, it forgets all session-level locks,
// since a lock wrongly kept could cause a false violation.
func (t *Tracker) unlock(r *lock.Request) {
	known := r.Named
	for _, row := range r.Rows {
		known = known && t.sessionLocks.Release(r.Table, r.Key, row, r.Mode)
	}
	if !known {
		t.sessionLocks.Reset()
	}
}

// SentWithoutLocks records a statement that is bound to fail, or that locks nothing.
func (t *Tracker) SentWithoutLocks(step *InFlight) { t.join(step) }

// SentDDL notes that the statement that was sent last may change the catalog.
func (t *Tracker) SentDDL(changes *catalog.Changes) {
	txn := t.transaction()
	// After a rename, say, names mean something in this transaction that the catalog cannot see until it commits.
	txn.scope.doubted = txn.scope.doubted || changes.All
	switch {
	case slices.Contains(txn.changes, catalog.Everything) || slices.Contains(txn.changes, changes):
	case len(txn.changes) == maxChanges || changes == catalog.Everything:
		txn.changes = []*catalog.Changes{catalog.Everything}
	default:
		txn.changes = append(txn.changes, changes)
	}
}

// SentUnread records SQL that could not be read at all. It may even have ended the transaction.
func (t *Tracker) SentUnread(why string, step *InFlight) {
	txn := t.join(step)
	t.Client.ChangedRole = true // the SQL may have run SET ROLE
	txn.unjudged = true
	txn.referenced = true
	txn.scope.hides = true
	txn.scope.statements++
	txn.unread++
	if txn.unread <= maxUnread {
		step.ref = txn.scope.Open(lock.LedgerStatement{Number: txn.scope.statements, At: t.now, Shape: "(" + why + ")", Hidden: true})
	}
}

// SentAgain records an Execute of a suspended portal, which goes on locking rows as it returns them.
func (t *Tracker) SentAgain(p Portal, step *InFlight) {
	if p.plan != nil && p.txn == t.sending && p.id == t.sending.id {
		step.Portal = p
		step.resumed = true
		if p.plan.Catches {
			p.txn.catching++
		}
	}
}

// SentUnexecuted records a statement that was parsed or bound, and not run. It has still locked its tables,
// and may be waiting for them. step belongs to the Sync that follows it.
func (t *Tracker) SentUnexecuted(plan *planner.Plan, text []byte, step *InFlight) {
	if plan.Claim(0) == nil && !plan.LacksDefinitions() {
		return
	}
	in := t.join(step).scope
	step.ref = in.Open(t.source(&planner.Bound{Plan: plan, Text: text}, in.statements+1))
	for part := 0; plan.Claim(part) != nil; part++ {
		if c := plan.Claim(part); c.Origin.Traits().AtParse && !c.Via.InBody() {
			in.Add(&lock.Request{Claim: lock.Claim{Table: c.Table, Mode: c.TableMode(), Origin: lock.Read, Proof: lock.Granted}})
		}
	}
}

// SentSync records a request that ReadyForQuery answers. Unless a transaction block is open, it ends the transaction.
func (t *Tracker) SentSync(step *InFlight) {
	step.txn = t.sending
	if t.sending != nil && !t.sending.explicit {
		t.sentEnd(true)
	}
}
