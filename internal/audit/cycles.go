package audit

import (
	"cmp"
	"maps"
	"slices"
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
	return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.to, b.to), cmp.Compare(a.database, b.database))
}

// possible reports whether transactions can be at all the cycle's edges at once. Migrations run one at a time.
func (c cycle) possible() bool {
	for i, e := range c {
		if !e.waitsFor(c[(i+1)%len(c)]) || slices.ContainsFunc(c[:i], func(other *Edge) bool { return e.commonGate(other) != "" }) {
			return false
		}
	}
	return slices.ContainsFunc(c, func(e *Edge) bool { return !e.Migration })
}

// cycles finds the shortest cycle through each pair of tables that is in one, and reports whether a limit cut the search short.
func (s *State) cycles() (found []cycle, complete bool) {
	byPair := map[tablePair][]*Edge{}
	for _, e := range s.Edges {
		byPair[pairOf(e)] = append(byPair[pairOf(e)], e)
	}
	pairs := slices.SortedFunc(maps.Keys(byPair), comparePairs)
	traffic := map[tablePair]int64{}
	for pair, edges := range byPair {
		slices.SortFunc(edges, func(a, b *Edge) int {
			return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Uses[0].Held, b.Uses[0].Held), cmp.Compare(a.Uses[0].Wants, b.Uses[0].Wants))
		})
		for _, e := range edges {
			traffic[pair] += e.Count
		}
	}
	// Once two tables are known to cross, the rarer direction has to go anyway, so longer cycles leave it out.
	condemned := map[tablePair]bool{}
	for _, pair := range pairs {
		if pair.from == pair.to {
			found = append(found, withinTable(byPair[pair])...)
		} else if c := crossing(byPair[pair], byPair[pair.reversed()], nil); c != nil && pair.from < pair.to {
			if traffic[pair] > traffic[pair.reversed()] {
				pair, c = pair.reversed(), cycle{c[1], c[0]}
			}
			found, condemned[pair] = append(found, c), true
		}
	}
	pairs = slices.DeleteFunc(pairs, func(p tablePair) bool { return p.from == p.to || condemned[p] })
	slices.SortStableFunc(pairs, func(a, b tablePair) int { return cmp.Compare(traffic[a], traffic[b]) })
	var edges []*Edge
	for _, pair := range pairs {
		edges = append(edges, byPair[pair]...)
	}
	rings, complete := newGraph(edges).rings(max(0, maxCycles-len(found)))
	return append(found, rings...), complete
}

// crossing finds an edge of each list that together make a cycle.
func crossing(there, back []*Edge, match func(a, b *Edge) bool) cycle {
	const maxTried = 200
	for _, a := range there[:min(len(there), maxTried)] {
		for _, b := range back[:min(len(back), maxTried)] {
			if c := (cycle{a, b}); (match == nil || match(a, b)) && c.possible() {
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
	if c := crossing(ways[Upgrade], ways[Upgrade], func(a, b *Edge) bool { return a == b }); c != nil {
		found = append(found, c)
	}
	return found
}

// A graph has a node for each kind of lock that is held and for each kind of request. Edges lead
// from the first sort to the second, and a request leads to the held locks that it can wait for.
type graph struct {
	edges []arc // the rarest first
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
