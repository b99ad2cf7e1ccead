package planner

import (
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/sql/plpgsql"
	"pglockorder/policy/lock"
)

// endsOfWaits lists the EXCEPTION conditions that catch an error which ends a lock wait: a deadlock, a cancel or a lock
// timeout. Each is listed by name and by SQLSTATE, and so is its error class.
var endsOfWaits = []string{
	"others",
	"deadlock_detected", "40p01", "transaction_rollback", "40000",
	"query_canceled", "57014", "operator_intervention", "57000",
	"lock_not_available", "55p03", "object_not_in_prerequisite_state", "55000",
}

// perhaps plans statements that may not run, and reports whether they end in a RETURN if they do.
func (p *planner) perhaps(list []plpgsql.BodyStatement, branches ...lock.Branch) (returns bool) {
	f := p.frame
	before, left := *f, p.leaves
	p.leaves = false
	f.doubt()
	f.variables = maps.Clone(f.variables)
	f.site.Undone = f.site.Undone || plpgsql.Raises(list)
	f.site.AddBranches(branches...)
	returns = p.steps(list)
	*f = before
	if p.leaves {
		f.doubt()
	}
	p.leaves = p.leaves || left
	return returns
}

// block plans a BEGIN ... END. With a handler, an error undoes its locks and the function goes on.
func (p *planner) block(s *plpgsql.BodyStatement) (returns bool) {
	if len(s.Handlers) == 0 {
		return p.steps(s.Body)
	}
	arms := []plpgsql.Arm{{Body: s.Body}}
	allRaise := true
	for _, handler := range s.Handlers {
		p.noteHandler(handler)
		arms = append(arms, plpgsql.Arm{Body: handler.Body})
		allRaise = allRaise && plpgsql.Raises(handler.Body)
	}
	if !allRaise {
		return p.either(arms)
	}
	// Every handler raises an error again, so if the client's statement succeeds, the block ran without entering a handler.
	p.choices++
	failed, succeeded := lock.Branch{Choice: p.choices, Arms: 1}, lock.Branch{Choice: p.choices, Arms: 2}
	for _, handler := range s.Handlers {
		p.perhaps(handler.Body, failed)
	}
	p.frame.site.AddBranches(succeeded)
	return p.steps(s.Body)
}

// noteHandler notes an EXCEPTION handler that catches a deadlock, a cancel or a lock timeout. Such a body would behave
// differently if the proxy cancelled it in place of one of the other errors.
func (p *planner) noteHandler(handler plpgsql.Handler) {
	if handler.Catches(endsOfWaits...) {
		p.plan.Catches = true
		p.plan.CatchesAtCommit = p.plan.CatchesAtCommit || p.frame.firing.deferrable
	}
}

// choice plans an IF or a CASE, without the arms that cannot be taken for this trigger.
func (p *planner) choice(arms []plpgsql.Arm) (returns bool) {
	var possible []plpgsql.Arm
	for _, arm := range arms {
		holds := always
		if arm.Condition != "" {
			holds = p.test(arm, len(possible) > 0)
		}
		if holds >= perhaps {
			possible = append(possible, arm)
		}
		if holds > perhaps {
			p.frame.site.May = p.frame.site.May || holds == trueOrNull
			break
		}
	}
	if len(possible) == 1 {
		return p.steps(possible[0].Body)
	}
	return p.either(possible)
}

// test plans an arm's condition, and says what is known of its outcome.
func (p *planner) test(arm plpgsql.Arm, mayBeSkipped bool) truth {
	sql := "SELECT " + arm.Condition
	if strings.Contains(sql, "(") {
		p.frame.site.Line = arm.Line
		sure := !p.frame.site.May
		p.frame.site.May = !sure || mayBeSkipped
		p.step(&plpgsql.BodyStatement{SQL: sql})
		p.frame.site.May = !sure
	}
	lower := strings.ToLower(sql)
	if p.frame.statics == nil || !strings.Contains(lower, "tg_") && !strings.Contains(lower, "old") {
		return perhaps
	}
	p.bodyStatements++
	if p.bodyStatements > maxBodyStatements {
		return perhaps
	}
	return p.frame.truthOf(valueOf(parseText(sql).node))
}

// either plans alternative branches, of which exactly one runs. If some of them end in RETURN or an error, the statements that
// follow are reached only through the others. It reports whether all of them end that way.
func (p *planner) either(arms []plpgsql.Arm) (returns bool) {
	const lastBit = 63
	p.choices++
	rest := lock.Branch{Choice: p.choices}
	endsWithLocks := false
	for i, arm := range arms {
		bit := uint64(1) << min(i, lastBit)
		before := len(p.plan.targets)
		if p.perhaps(arm.Body, lock.Branch{Choice: rest.Choice, Arms: bit}) {
			endsWithLocks = endsWithLocks || len(p.plan.targets) > before
		} else {
			rest.Arms |= bit
		}
	}
	if p.leaves {
		p.frame.doubt()
	}
	if endsWithLocks {
		p.frame.site.AddBranches(rest)
	}
	return rest.Arms == 0
}

// release handles pg_advisory_unlock in a body. It puts the latest session lock that a body took, and everything after the
// unlock, in different arms of a made-up branch, so that they never count as held together. That is needed because the ledger
// applies unlocks only after it has recorded all of the statement's locks.
func (p *planner) release() {
	for _, t := range slices.Backward(p.plan.targets) {
		if t.untilUnlock && t.Via != nil {
			p.choices++
			held := *t.Via
			held.AddBranches(lock.Branch{Choice: p.choices, Arms: 1})
			t.Via = &held
			t.untilUnlock = false
			p.released = append(p.released, lock.Branch{Choice: p.choices, Arms: 2})
			return
		}
	}
}
