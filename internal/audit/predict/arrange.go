package predict

import (
	"cmp"
	"maps"
	"slices"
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
	outgoing := make([]int64, len(g.out))
	incoming := make([]int64, len(g.out))
	left := make([]int, len(g.out))
	for n := range left {
		left[n] = n
		for _, l := range g.out[n] {
			outgoing[n] += l.weight
			incoming[l.node] += l.weight
		}
	}
	var front, back []int
	for len(left) > 0 {
		side := &front
		i := slices.IndexFunc(left, func(n int) bool { return incoming[n] == 0 })
		if i < 0 {
			side = &back
			i = slices.IndexFunc(left, func(n int) bool { return outgoing[n] == 0 })
		}
		if i < 0 {
			best := slices.MaxFunc(left, func(a, b int) int { return cmp.Compare(outgoing[a]-incoming[a], outgoing[b]-incoming[b]) })
			side = &front
			i = slices.Index(left, best)
		}
		n := left[i]
		*side = append(*side, n)
		left = slices.Delete(left, i, i+1)
		for _, l := range g.out[n] {
			incoming[l.node] -= l.weight
		}
		for _, l := range g.in[n] {
			outgoing[l.node] -= l.weight
		}
	}
	slices.Reverse(back)
	return append(front, back...)
}

// sift moves each node to its best place, and reports whether any moved.
func (g weighted) sift(order []int) (moved bool) {
	cost := make([]int64, len(order)) // by node: the extra cost of putting n after it rather than before it
	for n := range order {
		for _, l := range g.out[n] {
			cost[l.node] += l.weight
		}
		for _, l := range g.in[n] {
			cost[l.node] -= l.weight
		}
		at := slices.Index(order, n)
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
		}
	}
	return moved
}
