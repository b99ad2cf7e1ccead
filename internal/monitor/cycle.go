package monitor

import (
	"cmp"
	"maps"
	"slices"
)

// A Cycle is waits of which each is for a lock that the next one's session holds, and the last for one of the first's.
type Cycle []*Wait

// Closed is when the last of its waits began.
func (c Cycle) Closed() (at Microseconds) {
	for _, w := range c {
		at = max(at, w.Start)
	}
	return at
}

// From returns the cycle starting at one of its waits.
func (c Cycle) From(w *Wait) Cycle {
	at := slices.Index(c, w)
	return slices.Concat(c[at:], c[:at])
}

// compareVictims is the order in which waits are given up, which every replica works out alike: a wait that blocks
// traffic first, so that a migration yields to the application, and then the latest.
func compareVictims(a, b *Wait) int {
	if a.BlocksTraffic() != b.BlocksTraffic() {
		if a.BlocksTraffic() {
			return -1
		}
		return 1
	}
	return cmp.Or(cmp.Compare(b.Start, a.Start), cmp.Compare(b.PID, a.PID))
}

// Victims lists the waits whose end would break the cycle, the one to give up first.
//
// If A waits for a row behind B, and B for its holder, B is in the cycle only by its tuple lock.
// That would pass to A, which would then wait for the same holder. So B is no victim.
func (c Cycle) Victims() (victims []*Wait) {
	for i, w := range c {
		if previous := c[(i+len(c)-1)%len(c)]; previous.Type != OnTuple {
			victims = append(victims, w)
		}
	}
	slices.SortFunc(victims, compareVictims)
	return victims
}

// Cycles returns cycles of hard edges that share no wait. It passes over the waits that are ending.
func (l *Look) Cycles(isEnding func(*Wait) bool) (cycles []Cycle) {
	open := map[uint32]*Wait{}
	for pid, w := range l.Waits {
		if w.Start != 0 && !isEnding(w) {
			open[pid] = w
		}
	}
	for _, w := range slices.SortedFunc(maps.Values(open), compareVictims) {
		cycle := shortestCycle(open, w)
		for _, member := range cycle {
			delete(open, member.PID)
		}
		if cycle != nil {
			cycles = append(cycles, cycle)
		}
	}
	return cycles
}

// shortestCycle searches breadth first for a cycle in which start can be the victim. It returns nil if there is none.
func shortestCycle(open map[uint32]*Wait, start *Wait) Cycle {
	if open[start.PID] == nil {
		return nil
	}
	reachedFrom := map[*Wait]*Wait{start: nil}
	for queue := []*Wait{start}; len(queue) > 0; queue = queue[1:] {
		w := queue[0]
		for _, holder := range w.Holders {
			next := open[holder.PID]
			if next == start && w.Type != OnTuple {
				var cycle Cycle
				for ; w != nil; w = reachedFrom[w] {
					cycle = append(cycle, w)
				}
				slices.Reverse(cycle)
				return cycle
			}
			if _, seen := reachedFrom[next]; next != nil && !seen {
				reachedFrom[next] = w
				queue = append(queue, next)
			}
		}
	}
	return nil
}
