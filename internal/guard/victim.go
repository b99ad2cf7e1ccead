package guard

import (
	"cmp"
	"math"
	"slices"
	"time"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/waits/monitor"
)

// A party is a wait of a cycle, with what this replica knows of its session.
type party struct {
	*monitor.Wait
	member   *Member // nil for a stranger: another replica's client, or one that bypasses the proxy
	standing session.Standing

	deadlockTimeout time.Duration
	// givesUpAt is when the server would end this wait, by its lock_timeout if timesOut is set, and else as a deadlock.
	givesUpAt monitor.Microseconds
	timesOut  bool
}

// partyOf takes a stranger to have the server's usual timeouts.
func (c *Cluster) partyOf(poll *monitor.Poll, cycle monitor.Cycle, w *monitor.Wait) party {
	p := party{Wait: w, member: c.Member(w.PID)}
	if p.member != nil {
		p.standing = p.member.Standing()
	}
	p.deadlockTimeout = cmp.Or(p.standing.DeadlockTimeout, poll.DeadlockTimeout)
	p.givesUpAt = cycle.DeadlockCheck(w, p.deadlockTimeout)
	switch timeout := w.Start.Add(p.standing.LockTimeout); {
	case p.standing.BodySetsTimeout:
		p.givesUpAt = w.Start // its length is not known, and such a timeout is usually short
		p.timesOut = true
	case p.standing.LockTimeout > 0 && timeout < p.givesUpAt:
		p.givesUpAt = timeout
		p.timesOut = true
	}
	return p
}

func (p party) mayBeCancelled(poll *monitor.Poll) bool {
	return p.standing.Guarded && !p.standing.MayCatch && p.standing.IsSafeToCancel(poll)
}

// chooseVictim returns the party of ours that is to fail, and how long to wait before cancelling it. It returns nil if none is.
//
// The victim is the one that PostgreSQL would choose, except that a migration always yields. Every replica puts the parties in
// the same line, by what the poll shows. Ours then swap places among themselves, by their true timeouts. A stranger who is
// ahead in the line gets a turn: if it is another replica's client, that replica will have broken the cycle by the end of it.
func (c *Cluster) chooseVictim(poll *monitor.Poll, cycle monitor.Cycle) (victim *party, delay time.Duration) {
	var line, ours []party
	for _, w := range cycle.Victims(poll.DeadlockTimeout) {
		line = append(line, c.partyOf(poll, cycle, w))
		if p := line[len(line)-1]; p.member != nil {
			ours = append(ours, p)
		}
	}
	slices.SortStableFunc(ours, func(a, b party) int {
		return cmp.Or(monitor.MigrationsFirst(a.Wait, b.Wait), cmp.Compare(a.givesUpAt, b.givesUpAt))
	})
	hasStrangers := len(ours) < len(line)

	var turns time.Duration
	shortestPassedOver := time.Duration(math.MaxInt64) // of the deadlock timeouts of ours that cannot be cancelled
	for _, place := range line {
		if place.member == nil {
			turns += c.turnOf(place.Wait)
			continue
		}
		p := ours[0]
		ours = ours[1:]
		yields := p.timesOut || p.BlocksTraffic()
		switch {
		case !p.mayBeCancelled(poll) && p.timesOut:
			return nil, 0 // it ends the cycle by itself, and nobody else need fail
		case !p.mayBeCancelled(poll):
			shortestPassedOver = min(shortestPassedOver, p.deadlockTimeout)
			continue
		case !yields && p.deadlockTimeout > shortestPassedOver:
			continue // its longer deadlock_timeout protects it
		case !yields && p.deadlockTimeout > poll.DeadlockTimeout && hasStrangers:
			turns += poll.DeadlockTimeout // if the cycle outlasts that, the strangers are protected too
		}
		stood := poll.Now.Since(cycle.Closed())
		return &p, max(turns-stood, c.untilServerHasActed(poll, line, p))
	}
	return nil, 0
}

// turnOf is how long another replica may take to see a cycle and cancel its client.
func (c *Cluster) turnOf(w *monitor.Wait) time.Duration {
	const (
		slack = 20 * time.Millisecond
		// A migration must yield even if its replica's budget is spent, so that it looks as seldom as it ever does.
		migrationsSlack = 300 * time.Millisecond
		roundTrips      = 3
	)
	turn := monitor.GuardedPause + roundTrips*c.Monitor.RoundTrip()
	if w.BlocksTraffic() {
		return turn + migrationsSlack
	}
	return turn + slack
}

// untilServerHasActed returns 0, unless the server is about to fail another party while a cancel would be on its way to the victim.
func (c *Cluster) untilServerHasActed(poll *monitor.Poll, line []party, victim party) (delay time.Duration) {
	const slack = 5 * time.Millisecond
	roundTrips := time.Duration(2)
	if !c.maySignal(victim.member) {
		roundTrips = 7 // a cancel request needs a connection of its own, and perhaps TLS
	}
	for _, p := range line {
		left := p.givesUpAt.Since(poll.Now)
		if p.givesUpAt < victim.givesUpAt && left < roundTrips*c.Monitor.RoundTrip()+slack {
			delay = max(delay, left+slack)
		}
	}
	return delay
}
