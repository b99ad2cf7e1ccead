package record

import (
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// A sequence is one way in which transactions take their locks, with how often it was seen.
type sequence struct {
	database, application string
	steps                 []step
	texts                 []stepTexts
	migration             bool
	count                 int64
	first, last           time.Duration
}

type stepTexts struct{ first, rose, fell string }

func wallTime(at time.Duration) time.Time {
	return time.Now().Add(at - event.Now()).UTC().Truncate(time.Second)
}

// addTo turns the sequence into edges.
func (q *sequence) addTo(state *store.State) {
	state.MakeRoomForTexts()
	tally := store.Tally{Count: q.count, First: wallTime(q.first), Last: wallTime(q.last), Applications: []string{q.application}}
	ends := make([]store.End, len(q.steps))
	texts := make([]store.TextID, len(q.steps))
	for i := range q.steps {
		s := &q.steps[i]
		ends[i] = store.End{Table: state.AddTable(s.table), Mode: s.mode, Origin: s.origin}
		if s.table.IsAdvisory() {
			ends[i].Row = s.row
		}
		texts[i] = state.AddText(q.texts[i].first)
	}
	for j := range q.steps {
		wants := &q.steps[j]
		gates := q.gates(wants, ends)
		for i := range q.steps {
			ways := q.ways(i, wants)
			if len(ways) == 0 {
				continue
			}
			base := store.Edge{
				EdgeKey: store.EdgeKey{Database: q.database, Held: ends[i], Wants: ends[j], Migration: q.migration, Already: q.already(wants, i)},
				Tally:   tally,
			}
			if held := &q.steps[i]; held.origin == lock.Upsert && wants.origin == lock.ForeignKey && held.fingerprint == wants.fingerprint {
				base.Held.Origin = lock.Insert // an upsert checks its parent only if the row is new
			}
			for _, way := range ways {
				e := base
				use := store.Use{Held: texts[i], Wants: texts[j], Fingerprint: event.Fingerprint(wants.fingerprint), Count: q.count}
				switch way.Direction {
				case store.Rising:
					use.Wants = state.AddText(q.texts[j].rose)
				case store.Falling:
					use.Wants = state.AddText(q.texts[j].fell)
				}
				e.Way = way
				e.Gates = q.guarding(gates, i, j)
				e.Uses = []store.Use{use}
				state.AddEdge(&e)
			}
		}
	}
}

// ways lists the kinds of edge from step i to a step.
func (q *sequence) ways(i int, wants *step) (ways []store.Way) {
	held := &q.steps[i]
	if held.table.ID != wants.table.ID {
		if wants.after.has(i) && (held.fingerprint != wants.fingerprint || !wants.discards()) {
			ways = append(ways, store.Way{})
		}
		return ways
	}
	onTable := wants.after.has(i) && wants.tableMode.Conflicts(held.tableMode) && !held.tableMode.IsExclusive()
	if wants.upgrades.has(i) || onTable {
		ways = append(ways, store.Way{Direction: store.Upgrade})
	}
	if wants.strengthens.has(i) {
		ways = append(ways, store.Way{Direction: store.Stronger})
	}
	if wants.after.has(i) && held.row != store.Varied && wants.row != store.Varied && held.row != wants.row && wants.table.IsAdvisory() && (held.computed() || wants.computed()) {
		ways = append(ways, store.Way{Direction: store.Across})
	}
	for column := range store.KeyColumns {
		if wants.above[column].has(i) {
			ways = append(ways, store.Way{Direction: store.Rising, Key: store.KeyName(wants.key), Column: column})
		}
		if wants.below[column].has(i) {
			ways = append(ways, store.Way{Direction: store.Falling, Key: store.KeyName(wants.key), Column: column})
		}
	}
	return ways
}

func (s *step) computed() bool { return s.key != nil && s.key.Order == lock.Computed }

// discards reports whether the statement throws tables' rows away. Naming several at once is how suites and
// loaders start afresh, not something that runs beside traffic.
func (s *step) discards() bool {
	if s.origin != lock.DDL {
		return false
	}
	shape := strings.ToLower(s.shape[:min(len(s.shape), len("drop table"))])
	return strings.HasPrefix(shape, "truncate") || shape == "drop table"
}

// already is the strongest lock that was held on the wanted table itself, apart from step i's; or else on the wanted row.
func (q *sequence) already(wants *step, i int) (mode lock.Mode) {
	for g := range q.steps {
		if s := &q.steps[g]; g != i && wants.always.has(g) && wants.after.has(g) && s.table.ID == wants.table.ID {
			mode = max(mode, s.tableMode)
		}
	}
	if wants.mode == lock.ForUpdate && !wants.firstHand && mode <= lock.RowExclusive {
		return lock.ForNoKeyUpdate
	}
	return mode
}

type gateStep struct {
	store.Gate
	index int
}

// gates lists the locks that can keep others out, and were held whenever a step could wait.
func (q *sequence) gates(wants *step, ends []store.End) (gates []gateStep) {
	for g := range q.steps {
		s := &q.steps[g]
		keepsOut := s.mode.IsExclusive() || s.mode == lock.ForShare || s.mode == lock.AdvisoryShared || s.mode == lock.Share
		if !wants.always.has(g) || !wants.after.has(g) || !keepsOut || s.origin == lock.Cascade {
			continue
		}
		gate := store.Gate{Table: ends[g].Table, Mode: s.mode, Row: s.row, Deliberate: s.origin == lock.Select && !s.picks || s.origin == lock.Advisory}
		gates = append(gates, gateStep{gate, g})
		if len(gates) > store.MaxGates {
			break
		}
	}
	return gates
}

// guarding picks the gates of the edge from step i to step j.
func (q *sequence) guarding(gates []gateStep, i, j int) (picked []store.Gate) {
	for _, g := range gates {
		if g.index == j || g.index == i && !g.Mode.OnTable() || len(picked) == store.MaxGates {
			continue
		}
		id := q.steps[g.index].table.ID
		inside := id == q.steps[i].table.ID || id == q.steps[j].table.ID
		g.Owner = !inside && slices.Contains(q.steps[i].table.Owners, id) && slices.Contains(q.steps[j].table.Owners, id)
		shared := slices.Contains(q.steps[i].table.SharedBy, id) && slices.Contains(q.steps[j].table.SharedBy, id)
		g.Deliberate = g.Deliberate && !inside && !shared
		picked = append(picked, g.Gate)
	}
	return picked
}
