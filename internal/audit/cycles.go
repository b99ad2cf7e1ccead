package audit

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

const (
	// maxCycles bounds the potential deadlocks of one report, and maxVisits the work of finding the long ones.
	maxCycles = 1000
	maxVisits = 20_000_000
)

// A cycle is edges of which each one's request can wait for what the next one holds.
type cycle []*Edge

type tablePair struct{ database, from, to string }

func pairOf(e *Edge) tablePair { return tablePair{e.Database, e.Held.Table, e.Wants.Table} }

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
		if !e.waitsFor(c[(i+1)%len(c)]) || slices.ContainsFunc(c[:i], func(other *Edge) bool { return e.commonGate(other) != "" }) {
			return false
		}
	}
	at := c.migration()
	return at < 0 || c[at+1:].migration() < 0
}

// migration returns the index of the first edge that a migration made, or -1.
func (c cycle) migration() int { return slices.IndexFunc(c, isMigration) }

func isMigration(e *Edge) bool { return e.Migration }

// pairs holds the edges between each two tables, the commonest first.
type pairs map[tablePair][]*Edge

func (s *State) pairs() pairs {
	byPair := pairs{}
	for _, e := range s.Edges {
		byPair[pairOf(e)] = append(byPair[pairOf(e)], e)
	}
	for _, edges := range byPair {
		slices.SortFunc(edges, func(a, b *Edge) int {
			return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Uses[0].Held, b.Uses[0].Held), cmp.Compare(a.Uses[0].Wants, b.Uses[0].Wants))
		})
	}
	return byPair
}

func (byPair pairs) traffic(pair tablePair) (count int64) {
	for _, e := range byPair[pair] {
		count += e.Count
	}
	return count
}

// alike lists edge i, and then the edges that make the same cycle in its place.
func (byPair pairs) alike(c cycle, i int) []*Edge {
	edges, other := []*Edge{c[i]}, slices.Clone(c)
	for _, e := range byPair[pairOf(c[i])] {
		if other[i] = e; e != c[i] && e.Way == c[i].Way && e.Migration == c[i].Migration && other.possible() {
			edges = append(edges, e)
		}
	}
	return edges
}

// cycles finds the shortest cycle through each pair of tables that is in one, and reports whether a limit cut the search short.
// Each starts with the edge to change: one that runs against the order, which gives tables their places, and else the rarest.
func (byPair pairs) cycles(place map[string]int) (found []cycle, complete bool) {
	sorted := slices.SortedFunc(maps.Keys(byPair), comparePairs)
	byBlame := func(a, b *Edge) int {
		keeps := func(e *Edge) int { return min(max(place[e.Wants.Table]-place[e.Held.Table], 0), 1) }
		return cmp.Or(cmp.Compare(keeps(a), keeps(b)), cmp.Compare(byPair.traffic(pairOf(a)), byPair.traffic(pairOf(b))))
	}
	blame := func(c cycle) cycle {
		first := slices.Index(c, slices.MinFunc(c, byBlame))
		return slices.Concat(c[first:], c[:first])
	}
	// Once two tables are known to cross, one direction has to go anyway, so longer cycles leave it out.
	// If it takes a migration to cross them, it is the migration that has to change.
	condemned, migrationCrosses := map[tablePair]bool{}, map[tablePair]bool{}
	for _, pair := range sorted {
		there, back := byPair[pair], byPair[pair.reversed()]
		if pair.from == pair.to {
			found = append(found, withinTable(there)...)
			continue
		}
		if c := crossing(there, back, func(a, _ *Edge) bool { return a.Migration }); c != nil {
			found, migrationCrosses[pair] = append(found, c), true
		}
		if pair.from > pair.to {
			continue
		}
		if c := crossing(there, back, func(a, b *Edge) bool { return !a.Migration && !b.Migration }); c != nil {
			c = blame(c)
			found, condemned[pairOf(c[0])] = append(found, c), true
		}
	}
	// The search goes by name, not by traffic, so that it finds the same rings from run to run.
	var edges []*Edge
	for _, pair := range sorted {
		for _, e := range byPair[pair] {
			if pair.from != pair.to && !condemned[pair] && (!e.Migration || !migrationCrosses[pair]) {
				edges = append(edges, e)
			}
		}
	}
	rings, complete := newGraph(edges).rings(max(0, maxCycles-len(found)))
	for _, ring := range rings {
		found = append(found, blame(ring))
	}
	return found, complete
}

