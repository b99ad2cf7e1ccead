package predict

import (
	"cmp"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
)

const (
	// maxCycles bounds the potential deadlocks of one report, and maxVisits the work of finding the long ones.
	maxCycles = 1000
	maxVisits = 20_000_000
)

// A cycle is edges of which each one's request can wait for what the next one holds.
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

// possible reports whether transactions can be at all the cycle's edges at once. Migrations run one at a time.
func (c cycle) possible() bool {
	for i, e := range c {
		if !waitsFor(e, c[(i+1)%len(c)]) || slices.ContainsFunc(c[:i], func(other *store.Edge) bool { return commonGate(e, other) != "" }) {
			return false
		}
	}
	at := c.migration()
	return at < 0 || c[at+1:].migration() < 0
}

// migration returns the index of the first edge that a migration made, or -1.
func (c cycle) migration() int { return slices.IndexFunc(c, isMigration) }

func isMigration(e *store.Edge) bool { return e.Migration }

// pairs is edges sorted by their two tables, and then the commonest first.
type pairs []*store.Edge

func pairsOf(s *store.State) pairs {
	byPair := slices.Clone(s.Edges)
	slices.SortFunc(byPair, func(a, b *store.Edge) int {
		if a.Held.Table != b.Held.Table { // most often, and much sooner than in full
			return strings.Compare(a.Held.Table, b.Held.Table)
		}
		if order := comparePairs(pairOf(a), pairOf(b)); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Uses[0].Held, b.Uses[0].Held), cmp.Compare(a.Uses[0].Wants, b.Uses[0].Wants))
	})
	return byPair
}

// leading returns the first edges, as long as they are between a pair.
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

func (byPair pairs) traffic() (count int64) {
	for _, e := range byPair {
		count += e.Count
	}
	return count
}

// alike lists edge i, and then the edges that make the same cycle in its place.
func (byPair pairs) alike(c cycle, i int) []*store.Edge {
	edges := []*store.Edge{c[i]}
	other := slices.Clone(c)
	for _, e := range byPair.between(pairOf(c[i])) {
		other[i] = e
		if e != c[i] && e.Way == c[i].Way && e.Migration == c[i].Migration && other.possible() {
			edges = append(edges, e)
		}
	}
	return edges
}

// cycles finds a shortest cycle for each pair of tables that has to change, and reports whether a limit cut the search short.
// Each starts with the edge to change: one that runs against the order, which gives tables their places.
func (byPair pairs) cycles(place map[string]int) (found []cycle, complete bool) {
	keepsOrder := func(e *store.Edge) bool { return place[e.Held.Table] < place[e.Wants.Table] }
	// Once two tables are known to cross, one direction has to go anyway, so longer cycles leave it out.
	// If it takes a migration to cross them, it is the migration that has to change.
	condemned := map[*store.Edge]bool{}
	for rest := byPair; len(rest) > 0; {
		pair := pairOf(rest[0])
		there := rest.leading(pair)
		rest = rest[len(there):]
		if pair.from == pair.to {
			found = append(found, withinTable(there)...)
			continue
		}
		if pair.from > pair.to && !slices.ContainsFunc(there, isMigration) {
			continue // it was looked at from the other side
		}
		back := byPair.between(pair.reversed())
		if c := crossing(there, back, func(a, _ *store.Edge) bool { return a.Migration }); c != nil {
			found = append(found, c)
			for _, e := range there {
				condemned[e] = condemned[e] || e.Migration
			}
		}
		if c := crossing(there, back, func(a, b *store.Edge) bool { return pair.from < pair.to && !a.Migration && !b.Migration }); c != nil {
			if keepsOrder(c[0]) || !keepsOrder(c[1]) && there.traffic() > back.traffic() {
				c = cycle{c[1], c[0]}
				there = back
			}
			found = append(found, c)
			for _, e := range there {
				condemned[e] = true
			}
		}
	}
	edges := slices.DeleteFunc(slices.Clone(byPair), func(e *store.Edge) bool { return e.Held.Table == e.Wants.Table || condemned[e] })
	g := newGraph(edges)
	suspects := slices.DeleteFunc(edges, keepsOrder)
	slices.SortStableFunc(suspects, func(a, b *store.Edge) int { return cmp.Compare(a.Count, b.Count) })
	rings, complete := g.rings(suspects, max(0, maxCycles-len(found)))
	return append(found, rings...), complete
}

// crossing finds an edge of each list that together make a cycle.
func crossing(there, back []*store.Edge, match func(a, b *store.Edge) bool) cycle {
	const maxTried = 200
	for _, a := range there[:min(len(there), maxTried)] {
		for _, b := range back[:min(len(back), maxTried)] {
			if c := (cycle{a, b}); match(a, b) && c.possible() {
				return c
			}
		}
	}
	return nil
}

func withinTable(edges []*store.Edge) (found []cycle) {
	ways := map[store.Direction][]*store.Edge{}
	for _, e := range edges {
		ways[e.Direction] = append(ways[e.Direction], e)
	}
	if c := crossing(ways[store.Falling], ways[store.Rising], func(a, b *store.Edge) bool { return a.Key == b.Key && a.Column == b.Column }); c != nil {
		found = append(found, c)
	}
	known := func(e *store.Edge) bool { return e.Held.Row != store.Varied && e.Wants.Row != store.Varied }
	if c := crossing(ways[store.Across], ways[store.Across], func(a, b *store.Edge) bool { return known(a) && known(b) }); c != nil && found == nil {
		found = append(found, c)
	}
	if c := crossing(ways[store.Upgrade], ways[store.Upgrade], func(a, b *store.Edge) bool { return a == b }); c != nil {
		found = append(found, c)
	} else if c := crossing(ways[store.Stronger], ways[store.Stronger], func(a, b *store.Edge) bool { return a.Held.Mode > b.Held.Mode }); c != nil {
		found = append(found, c)
	}
	return found
}
