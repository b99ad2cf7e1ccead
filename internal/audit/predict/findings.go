// Package predict finds, in the audit's state, the deadlocks that can happen and the lock order that would prevent them.
package predict

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/policy"
)

// Evidence says how sure a finding is.
type Evidence string

// The levels of Evidence, the surest first.
const (
	Observed Evidence = "observed"
	Proved   Evidence = "proved"
	Likely   Evidence = "likely"
	Possible Evidence = "possible"
)

// Reaches reports whether e is at least as sure as level.
func (e Evidence) Reaches(level Evidence) bool {
	levels := []Evidence{Observed, Proved, Likely, Possible}
	return slices.Index(levels, e) <= slices.Index(levels, level)
}

// A Finding is one cause of trouble.
type Finding struct {
	ID string `json:"id"`
	// IDs are the ids of the cycles that were merged into this finding. Each depends only on the cycle's tables, and on its
	// kind, such as whether an upgrade or a migration is involved.
	IDs []string `json:"ids,omitempty"`
	store.Observation
	Evidence Evidence `json:"evidence"`
	Assumes  string   `json:"assumes,omitempty"` // what must be true for a possible deadlock to happen
	Cycles   []string `json:"cycles,omitempty"`  // a summary of each, if there are several
	// Also lists the findings that were folded into this one; see Report.Group.
	Also  []Folded            `json:"also,omitempty"`
	Proof *store.FindingProof `json:"proof,omitempty"`
	// Deadlocks is how many times it has happened.
	Deadlocks int64  `json:"deadlocks,omitempty"`
	Note      string `json:"note,omitempty"` // says that a baseline accepts the finding

	// Edges is indexed by cycle, and then by the position of a transaction in that cycle. Each innermost list holds the
	// edges that can fill that position.
	Edges [][][]*store.Edge `json:"-"`

	// Remedies lists, for each cycle, the ways to break it. The finding's own fix is made of the first of each.
	Remedies    [][]event.Remedy `json:"-"`
	Rings       [][]string       `json:"-"` // the tables of each cycle
	KeysCrossed bool             `json:"-"` // rows were seen to cross, and not only tables
}

// A Report is the result of analysing a state.
type Report struct {
	Findings []Finding `json:"findings"`
	// Parts are the findings before Group has folded some into others. A baseline accepts them one by one.
	Parts        []Finding     `json:"-"`
	Applications []Application `json:"applications"`
	// Rejected lists the kinds of transaction that enforce would have rejected at least once.
	Rejected []Application  `json:"rejected_kinds"`
	Coverage store.Coverage `json:"coverage"`
	Gaps     []store.Gap    `json:"commonest_gaps"`
	// Bodies lists the functions that could not be read, each with the reason.
	Bodies []string `json:"unread_bodies"`
	// Incomplete is set if a size limit was reached, so that findings may be missing. Limits says which limits.
	Incomplete bool          `json:"incomplete"`
	Limits     []store.Limit `json:"limits,omitempty"`

	// Incidents lists the latest deadlocks and pile-ups, the newest first.
	Incidents []*store.Incident `json:"incidents"`
	Logged    *store.LogCounts  `json:"server_log,omitempty"`

	// Graph says which tables are locked after which. Tables lists every table of the graph, in lock order.
	Graph    []Arrow    `json:"-"`
	Tables   []string   `json:"-"`
	Order    *Order     `json:"-"`
	Families [][]string `json:"-"`
	// Original is the state that was given to Analyse, and State is the same with each family joined into one schema. Both
	// are valid only as long as the original is not modified.
	State, Original *store.State `json:"-"`

	byStatement map[string][][]string // see transactionsWith
}

// An Application is the traffic of one application, or of one kind of transaction.
type Application struct {
	Name string `json:"name"`
	store.Traffic
}

// shownGaps is how many of the statements that are not fully analysed a report lists.
const shownGaps = 20