// crossing finds an edge of each list that together make a cycle.
func crossing(there, back []*Edge, match func(a, b *Edge) bool) cycle {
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

func withinTable(edges []*Edge) (found []cycle) {
	ways := map[Direction][]*Edge{}
	for _, e := range edges {
		ways[e.Direction] = append(ways[e.Direction], e)
	}
	if c := crossing(ways[Falling], ways[Rising], func(a, b *Edge) bool { return a.Key == b.Key && a.Column == b.Column }); c != nil {
		found = append(found, c)
	}
	known := func(e *Edge) bool { return e.Held.Row != Varied && e.Wants.Row != Varied }
	if c := crossing(ways[Across], ways[Across], func(a, b *Edge) bool { return known(a) && known(b) }); c != nil && found == nil {
		found = append(found, c)
	}
	if c := crossing(ways[Upgrade], ways[Upgrade], func(a, b *Edge) bool { return a == b }); c != nil {
		found = append(found, c)
	}
	return found
}

// A graph has a node for each kind of lock that is held and for each kind of request. Edges lead
// from the first sort to the second, and a request leads to the held locks that it can wait for.
type graph struct {
	edges []arc
	out   [][]arc
}

type arc struct {
	edge     *Edge // nil from a request to a held lock
	from, to int
}

func newGraph(edges []*Edge) *graph {
	g := &graph{}
	type table struct{ database, name string }
	type node struct {
		id      int
		example *Edge
	}
	ids, held, requests := map[EdgeKey]int{}, map[table][]node{}, map[table][]node{}
	id := func(key EdgeKey, e *Edge, t table, list map[table][]node) int {
		if _, known := ids[key]; !known {
			ids[key], list[t] = len(g.out), append(list[t], node{len(g.out), e})
			g.out = append(g.out, nil)
		}
		return ids[key]
	}
	for _, e := range edges {
		a := arc{edge: e,
			from: id(EdgeKey{Database: e.Database, Held: e.Held}, e, table{e.Database, e.Held.Table}, held),
			to:   id(EdgeKey{Database: e.Database, Wants: e.Wants, Already: e.Already}, e, table{e.Database, e.Wants.Table}, requests),
		}
		g.edges, g.out[a.from] = append(g.edges, a), append(g.out[a.from], a)
	}
	for t, asking := range requests {
		for _, r := range asking {
			for _, h := range held[t] {
				if r.example.waitsFor(h.example) {
					g.out[r.id] = append(g.out[r.id], arc{from: r.id, to: h.id})
				}
			}
		}
	}
	return g
}

// components labels the strongly connected components, by Tarjan's method.
func (g *graph) components() []int {
	order, low, component := make([]int, len(g.out)), make([]int, len(g.out)), make([]int, len(g.out))
	var stack []int
	visited := 0
	var visit func(n int)
	visit = func(n int) {
		visited++
		order[n], low[n] = visited, visited
		depth := len(stack)
		stack = append(stack, n)
		for _, a := range g.out[n] {
			if order[a.to] == 0 {
				visit(a.to)
			}
			if component[a.to] == 0 {
				low[n] = min(low[n], low[a.to])
			}
		}
		if low[n] == order[n] {
			for _, member := range stack[depth:] {
				component[member] = order[n]
			}
			stack = stack[:depth]
		}
	}
	for n := range g.out {
		if order[n] == 0 {
			visit(n)
		}
	}
	return component
}

func (g *graph) rings(most int) (found []cycle, complete bool) {
	component, covered, visits := g.components(), map[tablePair]bool{}, 0
	cameBy := make([]*arc, len(g.out))
	for i := range g.edges {
		start := &g.edges[i]
		if component[start.from] != component[start.to] || covered[pairOf(start.edge)] {
			continue
		}
		if len(found) >= most || visits > maxVisits {
			return found, false
		}
		cameBy[start.to] = start
		queue := []int{start.to}
		for next := 0; next < len(queue) && cameBy[start.from] == nil; next++ {
			arcs := g.out[queue[next]]
			visits += len(arcs)
			for k := range arcs {
				a := &arcs[k]
				if cameBy[a.to] == nil && component[a.to] == component[start.to] && (a.edge == nil || a.edge.commonGate(start.edge) == "") {
					cameBy[a.to], queue = a, append(queue, a.to)
				}
			}
		}
		if ring := trace(cameBy, start); len(ring) > 2 && ring.possible() {
			found = append(found, ring)
			for _, e := range ring {
				covered[pairOf(e)] = true
			}
		}
		for _, n := range queue {
			cameBy[n] = nil
		}
	}
	return found, true
}

// trace follows a search back to its start. It gives nil if there is no ring of distinct tables.
func trace(cameBy []*arc, start *arc) (ring cycle) {
	for a := cameBy[start.from]; a != nil; a = cameBy[a.from] {
		if a.edge == nil {
			continue
		}
		if slices.ContainsFunc(ring, func(e *Edge) bool { return e.Held.Table == a.edge.Held.Table }) {
			return nil
		}
		if ring = append(ring, a.edge); a == start {
			break
		}
	}
	slices.Reverse(ring)
	return ring
}
