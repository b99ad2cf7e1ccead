package cluster

import (
	"context"
	"errors"
	"slices"
	"time"

	"pglockorder/internal/monitor"
	"pglockorder/internal/own"
	"pglockorder/internal/session"
)

// How long a cycle must have stood for each victim that comes before ours. One that is another replica's will have gone by then.
const (
	turn = 100 * time.Millisecond
	// A migration has usually been waiting for some time, so its replica looks less often.
	migrationsTurn = 350 * time.Millisecond
)

// breakCycle ends the wait of the cycle's victim, if that is ours and its turn has come.
func (c *Cluster) breakCycle(ctx context.Context, conn *own.Conn, look *monitor.Look, cycle monitor.Cycle) error {
	victim, standing := c.chooseVictim(look, cycle)
	if victim == nil {
		return nil
	}
	cycle = cycle.From(victim)
	why := &session.Interruption{Look: look}
	if !yieldsByTimeout(look, victim, standing) {
		var err error
		why.Cycle, err = c.witness(ctx, conn, look, cycle)
		if err != nil {
			return err
		}
	}
	return c.cancel(ctx, conn, cycle, why)
}

// yieldsByTimeout reports whether a wait is a migration's that would time out before the server looked for a deadlock.
func yieldsByTimeout(look *monitor.Look, w *monitor.Wait, standing session.Standing) bool {
	return w.BlocksTraffic() && timesOutFirst(look, standing)
}

func timesOutFirst(look *monitor.Look, standing session.Standing) bool {
	return standing.LockTimeout > 0 && standing.LockTimeout < look.DeadlockTimeout
}

// candidates lists a cycle's victims. If one of ours would end the cycle by its own lock timeout,
// our others are left out, since without the proxy they would not fail.
func (c *Cluster) candidates(look *monitor.Look, cycle monitor.Cycle) []*monitor.Wait {
	victims := cycle.Victims()
	givesUp := map[*monitor.Wait]bool{}
	for _, w := range victims {
		if m := c.Member(w.PID); m != nil {
			if standing := m.Standing(); standing.BodySetsTimeout || timesOutFirst(look, standing) {
				givesUp[w] = true
			}
		}
	}
	return slices.DeleteFunc(victims, func(w *monitor.Wait) bool {
		return len(givesUp) > 0 && !givesUp[w] && !w.BlocksTraffic() && c.Member(w.PID) != nil
	})
}

// chooseVictim returns nil if the cycle is not ours to break, or not yet.
func (c *Cluster) chooseVictim(look *monitor.Look, cycle monitor.Cycle) (victim *monitor.Wait, standing session.Standing) {
	// Every replica counts the same turns, but they matter only if someone else's connection has had one.
	stood := look.Now.Since(cycle.Closed())
	var turns time.Duration
	othersFirst := false
	for _, w := range c.candidates(look, cycle) {
		if othersFirst && stood < turns {
			return nil, standing
		}
		turns += turnOf(w)
		m := c.Member(w.PID)
		if m == nil {
			othersFirst = true
			continue
		}
		candidate := m.Standing()
		safe := candidate.Guarded && !candidate.MayCatch
		switch {
		case !safe && yieldsByTimeout(look, w, candidate):
			return nil, standing // the application need not fail
		case !safe:
		case !candidate.Pipelined || c.maySignal(m) || w.BlocksTraffic():
			return w, candidate
		case victim == nil:
			// A cancel request that came late could hit what follows, so this one is the last resort.
			victim = w
			standing = candidate
		}
	}
	if othersFirst && stood < turns {
		return nil, standing
	}
	return victim, standing
}

func turnOf(w *monitor.Wait) time.Duration {
	if w.BlocksTraffic() {
		return migrationsTurn
	}
	return turn
}

func (c *Cluster) maySignal(m *Member) bool { return time.Now().After(c.deniedTill[m.Client.Role]) }

// cancel ends the first of some waits, unless any of them has ended by itself.
func (c *Cluster) cancel(ctx context.Context, conn *own.Conn, waits []*monitor.Wait, why *session.Interruption) (err error) {
	const rememberDenial = 10 * time.Minute
	m := c.Member(waits[0].PID)
	if m == nil {
		return nil
	}
	cancelled := false
	m.BeginInterruption(why)
	defer func() {
		m.EndInterruption(cancelled)
		if cancelled {
			c.cancelled[waits[0].PID] = waits[0].Start
		}
	}()
	if c.maySignal(m) {
		cancelled, err = monitor.CancelFirst(ctx, conn, waits)
		if errors.Is(err, monitor.ErrMayNotCancel) {
			// The next look chooses again, with that in mind.
			c.deniedTill[m.Client.Role] = time.Now().Add(rememberDenial)
			return nil
		}
		cancelled = cancelled || err != nil // it may have been, before the connection broke
		return err
	}
	cancelled, err = monitor.Stand(ctx, conn, waits)
	if cancelled {
		m.SendCancel(ctx)
	}
	return err
}
