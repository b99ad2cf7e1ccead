package session

import (
	"slices"

	"pglockorder/config"
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy/lock"
)

// An execution is a statement that is about to be sent.
type execution struct {
	statement  *lexer.Statement
	command    lexer.Command
	parameters []planner.Parameter

	// These come from resolve.
	plan *planner.Plan // nil for a command, or if analysis is off
	runs *prepared     // what EXECUTE runs
	ddl  lexer.DDL

	bound *planner.Bound // set once it has been judged; the ruling is in the call's scratch space
}

// isFollowed reports whether the plan of what it runs is known.
func (x *execution) isFollowed() bool {
	return x.plan != nil && (x.plan.Executes == "" || x.runs != nil && x.runs.plan != nil)
}

// changes returns what the execution's DDL may change in the catalog.
func (x *execution) changes() *catalog.Changes {
	if x.plan == nil || x.plan.Changes == nil {
		return catalog.Everything
	}
	return x.plan.Changes
}

// submit judges and records a statement that has been resolved. If it returns a refusal, that must be sent in its place.
func (s *Session) submit(x *execution, r *request) dialogue.ForcedError {
	if x.command.Verb != lexer.Ordinary {
		s.submitCommand(x, r)
		return ""
	}
	if s.cancel.pending {
		s.tracker.SentWithoutLocks(&r.step)
		return r.reject(&rejection{cancelled: true})
	}
	failed := s.tracker.Sending().Failed
	var refusal dialogue.ForcedError
	switch {
	case !x.isFollowed():
		s.submitUnread(r, "a statement that was not followed")
	case !s.affords(len(x.statement.Text)):
		s.submitUnread(r, overBudget)
	case failed:
		s.tracker.SentWithoutLocks(&r.step)
		s.count(r, x.plan, false)
	default:
		refusal = s.submitLocks(x, r)
	}
	if x.ddl.Blocks && s.behaviour.DDL.LockTimeout == 0 && !failed {
		s.noteUnboundedDDL(x)
	}
	if x.ddl.Changes {
		s.tracker.SentDDL(x.changes())
	}
	return refusal
}

// submitLocks handles a statement that may take locks: it binds the plan, checks the rules and records the locks.
func (s *Session) submitLocks(x *execution, r *request) dialogue.ForcedError {
	verdict := s.judge(x)
	bound := x.bound
	s.count(r, bound.Plan, bound.Blind)
	s.tracker.Sent(bound, verdict, &r.step)
	s.counting.sent(bound.Plan, s.tracker.Sending().ID)
	if verdict.Rejection != nil {
		return r.reject(&rejection{violation: verdict.Rejection})
	}
	return ""
}

// judge binds an execution's plan and checks the rules, unless that has been done.
func (s *Session) judge(x *execution) *track.Ruling {
	verdict := &s.call.borrow().verdict
	if x.bound == nil {
		x.bound = s.bindPlan(x)
		s.tracker.Judge(x.bound, verdict)
	}
	return verdict
}

// confirmRejection is called just before submit. If the execution would be rejected, it first reads the definitions behind
// that again, since DDL that bypassed the proxy may have changed them. If it returns anything but notWaiting, resolve and it
// must be called again.
func (s *Session) confirmRejection(x *execution) wait {
	if s.behaviour.Mode != config.Enforce || !x.isFollowed() || s.tracker.Sending().Failed || !s.affords(len(x.statement.Text)) {
		return notWaiting
	}
	verdict := s.judge(x)
	if verdict.Rejection == nil {
		return notWaiting
	}
	if !s.call.mayBlock {
		return forGoroutine
	}
	plan, held, maxWait := x.bound.Plan, verdict.HeldTable(), s.catalogWait()
	x.bound = nil
	var holds bool
	s.unlocked(func() { holds = plan.Confirm(held, maxWait) })
	if !holds {
		s.tracker.DoubtLedger()
	}
	if s.queryAt > 0 {
		return s.resolve(x) // earlier statements of its Query are not sent yet, so it cannot wait for their replies
	}
	return s.resolveAndAwaitCancel(x)
}

// bindPlan works out the locks that an execution asks for.
func (s *Session) bindPlan(x *execution) *planner.Bound {
	sc := s.call.borrow()
	args := &sc.args
	args.Statement = x.statement
	args.Parameters = x.parameters
	args.Settings = s.values
	s.tracker.Describe(args)
	if x.runs == nil {
		bound := sc.binder.Bind(x.plan, args)
		if x.plan.LacksDefinitions() {
			bound.Replan = s.replanOf(x, *args)
		}
		return bound
	}
	// EXECUTE passes its arguments to the prepared statement. Reports show the text of both statements.
	args.Parameters = sc.binder.Forward(nil, x.plan, args)
	for i := range args.Parameters {
		x.runs.declare(&args.Parameters[i], i, s.planner.database.Schema())
	}
	args.Statement = &x.runs.statement
	bound := sc.binder.Bind(x.runs.plan, args)
	bound.Text = slices.Concat(x.statement.Text, []byte(";\n"), bound.Text)
	return bound
}

func (s *Session) submitCommand(x *execution, r *request) {
	s.shared.Auditor.Statement(event.Full)
	s.tracker.SentCommand(x.command, x.statement, &r.step)
	switch x.command.Verb {
	case lexer.Savepoint, lexer.RollbackTo:
		s.counting.sentSavepoint()
	case lexer.Prepare:
		s.prepareInSQL(x.statement, r)
	case lexer.Deallocate:
		s.deallocate(x.statement, r)
	case lexer.Discard:
		if _, all := x.statement.Object(); all {
			s.prepared.forgetAll(r)
		}
	}
}

// submitUnread records SQL that could not be read at all.
func (s *Session) submitUnread(r *request, why string) {
	s.tracker.SentUnread(why, &r.step)
	s.counting.sent(nil, s.tracker.Sending().ID)
	s.shared.Auditor.Statement(event.None)
	s.shared.Auditor.Gap(0, "(not read)", why)
}

// noteUnboundedDDL reports DDL that neither the proxy nor the client has given a lock_timeout.
func (s *Session) noteUnboundedDDL(x *execution) {
	if x.plan == nil || s.tracker.Timeout(track.LockTimeout) > 0 {
		return
	}
	view := s.tracker.View
	text := x.statement.Text
	if !x.plan.IsParsed() {
		text = []byte(lexer.LeadingKeywords(text)) // it may have a syntax error
	}
	asked := event.ShownLock{ShownStatement: view.Statement(&lock.LedgerStatement{Fingerprint: x.plan.Fingerprint, Text: text}, 0)}
	if c := x.plan.Claim(0); c != nil {
		asked = view.Lock(event.ClaimOf(c), nil, asked.ShownStatement)
	} else if x.plan.Analysed && !x.plan.Hidden {
		return // it is on a table that does not exist, or that nobody else can see yet
	}
	s.shared.Reporter.UnboundedDDL(s.tracker.Client, asked.ShownStatement)
	s.shared.Auditor.UnboundedDDL(s.tracker.Client, asked)
}
