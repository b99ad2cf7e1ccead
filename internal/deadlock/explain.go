package deadlock

import (
	"slices"
	"time"

	"pglockorder/internal/advice"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// A member is a party with the places of its two locks.
type member struct {
	event.Party
	held, wanted position
}

// A Witness is what is known of one process of a cycle: its dossier, or else what the server says of it.
type Witness struct {
	Dossier *Dossier
	Client  event.Client
	Query   event.Statement
}

// A Bulk is a statement of a cycle that locks its rows in no set order.
type Bulk struct {
	event.Client
	Lock event.Lock
}

// Explain rebuilds the cycle that PostgreSQL reported, from one witness per edge.
func Explain(edges []Edge, witnesses []Witness, at time.Time) (*event.Deadlock, []Bulk) {
	n := len(edges)
	dossier := func(i int) *Dossier { return witnesses[i%n].Dossier }
	// A party's own wait shows which of its transactions is the one in the cycle.
	waiting := make([]int, n)
	transaction := slices.Repeat([]int{anyTransaction}, n)
	for i, e := range edges {
		waiting[i] = -1
		if dossier(i) == nil {
			continue
		}
		if dossier(0) != nil {
			dossier(i).victimSent = dossier(0).sent()
		}
		if likely := dossier(i).waiting(); len(likely) > 0 {
			waiting[i] = likely[0]
		}
		if m := e.matches(dossier(i), dossier(i+1), anyTransaction)[0]; m.quality == sameThing {
			waiting[i] = m.waitingFrom
		}
		if waiting[i] >= 0 && dossier(i).Statements[waiting[i]].Transaction != session {
			transaction[i] = dossier(i).Statements[waiting[i]].Transaction
		}
	}

	candidates := make([][]match, n)
	for i, e := range edges {
		candidates[i] = e.matches(dossier(i), dossier(i+1), transaction[(i+1)%n])
	}
	members := make([]member, n)
	var bulks []Bulk
	for i, m := range agree(edges, dossier, candidates) {
		e, next := edges[i], (i+1)%n
		waiter := dossier(i)
		holder := dossier(next)
		want := Lock{Statement: waiting[i]}
		if m.quality != unexplained {
			want = waiter.Locks[m.want]
			want.Statement = m.waitingFrom
		} else if waiting[i] >= 0 {
			want = e.asks(waiter, waiting[i])
		}
		members[i].want(witnesses[i], want)
		if want.Claim != nil && want.Bulk && (e.kind == rowWait || e.kind == tupleWait) {
			bulks = append(bulks, Bulk{waiter.Client, waiter.show(Lock{Claim: want.Claim, Statement: want.Statement})})
		}
		if holder != nil {
			hidden := want.Claim == nil || waiter.Statements[want.Statement].Hidden
			members[next].hold(e, holder, m, e.suspects(holder, transaction[next], hidden))
		}
	}
	return conclude(event.Postgres, members, at), bulks
}

func (m *member) want(w Witness, l Lock) {
	if w.Dossier == nil {
		m.Client = w.Client
		m.Bypassed = true
		m.Wants.Statement = w.Query
		return
	}
	m.Client = w.Dossier.Client
	if l.Statement >= 0 {
		m.Wants = w.Dossier.show(l)
	}
	if l.Claim != nil {
		m.wanted = position{l.Place, l.Row}
	}
}

func (m *member) hold(e Edge, d *Dossier, found match, suspects []Lock) {
	if found.quality != unexplained {
		held := d.Locks[found.hold]
		suspects = slices.Insert(slices.DeleteFunc(suspects, func(l Lock) bool {
			return l.Statement == held.Statement || l.Claim != nil && l.Root != held.Root
		}), 0, held)
	}
	if len(suspects) == 0 {
		return
	}
	held := suspects[0]
	m.Holds = d.show(held)
	if held.Claim != nil {
		m.held = position{held.Place, held.Row}
	}
	m.Certain = found.quality == sameThing || held.Claim != nil && e.kind == tableWait && e.names(held)
	if !m.Certain {
		for _, l := range suspects[1:] {
			m.Suspects = append(m.Suspects, d.show(l))
		}
	}
}

// falls reports whether the member asked for something that the configured or the key order puts before what it held.
func (m *member) falls() bool {
	held, wanted := m.held, m.wanted
	if held.ID != wanted.ID {
		return wanted.Rank > 0 && wanted.Rank < held.Rank
	}
	return held.KeyID == wanted.KeyID && wanted.row != nil && wanted.row.Before(held.row)
}

// conclude marks who is out of order, and picks the fix for the party whose change is likeliest to end the cycle.
func conclude(source event.Source, members []member, at time.Time) *event.Deadlock {
	d := &event.Deadlock{At: at, Source: source, Victim: members[0].PID}
	blame, worst := &members[0], -1
	for i := range members {
		m := &members[i]
		m.OutOfOrder = m.falls()
		m.Suspects = slices.DeleteFunc(m.Suspects, func(l event.Lock) bool {
			return l.Key != nil && l.Number == m.Wants.Number && l.Subject() == m.Wants.Subject() // it is still waiting for that
		})
		migrates := m.Wants.Claim.Origin == lock.DDL || m.Holds.Claim.Origin == lock.DDL
		if rank := 4*score(migrates) + 2*score(m.OutOfOrder) + score(m.wanted.Turn < m.held.Turn); rank > worst {
			blame = m
			worst = rank
		}
		d.Cycle = append(d.Cycle, m.Party)
	}
	sameRow := blame.held.row != nil && blame.held.KeyID == blame.wanted.KeyID && slices.Equal(blame.held.row, blame.wanted.row)
	d.Fix = advice.ForCrossing(blame.Wants.Claim, blame.Holds.Claim, sameRow)
	return d
}

// Holds names the lock of holder that waiter is most likely waiting for, or nil. Waiter may be nil.
func Holds(waiter, holder *Dossier) *event.Lock {
	running := anyTransaction
	for _, s := range holder.Statements {
		if s.Ended == 0 && s.Transaction != session {
			running = s.Transaction
		}
	}
	m := Edge{}.matches(waiter, holder, running)[0]
	held := holder.Locks[m.hold:]
	if m.quality == unexplained {
		held = Edge{}.suspects(holder, running, false)
	}
	if len(held) == 0 {
		return nil
	}
	return new(holder.show(held[0]))
}
