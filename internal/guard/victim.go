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
	// givesUpAt is when the server would end this wait: by lock_timeout if timesOut is set, and otherwise by its deadlock
	// check.
	givesUpAt monitor.Microseconds
	timesOut  bool
}

// partyOf works out when the server would end a wait. A stranger's settings are not known, so it is assumed to have the
// server's deadlock_timeout and no lock_timeout.
func (c *Cluster) partyOf(poll *monitor.Poll, cycle monitor.Cycle, w *monitor.Wait) party {
	p := party{Wait: w, member: c.Member(w.PID)}
	if p.member != nil {
		p.standing = p.member.Standing()
	}
	p.deadlockTimeout = cmp.Or(p.standing.DeadlockTimeout, poll.DeadlockTimeout)
	p.givesUpAt = cycle.DeadlockCheck(w, p.deadlockTimeout)
	switch timeout := w.Start.Add(p.standing.LockTimeout); {
	case p.standing.BodySetsTimeout:
		p.givesUpAt = w.Start // a function's lock_timeout is not known, and is usually short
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

// chooseVictim returns the connection of this replica that is to be cancelled, and how long to wait before doing so. It
// returns nil if this replica is to cancel none.
//
// The victim is the one that PostgreSQL would choose, except that a migration is always chosen first. Every replica sorts
// the parties into the same line, using only the poll. This replica then reorders its own parties among their places in that
// line, since it knows their real timeouts. Each stranger ahead of the victim adds a delay (turnOf): if the stranger is
// another replica's client, that replica will have broken the cycle before the delay is over.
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
	shortestPassedOver := time.Duration(math.MaxInt64) // the least deadlock_timeout of the members that cannot be cancelled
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
			return nil, 0 // its lock_timeout will end the cycle, so nobody else need fail
		case !p.mayBeCancelled(poll):
			shortestPassedOver = min(shortestPassedOver, p.deadlockTimeout)
			continue
		case !yields && p.deadlockTimeout > shortestPassedOver:
			continue // its longer deadlock_timeout protects it
		case !yields && p.deadlockTimeout > poll.DeadlockTimeout && hasStrangers:
			turns += poll.DeadlockTimeout // if the cycle outlasts that, the strangers have a long deadlock_timeout too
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
		// A migration must be the victim even if its replica has spent its polling budget, and so polls at its slowest rate.
		migrationsSlack = 300 * time.Millisecond
		roundTrips      = 3
	)
	turn := monitor.GuardedPause + roundTrips*c.Monitor.RoundTrip()
	if w.BlocksTraffic() {
		return turn + migrationsSlack
	}
	return turn + slack
}

// untilServerHasActed returns how long to hold back a cancel so that two parties do not both fail. It is 0 unless the
// server's own timeout or deadlock check would fail another party while the cancel was on its way to the victim.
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
