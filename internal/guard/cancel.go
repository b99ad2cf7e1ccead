package guard

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
	"pglockorder/internal/waits/monitor"
)

const (
	// rememberDenial is how long the proxy uses the protocol's CancelRequest for a role's backends, after the server has
	// refused to let it call pg_cancel_backend on one of them.
	rememberDenial = 10 * time.Minute
	// cancelRequestFor bounds the time to send one CancelRequest.
	cancelRequestFor = 10 * time.Second
	// maxClaims bounds the advisory locks held for claims on cycles; see monitor.CycleClaim. keepClaims is how long they are
	// kept after the latest claim.
	maxClaims  = 50
	keepClaims = 200 * time.Millisecond
)

// cancels is what a cluster remembers of the statements that it has cancelled. Only the monitor's goroutine uses it.
type cancels struct {
	ending     map[uint32]monitor.Microseconds // by PID: the start of a wait that was cancelled and has not yet ended
	deniedTill map[string]time.Time            // by role: until when pg_cancel_backend is not tried
	claims     int                             // how many advisory locks are held for claims
	claimedAt  time.Time
	requests   sync.WaitGroup // cancel requests on their way
}

func (c *Cluster) isEnding(w *monitor.Wait) bool {
	start, cancelled := c.cancels.ending[w.PID]
	return cancelled && start == w.Start
}

func (c *Cluster) maySignal(m *Member) bool {
	return time.Now().After(c.cancels.deniedTill[m.Client.Role])
}

// cancel cancels the statement of m, whose wait is waits[0]. It does nothing if any of the waits has ended by itself, if
// another replica has claimed them, or if the member is no longer safe to cancel.
func (c *Cluster) cancel(ctx context.Context, conn *pool.Conn, m *Member, waits monitor.Cycle, why *session.Interruption) (err error) {
	if !m.BeginInterruption(why) {
		return nil
	}
	cancelled, byRequest := false, false
	defer func() {
		if cancelled {
			c.cancels.ending[waits[0].PID] = waits[0].Start
		}
		if cancelled && byRequest {
			c.cancels.requests.Go(func() { c.sendCancelRequest(m) }) // it takes several round trips, and must not delay polls
		} else {
			m.EndInterruption(cancelled)
		}
	}()
	claim := c.newClaim(waits)
	if c.maySignal(m) {
		cancelled, err = claim.Cancel(ctx, conn)
		if !errors.Is(err, monitor.ErrMayNotCancel) {
			cancelled = cancelled || err != nil // the cancel may have run before the connection broke
			return err
		}
		c.cancels.deniedTill[m.Client.Role] = time.Now().Add(rememberDenial)
		claim.ReleasesEarlier = false
	}
	byRequest = true
	cancelled, err = claim.Confirm(ctx, conn)
	return err
}

func (c *Cluster) sendCancelRequest(m *Member) {
	defer m.EndInterruption(true)
	ctx, stop := context.WithTimeout(context.Background(), cancelRequestFor)
	defer stop()
	c.Container.Contain(panics.Monitor, func() { m.SendCancel(ctx) })
}

// newClaim returns a claim on waits. It also releases the earlier claims, if none of their victims is still waiting or there
// are maxClaims of them.
func (c *Cluster) newClaim(waits monitor.Cycle) monitor.CycleClaim {
	claim := monitor.CycleClaim{Waits: waits, ReleasesEarlier: len(c.cancels.ending) == 0 || c.cancels.claims >= maxClaims}
	if claim.ReleasesEarlier {
		c.cancels.claims = 0
	}
	c.cancels.claims++
	c.cancels.claimedAt = time.Now()
	return claim
}

// forgetEnded drops the cancelled waits that a poll no longer shows.
func (c *Cluster) forgetEnded(poll *monitor.Poll) {
	maps.DeleteFunc(c.cancels.ending, func(pid uint32, start monitor.Microseconds) bool {
		return poll.Waits[pid] == nil || poll.Waits[pid].Start != start
	})
}

// releaseClaims releases the advisory locks of the remaining claims, once their victims have stopped waiting and keepClaims
// has passed.
func (c *Cluster) releaseClaims(ctx context.Context, conn *pool.Conn) error {
	if c.cancels.claims == 0 {
		return nil
	}
	if len(c.cancels.ending) > 0 || time.Since(c.cancels.claimedAt) < keepClaims {
		c.Monitor.PollWithin(keepClaims)
		return nil
	}
	c.cancels.claims = 0
	return monitor.ReleaseClaims(ctx, conn)
}
