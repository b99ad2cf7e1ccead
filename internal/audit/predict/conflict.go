package predict

import (
	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

func claimOf(end store.End) *lock.Claim { return &lock.Claim{Mode: end.Mode, Origin: end.Origin} }

// isJudged reports whether the ordering rules apply to the edge.
func isJudged(e *store.Edge) bool {
	if !claimOf(e.Wants).Ordered() || e.Direction == store.Stronger || e.Direction == store.Unkeyed || e.Direction.IsAlone() {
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
	// A row has one parent by each foreign key. Two cascades through the same one would have met at that parent instead.
	sameRow = sameRow && (wants.Through == 0 || wants.Through != held.Through)
	return wants.Mode.Conflicts(held.Mode) && sameRow || waitsForTable(e, other)
}

// waitsForTable reports whether e's request conflicts with other's lock on the whole table, whatever their rows.
func waitsForTable(e, other *store.Edge) bool {
	return claimOf(e.Wants).TableMode().Conflicts(claimOf(other.Held).TableMode())
}

func onOneRow(d store.Direction) bool { return d == store.Upgrade || d == store.Stronger }

// IsRejected reports whether enforce would reject an edge that is against its order.
func IsRejected(e *store.Edge) bool {
	return isJudged(e) && !e.Has(store.OnlyLogged) && e.Direction != store.Across
}
