package guard

import (
	"context"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/pool"
	"pglockorder/internal/waits/monitor"
)

// breakCycle ends the wait of the cycle's victim, if that is ours and its turn has come.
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
	// A migration that would have timed out gets the error of a timeout, which ddl.retry_for tries again after.
	if !victim.BlocksTraffic() || !victim.timesOut || victim.standing.BodySetsTimeout {
		var err error
		why.Cycle, err = c.witness(ctx, conn, poll, cycle)
		if err != nil {
			return err
		}
	}
	return c.cancel(ctx, conn, victim.member, cycle, why)
}
