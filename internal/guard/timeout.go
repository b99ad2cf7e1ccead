package guard

import (
	"context"
	"errors"
	"slices"
	"time"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/pool"
	"pglockorder/internal/waits/monitor"
)

// serversTurn lets the server's own lock_timeout come first, since a function can catch that.
const serversTurn = 50 * time.Millisecond

// A blockingWait is a member's wait for a lock that blocks traffic, to which ddl.lock_timeout applies.
type blockingWait struct {
	*monitor.Wait
	member   *Member
	standing session.Standing
}

// endQueues cancels statements that have kept traffic queued for ddl.lock_timeout, where the server's own lock_timeout has
// not ended them: DDL in a function, statements that are exempt, or a block that lifts the timeout.
func (c *Cluster) endQueues(ctx context.Context, conn *pool.Conn, poll *monitor.Poll) error {
	overdue, err := c.overdueWaits(ctx, conn, poll)
	if len(overdue) == 0 || err != nil {
		return err
	}
	doomed := map[uint32]bool{}
	for pid, w := range overdue {
		doomed[pid] = w.standing.DDL.Lifted // an explicit timeout holds whether or not anyone is queued
	}
	for _, query := range poll.QueuedTraffic() {
		for _, pid := range whoseEndFrees(query, poll, overdue) {
			doomed[pid] = true
		}
	}
	for pid, w := range overdue {
		if doomed[pid] {
			err = errors.Join(err, c.cancel(ctx, conn, w.member, monitor.Cycle{w.Wait}, &session.Interruption{Poll: poll}))
		}
	}
	return err
}

// overdueWaits lists, by process, those that have lasted for their timeout and are safe to cancel.
func (c *Cluster) overdueWaits(ctx context.Context, conn *pool.Conn, poll *monitor.Poll) (map[uint32]blockingWait, error) {
	overdue := map[uint32]blockingWait{}
	for pid, w := range poll.Waits {
		m := c.Member(pid)
		if m == nil || !w.BlocksTraffic() || c.isEnding(w) {
			continue
		}
		standing := m.Standing()
		if standing.DDL.Timeout == 0 || poll.Waited(w) < standing.DDL.Timeout+serversTurn || !standing.IsSafeToCancel(poll) {
			continue
		}
		if standing.DDL.IsDefault {
			exempt, err := monitor.RoleSetsLockTimeout(ctx, conn, m.Client)
			if err != nil {
				return nil, err
			}
			if exempt {
				continue
			}
		}
		overdue[pid] = blockingWait{w, m, standing}
	}
	return overdue, nil
}

// whoseEndFrees returns all who are in a query's way, if all of them may be cancelled for it. Otherwise cancelling any would free nobody.
func whoseEndFrees(query monitor.QueuedQuery, poll *monitor.Poll, overdue map[uint32]blockingWait) []uint32 {
	inTheWay := slices.Clone(query.Queue)
	for _, holder := range query.Holders {
		if overdue[holder.PID].standing.InSavepoint {
			return nil
		}
		inTheWay = append(inTheWay, holder.PID)
	}
	for _, pid := range inTheWay {
		w, isOverdue := overdue[pid]
		// The default timeout counts from when the query began to wait, since until then no harm was done.
		if !isOverdue || w.standing.DDL.IsDefault && poll.Waited(query.Wait) < w.standing.DDL.Timeout {
			return nil
		}
	}
	return inTheWay
}
