package monitor

import (
	"cmp"
	"hash/crc32"
	"iter"
	"maps"
	"slices"
	"time"
)

// A Cycle is a deadlock: each wait is for a lock that the next wait's session holds, and the last for one that the first's
// holds.
type Cycle []*Wait

// Closed is when the cycle became a deadlock, which is when the last of its waits began.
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

// DeadlockCheck is when PostgreSQL's deadlock check would find the cycle in w's backend, given its deadlock_timeout.
//
// A backend runs the check only once per wait. If it ran before the cycle closed, the wait is treated here as if it had
// begun just after the cycle closed.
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

// key is a hash that identifies the cycle. It is the same on every replica, whichever wait the cycle starts with.
func (c Cycle) key() int32 {
	return int32(crc32.ChecksumIEEE([]byte(namesOf(slices.SortedFunc(slices.Values(c), byStart)))))
}

// Victims lists the waits that could be cancelled to break the cycle, the preferred first: a migration's, and then in the
// order that PostgreSQL would choose if all had the same deadlock_timeout. It uses only the poll, so every replica gets the
// same list.
//
// A session that is in the cycle only by its tuple lock is left out. Say A queues for a row behind B, and B waits for the
// row's holder. Cancelling B would pass the tuple lock to A, which would then wait for the same holder.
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

// Cycles yields, once each, the shortest cycle of hard edges through every wait that is on one. Cycles can overlap, so it calls
// isEnding afresh for each search: the caller may have just cancelled one wait, and so broken several cycles.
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

// hasCycleSince reports whether the poll has a cycle that closed later than the given time. Breaking such a new cycle is
// urgent.
func (l *Poll) hasCycleSince(closed Microseconds) bool {
	for cycle := range l.Cycles(func(*Wait) bool { return false }) {
		if cycle.Closed() > closed {
			return true
		}
	}
	return false
}
