package baseline

import (
	"cmp"
	"maps"
	"slices"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// New returns a baseline that accepts everything in a report. It lists each step that lies on any cycle, goes against the
// lock order, or was part of a violation or a deadlock. A run of any subset of the same traffic therefore passes.
func New(r *predict.Report, level predict.Evidence) *Baseline { return accepting(r, level, r.Order) }

// accepting is New under a given order.
func accepting(r *predict.Report, level predict.Evidence, order *predict.Order) *Baseline {
	b := &Baseline{Format: formatName, Version: formatVersion, Order: order, Families: r.Families}
	// The order may list a table under another schema of its family (see predict.Families). A judge maps those names to this
	// run's.
	inThisRun := newJudge(b, r)
	listed := map[event.Step]bool{}
	for _, e := range predict.OnCycles(r.State) {
		listed[predict.StepOf(r.State, e)] = true
	}
	for _, e := range r.State.Edges {
		// Leave out weak table locks (ROW EXCLUSIVE or weaker). Applications take them in any order, and they conflict only
		// with DDL or LOCK TABLE.
		strong := !isWeak(e.Wants) && !isWeak(e.Held) && !e.Has(store.Fixture)
		if strong && inThisRun.isAgainst(e) {
			listed[predict.StepOf(r.State, e)] = true
		}
	}
	for _, o := range r.State.Observations {
		for _, step := range o.Steps {
			listed[step] = true
		}
	}
	for _, f := range r.Parts {
		if f.Severity == store.Advice && f.FailsAt(level) {
			for _, id := range f.OwnIDs() {
				b.Accepted = append(b.Accepted, AcceptedFinding{ID: id, Kind: f.Kind, Summary: f.Summary})
			}
		}
	}
	gates := commonGates(r.State)
	for step := range listed {
		b.Steps = append(b.Steps, AcceptedStep{step, gates[step]})
	}
	b.sort()
	return b
}

func (b *Baseline) sort() {
	slices.SortFunc(b.Accepted, func(a, b AcceptedFinding) int { return cmp.Compare(a.ID, b.ID) })
	slices.SortFunc(b.Steps, func(a, b AcceptedStep) int { return cmp.Compare(a.String(), b.String()) })
}

// With returns a baseline that accepts everything that b does, and everything in a report too. The report may cover only
// part of the test suite, so b's order is kept, and only the tables that it lacks are added.
func (b *Baseline) With(r *predict.Report, level predict.Evidence) *Baseline {
	both := accepting(r, level, b.orderWith(r))
	gates := both.Gates()
	gatesSeen := commonGates(r.State)
	for _, entry := range b.Steps {
		if gate, seen := gatesSeen[entry.Step]; seen && gate != entry.Gate {
			entry.Gate = "" // it has run both with that gate and without
		}
		gates[entry.Step] = entry.Gate
	}
	both.Steps = nil
	for step, gate := range gates {
		both.Steps = append(both.Steps, AcceptedStep{step, gate})
	}
	for _, old := range b.Accepted {
		both.Accepted = append(slices.DeleteFunc(both.Accepted, func(a AcceptedFinding) bool { return a.ID == old.ID }), old)
	}
	both.Families = slices.Clone(b.Families)
	for _, family := range r.Families {
		if !slices.ContainsFunc(b.Families, func(old []string) bool { return slices.Equal(old, family) }) {
			both.Families = append(both.Families, family)
		}
	}
	both.sort()
	return both
}

// orderWith returns b's order with the report's other tables added. Each new table goes after the tables that precede it in
// the report's order.
func (b *Baseline) orderWith(r *predict.Report) *predict.Order {
	known := newJudge(b, r).listedAs
	order := &predict.Order{Falling: map[string]predict.FallingKey{}}
	maps.Copy(order.Falling, b.Order.Falling)
	behind := map[int][]string{} // the new tables, by the index in b's order that they follow; -1 is the front
	place := -1
	for _, name := range r.Order.Tables {
		if listed, isKnown := known[name]; isKnown {
			at, _ := b.Order.Place(listed)
			place = max(place, at)
			continue
		}
		behind[place] = append(behind[place], name)
		if key, falls := r.Order.Falling[name]; falls {
			order.Falling[name] = key
		}
	}
	order.Tables = behind[-1]
	for at, name := range b.Order.Tables {
		order.Tables = append(append(order.Tables, name), behind[at]...)
	}
	return order
}

// Without describes the entries of b that another baseline lacks.
func (b *Baseline) Without(other *Baseline) (entries []string) {
	gates := other.Gates()
	for _, entry := range b.Steps {
		if _, kept := gates[entry.Step]; !kept {
			entries = append(entries, entry.String())
		}
	}
	for _, old := range b.Accepted {
		if !slices.ContainsFunc(other.Accepted, func(a AcceptedFinding) bool { return a.ID == old.ID }) {
			entries = append(entries, old.ID+": "+old.Summary)
		}
	}
	return entries
}

func isWeak(end store.End) bool { return end.Mode.OnTable() && end.Mode <= lock.RowExclusive }

// commonGates returns, for each step, the table of the gate (see store.Gate) that protected it every time it ran, or "".
func commonGates(s *store.State) map[event.Step]string {
	gates := map[event.Step]string{}
	for _, e := range s.Edges {
		step, gate := predict.StepOf(s, e), s.Tables[predict.OwnGate(e)].Name
		if earlier, seen := gates[step]; seen && earlier != gate {
			gate = ""
		}
		gates[step] = gate
	}
	return gates
}
