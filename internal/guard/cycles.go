package guard

import (
	"context"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/pool"
	"pglockorder/internal/waits/monitor"
)

// breakCycle cancels the statement of the cycle's victim, if that is a connection of this replica. If chooseVictim says to
// wait, it schedules another poll instead.
func (c *Cluster) breakCycle(ctx context.Context, conn *pool.Conn, poll *monitor.Poll, cycle monitor.Cycle) error {
	victim, delay := c.chooseVictim(poll, cycle)
	if victim == nil {
		return nil
	}
	if delay > 0 {
		c.Monitor.PollWithin(delay)
		return nil
	}
	cycle = cycle.From(victim.Wait)
	why := &session.Interruption{Poll: poll}
	// Without why.Cycle, the victim gets a lock timeout error instead of a deadlock error. That is right for a migration
	// whose lock_timeout would have ended the wait anyway, and lets ddl.retry_for retry it.
	if !victim.BlocksTraffic() || !victim.timesOut || victim.standing.BodySetsTimeout {
		var err error
		why.Cycle, err = c.witness(ctx, conn, poll, cycle)
		if err != nil {
			return err
		}
	}
	return c.cancel(ctx, conn, victim.member, cycle, why)
}
