package proxy

import (
	"pglockorder/config"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// maxSessionLocks bounds a session's ledger of advisory locks. Past it they are forgotten.
const maxSessionLocks = 10_000

// A step is what a request remembers until its reply.
type step struct {
	txn       *transaction
	locks     *scope
	plan      *statement.Plan
	ref       lock.Ref
	inSession lock.Ref
	verb      sqltext.Verb
	busy      bool // it counts in the session's busy
	published bool // it is the session's wait
	savepoint uint32

	// For a statement whose result may show more.
	formats     statement.Formats
	watched     uint64    // claims, by part, that are judged again by their count of rows
	top         lock.Lock // the highest row held before, in the table of the claim with topPart
	topPart     uint16
	unreadRows  bool
	rows, fresh int64

	prepared *prepared
	portal   *portal
	edition  uint32 // of whichever of those two it has
	rare     *rareStep
}

// rareStep holds what few steps need.
type rareStep struct {
	undo      *undo
	rejection *rejection
	notices   []byte
	rewrite   *rewrite
	attempt   *attempt
	withheld  bool // its tag waits for a hidden COMMIT
}

func (st *step) extra() *rareStep {
	if st.rare == nil {
		st.rare = &rareStep{}
	}
	return st.rare
}

func (st *step) rejection() *rejection {
	if st.rare == nil {
		return nil
	}
	return st.rare.rejection
}

// submit judges and records a statement as it is sent. The step is valid until the queue changes.
func (s *session) submit(x *execution, kind byte) *step {
	step := &s.queue.Push(kind, false).Note
	t := s.transaction()
	step.txn = t
	step.locks = t.locks
	step.verb = x.command.Verb
	if step.verb != sqltext.Other {
		s.server.auditor.Statement(event.Full)
		s.control(x.statement, x.command, step)
		return step
	}
	if s.cancelled {
		step.extra().rejection = &rejection{cancelled: true}
		return step
	}
	ddl := s.ddlOf(x)
	if x.plan == nil || x.plan.Executes != "" && (x.runs == nil || x.runs.plan == nil) {
		s.unread(step, "a statement that was not followed")
	} else if !t.failed {
		s.analyse(x, step)
	} else {
		s.count(x.plan, false)
	}
	if ddl.Blocks && s.behaviour.DDL.LockTimeout == 0 && !t.failed {
		s.noteUnbounded(x, step)
	}
	t.changesCatalog = t.changesCatalog || ddl.Changes
	step.busy = true
	s.busy++
	return step
}

// unread records SQL that could not be read at all. It may even have ended the transaction.
func (s *session) unread(step *step, why string) {
	t := s.transaction()
	t.unjudged = true
	t.surprised = true
	t.locks.hides = true
	t.locks.statements++
	step.txn = t
	step.locks = t.locks
	step.ref = t.locks.Open(lock.Statement{Number: t.locks.statements, At: s.now, Shape: "(" + why + ")", Hidden: true})
	s.server.parties.Retract(&s.Party)
	s.Session.Doubt()
	s.server.auditor.Statement(event.None)
	s.server.auditor.Gap(0, "(not read)", why)
}

func (s *session) count(plan *statement.Plan, keysUnknown bool) {
	analysis := event.Partial
	gap := plan.Gap
	switch {
	case !plan.Analysed:
		analysis = event.None
	case gap == "" && keysUnknown:
		gap = statement.UnknownKeys
	case gap == "":
		analysis = event.Full
	}
	s.server.auditor.Statement(analysis)
	if analysis != event.Full {
		s.server.auditor.Gap(plan.Fingerprint, plan.Shape, string(gap))
	}
}

func (s *session) sourceOf(st *sqltext.Statement, plan *statement.Plan, number int) lock.Statement {
	text := st.Text
	if len(text) > 2*sqltext.MaxShown {
		// Cutting SQL anywhere could leave part of a literal looking like something else.
		text = sqltext.Redact(nil, text, s.View.Dialect)
	}
	return lock.Statement{Number: number, At: s.now, Fingerprint: plan.Fingerprint, Shape: plan.Shape, Text: text, Hidden: plan.Hidden}
}

// bindPlan works out the locks that an execution asks for.
func (s *session) bindPlan(x *execution, step *step) lock.Statement {
	sc, locks := s.borrow(), step.locks
	sc.args = statement.Args{
		Statement: x.statement, Parameters: x.parameters, Settings: s.values, Deferring: step.txn.deferring,
		NoForeignKeys: s.value(replicationRole) == "replica", WantFilter: locks.HasSearches(), Held: &locks.Ledger,
	}
	locks.statements++
	step.plan = x.plan
	step.formats = x.formats
	source := s.sourceOf(x.statement, x.plan, locks.statements)
	if p := x.runs; p != nil {
		sc.args.Parameters = sc.binder.Forward(nil, x.plan, &sc.args)
		for i := range sc.args.Parameters {
			p.declare(&sc.args.Parameters[i], i, s.db.schema.Load())
		}
		outer := source.Text
		sc.args.Statement = &p.statement
		step.plan = p.plan
		source = s.sourceOf(&p.statement, p.plan, locks.statements)
		source.Text = append(append(outer[:len(outer):len(outer)], ";\n"...), source.Text...)
	}
	sc.binder.Bind(step.plan, &sc.args)
	return source
}

func (s *session) analyse(x *execution, step *step) {
	source := s.bindPlan(x, step)
	t := step.txn
	locks := step.locks
	plan := step.plan
	b := &s.scratch.binder
	s.count(plan, b.Blind)
	held := s.held(locks)
	verdict := &s.scratch.verdict
	verdict.Violations = verdict.Violations[:0]
	judged := !t.unjudged && (s.epoch.Ignore == nil || !s.epoch.Ignore[plan.Fingerprint])
	mayWait := s.busy == 0 && t == s.running && !t.unjudged && locks.Len()+s.Session.Len() > 0
	suspect := false

	step.ref = locks.Open(source)
	for i := range b.Requests {
		r := &b.Requests[i]
		if judged && s.behaviour.Policy.Check(held, r, verdict) {
			watch(step, r)
		}
		// With a fixed snapshot, the row may be one that the statement cannot see.
		if i == 0 && mayWait && deadlock.SurelyWaits(r) && (!t.fixedSnapshot || r.Table.IsAdvisory()) {
			step.published = true
			suspect = s.server.parties.Publish(&s.Party, r, step.ref)
		}
		if judged {
			locks.recorder.Note(held, r, step.ref)
		}
		if !r.Session {
			locks.Add(r)
			continue
		}
		if step.inSession == (lock.Ref{}) {
			step.inSession = s.Session.Open(source)
		}
		s.Session.Add(r)
	}
	if len(verdict.Violations) > 0 {
		s.act(verdict, &source, step)
	}
	if step.rejection() != nil {
		s.server.parties.Retract(&s.Party)
		return
	}
	if suspect && s.behaviour.Mode != config.Shadow {
		s.breakCycle(step)
	}
	s.applyEffects(plan, locks)
}

// watch prepares to judge a request again when its result shows more.
func watch(step *step, r *lock.Request) {
	if !r.Named && !r.Single && r.Part < 64 {
		step.watched |= 1 << r.Part
	}
	if key := step.plan.LearnedKey(r.Part); key != nil && !step.top.Exists() && r.Sequence != lock.Fed {
		step.top = step.locks.Highest(r.Table, key, lock.InOrder)
		step.topPart = r.Part
	}
}

// applyEffects follows what the statement that was bound last does besides taking locks.
func (s *session) applyEffects(plan *statement.Plan, locks *scope) {
	b := &s.scratch.binder
	for i := range b.Unlocks {
		s.unlock(&b.Unlocks[i])
	}
	if s.Session.Len() > maxSessionLocks {
		s.Session.Reset()
	}
	if plan.Hidden {
		locks.hides = true
		s.Session.Doubt()
	}
	if plan.CreatesTemporary != "" || len(plan.DropsTemporary) > 0 {
		s.followTemporary(plan)
	}
	b.Settings(plan, s.set)
}

// unlock forgets all session locks if it cannot tell which is meant, since a lock wrongly kept could raise a false alarm.
func (s *session) unlock(r *lock.Request) {
	s.server.parties.Retract(&s.Party)
	known := r.Named
	for _, row := range r.Rows {
		known = known && s.Session.Release(r.Table, r.Key, row, r.Mode)
	}
	if !known {
		s.Session.Reset()
	}
}

func (s *session) noteUnbounded(x *execution, step *step) {
	if x.plan == nil || parseTimeout(s.value(lockTimeout)) > 0 {
		return
	}
	source := s.sourceOf(x.statement, x.plan, step.locks.statements)
	asked := event.Lock{Statement: s.View.Statement(&source, s.now)}
	if c := x.plan.Claim(0); c != nil {
		asked = s.View.Lock(event.ClaimOf(c), nil, asked.Statement)
	} else if step.txn.changesCatalog && !x.plan.Hidden {
		return // it is on a table that nobody else can see yet
	}
	s.server.reporter.UnboundedDDL(s.Client, asked.Statement)
	s.server.auditor.UnboundedDDL(s.Client, asked)
}

// judgeResult applies the rules to what only the reply has shown.
func (s *session) judgeResult(step *step, judge func(*policy.Verdict)) {
	verdict := &s.borrow().verdict
	verdict.Violations = verdict.Violations[:0]
	if i, kept := step.locks.Find(step.ref); kept {
		judge(verdict)
		if len(verdict.Violations) > 0 {
			s.act(verdict, step.locks.Statement(i), step)
			step.top = lock.Lock{} // once is enough
		}
	}
}
