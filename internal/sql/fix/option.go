package fix

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// An Option is one way to break a cycle.
type Option struct {
	Kind event.FixKind
	// Party is the index of the party that changes, or Everyone.
	Party int
	// OnWanted is set if the statement that waits is the one to change, where that could also be the one that holds.
	OnWanted bool
	// RowsExist is set if an upsert is taken to find its rows, so that they can be locked ahead of it.
	RowsExist bool
}

// Everyone is the Party of an option that looks at each party of the cycle.
const Everyone = -1

// Options lists the ways to break a cycle that a program could apply, the weakest first. It ends with OneAtATime, which always
// serves. It is empty if some locks of the cycle are unknown, or if no change to its statements can help.
func Options(cycle []Contender) (options []Option) {
	isUnfit := func(p Contender) bool { return !p.held().isKnown() || !p.wanted().isKnown() || p.How == Snapshot }
	if slices.ContainsFunc(cycle, isUnfit) {
		return nil
	}
	offer := func(o Option) {
		if _, applies := o.Changes(cycle, Unordered{}, nil); applies {
			options = append(options, o)
		}
	}
	forEach := func(kind event.FixKind, onWanted ...bool) {
		for i := range cycle {
			for _, wanted := range onWanted {
				offer(Option{Kind: kind, Party: i, OnWanted: wanted})
			}
		}
	}
	forEach(event.WeakerLock, true, false)
	forEach(event.LeaveKeyOut, true, false)
	offer(Option{Kind: event.SkipConflict, Party: Everyone})
	forEach(event.Concurrently, true, false)
	forEach(event.OwnTransaction, true, false)
	forEach(event.SameGate, false)
	offer(Option{Kind: event.StrongestFirst, Party: Everyone})
	offer(Option{Kind: event.KeyOrder, Party: Everyone})
	// A party that picks its row from a queue has no key to lock by until then, so it is the last to be asked.
	for _, picks := range []bool{false, true} {
		for i, p := range cycle {
			if p.picks() == picks {
				offer(Option{Kind: event.TableOrder, Party: i})
			}
			if p.picks() == picks && p.wanted().Origin == lock.Upsert {
				offer(Option{Kind: event.TableOrder, Party: i, RowsExist: true})
			}
		}
	}
	offer(Option{Kind: event.OneAtATime, Party: Everyone})
	return options
}

// Changes returns what the option changes in a cycle, and reports whether it applies. If the option locks rows ahead of time,
// it locks those of the tables in alsoFirst with them.
func (o Option) Changes(cycle []Contender, order AgreedOrder, alsoFirst []string) (changes []event.Change, applies bool) {
	for i := range cycle {
		if o.Party != i && o.Party != Everyone {
			continue
		}
		m := mender{Contender: cycle[i], cycle: cycle, index: i, order: order, alsoFirst: alsoFirst}
		more, ok := m.apply(o)
		if !ok {
			return nil, false
		}
		changes = Union(changes, more)
	}
	return changes, len(changes) > 0
}

// Union returns the changes of a list, and then those of another that it lacks.
func Union(changes, more []event.Change) []event.Change {
	changes = slices.Clip(changes)
	for _, change := range more {
		isSame := func(c event.Change) bool {
			return c.Statement == change.Statement && c.SQL == change.SQL && c.Action == change.Action && c.Recipe.Serves == change.Recipe.Serves
		}
		if !slices.ContainsFunc(changes, isSame) {
			changes = append(changes, change)
		}
	}
	return changes
}

// A mender makes the changes for one party of a cycle.
type mender struct {
	Contender
	cycle     []Contender
	index     int
	order     AgreedOrder
	alsoFirst []string
}

