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

// New accepts all of a report: each step that lies on any cycle, goes against the order, or was in a violation or a deadlock.
// So any part of the same traffic passes.
func New(r *predict.Report, level predict.Evidence) *Baseline { return accepting(r, level, r.Order) }

// accepting is New under a given order.
func accepting(r *predict.Report, level predict.Evidence, order *predict.Order) *Baseline {
	b := &Baseline{Format: formatName, Version: formatVersion, Order: order, Families: r.Families}
	// The order may name a table as it was in another schema of its family.
	inThisRun := newJudge(b, r)
	listed := map[event.Step]bool{}
	for _, e := range predict.OnCycles(r.State) {
		listed[predict.StepOf(r.State, e)] = true
	}
	for _, e := range r.State.Edges {
		// Weak table locks are taken in any order, and meet only a migration.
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
	for _, f := range r.Findings {
		if f.Severity == store.Advice && f.FailsAt(level) {
			for _, id := range idsOf(&f) {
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

// With returns a baseline that accepts all that b does, and all of a report too. The report may be of only a part of the suite,
// so b's order stays, and only gains the tables that it lacked.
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

// orderWith puts each table that b's order lacks behind the table that it follows in a report's.
func (b *Baseline) orderWith(r *predict.Report) *predict.Order {
	known := newJudge(b, r).listedAs
	order := &predict.Order{Falling: map[string]predict.FallingKey{}}
	maps.Copy(order.Falling, b.Order.Falling)
	behind := map[int][]string{} // by the place in b's order; -1 is before all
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

// commonGates gives, for each step, the gate that it has had every time, or "".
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
