package baseline

import (
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

// A Comparison is what a baseline makes of a report.
type Comparison struct {
	Failures []predict.Finding
	Accepted int      // findings that would have failed
	Unseen   []string // entries of the baseline that this run did not show
}

const acceptedNote = "The baseline accepts it."

// Judge says which findings fail at some level. It notes on each of the report's what the baseline has done to it,
// and adds one for each new step against the order. The baseline may be nil.
func (b *Baseline) Judge(r *predict.Report, level predict.Evidence) (v Comparison) {
	accepts := func(*predict.Finding) bool { return false }
	var j *judge
	if b != nil {
		j = newJudge(b, r)
		accepts = j.accepts
		v.Unseen = b.Unseen(r)
	}
	for i := range r.Findings {
		switch f := &r.Findings[i]; {
		case !f.FailsAt(level):
		case !accepts(f):
			v.Failures = append(v.Failures, *f)
		default:
			f.Note = acceptedNote
			v.Accepted++
		}
	}
	if j != nil && predict.Likely.Reaches(level) {
		strays := j.strays(v.Failures)
		r.Findings = append(r.Findings, strays...)
		v.Failures = append(v.Failures, strays...)
	}
	r.Sort()
	return v
}

// A judge compares the steps of a report with a baseline's.
type judge struct {
	baseline *Baseline
	report   *predict.Report
	gates    map[event.Step]string
	order    *predict.Order    // the baseline's, by this run's names
	listedAs map[string]string // the baseline's name for each of those
}

func newJudge(b *Baseline, r *predict.Report) *judge {
	j := &judge{baseline: b, report: r, gates: b.Gates(), listedAs: map[string]string{}, order: &predict.Order{Falling: map[string]predict.FallingKey{}}}
	// A table that the baseline knows in one schema of a family may be in another now.
	byName := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(r.State.Tables)) {
		if _, placed := b.Order.Place(name); !placed {
			byName[r.State.Tables[name].Name] = append(byName[r.State.Tables[name].Name], name)
		}
	}
	for _, name := range b.Order.Tables {
		names := []string{name}
		if _, seen := r.State.Tables[name]; !seen {
			names = byName[name[strings.IndexByte(name, '.')+1:]]
		}
		for _, own := range names {
			j.order.Tables = append(j.order.Tables, own)
			j.order.Falling[own] = b.Order.Falling[name]
			j.listedAs[own] = name
		}
	}
	return j
}

func (j *judge) knowsOrderOf(e *store.Edge) bool {
	_, held := j.order.Place(e.Held.Table)
	_, wants := j.order.Place(e.Wants.Table)
	return held && wants
}

func (j *judge) isAgainst(e *store.Edge) bool {
	if j.knowsOrderOf(e) {
		return j.order.IsAgainst(e)
	}
	return j.report.Order.IsAgainst(e)
}

// isNew reports whether the baseline lacks an edge's step, or the edge has lost its gate.
func (j *judge) isNew(e *store.Edge) bool {
	s := j.report.State
	gate, listed := j.gates[predict.StepOf(s, e)]
	return !listed || gate != "" && !slices.ContainsFunc(e.Gates, func(g store.Gate) bool { return s.Tables[g.Table].Name == gate })
}

func (j *judge) accepts(f *predict.Finding) bool {
	listsID := func(id string) bool {
		return slices.ContainsFunc(j.baseline.Accepted, func(a AcceptedFinding) bool { return a.ID == id })
	}
	if f.Severity == store.Advice {
		return !slices.ContainsFunc(idsOf(f), func(id string) bool { return !listsID(id) })
	}
	if j.acceptedInVersionOne(f) {
		return true
	}
	if len(f.Edges) == 0 {
		return j.acceptsSteps(f)
	}
	for _, cycle := range f.Edges {
		if at, e := j.newStepIn(cycle); e != nil {
			f.Show(j.report.State, j.order, cycle, at, e)
			f.Steps = []event.Step{predict.StepOf(j.report.State, e)}
			return false
		}
	}
	return true
}

