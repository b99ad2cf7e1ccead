package baseline

import (
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

// A Comparison is the result of comparing a report with a baseline.
type Comparison struct {
	Failures []predict.Finding
	Accepted int      // the number of findings that would have failed without the baseline
	Unseen   []string // entries of the baseline that this run did not show
}

const acceptedNote = "The baseline accepts it."

// Judge returns the findings that fail at the given level of evidence, and that the baseline does not accept. It also
// changes the report: accepted findings get a Note, and a finding is added for each new step that goes against the
// baseline's order. b may be nil, which accepts nothing.
func (b *Baseline) Judge(r *predict.Report, level predict.Evidence) (v Comparison) {
	if b != nil {
		v.Unseen = b.Unseen(r)
		newJudge(b, r).markParts(level)
		r.Group()
	}
	for _, f := range r.Findings {
		if f.Note != "" {
			v.Accepted++
		} else if f.FailsAt(level) {
			v.Failures = append(v.Failures, f)
		}
	}
	return v
}

// markParts gives a Note to the parts of the report that would fail without the baseline, and adds the strays.
func (j *judge) markParts(level predict.Evidence) {
	r := j.report
	var failures []predict.Finding
	for i := range r.Parts {
		switch f := &r.Parts[i]; {
		case !f.FailsAt(level):
		case j.accepts(f):
			f.Note = acceptedNote
		default:
			failures = append(failures, *f)
		}
	}
	if predict.Likely.Reaches(level) {
		r.Parts = append(r.Parts, j.strays(failures)...)
	}
}

// A judge compares the steps of a report with a baseline's.
type judge struct {
	baseline *Baseline
	report   *predict.Report
	gates    map[event.Step]string
	order    *predict.Order    // the baseline's order, with tables named as in this run
	listedAs map[string]string // maps this run's name for a table to the baseline's
}

func newJudge(b *Baseline, r *predict.Report) *judge {
	j := &judge{baseline: b, report: r, gates: b.Gates(), listedAs: map[string]string{}, order: &predict.Order{Falling: map[string]predict.FallingKey{}}}
	// A table that the baseline lists under one schema may be in another schema in this run, as when each test creates its
	// own.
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

// isNew reports whether the baseline lacks an edge's step, or accepts it only under a gate that the edge does not have.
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
		listsAll := !slices.ContainsFunc(f.OwnIDs(), func(id string) bool { return !listsID(id) })
		// The cascade of a statement that matched no row is an error in a run where it does match. So its steps decide too.
		if listsAll || !f.IsUntaken() {
			return listsAll
		}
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

// acceptedInVersionOne reports whether all of a finding's ids are accepted by entries carried over from format version 1.
func (j *judge) acceptedInVersionOne(f *predict.Finding) bool {
	isNew := func(id string) bool {
		return !slices.ContainsFunc(j.baseline.Accepted, func(a AcceptedFinding) bool { return a.ID == id && a.FromVersionOne })
	}
	return !slices.ContainsFunc(f.OwnIDs(), isNew)
}

// newStepIn finds the edge to blame for a cycle, and its position. That is an edge which the baseline does not accept, and
// which goes against the order or, if the cycle involves a migration, belongs to the migration. found is nil if there is
// none.
func (j *judge) newStepIn(cycle [][]*store.Edge) (at int, found *store.Edge) {
	migrates := slices.ContainsFunc(cycle, func(edges []*store.Edge) bool { return edges[0].Migration })
	// isAgainst uses the baseline's order for some edges and the report's for others, so every edge of a cycle may seem to
	// be in order. Any new step is then blamed.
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

// acceptsSteps reports whether the baseline accepts all the steps of a violation, or of a deadlock that was not predicted. A
// deadlock's step that followed the order is not at fault, and need not be listed.
func (j *judge) acceptsSteps(f *predict.Finding) bool {
	isListed := func(step event.Step) bool {
		_, listed := j.gates[step]
		wants, wantsIsPlaced := j.order.Place(step.Wants)
		held, heldIsPlaced := j.order.Place(step.Holding)
		return listed || f.Kind == store.Deadlock && wantsIsPlaced && heldIsPlaced && held < wants
	}
	return len(f.Steps) > 0 && !slices.ContainsFunc(f.Steps, func(step event.Step) bool { return !isListed(step) })
}

// strays returns a finding for each new step that goes against the baseline's order and is not already in failures. Such a
// step fails even though no cycle through it was seen.
func (j *judge) strays(failures []predict.Finding) (found []predict.Finding) {
	shown := map[[2]string]bool{} // report each pair of statement and table once
	for _, f := range failures {
		for _, step := range f.Steps {
			shown[[2]string{step.Statement, step.Wants}] = true
		}
	}
	accepted := map[*store.Edge]bool{}
	for i := range j.report.Parts {
		if f := &j.report.Parts[i]; j.acceptedInVersionOne(f) {
			for _, e := range f.AllEdges() {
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
		shows := func(f predict.Finding) bool { return slices.Contains(f.OwnIDs(), old.ID) }
		if old.FromVersionOne && !slices.ContainsFunc(r.Parts, shows) {
			entries = append(entries, old.ID+": "+old.Summary)
		}
	}
	return entries
}