// Analyse makes the report for a state. Only the report's State and Original, and the findings' Edges, share memory with
// that state.
func Analyse(original *store.State) *Report {
	r := &Report{Findings: []Finding{}, Applications: []Application{}, Rejected: []Application{}, Families: Families(original)}
	s := prepare(original, r.Families)
	byPair := pairsOf(s)
	r.State = s
	r.Original = original
	r.Incidents = distinctIncidents(original)
	r.Logged = original.Logged
	r.Order = byPair.order(s)
	cycles, complete := byPair.cycles(r.Order)
	r.Limits = slices.Sorted(maps.Keys(original.Limits))
	if !complete || len(cycles) > maxCycles && cycles[maxCycles].assumption() == noAssumption {
		r.Limits = append(r.Limits, store.OnPredictions)
	}
	r.Incomplete = original.Dropped > 0 || len(r.Limits) > 0
	cycles = cycles[:min(len(cycles), maxCycles)]
	r.Parts = describer{s, byPair, r.Order}.byCause(cycles)
	r.addFixes(byPair, cycles)
	r.addProofs(original.Proofs)
	for _, id := range slices.Sorted(maps.Keys(s.Observations)) {
		r.addObservation(id, s.Observations[id])
	}
	r.Group()
	r.addTraffic(original)
	r.addGraph(cycles)
	return r
}

func (r *Report) addObservation(id string, o *store.Observation) {
	f := Finding{ID: id, Observation: *o, Evidence: Possible}
	f.Tables = append([]string{}, o.Tables...)
	f.Statements = append([]string{}, o.Statements...)
	f.Applications = slices.Clone(o.Applications)
	if o.Severity == store.Error {
		f.Evidence = Likely
	}
	if o.Kind == store.Deadlock {
		f.Evidence = Observed
		f.Deadlocks = o.Count
		if foreseen := r.foreseeing(o); foreseen != nil {
			foreseen.join(&f)
			return
		}
	}
	if o.Kind == store.FindingKind(policy.RowOrder.String()) && len(o.Tables) == 1 && r.State.Tables[o.Tables[0]].Rank == 0 {
		if key, falls := r.Order.Falling[o.Tables[0]]; falls {
			f.Remedy = event.Remedy{Fix: fmt.Sprintf("Nearly all transactions lock %s in this direction, so keep to it: list it in order with key: [%s].", o.Tables[0], key)}
		}
	}
	r.Parts = append(r.Parts, f)
}

// foreseeing returns the finding that predicted an actual deadlock, or nil. Of those with a cycle on the same tables, it prefers
// one that has the deadlock's steps.
func (r *Report) foreseeing(deadlock *store.Observation) (found *Finding) {
	isOfDeadlock := func(e *store.Edge) bool { return slices.Contains(deadlock.Steps, StepOf(r.State, e)) }
	kinds := []store.Direction{"", "upgrade", "migration", "upgrademigration", store.Bulk, store.Unkeyed, store.Overlapping, store.Snapshot}
	for _, kind := range kinds {
		id := cycleID(string(kind), deadlock.Tables)
		at := slices.IndexFunc(r.Parts, func(f Finding) bool { return slices.Contains(f.IDs, id) })
		if at < 0 {
			continue
		}
		if slices.ContainsFunc(r.Parts[at].AllEdges(), isOfDeadlock) {
			return &r.Parts[at]
		}
		found = cmp.Or(found, &r.Parts[at])
	}
	return found
}

// AllEdges lists the edges of all the finding's cycles.
func (f *Finding) AllEdges() []*store.Edge { return slices.Concat(slices.Concat(f.Edges...)...) }

// join merges a deadlock that has happened into the finding that predicted it. The finding then shows the statements that
// deadlocked, and its fix begins with theirs, since other code may cross the same tables and never meet.
func (f *Finding) join(happened *Finding) {
	isKnown := func(p store.Participant) bool { return p.Takes.Statement != "" && p.WaitsFor.Statement != "" }
	if happened.Count > f.Deadlocks && len(happened.Interleaving) > 1 && !slices.ContainsFunc(happened.Interleaving, func(p store.Participant) bool { return !isKnown(p) }) {
		f.Interleaving = happened.Interleaving
		f.leadWith(happened.Remedy)
	}
	f.AddHours(happened.ByHour)
	count := f.Count
	f.AddTally(happened.Tally)
	f.Count = count
	f.Kind = store.Deadlock
	f.Severity = store.Error
	f.Evidence = Observed
	f.Assumes = ""
	f.Deadlocks += happened.Count
	f.Statements = store.Union(f.Statements, happened.Statements, len(f.Statements)+shownStatements)
}

