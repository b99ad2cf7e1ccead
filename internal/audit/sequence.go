package audit

import (
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// maxGates bounds the gates kept with one edge.
const maxGates = 4

// A sequence is one way in which transactions take their locks, with how often it was seen.
type sequence struct {
	database, application string
	steps                 []step
	texts                 []string
	migration             bool
	count                 int64
	first, last           time.Duration
}

func wallTime(at time.Duration) time.Time {
	return time.Now().Add(at - event.Now()).UTC().Truncate(time.Second)
}

// addTo turns the sequence into edges.
func (q *sequence) addTo(state *State) {
	tally := Tally{Count: q.count, First: wallTime(q.first), Last: wallTime(q.last), Applications: []string{q.application}}
	ends, texts := make([]End, len(q.steps)), make([]TextID, len(q.steps))
	for i := range q.steps {
		s := &q.steps[i]
		ends[i] = End{Table: state.addTable(s.table), Mode: s.mode, Origin: s.origin}
		if s.table.IsAdvisory() {
			ends[i].Row = s.row
		}
		texts[i] = state.addText(q.texts[i])
	}
	for j := range q.steps {
		wants := &q.steps[j]
		gates := q.gates(wants, ends)
		for i := range q.steps {
			base := Edge{
				EdgeKey: EdgeKey{Database: q.database, Held: ends[i], Wants: ends[j], Migration: q.migration, Already: q.already(wants, i)},
				Tally:   tally, Uses: []Use{{texts[i], texts[j], q.count}},
			}
			for _, way := range q.ways(i, wants) {
				e := base
				e.Way, e.Gates = way, q.guarding(gates, i, j)
				state.addEdge(&e)
			}
		}
	}
}

// ways lists the kinds of edge from step i to a step.
func (q *sequence) ways(i int, wants *step) (ways []Way) {
	held := &q.steps[i]
	if held.table.ID != wants.table.ID {
		if wants.after.has(i) {
			ways = append(ways, Way{})
		}
		return ways
	}
	onTable := wants.after.has(i) && wants.tableMode.Conflicts(held.tableMode) && !held.tableMode.IsExclusive()
	if wants.upgrades.has(i) || onTable {
		ways = append(ways, Way{Direction: Upgrade})
	}
	for column := range keyColumns {
		if wants.above[column].has(i) {
			ways = append(ways, Way{Rising, keyName(wants.key), column})
		}
		if wants.below[column].has(i) {
			ways = append(ways, Way{Falling, keyName(wants.key), column})
		}
	}
	return ways
}

// already is the strongest lock that was held on the wanted table itself, apart from step i's.
func (q *sequence) already(wants *step, i int) (mode lock.Mode) {
	for g := range q.steps {
		if s := &q.steps[g]; g != i && wants.always.has(g) && wants.after.has(g) && s.table.ID == wants.table.ID {
			mode = max(mode, s.tableMode)
		}
	}
	return mode
}

type gateStep struct {
	Gate
	index int
}

// gates lists the exclusive locks that were held whenever a step could wait.
func (q *sequence) gates(wants *step, ends []End) (gates []gateStep) {
	for g := range q.steps {
		s := &q.steps[g]
		if !wants.always.has(g) || !wants.after.has(g) || !s.mode.IsExclusive() || s.origin == lock.Cascade {
			continue
		}
		gate := Gate{Table: ends[g].Table, Row: s.row, Whole: s.mode.OnTable(), Deliberate: s.origin == lock.Select || s.origin == lock.Advisory}
		if gates = append(gates, gateStep{gate, g}); len(gates) > maxGates {
			break
		}
	}
	return gates
}

// guarding picks the gates of the edge from step i to step j.
func (q *sequence) guarding(gates []gateStep, i, j int) (picked []Gate) {
	for _, g := range gates {
		if g.index == j || g.index == i && !g.Whole || len(picked) == maxGates {
			continue
		}
		id := q.steps[g.index].table.ID
		inside := id == q.steps[i].table.ID || id == q.steps[j].table.ID
		g.Owner = !inside && slices.Contains(q.steps[i].table.Owners, id) && slices.Contains(q.steps[j].table.Owners, id)
		g.Deliberate = g.Deliberate && !inside
		picked = append(picked, g.Gate)
	}
	return picked
}
