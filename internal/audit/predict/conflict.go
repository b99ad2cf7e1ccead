package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

// serialises reports whether two transactions that hold these gates can be assumed never to compete for a row. The actual
// keys are often unknown. So if both gates are parent rows, or both are deliberate locks, it assumes that transactions which
// touch the same rows also lock the same gate.
func serialises(g, other store.Gate) bool {
	switch {
	case g.Table != other.Table:
		return false
	case g.Mode.OnTable() || other.Mode.OnTable():
		// A row lock comes with ROW SHARE at least.
		return max(g.Mode, lock.RowShare).Conflicts(max(other.Mode, lock.RowShare))
	case !g.Mode.Conflicts(other.Mode):
		return false
	case g.Owner && other.Owner:
		return true
	case g.Row != store.Varied && other.Row != store.Varied:
		return g.Row == other.Row
	}
	return g.Deliberate && other.Deliberate
}

// commonGate returns the table of a gate that serialises two edges, or "".
func commonGate(e, other *store.Edge) string {
	for _, gate := range e.Gates {
		for _, otherGate := range other.Gates {
			if serialises(gate, otherGate) && !gate.Unsure && !otherGate.Unsure {
				return gate.Table
			}
		}
	}
	return ""
}

// mayShareGate is like commonGate, but also counts gates that are taken under a condition.
func mayShareGate(e, other *store.Edge) bool {
	return slices.ContainsFunc(e.Gates, func(gate store.Gate) bool {
		return slices.ContainsFunc(other.Gates, func(otherGate store.Gate) bool { return serialises(gate, otherGate) })
	})
}

func claimOf(end store.End) *lock.Claim { return &lock.Claim{Mode: end.Mode, Origin: end.Origin} }

// isJudged reports whether the ordering rules apply to the edge.
func isJudged(e *store.Edge) bool {
	if !claimOf(e.Wants).Ordered() || e.Direction == store.Stronger || isAlone(e) {
		return false
	}
	return claimOf(e.Held).Ordered() || e.Direction == store.Upgrade
}

// waitsFor reports whether e's request can wait for the lock that other holds on the same table.
func waitsFor(e, other *store.Edge) bool {
	wants := e.Wants
	held := other.Held
	heldOnTable := claimOf(held).TableMode()
	if e.Already.Conflicts(heldOnTable) || e.Already.Conflicts(held.Mode) {
		return false // the two transactions cannot hold their locks at the same time
	}
	// An inserted row is invisible until it is committed, so only an upsert of the same key can wait for it.
	sameRow := wants.Row.Overlaps(held.Row) && (held.Origin != lock.Insert || wants.Origin == lock.Upsert)
	return wants.Mode.Conflicts(held.Mode) && sameRow || claimOf(wants).TableMode().Conflicts(heldOnTable)
}

func onOneRow(d store.Direction) bool { return d == store.Upgrade || d == store.Stronger }

// IsRejected reports whether enforce would reject an edge that is against its order.
func IsRejected(e *store.Edge) bool {
	return isJudged(e) && !e.Has(store.OnlyLogged) && e.Direction != store.Across
}

// OwnGate returns the table of a gate that keeps two transactions from being at this same edge at once, or "".
func OwnGate(e *store.Edge) string { return commonGate(e, e) }
