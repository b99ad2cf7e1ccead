package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

// An assumption is a condition that a cycle needs in order to deadlock, and that traffic has not shown to be true. A cycle
// that needs none is reported as likely, and any other as possible.
type assumption string

const (
	noAssumption  assumption = ""
	ownLoop       assumption = "two runs of one loop reach the same rows in different orders"
	fixtures      assumption = "fixtures are loaded beside traffic"
	plannerOrder  assumption = "the planner takes the same rows in two orders"
	recheck       assumption = "a second UPDATE of a row checks its foreign key while the parent is locked"
	overlap       assumption = "conditions that look disjoint match the same row"
	skippedGate   assumption = "the lock that otherwise keeps the two apart is skipped, or finds no row"
	otherGateKey  assumption = "two transactions reach the same rows after locking different keys of their gate"
	twoRunners    assumption = "two migration runners start at once"
	twoMigrations assumption = "two sessions run their DDL at the same time"
	untaken       assumption = "a cascade, a trigger or a function takes a lock that it was not seen to take"
	unknownKeys   assumption = "rows whose keys do not compare are the same, and are reached in two orders"
	sameInstant   assumption = "two rows that exclude each other are inserted at the same instant"
)

// byDirection gives what an edge assumes by its direction alone.
var byDirection = map[store.Direction]assumption{
	store.Bulk:        plannerOrder,
	store.Snapshot:    twoRunners,
	store.Unkeyed:     unknownKeys,
	store.Overlapping: sameInstant,
}

// possible reports whether transactions can be at all the cycle's edges at the same time.
func (c cycle) possible() bool {
	if c[0].Direction.IsAlone() {
		return !areApart(c[0], c[len(c)-1])
	}
	for i, e := range c {
		isKeptOut := func(other *store.Edge) bool { return areApart(e, other) }
		if !waitsFor(e, c.next(i)) || slices.ContainsFunc(c[:i], isKeptOut) {
			return false
		}
	}
	return true
}

// next returns the edge whose held lock edge i waits for.
func (c cycle) next(i int) *store.Edge { return c[(i+1)%len(c)] }

func (c cycle) isLikely() bool { return c.assumption() == noAssumption }

func (c cycle) assumption() assumption {
	if slices.ContainsFunc(c, func(e *store.Edge) bool { return e.Has(store.Fixture) }) {
		return fixtures
	}
	for i := range c {
		if why := c.assumptionAt(i); why != noAssumption {
			return why
		}
	}
	if len(c) == 2 && c[0].Has(store.Loop) != c[1].Has(store.Loop) && c[0].Pair != 0 && c[0].Pair == c[1].Pair {
		return ownLoop
	}
	for i, e := range c {
		// A statement locks its table whether or not it matches a row.
		if (e.Has(store.WantsUntaken) || c.next(i).Has(store.HeldUntaken)) && !waitsForTable(e, c.next(i)) {
			return untaken
		}
	}
	return noAssumption
}

// assumptionAt returns what is needed for a transaction to be at edge i, together with those at the earlier edges.
func (c cycle) assumptionAt(i int) assumption {
	e := c[i]
	switch {
	case byDirection[e.Direction] != noAssumption:
		return byDirection[e.Direction]
	case e.Migration && c[:i].migration() >= 0:
		return twoMigrations
	case e.Wants.Origin == lock.Recheck:
		return recheck
	case e.Direction == "" && e.WantsCondition.Excludes(c.next(i).HeldCondition):
		return overlap
	}
	for _, other := range c[:i] {
		switch _, best := bestGate(e, other); best {
		case apartIfTaken:
			return skippedGate
		case apartIfSameKey:
			return otherGateKey
		}
	}
	return noAssumption
}

// IsUntaken reports whether the finding is only possible because one of its locks may not be taken.
func (f *Finding) IsUntaken() bool { return f.Assumes == string(untaken) }
