package monitor

import (
	"context"
	"maps"
	"slices"

	"pglockorder/internal/pool"
)

// isCheaperByProcess reports whether calling pg_blocking_pids for so many processes is cheaper than reading so many rows of
// pg_locks. One call costs about as much as a hundred rows.
func isCheaperByProcess(locks, processes int) bool {
	const locksAProcess, fewLocks = 100, 1000
	return locks > fewLocks+locksAProcess*processes
}

// blockingSQL asks who blocks some processes, then who blocks those, and so on.
const blockingSQL = `WITH RECURSIVE blocked (pid, blockers) AS (
		SELECT pid, pg_blocking_pids(pid) FROM unnest($1::int[]) pid
		UNION
		SELECT pid, pg_blocking_pids(pid) FROM (SELECT DISTINCT unnest(blockers) FROM blocked) next (pid) WHERE pid <> ALL($1::int[]))
	SELECT json_object_agg(pid, blockers) FROM blocked`

// isWorthReading reports whether an unanswered statement may be in a cycle, or has been waiting for a lock for some time.
func (m *Monitor) isWorthReading(ctx context.Context, conn *pool.Conn, unanswered []*Watch) (bool, error) {
	var pids []uint32
	for _, w := range unanswered {
		pids = append(pids, w.pid)
	}
	blockers, err := pool.Query[map[uint32][]uint32](ctx, conn, blockingSQL, array(pids))
	if err != nil {
		return false, err
	}
	isLasting := func(w *Watch) bool { return len(blockers[w.pid]) > 0 && m.hasLasted(w) }
	return slices.ContainsFunc(unanswered, isLasting) || hasCycle(blockers), nil
}

func hasCycle(blockers map[uint32][]uint32) bool {
	onPath := map[uint32]bool{} // false once all of a process's blockers have been searched
	var leadsToCycle func(pid uint32) bool
	leadsToCycle = func(pid uint32) bool {
		if isOnPath, seen := onPath[pid]; seen {
			return isOnPath
		}
		onPath[pid] = true
		found := slices.ContainsFunc(blockers[pid], leadsToCycle)
		onPath[pid] = false
		return found
	}
	return slices.ContainsFunc(slices.Collect(maps.Keys(blockers)), leadsToCycle)
}
