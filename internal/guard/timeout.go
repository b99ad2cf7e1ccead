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

// serversTurn is added to the timeout so that the server's own lock_timeout fires first. A function's exception handler can
// catch that error, whereas WHEN OTHERS does not catch a cancel.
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

// overdueWaits returns, by PID, the members' waits that block traffic, have outlasted ddl.lock_timeout and are safe to
// cancel.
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

// whoseEndFrees returns the PIDs to cancel so that a queued query can run: all that hold a conflicting lock or are queued
// ahead of it. It returns nil if any of them may not be cancelled, or would keep its locks because of a savepoint, since
// cancelling the others would not free the query.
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