// apply returns the party's changes, which may be none, and reports whether the option can serve it.
func (m mender) apply(o Option) ([]event.Change, bool) {
	step, opposite := m.held(), m.cycle[(m.index+len(m.cycle)-1)%len(m.cycle)].wanted()
	if o.OnWanted {
		step, opposite = m.wanted(), m.cycle[(m.index+1)%len(m.cycle)].held()
	}
	blocksPin := step.Mode == lock.ForUpdate && opposite.Mode == lock.ForKeyShare
	switch o.Kind {
	case event.WeakerLock:
		weaken := func(sql string) (string, bool) { return rewrite.WithRowMode(sql, lock.ForUpdate, lock.ForNoKeyUpdate) }
		return m.rewriteIf(blocksPin && step.Origin == lock.Select && !m.needsUpdateMode(step.Table()), step, weaken)
	case event.LeaveKeyOut:
		leaveOut := func(sql string) (string, bool) { return rewrite.WithoutConflictKey(sql, step.Keys.Unique) }
		return m.rewriteIf(blocksPin && step.Origin == lock.Upsert, step, leaveOut)
	case event.SkipConflict:
		return m.rewriteIf(m.How == Exclusion, m.wanted(), rewrite.SkippingConflicts)
	case event.Concurrently:
		return m.rewriteIf(step.Mode == lock.AccessExclusive && opposite.Mode == lock.AccessShare, step, rewrite.Concurrently)
	case event.OwnTransaction:
		return m.rewriteIf(step.Origin == lock.DDL && !m.isOneStatement(), step, inOwnTransaction)
	case event.SameGate:
		return m.takeGate()
	case event.StrongestFirst:
		return m.strongestFirst()
	case event.KeyOrder:
		return m.inKeyOrder()
	case event.TableOrder:
		return m.inTableOrder(o.RowsExist)
	}
	return m.oneAtATime()
}

func inOwnTransaction(sql string) (string, bool) {
	return "COMMIT;\n" + rewrite.Terminated(sql) + "\nBEGIN", true
}

// change starts a change at a step's statement.
func (m mender) change(step PartyStep, action event.ChangeAction, sql string) event.Change {
	return event.Change{
		Statement: step.Statement,
		CallSite:  callsite.Of(step.Statement).Place(),
		SQL:       sql,
		Action:    action,
		Recipe:    event.Recipe{Site: step.Fingerprint, Serves: m.wanted().Fingerprint},
	}
}

// rewriteIf changes a step's own statement, if a condition holds and the statement can be changed.
func (m mender) rewriteIf(holds bool, step PartyStep, how func(string) (string, bool)) ([]event.Change, bool) {
	if !holds || step.Body != "" {
		return nil, false
	}
	sql, ok := how(step.Statement)
	change := m.change(step, event.Replace, sql)
	change.Recipe.Rewrite = how
	change.Recipe.Serves = step.Fingerprint
	return []event.Change{change}, ok
}

// before makes a change that runs some SQL before a step's statement, in the same transaction.
func (m mender) before(step PartyStep, sql string) event.Change {
	if !m.Autocommit {
		return m.change(step, event.RunBefore, sql)
	}
	change := m.change(step, event.Replace, "BEGIN;\n"+rewrite.Terminated(sql)+"\n"+rewrite.Terminated(step.Statement)+"\nCOMMIT")
	change.Recipe.Wraps = true
	return change
}

// first returns the party's first lock that another transaction can wait for.
func (m mender) first() PartyStep {
	at := slices.IndexFunc(m.Steps[:m.Holds], func(s PartyStep) bool { return s.Origin != lock.Read })
	if at < 0 {
		return m.held()
	}
	return m.Steps[at]
}

// takeGate gives the party the gate that the next party takes, if it has none on that table.
func (m mender) takeGate() ([]event.Change, bool) {
	other := m.cycle[(m.index+1)%len(m.cycle)]
	for _, gate := range other.Steps[:other.Holds] {
		hasIt := slices.ContainsFunc(m.Steps, func(s PartyStep) bool { return s.Table() == gate.Table() && !s.isWeak() && !s.isPin() })
		if gate.IsGate && gate.Body == "" && !hasIt {
			change := m.before(m.first(), gate.Statement)
			change.Recipe.Copies = gate.Fingerprint
			return []event.Change{change}, true
		}
	}
	return nil, false
}

// oneAtATime makes all the parties begin with one advisory lock, which is named after a table of the cycle.
func (m mender) oneAtATime() ([]event.Change, bool) {
	name := m.held().Name
	for _, p := range m.cycle {
		name = min(name, p.held().Name)
	}
	gate := event.LockKind{Name: name, Mode: lock.AdvisoryExclusive, Origin: lock.Advisory}
	change := m.before(m.first(), LockSQL(gate, ""))
	change.Recipe.Locks = []event.LockKind{gate}
	return []event.Change{change}, true
}
