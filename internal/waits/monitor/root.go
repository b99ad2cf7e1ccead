package monitor

import (
	"cmp"
	"maps"
	"slices"
)

// A RootHolder is a holder that blocks others and waits for nobody.
type RootHolder struct {
	Holder
	// Behind lists all that wait for it, directly or not, the direct waiters first. So the first wants a lock that the root
	// holds.
	Behind []*Wait
}

// Roots lists the root blockers, those with most behind them first.
func (l *Poll) Roots() (roots []RootHolder) {
	waiters := map[Holder][]*Wait{}
	for _, w := range slices.SortedFunc(maps.Values(l.Waits), byStart) {
		for _, blocker := range w.Blockers() {
			waiters[blocker] = append(waiters[blocker], w)
		}
	}
	for holder, direct := range waiters {
		if l.Waits[holder.PID] == nil {
			roots = append(roots, RootHolder{holder, allBehind(direct, waiters)})
		}
	}
	slices.SortFunc(roots, func(a, b RootHolder) int {
		older := cmp.Compare(l.Backends[b.PID].Age, l.Backends[a.PID].Age)
		return cmp.Or(len(b.Behind)-len(a.Behind), older, cmp.Compare(a.PID, b.PID), cmp.Compare(a.GID, b.GID))
	})
	return roots
}

func allBehind(direct []*Wait, waiters map[Holder][]*Wait) (behind []*Wait) {
	seen := map[*Wait]bool{}
	add := func(waits []*Wait) {
		for _, w := range waits {
			if !seen[w] {
				seen[w] = true
				behind = append(behind, w)
			}
		}
	}
	add(direct)
	for i := 0; i < len(behind); i++ {
		add(waiters[Holder{PID: behind[i].PID}])
	}
	return behind
}
