package fix

import (
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// This file has the remedies that change the order in which a party takes its locks.

// strongestFirst makes a party take at once the mode that it would otherwise upgrade to.
func (m mender) strongestFirst() ([]event.Change, bool) {
	held, wanted := m.held(), m.wanted()
	if m.How != Upgrade {
		return nil, false
	}
	var how func(string) (string, bool)
	switch {
	case wanted.isAdvisory():
		return m.rewriteIf(true, held, rewrite.WithExclusiveAdvisory)
	case held.Origin == lock.LockTable:
		how = func(sql string) (string, bool) {
			return rewrite.WithTableMode(sql, selfExclusive(held.Mode, wanted.Mode))
		}
	case held.Origin == lock.Select && !wanted.Mode.OnTable():
		how = func(sql string) (string, bool) { return rewrite.WithRowMode(sql, held.Mode, wanted.Mode) }
	}
	if changes, ok := m.rewriteIf(how != nil, held, how); ok {
		return changes, true
	}
	if held.Mode.OnTable() || wanted.Mode.OnTable() {
		return m.lockTableFirst(selfExclusive(held.Mode, wanted.Mode))
	}
	return m.lockRowsFirst()
}

// selfExclusive returns a table mode that covers two others, and that two transactions cannot both hold.
func selfExclusive(a, b lock.Mode) lock.Mode { return max(a, b, lock.ShareRowExclusive) }

// inKeyOrder makes a party take the rows of one table in key order.
func (m mender) inKeyOrder() ([]event.Change, bool) {
	held, wanted := m.held(), m.wanted()
	sendsRows := wanted.Body == "" && (wanted.isNew() || wanted.isAdvisory() || held.isNew() && held.Body == "" && !wanted.isPin())
	switch m.How {
	case InOrder:
		return nil, true
	case Unsorted:
		by := sortingOf(m.sorted(wanted))
		sort := func(sql string) (string, bool) { return rewrite.Sorted(sql, by) }
		if changes, ok := m.rewriteIf(wanted.Origin != lock.Cascade && !m.isAfterRowsOf(wanted), wanted, sort); ok {
			return changes, true
		}
	case Values:
		return m.sortRows(), true
	case Rows:
		if sendsRows {
			return m.sortRows(), true
		}
	default:
		return nil, false
	}
	return m.lockRowsFirst()
}

// isAfterRowsOf reports whether another statement has locked rows of a step's table before it. Sorting each of the two would
// not put all their rows in order.
func (m mender) isAfterRowsOf(step PartyStep) bool {
	return slices.ContainsFunc(m.Steps[:m.Wants], func(s PartyStep) bool {
		return s.Table() == step.Table() && s.Origin.Traits().Target && s.Fingerprint != step.Fingerprint
	})
}

// sorted returns a step's lock with the key to sort by.
func (m mender) sorted(step PartyStep) event.LockKind {
	kind := step.LockKind
	switch target := rewrite.ConflictTarget(step.Statement); {
	case m.How == Values:
		return kind
	case step.Origin == lock.Upsert && m.How == Unsorted && target != nil && step.Body == "":
		kind.Key = keyOn(target, kind.TableKey)
	case m.How != Rows || step.Table() != m.wanted().Table():
		kind.Key = kind.TableKey
	}
	return m.order.Sorted(kind)
}

// keyOn returns a key with some columns, which is the table's own if that has just those.
func keyOn(columns []string, own []event.SortColumn) (key []event.SortColumn) {
	isOther := func(c event.SortColumn) bool { return !slices.Contains(columns, c.Name) }
	if len(own) == len(columns) && !slices.ContainsFunc(own, isOther) {
		return own
	}
	for _, name := range columns {
		key = append(key, event.SortColumn{Name: name})
	}
	return key
}

// sortRows has the application send the party's two statements, and the rows in each, in key order.
func (m mender) sortRows() (changes []event.Change) {
	kind := m.sorted(m.wanted())
	for _, step := range []PartyStep{m.held(), m.wanted()} {
		change := m.change(step, event.SortRows, "-- in order of "+event.OneLine(describeKey(kind))+"\n"+step.Statement)
		change.Recipe.Locks = []event.LockKind{kind}
		changes = Union(changes, []event.Change{change})
	}
	return changes
}

// inTableOrder makes a party lock the table that it wants before the one that it holds.
func (m mender) inTableOrder(rowsExist bool) ([]event.Change, bool) {
	held, wanted := m.held(), m.wanted()
	nameFirst := func(sql string) (string, bool) { return rewrite.WithTableFirst(sql, wanted.Name) }
	switch {
	case m.How != Tables:
		return nil, false
	case m.isOneStatement() && held.Origin == lock.Select && wanted.Origin == lock.Select && held.Body == "":
		if changes, ok := m.rewriteIf(true, wanted, nameFirst); ok {
			return changes, true
		}
	case wanted.Body == "" && !m.isOneStatement() && (wanted.isAdvisory() || wanted.isNew() && !rowsExist || wanted.Origin == lock.LockTable):
		change := m.change(held, event.MoveAhead, wanted.Statement)
		change.Recipe.Copies = wanted.Fingerprint
		return []event.Change{change}, true
	}
	blocker := m.cycle[(m.index+1)%len(m.cycle)].held()
	switch {
	case wanted.Mode.OnTable():
		return m.lockTableFirst(wanted.Mode)
	case blocker.Mode.OnTable() && len(m.cycle) > 1:
		return m.lockTableFirst((&lock.Claim{Mode: wanted.Mode, Origin: wanted.Origin}).TableMode())
	}
	return m.lockRowsFirst()
}

// place returns the index of the step before which the wanted table is to be locked: the held one, or an earlier lock in the
// wanted table itself.
func (m mender) place() int {
	at := slices.IndexFunc(m.Steps[:m.Holds], func(s PartyStep) bool {
		return s.Table() == m.wanted().Table() && (!s.isWeak() || m.wanted().Mode.OnTable()) && !s.isAdvisory()
	})
	if at < 0 {
		at = m.Holds
	}
	for at > 0 && m.Steps[at-1].Fingerprint == m.Steps[at].Fingerprint {
		at--
	}
	return at
}

func (m mender) lockTableFirst(mode lock.Mode) ([]event.Change, bool) {
	wanted := m.wanted()
	kind := wanted.LockKind
	kind.Mode = mode
	// LOCK refuses a materialised view.
	return m.lockFirst([]event.LockKind{kind}), !rewrite.Mentions(wanted.Statement, "materialized view") && !wanted.isAdvisory()
}

// lockRowsFirst locks ahead of time the rows that the party will want. It locks with them those of any table that the order
// puts before theirs, and that the party would otherwise come to after them.
func (m mender) lockRowsFirst() ([]event.Change, bool) {
	wanted, later := m.wanted(), m.Steps[m.place():]
	var locks []event.LockKind
	for _, step := range later {
		isListed := slices.ContainsFunc(locks, func(l event.LockKind) bool { return l.Table() == step.Table() })
		isLockable := !step.Mode.OnTable() && !step.isAdvisory() && step.Origin != lock.Insert
		if isListed || !isLockable || step.Table() == wanted.Table() || step.Table() == m.held().Table() {
			continue
		}
		if step.Origin.Traits().Ordered && m.order.IsBefore(step.LockKind, wanted.LockKind) || slices.Contains(m.alsoFirst, step.Table()) {
			locks = append(locks, m.rowsOf(step, later))
		}
	}
	locks = append(locks, m.rowsOf(wanted, later))
	isUnnamed := func(l event.LockKind) bool { return len(FilterColumns(l)) == 0 }
	return m.lockFirst(locks), !wanted.isAdvisory() && !slices.ContainsFunc(locks, isUnnamed)
}

// rowsOf returns the lock to take ahead of time for a step, in the strongest mode that some later steps take in its table.
func (m mender) rowsOf(step PartyStep, later []PartyStep) event.LockKind {
	kind := m.sorted(step)
	kind.Origin = lock.Select
	for _, other := range later {
		if other.Table() != step.Table() || other.Mode.OnTable() || other.Origin == lock.Insert {
			continue
		}
		kind.Mode = max(kind.Mode, other.Mode)
		if other.Through != step.Through && len(kind.Key) > 0 {
			kind.Through = 0 // no one foreign key leads to all its rows
		}
	}
	return kind
}

func (m mender) lockFirst(locks []event.LockKind) []event.Change {
	statements := make([]string, len(locks))
	for i, l := range locks {
		statements[i] = LockSQL(l, "...")
	}
	change := m.before(m.Steps[m.place()], strings.Join(statements, ";\n"))
	change.Recipe.Locks = locks
	return []event.Change{change}
}

// LockedAhead returns the steps that a change's locks come before, although the party used to take them first.
func (p Contender) LockedAhead() []PartyStep {
	return p.Steps[mender{Contender: p}.place():max(p.Wants, p.Holds+1)]
}
