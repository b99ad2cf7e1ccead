package monitor

import (
	"cmp"
	"hash/crc32"
	"iter"
	"maps"
	"slices"
	"time"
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

// DeadlockCheck is when PostgreSQL would find the cycle on behalf of one of its waits, under some deadlock_timeout.
//
// A waiter looks only once. If it did so before the cycle closed, it counts here as if it had begun to wait just after that.
func (c Cycle) DeadlockCheck(w *Wait, deadlockTimeout time.Duration) Microseconds {
	closed := c.Closed()
	if check := w.Start.Add(deadlockTimeout); check >= closed {
		return check
	}
	return closed.Add(deadlockTimeout) + 1
}

// MigrationsFirst orders a wait for a lock that blocks traffic before any other, so that a migration yields to the application.
func MigrationsFirst(a, b *Wait) int {
	switch {
	case a.BlocksTraffic() == b.BlocksTraffic():
		return 0
	case a.BlocksTraffic():
		return -1
	}
	return 1
}

func byStart(a, b *Wait) int { return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID)) }

// key is the same for every replica that sees this cycle, wherever it starts.
func (c Cycle) key() int32 {
	return int32(crc32.ChecksumIEEE([]byte(namesOf(slices.SortedFunc(slices.Values(c), byStart)))))
}

// Victims lists the waits whose end would break the cycle: a migration's first, and then as PostgreSQL would choose
// if all had the same deadlock_timeout. That needs nothing but the poll, so every replica works it out alike.
//
// If A waits for a row behind B, and B for its holder, B is in the cycle only by its tuple lock.
// That would pass to A, which would then wait for the same holder. So B is no victim.
func (c Cycle) Victims(deadlockTimeout time.Duration) (victims []*Wait) {
	for i, w := range c {
		if previous := c[(i+len(c)-1)%len(c)]; previous.Type != OnTuple {
			victims = append(victims, w)
		}
	}
	slices.SortFunc(victims, func(a, b *Wait) int {
		byCheck := cmp.Compare(c.DeadlockCheck(a, deadlockTimeout), c.DeadlockCheck(b, deadlockTimeout))
		return cmp.Or(MigrationsFirst(a, b), byCheck, byStart(a, b))
	})
	return victims
}

// Cycles yields, once each, the shortest cycle of hard edges through every wait that is on one. Cycles can overlap, so it asks
// again each time which waits are ending: the caller may have just cancelled one, and so broken several.
func (l *Poll) Cycles(isEnding func(*Wait) bool) iter.Seq[Cycle] {
	open := func(pid uint32) *Wait {
		if w := l.Waits[pid]; w != nil && w.Start != 0 && !isEnding(w) {
			return w
		}
		return nil
	}
	likeliestVictims := slices.SortedFunc(maps.Values(l.Waits), func(a, b *Wait) int { return cmp.Or(MigrationsFirst(a, b), byStart(a, b)) })
	return func(yield func(Cycle) bool) {
		seen := map[int32]bool{}
		for _, w := range likeliestVictims {
			cycle := shortestCycle(open, w)
			if cycle == nil || seen[cycle.key()] {
				continue
			}
			seen[cycle.key()] = true
			if !yield(cycle) {
				return
			}
		}
	}
}

// shortestCycle searches breadth first for a cycle in which start can be the victim. It returns nil if there is none.
func shortestCycle(open func(pid uint32) *Wait, start *Wait) Cycle {
	if open(start.PID) == nil {
		return nil
	}
	reachedFrom := map[*Wait]*Wait{start: nil}
	for queue := []*Wait{start}; len(queue) > 0; queue = queue[1:] {
		w := queue[0]
		for _, holder := range w.Holders {
			next := open(holder.PID)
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

// hasCycleSince reports whether a cycle has closed after some time. Nothing should then hold up the breaking of it.
func (l *Poll) hasCycleSince(closed Microseconds) bool {
	for cycle := range l.Cycles(func(*Wait) bool { return false }) {
		if cycle.Closed() > closed {
			return true
		}
	}
	return false
}
