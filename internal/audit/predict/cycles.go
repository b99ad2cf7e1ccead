package predict

import (
	"cmp"
	"slices"
	"sort"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

const (
	// maxCycles bounds the potential deadlocks of one report. maxVisits bounds the arcs that the search for long cycles
	// visits.
	maxCycles = 1000
	maxVisits = 20_000_000
)

// A cycle is a list of edges in which each edge's request can wait for the lock that the next edge holds.
type cycle []*store.Edge

type tablePair struct{ database, from, to string }

func pairOf(e *store.Edge) tablePair { return tablePair{e.Database, e.Held.Table, e.Wants.Table} }

func (p tablePair) reversed() tablePair { return tablePair{p.database, p.to, p.from} }

func comparePairs(a, b tablePair) int {
	switch {
	case a.from != b.from:
		return strings.Compare(a.from, b.from)
	case a.to != b.to:
		return strings.Compare(a.to, b.to)
	}
	return strings.Compare(a.database, b.database)
}

// migration returns the index of the first edge that a migration made, or -1.
func (c cycle) migration() int { return slices.IndexFunc(c, isMigration) }

func isMigration(e *store.Edge) bool { return e.Migration }

// pairs is a list of edges, sorted by held table, wanted table and database, and then with the commonest first.
type pairs []*store.Edge

func pairsOf(s *store.State) pairs {
	byPair := slices.Clone(s.Edges)
	slices.SortFunc(byPair, func(a, b *store.Edge) int {
		if a.Held.Table != b.Held.Table { // a fast path: this decides most comparisons
			return strings.Compare(a.Held.Table, b.Held.Table)
		}
		if order := comparePairs(pairOf(a), pairOf(b)); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Uses[0].Held, b.Uses[0].Held), cmp.Compare(a.Uses[0].Wants, b.Uses[0].Wants), cmp.Compare(a.Traits, b.Traits))
	})
	return byPair
}

// leading returns the edges at the start of the list that belong to the given pair of tables.
func (byPair pairs) leading(pair tablePair) pairs {
	n := 0
	for n < len(byPair) && pairOf(byPair[n]) == pair {
		n++
	}
	return byPair[:n]
}

func (byPair pairs) between(pair tablePair) pairs {
	i, _ := slices.BinarySearchFunc(byPair, pair, func(e *store.Edge, p tablePair) int { return comparePairs(pairOf(e), p) })
	return byPair[i:].leading(pair)
}

// from returns the edges that start in a table.
func (byPair pairs) from(table string) pairs {
	first := sort.Search(len(byPair), func(i int) bool { return byPair[i].Held.Table >= table })
	end := sort.Search(len(byPair), func(i int) bool { return byPair[i].Held.Table > table })
	return byPair[first:end]
}

// within returns the edges that start and end in a table, in all databases.
func (byPair pairs) within(table string) pairs {
	first, _ := slices.BinarySearchFunc(byPair, tablePair{from: table, to: table}, func(e *store.Edge, p tablePair) int { return comparePairs(pairOf(e), p) })
	end := first
	for end < len(byPair) && byPair[end].Held.Table == table && byPair[end].Wants.Table == table {
		end++
	}
	return byPair[first:end]
}

func (byPair pairs) traffic() (count int64) {
	for _, e := range byPair {
		count += e.Count
	}
	return count
}

// alike returns edge i of the cycle, followed by the other edges that could replace it and make the same cycle.
func (byPair pairs) alike(c cycle, i int) []*store.Edge {
	edges := []*store.Edge{c[i]}
	other := slices.Clone(c)
	for _, e := range byPair.between(pairOf(c[i])) {
		other[i] = e
		if e != c[i] && e.Way == c[i].Way && e.Migration == c[i].Migration && other.possible() && other.assumption() == c.assumption() {
			edges = append(edges, e)
		}
	}
	return edges
}

// A search collects the cycles that involve only one or two tables.
type search struct {
	order *Order
	found []cycle
	// condemned is the edges that a cycle already found requires to change. If two tables are locked in both orders, one of
	// the two directions has to go anyway, so the search for longer cycles leaves it out.
	condemned map[*store.Edge]bool
}

// cycles finds a shortest cycle for each pair of tables whose locking has to change, and reports whether the search was
// complete. Each cycle starts with the edge to change. Likely cycles come before those that are only possible.
func (byPair pairs) cycles(order *Order) (found []cycle, complete bool) {
	s := search{order: order, condemned: map[*store.Edge]bool{}}
	for _, e := range byPair {
		if e.Direction == store.Snapshot {
			s.found = append(s.found, cycle{e})
		}
	}
	byPair = slices.DeleteFunc(slices.Clone(byPair), func(e *store.Edge) bool { return e.Direction == store.Snapshot })
	for rest := byPair; len(rest) > 0; {
		pair := pairOf(rest[0])
		there := rest.leading(pair)
		rest = rest[len(there):]
		if pair.from == pair.to {
			s.withinTable(there)
			continue
		}
		back := byPair.between(pair.reversed())
		s.withMigration(there, back)
		if pair.from < pair.to {
			s.betweenTables(there, back)
		}
	}
	edges := slices.DeleteFunc(byPair, func(e *store.Edge) bool {
		return e.Held.Table == e.Wants.Table || s.condemned[e] || e.Has(store.Fixture) || e.Wants.Origin == lock.Recheck
	})
	// The search stops at the shortest ring, so it first leaves out the edges that would make a ring only possible.
	isUntaken := func(e *store.Edge) bool { return e.Has(store.HeldUntaken | store.WantsUntaken) }
	complete = s.rings(slices.DeleteFunc(slices.Clone(edges), isUntaken))
	if slices.ContainsFunc(edges, isUntaken) {
		reported := map[tablePair]bool{}
		for _, c := range s.found {
			reported[pairOf(c[0])] = true
		}
		s.rings(slices.DeleteFunc(edges, func(e *store.Edge) bool { return reported[pairOf(e)] }))
	}
	slices.SortStableFunc(s.found, func(a, b cycle) int { return cmp.Or(cmp.Compare(a.assumption(), b.assumption()), len(a)-len(b)) })
	return s.found, complete
}

