package explain

import (
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/policy/lock"
)

// A member is a party of the cycle, with the positions in the lock order of the lock it holds and the lock it wants.
type member struct {
	event.Party
	held, wanted         position
	isBulk               bool      // its waiting statement locks rows in the planner's order
	snapshot             *Snapshot // nil if it did not come through a proxy
	heldLock, wantedLock SnapshotLock
	lacksDefinitions     bool // as its Snapshot says
}

// A Witness is what is known of one process of a cycle. That is its Snapshot if it came through a proxy, and otherwise the
// Client and Query that pg_stat_activity shows.
type Witness struct {
	Snapshot *Snapshot
	Client   event.Client
	Query    event.ShownStatement
}

// A Bulk is a statement of a cycle that locks its rows in no set order.
type Bulk struct {
	event.Client
	Lock event.ShownLock
	event.Remedy
}

// noStatement is the statement index of a party that has no snapshot, or whose snapshot has no statement that can have
// waited.
const noStatement = -1

// Explain finds, for each party, the lock that it holds and the lock that it waits for. It also returns the waiting
// statements that lock several rows in no set order. Call Resolve on each edge first.
func (c *ObservedCycle) Explain(order TableOrder, at time.Time) (*event.Deadlock, []Bulk) {
	edges, witnesses := c.Edges, c.Witnesses
	n := len(edges)
	snapshot := func(i int) *Snapshot { return witnesses[i%n].Snapshot }
	// A snapshot can hold several transactions. The one in the cycle is the one with the statement that waited, so find that
	// first.
	waiting := make([]int, n)
	transaction := slices.Repeat([]int{anyTransaction}, n)
	for i, e := range edges {
		waiting[i] = noStatement
		if snapshot(i) == nil {
			continue
		}
		if snapshot(0) != nil {
			snapshot(i).cycle = snapshot(0).cycleSpan()
		}
		if likely := snapshot(i).waiting(); len(likely) > 0 {
			waiting[i] = likely[0]
		}
		if m := e.matches(snapshot(i), snapshot(i+1), anyTransaction)[0]; m.quality == sameThing {
			waiting[i] = m.waitingFrom
		}
		if waiting[i] >= 0 && snapshot(i).Statements[waiting[i]].Transaction != session {
			transaction[i] = snapshot(i).Statements[waiting[i]].Transaction
		}
	}

	candidates := make([][]match, n)
	for i, e := range edges {
		candidates[i] = e.matches(snapshot(i), snapshot(i+1), transaction[(i+1)%n])
	}
	readings := make([]*reading, n)
	for i, m := range agree(edges, snapshot, candidates) {
		readings[i] = edges[i].newReading(snapshot(i), snapshot(i+1), transaction[(i+1)%n], candidates[i])
		readings[i].settle(m)
	}
	narrow(readings)

	members := make([]member, n)
	var bulks []Bulk
	for i, r := range readings {
		want, guess := r.wanted(waiting[i])
		members[i].want(witnesses[i], want, guess)
		if want.SnapshotClaim != nil && want.Bulk && (r.kind == rowWait || r.kind == tupleWait) {
			shown := r.waiter.show(want.withoutRow())
			alone := fix.NewParty(fix.StepOf(shown), fix.StepOf(shown), fix.Unsorted)
			bulks = append(bulks, Bulk{r.waiter.Client, shown, fix.First([]fix.Contender{alone}, order)})
		}
		members[(i+1)%n].hold(r.holding(want), r.holder)
	}
	return conclude(c.Source, members, order, at), bulks
}

func (m *member) want(w Witness, l SnapshotLock, guess bool) {
	m.Wants = w.Snapshot.show(l)
	m.WantsGuess = guess
	m.snapshot = w.Snapshot
	m.wantedLock = l
	if l.SnapshotClaim != nil {
		m.wanted = position{l.Place, l.Row}
		m.isBulk = l.Bulk
	}
	if w.Snapshot != nil {
		m.Client = w.Snapshot.Client
		m.lacksDefinitions = w.Snapshot.LacksDefinitions
		return
	}
	m.Client = w.Client
	m.Bypassed = true
	m.Wants.ShownStatement = w.Query
}

func (m *member) hold(h holding, d *Snapshot) {
	held := h.suspects[0]
	m.Holds = d.show(held)
	m.heldLock = held
	if held.SnapshotClaim != nil {
		m.held = position{held.Place, held.Row}
	}
	m.Certain = h.certain
	if !h.certain {
		for _, l := range h.suspects[1:] {
			m.Suspects = append(m.Suspects, d.show(l))
		}
	}
}

// falls reports whether the member locked out of order: it asked for a table that the configured order lists before the one
// it held, or for a row of the same table with a lower key.
func (m *member) falls() bool {
	held, wanted := m.held, m.wanted
	if held.ID != wanted.ID {
		return wanted.Rank > 0 && wanted.Rank < held.Rank
	}
	return held.KeyID == wanted.KeyID && wanted.row != nil && wanted.row.Before(held.row)
}

// conclude marks who is out of order, and works out the fix.
func conclude(source event.Detector, members []member, order TableOrder, at time.Time) *event.Deadlock {
	blamed, worst := 0, []bool(nil)
	for i := range members {
		m := &members[i]
		m.OutOfOrder = m.falls()
		m.Certain = m.Certain && !m.WantsGuess
		m.Suspects = slices.DeleteFunc(m.Suspects, func(l event.ShownLock) bool {
			return l.Key != nil && l.Number == m.Wants.Number && l.Subject() == m.Wants.Subject() // it is still waiting for that lock
		})
		migrates := m.Wants.Claim.Origin == lock.DDL || m.Holds.Claim.Origin == lock.DDL
		faults := []bool{migrates, m.OutOfOrder, m.isBulk && m.held.ID == m.wanted.ID, m.goesBack(order)}
		if slices.CompareFunc(faults, worst, compareBool) > 0 {
			blamed = i
			worst = faults
		}
	}
	d := &event.Deadlock{ID: event.NewID(), At: at, Source: source, Victim: members[0].PID}
	d.Remedy = remedyFor(slices.Concat(members[blamed:], members[:blamed]), order)
	members[changedBy(d.Remedy, members, blamed)].Change = true
	for _, m := range members {
		d.Cycle = append(d.Cycle, m.Party)
		for _, step := range m.asParty().Steps {
			d.Sent = append(d.Sent, step.Statement)
		}
	}
	return d
}

// goesBack reports whether the member asked for a table that the audit's order puts before the one that it held.
func (m *member) goesBack(order TableOrder) bool {
	held, wanted := m.held, m.wanted
	return held.ID != wanted.ID && m.Wants.Table != "" && m.Holds.Table != "" &&
		order.ComesFirst(m.Wants.Claim, m.Holds.Claim, slices.Contains(held.Owners, wanted.ID), slices.Contains(wanted.Owners, held.ID))
}
