package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/policy/lock"
)

// crossings converts the directions within a table, but for Rising and Falling, which depend on the order.
var crossings = map[store.Direction]fix.Crossing{
	"":                fix.Tables,
	store.Upgrade:     fix.Upgrade,
	store.Stronger:    fix.Upgrade,
	store.Across:      fix.Rows,
	store.Unkeyed:     fix.Rows,
	store.Crossed:     fix.Values,
	store.Bulk:        fix.Unsorted,
	store.Snapshot:    fix.Snapshot,
	store.Overlapping: fix.Exclusion,
}

func crossingOf(order *Order, e *store.Edge, use store.Use) fix.Crossing {
	how, known := crossings[e.Direction]
	isOneStatement := use.Held == use.Wants
	switch {
	case e.Direction == store.Unkeyed && isOneStatement && !e.Has(store.Loop):
		return fix.Unsorted
	case known:
		return how
	case !order.IsAgainst(e):
		return fix.InOrder
	case isOneStatement && e.Has(store.ByOrderBy):
		return fix.Unsorted
	}
	return fix.Rows
}

// partyOf describes one use of an edge to package fix, with the rest of its transaction if the state has that.
func partyOf(s *store.State, order *Order, e *store.Edge, use store.Use) fix.Contender {
	stepOf := func(end store.End, way store.Way, text store.TextID, fingerprint event.Fingerprint) fix.PartyStep {
		step := fix.PartyStep{LockKind: claimAt(s, end, way), Fingerprint: fingerprint}
		step.Statement, step.Body = store.CutBody(s.Text(text))
		return step
	}
	held, wanted := stepOf(e.Held, e.Way, use.Held, use.HeldFingerprint), stepOf(e.Wants, e.Way, use.Wants, use.Fingerprint)
	if e.Direction == store.Crossed && e.Key == "" {
		wanted.Key = nil // the values are those of a WHERE clause
	}
	party := fix.NewParty(held, wanted, crossingOf(order, e, use))
	outline := s.Outlines[use.Transaction]
	if outline == nil {
		return party
	}
	party.Autocommit = outline.Autocommit
	indexOf := func(step fix.PartyStep, table string) int {
		return slices.IndexFunc(outline.Steps, func(o store.OutlineStep) bool {
			return o.Fingerprint == step.Fingerprint && o.Table == table && o.Mode == step.Mode
		})
	}
	holds, wants := indexOf(held, e.Held.Table), indexOf(wanted, e.Wants.Table)
	if holds < 0 || wants < 0 {
		return party
	}
	party.Steps = nil
	for _, o := range outline.Steps {
		step := stepOf(store.End{Table: o.Table, Mode: o.Mode, Origin: o.Origin, Through: o.Through}, store.Way{}, o.Statement, o.Fingerprint)
		step.IsGate = slices.ContainsFunc(e.Gates, func(g store.Gate) bool { return g.Table == o.Table && g.Mode == o.Mode && isWorthSharing(g) })
		party.Steps = append(party.Steps, step)
	}
	party.Steps[holds] = held
	party.Steps[wants] = wanted
	party.Holds = holds
	party.Wants = wants
	return party
}

// isWorthSharing reports whether a gate was put there to keep transactions apart, and would do so if all took it.
func isWorthSharing(g store.Gate) bool {
	return g.Deliberate && g.Mode.IsExclusive() && !g.Unsure && !g.Fallen && (g.Owner || g.Mode == lock.AdvisoryExclusive)
}