// rings adds the cycles through three or more tables, and reports whether the search was complete. It uses up the list.
func (s *search) rings(edges []*store.Edge) (complete bool) {
	g := newGraph(edges)
	suspects := slices.DeleteFunc(edges, func(e *store.Edge) bool { return s.order.before(e.Held.Table, e.Wants.Table) })
	slices.SortStableFunc(suspects, func(a, b *store.Edge) int { return cmp.Compare(a.Count, b.Count) })
	rings, complete := g.rings(suspects, maxCycles)
	s.found = append(s.found, rings...)
	return complete
}

// withMigration looks for a cycle of two tables in which the edge from `there` is a migration's. The migration is then the
// side that has to change.
func (s *search) withMigration(there, back pairs) {
	if !slices.ContainsFunc(there, isMigration) {
		return
	}
	// Two migrations make one cycle, not one from each side.
	match := func(a, b *store.Edge) bool { return a.Migration && (!b.Migration || s.order.IsAgainst(a)) }
	if c := crossing(there, back, match); c != nil {
		s.found = append(s.found, c)
		for _, e := range there {
			s.condemned[e] = s.condemned[e] || e.Migration
		}
	}
}

func (s *search) betweenTables(there, back pairs) {
	c := crossing(there, back, func(a, b *store.Edge) bool { return !a.Migration && !b.Migration })
	if c == nil {
		return
	}
	keeps := func(e *store.Edge) bool { return s.order.before(e.Held.Table, e.Wants.Table) }
	swap := keeps(c[0]) || !keeps(c[1]) && there.traffic() > back.traffic()
	if c.assumption() == ownLoop {
		swap = c[1].Has(store.Loop)
	}
	if swap {
		c = cycle{c[1], c[0]}
		there = back
	}
	s.found = append(s.found, c)
	for _, e := range there {
		// If this cycle is only possible, keep its edges (except a loop's) in the search, since they may be part of a longer
		// cycle that is likely.
		s.condemned[e] = s.condemned[e] || c.assumption() == noAssumption || e.Has(store.Loop)
	}
}

// crossing finds two edges, one from each list, that satisfy match and together make a cycle. It prefers a likely cycle to a
// possible one, and returns nil if there is neither.
func crossing(there, back []*store.Edge, match func(a, b *store.Edge) bool) (found cycle) {
	const maxTried = 500
	for _, a := range there[:min(len(there), maxTried)] {
		for _, b := range back[:min(len(back), maxTried)] {
			c := cycle{a, b}
			if !match(a, b) || found != nil && c.assumption() != noAssumption || !c.possible() {
				continue
			}
			found = cycle{a, b}
			if c.assumption() == noAssumption {
				return found
			}
		}
	}
	return found
}

func (s *search) withinTable(edges []*store.Edge) {
	ways := map[store.Direction][]*store.Edge{}
	for _, e := range edges {
		ways[e.Direction] = append(ways[e.Direction], e)
	}
	itself := func(a, b *store.Edge) bool { return a == b }
	// first records the first of its arguments that is not nil.
	first := func(cycles ...cycle) {
		if at := slices.IndexFunc(cycles, func(c cycle) bool { return c != nil }); at >= 0 {
			s.found = append(s.found, cycles[at])
		}
	}

	byKey := crossing(ways[store.Falling], ways[store.Rising], func(a, b *store.Edge) bool { return a.Key == b.Key && a.Column == b.Column })
	if byKey != nil && !s.order.IsAgainst(byKey[0]) {
		slices.Reverse(byKey)
	}
	known := func(e *store.Edge) bool { return e.Held.Row != store.Varied && e.Wants.Row != store.Varied }
	first(byKey,
		crossing(ways[store.Across], ways[store.Across], func(a, b *store.Edge) bool { return known(a) && known(b) }),
		crossing(ways[store.Crossed], ways[store.Crossed], itself))
	first(crossing(ways[store.Upgrade], ways[store.Upgrade], itself),
		crossing(ways[store.Stronger], ways[store.Stronger], func(a, b *store.Edge) bool { return a.Held.Mode > b.Held.Mode }))

	// A statement that locks rows in the order that PostgreSQL's planner chooses can deadlock with another run of itself, or
	// with anything else that locks several rows.
	directed := slices.Concat(ways[store.Rising], ways[store.Falling])
	conflict := func(a, b *store.Edge) bool {
		return a.Wants.Mode.Conflicts(b.Wants.Mode) || a.Wants.Origin == lock.Insert && b.Wants.Origin == lock.Insert
	}
	// Rows whose keys do not compare may be one and the same row. So that is reported only if other code surely locks several,
	// or if one statement is repeated.
	repeats := func(a, b *store.Edge) bool { return a == b && a.Has(store.Loop) }
	first(crossing(ways[store.Bulk], slices.Concat(ways[store.Bulk], directed), conflict),
		crossing(ways[store.Unkeyed], directed, conflict),
		crossing(ways[store.Unkeyed], ways[store.Unkeyed], repeats))
	first(crossing(ways[store.Overlapping], ways[store.Overlapping], itself))
}