func (f *Finding) leadWith(remedy event.Remedy) {
	if len(remedy.Changes) == 0 || remedy.FixKind == "" {
		return
	}
	isListed := func(c event.Change) bool { return c.Statement == remedy.Changes[0].Statement }
	if len(f.Changes) > 0 && isListed(f.Changes[0]) {
		return
	}
	if remedy.FixKind == f.FixKind && slices.ContainsFunc(f.Changes, isListed) {
		remedy.Changes = fix.Sites(fix.Union(remedy.Changes, f.Changes))
		remedy.Removes = f.Removes
		remedy.Adds = f.Adds
	}
	f.Remedy = remedy
}

// distinctIncidents lists a state's incidents, the newest first. Of a pile-up that several replicas have seen, it keeps one.
func distinctIncidents(s *store.State) []*store.Incident {
	kept := []*store.Incident{}
	for _, i := range s.NewestIncidents() {
		at := slices.IndexFunc(kept, func(other *store.Incident) bool {
			return !i.IsDeadlock() && !other.IsDeadlock() && i.Roots[0].PID == other.Roots[0].PID && i.End.After(other.Start)
		})
		if at < 0 {
			kept = append(kept, i)
		} else if i.Length() > kept[at].Length() {
			kept[at] = i
		}
	}
	return kept
}

func (r *Report) addTraffic(s *store.State) {
	r.Coverage = s.Coverage
	for _, name := range slices.Sorted(maps.Keys(s.Applications)) {
		r.Applications = append(r.Applications, Application{name, *s.Applications[name]})
	}
	for _, name := range slices.Sorted(maps.Keys(s.Kinds)) {
		if s.Kinds[name].Rejectable > 0 {
			r.Rejected = append(r.Rejected, Application{name, *s.Kinds[name]})
		}
	}
	slices.SortStableFunc(r.Rejected, func(a, b Application) int { return cmp.Compare(b.Rejectable, a.Rejectable) })
	r.Gaps = []store.Gap{}
	r.Bodies = []string{}
	for _, g := range s.Gaps {
		r.Gaps = append(r.Gaps, *g)
		if body, isBody := strings.CutPrefix(g.Reason, event.UnreadBody); isBody {
			r.Bodies = append(r.Bodies, body)
		}
	}
	slices.Sort(r.Bodies)
	r.Bodies = slices.Compact(r.Bodies)
	slices.SortFunc(r.Gaps, func(a, b store.Gap) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Statement, b.Statement))
	})
	r.Gaps = r.Gaps[:min(len(r.Gaps), shownGaps)]
}

func (r *Report) addGraph(cycles []cycle) {
	likely := slices.DeleteFunc(slices.Clone(cycles), func(c cycle) bool { return c.assumption() != noAssumption })
	r.Graph = marked(slices.Clone(r.Order.arrows), likely)
	r.Tables = slices.Clone(r.Order.Tables)
	listed := places(r.Tables)
	for _, a := range r.Graph {
		for _, name := range [...]string{a.From, a.To} {
			if _, placed := listed[name]; !placed {
				listed[name] = len(r.Tables)
				r.Tables = append(r.Tables, name)
			}
		}
	}
}

// Errors returns the findings whose severity is store.Error.
func (r *Report) Errors() []Finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Severity != store.Error })
}

// FailsAt reports whether a finding fails `pglockorder check` at a --fail-on level. Advice about timing (retry storms, idle
// transactions, DDL without a timeout) never does.
func (f *Finding) FailsAt(level Evidence) bool {
	return f.Evidence.Reaches(level) && !f.isAboutTiming()
}

func (f *Finding) isAboutTiming() bool {
	return f.Kind == store.RetryStorm || f.Kind == store.IdleHoldingLocks || f.Kind == store.DDLWithoutTimeout
}
