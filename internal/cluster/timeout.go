package cluster

import (
	"context"
	"time"

	"pglockorder/internal/monitor"
	"pglockorder/internal/own"
	"pglockorder/internal/session"
)

// endQueues cancels the statements that have waited past ddl.lock_timeout for a lock that blocks traffic, where the
// server's own lock_timeout has not ended them: DDL in a function, DDL that is exempt, or a block that lifts the timeout.
func (c *Cluster) endQueues(ctx context.Context, conn *own.Conn, look *monitor.Look) error {
	// The server's own timeout has the first turn, since a function can catch that.
	const serversTurn = 50 * time.Millisecond
	for _, w := range look.Waits {
		m := c.Member(w.PID)
		if m == nil || !w.BlocksTraffic() || c.isEnding(w) {
			continue
		}
		standing := m.Standing()
		if standing.DDLTimeout == 0 || look.Waited(w) < standing.DDLTimeout+serversTurn {
			continue
		}
		if !standing.Unbounded && !look.HasTrafficBehind(w) {
			continue
		}
		if err := c.cancel(ctx, conn, []*monitor.Wait{w}, &session.Interruption{Look: look}); err != nil {
			return err
		}
	}
	return nil
}
