package predict

import (
	"hash/maphash"
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

// A graph is used to find rings: cycles through three or more tables. It has a node for each kind of held lock, and one for
// each kind of request. Each store.Edge is an arc from a held lock to a request. Further arcs lead from each request to the
// held locks that it can wait for.
type graph struct {
	ids  map[nodeKey]int
	held map[table][]node
	out  [][]arc
}

type table struct{ database, name string }

type nodeKey struct {
	database string
	store.End
	request bool
	already lock.Mode
}

func heldNode(e *store.Edge) nodeKey    { return nodeKey{e.Database, e.Held, false, lock.NoMode} }
func requestNode(e *store.Edge) nodeKey { return nodeKey{e.Database, e.Wants, true, e.Already} }

var seed = maphash.MakeSeed()

type node struct {
	id      int
	example *store.Edge
}

type arc struct {
	edge     *store.Edge // nil from a request to a held lock
	from, to int
	gates    uint64 // a Bloom filter of the gates' tables, so that the search rarely has to call areApart
}

func arcOf(e *store.Edge, from, to int) arc {
	a := arc{edge: e, from: from, to: to}
	for _, g := range e.Gates {
		a.gates |= 1 << (maphash.String(seed, g.Table) % 64)
	}
	return a
}

func newGraph(edges []*store.Edge) *graph {
	g := &graph{ids: map[nodeKey]int{}, held: map[table][]node{}}
	requests := map[table][]node{}
	id := func(key nodeKey, e *store.Edge, list map[table][]node) int {
		n, known := g.ids[key]
		if t := (table{key.database, key.Table}); !known {
			n = len(g.out)
			g.out = append(g.out, nil)
			g.ids[key] = n
			list[t] = append(list[t], node{n, e})
		}
		return n
	}
	for _, e := range edges {
		a := arcOf(e, id(heldNode(e), e, g.held), id(requestNode(e), e, requests))
		g.out[a.from] = append(g.out[a.from], a)
	}
	for t, asking := range requests {
		for _, r := range asking {
			for _, h := range g.held[t] {
				if waitsFor(r.example, h.example) {
					g.out[r.id] = append(g.out[r.id], arc{from: r.id, to: h.id})
				}
			}
		}
	}
	return g
}

// components labels the strongly connected components, by Tarjan's method.
func (g *graph) components() []int {
	order := make([]int, len(g.out))
	low := make([]int, len(g.out))
	component := make([]int, len(g.out))
	var stack []int
	visited := 0
	var visit func(n int)
	visit = func(n int) {
		visited++
		order[n] = visited
		low[n] = visited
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

// rings finds, by breadth-first search, the shortest ring that starts with each suspect (an edge against the order). Once a
// ring is found, the suspect's pair of tables has to change, so its arcs are removed from the graph. Further rings through
// them would only repeat the same cause.
func (g *graph) rings(suspects []*store.Edge, most int) (found []cycle, complete bool) {
	component, visits := g.components(), 0
	cameBy := make([]*arc, len(g.out))
	for _, suspect := range suspects {
		start := new(arcOf(suspect, g.ids[heldNode(suspect)], g.ids[requestNode(suspect)]))
		if component[start.from] != component[start.to] || !slices.Contains(g.out[start.from], *start) {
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
				if cameBy[a.to] == nil && component[a.to] == component[start.to] && (a.gates&start.gates == 0 || !areApart(suspect, a.edge)) {
					cameBy[a.to] = a
					queue = append(queue, a.to)
				}
			}
		}
		if ring := trace(cameBy, start); len(ring) > 2 && ring.possible() {
			found = append(found, ring)
			for _, n := range g.held[table{suspect.Database, suspect.Held.Table}] {
				g.out[n.id] = slices.DeleteFunc(g.out[n.id], func(a arc) bool { return a.edge.Wants.Table == suspect.Wants.Table })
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
		if slices.ContainsFunc(ring, func(e *store.Edge) bool { return e.Held.Table == a.edge.Held.Table }) {
			return nil
		}
		ring = append(ring, a.edge)
		if a == start {
			break
		}
	}
	slices.Reverse(ring)
	return ring
}

// OnCycles returns the edges that may lie on any cycle, and not only on the shortest ones that a report gives.
// It leaves out the edges between tables that come from loading test fixtures, which would form a cycle with nearly
// everything.
func OnCycles(s *store.State) (found []*store.Edge) {
	var between []*store.Edge
	troubled := map[string]bool{} // the tables that have an inner edge other than a rising one
	for _, e := range s.Edges {
		if e.Direction == "" && !e.Has(store.Fixture) {
			between = append(between, e)
		} else if e.Direction != "" && e.Direction != store.Rising && e.Direction != store.Unkeyed {
			troubled[e.Wants.Table] = true
		}
	}
	g := newGraph(between)
	component := g.components()
	for _, e := range between {
		if component[g.ids[heldNode(e)]] == component[g.ids[requestNode(e)]] {
			found = append(found, e)
		}
	}
	for _, e := range s.Edges {
		if e.Direction != "" && troubled[e.Wants.Table] {
			found = append(found, e)
		}
	}
	return found
}
