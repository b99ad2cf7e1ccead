package explain

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/policy/lock"
)

// maxEarlier bounds the locks of a party, besides its two of the cycle, that its fix is worked out from.
const maxEarlier = 64

// remedyFor returns the fix for a cycle whose first member is most at fault. If the audit has a finding with the same steps,
// it is that finding's fix, which has been tried on all the traffic.
func remedyFor(members []member, order TableOrder) event.Remedy {
	var cycle []fix.Contender
	var steps []event.Step
	for _, m := range members {
		wants, held := m.Wants.Claim, m.Holds.Claim
		switch {
		case m.lacksDefinitions && (wants.Name == "" || held.Name == "" || wants.Inferred || held.Inferred):
			return fix.ForUnreadCatalog()
		case m.isOnlyQueued() && len(members) > 2:
		default:
			cycle = append(cycle, m.asParty())
			steps = append(steps, event.NewStep(m.Wants.ShortForm, wants, held))
		}
	}
	if len(cycle) == 0 {
		cycle = append(cycle, members[0].asParty())
	}
	own := fix.First(cycle, order)
	whole, isKnown := order.FixFor(steps)
	if !isKnown {
		return own
	}
	if whole.FixKind != own.FixKind || isSiteIn(cycle, whole.Changes[0]) {
		return whole
	}
	own.Changes = fix.Sites(fix.Union(own.Changes, whole.Changes)) // so that the sentence is about a statement of this deadlock
	return own
}

func isSiteIn(cycle []fix.Contender, change event.Change) bool {
	return slices.ContainsFunc(cycle, func(c fix.Contender) bool {
		return slices.ContainsFunc(c.Steps, func(step fix.PartyStep) bool { return step.Fingerprint == change.Recipe.Site })
	})
}

// isOnlyQueued reports whether the member is in the cycle only by its place in the queue for a row.
func (m *member) isOnlyQueued() bool {
	return m.Holds.Number == m.Wants.Number && m.Holds.Key != nil && m.Holds.Subject() == m.Wants.Subject()
}

// changedBy returns the index of a member whose statement a remedy changes, preferring the one that is blamed.
func changedBy(remedy event.Remedy, members []member, blamed int) int {
	isChanged := func(m member) bool {
		return slices.ContainsFunc(remedy.Changes, func(c event.Change) bool {
			return c.Recipe.Serves == m.Wants.Fingerprint || c.Recipe.Site == m.Holds.Fingerprint
		})
	}
	if at := slices.IndexFunc(members, isChanged); at >= 0 && !isChanged(members[blamed]) {
		return at
	}
	return blamed
}

func (m *member) crossing() fix.Crossing {
	held, wanted := m.held, m.wanted
	areComparable := held.row != nil && wanted.row != nil && held.KeyID == wanted.KeyID
	switch {
	case m.Wants.Cause == event.Exclusion:
		return fix.Exclusion
	case held.Root != wanted.Root:
		return fix.Tables
	case m.Wants.Mode.OnTable() || m.Holds.Mode.OnTable() || areComparable && slices.Equal(held.row, wanted.row):
		return fix.Upgrade
	case m.isBulk:
		return fix.Unsorted
	case areComparable && !m.OutOfOrder:
		return fix.InOrder
	}
	return fix.Rows
}

// asParty describes the member to package fix, with the other locks that its transaction had taken by then.
func (m *member) asParty() fix.Contender {
	party := fix.NewParty(fix.StepOf(m.Holds), fix.StepOf(m.Wants), m.crossing())
	d := m.snapshot
	if d == nil || m.heldLock.Statement < 0 || m.wantedLock.Statement < 0 {
		return party
	}
	transaction := d.Statements[m.wantedLock.Statement].Transaction
	party.Autocommit = m.Wants.Number == 1 && d.Statements[m.wantedLock.Statement].Implicit
	var before, between []fix.PartyStep
	var previous *SnapshotClaim
	for _, l := range d.Locks {
		isOfIt := d.Statements[l.Statement].Transaction == transaction && l.Statement < m.wantedLock.Statement
		if !isOfIt || l.SnapshotClaim == previous || l.Origin == lock.Read || len(before)+len(between) == maxEarlier {
			continue
		}
		previous = l.SnapshotClaim
		step := fix.StepOf(d.show(l))
		step.IsGate = l.Origin == lock.Advisory && l.Mode.IsExclusive() && !l.NeverWaits
		if l.Statement < m.heldLock.Statement {
			before = append(before, step)
		} else {
			between = append(between, step)
		}
	}
	party.Steps = slices.Concat(before, party.Steps[:1], between, party.Steps[1:])
	party.Holds = len(before)
	party.Wants = len(party.Steps) - 1
	return party
}