// acceptedInVersionOne reports whether all of a finding's ids have come down from a baseline of version 1.
func (j *judge) acceptedInVersionOne(f *predict.Finding) bool {
	isNew := func(id string) bool {
		return !slices.ContainsFunc(j.baseline.Accepted, func(a AcceptedFinding) bool { return a.ID == id && a.FromVersionOne })
	}
	return !slices.ContainsFunc(idsOf(f), isNew)
}

// newStepIn finds an edge of a cycle that is new, and against the order or else a migration's.
func (j *judge) newStepIn(cycle [][]*store.Edge) (at int, found *store.Edge) {
	migrates := slices.ContainsFunc(cycle, func(edges []*store.Edge) bool { return edges[0].Migration })
	// Two orders may each put a part of a ring in order, and then any new step has to do.
	ordered := !slices.ContainsFunc(cycle, func(edges []*store.Edge) bool { return j.isAgainst(edges[0]) })
	for at, edges := range cycle {
		for _, e := range edges {
			if (migrates && e.Migration || !migrates && (ordered || j.isAgainst(e))) && j.isNew(e) {
				return at, e
			}
		}
	}
	return 0, nil
}

// acceptsSteps judges a violation, or a deadlock that nothing foresaw. A party to one that kept the order is not at fault.
func (j *judge) acceptsSteps(f *predict.Finding) bool {
	isListed := func(step event.Step) bool {
		_, listed := j.gates[step]
		wants, wantsIsPlaced := j.order.Place(step.Wants)
		held, heldIsPlaced := j.order.Place(step.Holding)
		return listed || f.Kind == store.Deadlock && wantsIsPlaced && heldIsPlaced && held < wants
	}
	return len(f.Steps) > 0 && !slices.ContainsFunc(f.Steps, func(step event.Step) bool { return !isListed(step) })
}

// strays words the new steps against the baseline's order that no failure has shown, though no cycle through them was seen.
func (j *judge) strays(failures []predict.Finding) (found []predict.Finding) {
	shown := map[[2]string]bool{} // one for each statement and table
	for _, f := range failures {
		for _, step := range f.Steps {
			shown[[2]string{step.Statement, step.Wants}] = true
		}
	}
	accepted := map[*store.Edge]bool{}
	for i := range j.report.Findings {
		if f := &j.report.Findings[i]; j.acceptedInVersionOne(f) {
			for _, e := range slices.Concat(slices.Concat(f.Edges...)...) {
				accepted[e] = true
			}
		}
	}
	s := j.report.State
	for _, e := range s.Edges {
		if accepted[e] || !predict.IsRejected(e) || e.Has(store.Fixture) || !j.knowsOrderOf(e) || !j.order.IsAgainst(e) || !j.isNew(e) {
			continue
		}
		step := predict.StepOf(s, e)
		if key := [2]string{step.Statement, step.Wants}; !shown[key] {
			shown[key] = true
			found = append(found, predict.OfStep(s, j.order, e))
		}
	}
	return found
}

// Unseen describes the entries of the baseline that a report lacks.
func (b *Baseline) Unseen(r *predict.Report) (entries []string) {
	seen := map[event.Step]bool{}
	for _, e := range r.State.Edges {
		seen[predict.StepOf(r.State, e)] = true
	}
	for _, o := range r.State.Observations {
		for _, step := range o.Steps {
			seen[step] = true
		}
	}
	for _, entry := range b.Steps {
		if !seen[entry.Step] {
			entries = append(entries, entry.String())
		}
	}
	for _, old := range b.Accepted {
		shows := func(f predict.Finding) bool { return slices.Contains(idsOf(&f), old.ID) }
		if old.FromVersionOne && !slices.ContainsFunc(r.Findings, shows) {
			entries = append(entries, old.ID+": "+old.Summary)
		}
	}
	return entries
}
