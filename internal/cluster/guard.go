package cluster

import (
	"context"

	"pglockorder/internal/monitor"
	"pglockorder/internal/own"
	"pglockorder/internal/session"
)

// breakCycle ends the wait of the cycle's victim, if that is ours and its turn has come.
func (c *Cluster) breakCycle(ctx context.Context, conn *own.Conn, look *monitor.Look, cycle monitor.Cycle) error {
	victim, delay := c.chooseVictim(look, cycle)
	if victim == nil {
		return nil
	}
	if delay > 0 {
		c.Monitor.LookWithin(delay)
		return nil
	}
	cycle = cycle.From(victim.Wait)
	why := &session.Interruption{Look: look}
	// A migration that would have timed out gets the error of a timeout, which ddl.retry_for tries again after.
	if !victim.BlocksTraffic() || !victim.timesOut || victim.standing.BodySetsTimeout {
		var err error
		why.Cycle, err = c.witness(ctx, conn, look, cycle)
		if err != nil {
			return err
		}
	}
	return c.cancel(ctx, conn, victim.member, cycle, why)
}
