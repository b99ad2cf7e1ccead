package predict

import (
	"container/heap"
	"maps"
	"slices"
	"sort"
)

// arrange orders tables so that as little traffic as possible locks them against that order. This is the minimum feedback
// arc set problem, which is NP-hard. So peel makes a greedy order, which is exact if there are no cycles, and sift then
// moves single tables for as long as that helps.
func arrange(arrows []Arrow) []string {
	index := map[string]int{}
	for _, a := range arrows {
		index[a.From], index[a.To] = 0, 0
	}
	names := slices.Sorted(maps.Keys(index))
	index = places(names)
	g := weighted{out: make([][]link, len(names)), in: make([][]link, len(names))}
	for _, a := range arrows {
		from, to := index[a.From], index[a.To]
		if from != to {
			g.out[from] = append(g.out[from], link{to, a.Count})
			g.in[to] = append(g.in[to], link{from, a.Count})
		}
	}
	order := g.peel()
	const maxPasses = 8
	for pass := 0; pass < maxPasses && g.sift(order); pass++ {
	}
	ordered := make([]string, len(order))
	for i, n := range order {
		ordered[i] = names[n]
	}
	return ordered
}

// places maps each table to its index in an order.
func places(order []string) map[string]int {
	place := make(map[string]int, len(order))
	for i, name := range order {
		place[name] = i
	}
	return place
}

type weighted struct{ out, in [][]link }

type link struct {
	node   int
	weight int64
}

// peel orders the nodes greedily. It repeatedly removes a source and puts it at the front, or a sink and puts it at the
// back. If there is neither, it takes the node whose outgoing weight most exceeds its incoming weight, for the front.
func (g weighted) peel() []int {
	p := peeling{weighted: g, outgoing: make([]int64, len(g.out)), incoming: make([]int64, len(g.out)), removed: make([]bool, len(g.out))}
	for n := range g.out {
		for _, l := range g.out[n] {
			p.outgoing[n] += l.weight
			p.incoming[l.node] += l.weight
		}
	}
	for n := range g.out {
		p.offer(n)
	}
	var front, back []int
	for range g.out {
		n, side := p.first(&p.sources), &front
		if n < 0 {
			n, side = p.first(&p.sinks), &back
		}
		if n < 0 {
			n, side = p.mostOutgoing(), &front
		}
		*side = append(*side, n)
		p.remove(n)
	}
	slices.Reverse(back)
	return append(front, back...)
}

// A peeling is a graph from which nodes are being removed.
type peeling struct {
	weighted
	outgoing, incoming []int64 // by node: the weight of its links with the nodes that are left
	removed            []bool
	sources, sinks     nodeHeap
}

// offer lists a node if it is a source or a sink.
func (p *peeling) offer(n int) {
	if p.incoming[n] == 0 {
		heap.Push(&p.sources, n)
	} else if p.outgoing[n] == 0 {
		heap.Push(&p.sinks, n)
	}
}

// first takes the lowest node of a heap that has not been removed. It returns -1 if there is none.
func (p *peeling) first(nodes *nodeHeap) int {
	for nodes.Len() > 0 {
		if n := heap.Pop(nodes).(int); !p.removed[n] {
			return n
		}
	}
	return -1
}

func (p *peeling) mostOutgoing() int {
	best := -1
	for n, isRemoved := range p.removed {
		if !isRemoved && (best < 0 || p.outgoing[n]-p.incoming[n] > p.outgoing[best]-p.incoming[best]) {
			best = n
		}
	}
	return best
}

func (p *peeling) remove(n int) {
	p.removed[n] = true
	for _, l := range p.out[n] {
		p.incoming[l.node] -= l.weight
		p.offer(l.node)
	}
	for _, l := range p.in[n] {
		p.outgoing[l.node] -= l.weight
		p.offer(l.node)
	}
}

// A nodeHeap is for package heap, and gives the lowest node first.
type nodeHeap struct{ sort.IntSlice }

func (h *nodeHeap) Push(n any) { h.IntSlice = append(h.IntSlice, n.(int)) }

func (h *nodeHeap) Pop() any {
	last := h.IntSlice[h.Len()-1]
	h.IntSlice = h.IntSlice[:h.Len()-1]
	return last
}

// sift moves each node to its best place, and reports whether any moved.
func (g weighted) sift(order []int) (moved bool) {
	cost := make([]int64, len(order)) // by node: the extra cost of putting n after it rather than before it
	place := make([]int, len(order))
	notePlaces := func() {
		for i, n := range order {
			place[n] = i
		}
	}
	notePlaces()
	for n := range order {
		isBefore := func(l link) bool { return place[l.node] < place[n] }
		isAfter := func(l link) bool { return !isBefore(l) }
		if !slices.ContainsFunc(g.out[n], isBefore) && !slices.ContainsFunc(g.in[n], isAfter) {
			continue // none of its links goes against the order
		}
		for _, l := range g.out[n] {
			cost[l.node] += l.weight
		}
		for _, l := range g.in[n] {
			cost[l.node] -= l.weight
		}
		at := place[n]
		var total, present, least int64
		best := 0
		for i, other := range order {
			total += cost[other]
			if i == at {
				present = total
			} else if total < least {
				least = total
				best = i + 1
			}
		}
		clear(cost)
		if least < present {
			if best > at {
				best--
			}
			moved = true
			_ = slices.Insert(slices.Delete(order, at, at+1), best, n) // in place: the length is unchanged
			notePlaces()
		}
	}
	return moved
}
