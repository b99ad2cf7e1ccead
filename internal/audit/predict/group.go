package predict

import (
	"cmp"
	"math"
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy"
)

// A Folded is a finding that is listed under another, since it has the same cause.
type Folded struct {
	ID       string            `json:"id"`
	Kind     store.FindingKind `json:"kind"`
	Severity store.Severity    `json:"severity"`
	Evidence Evidence          `json:"evidence"`
	Summary  string            `json:"summary"`
}

// Group makes the report's Findings from its Parts. It ranks them, and folds each into one that ranks higher if:
//
//   - it is a violation or advice, on a statement that waits in the other's cycles;
//   - both are about rows of one table that are locked in the planner's order;
//   - each of its rings contains a shorter cycle of the other's;
//   - both are DDL without a timeout, which one setting mends.
//
// What a baseline accepts is never grouped with what it does not.
func (r *Report) Group() {
	slices.SortFunc(r.Parts, compareRank)
	r.Findings = []Finding{}
	g := grouping{report: r, hosts: map[hostKey]int{}}
	// A short cycle can rank below a ring that contains it, so the rings come in a second pass.
	for _, ringsOnly := range []bool{false, true} {
		for i := range r.Parts {
			if part := &r.Parts[i]; part.hasOnlyRings() == ringsOnly {
				g.add(part)
			}
		}
	}
	slices.SortFunc(r.Findings, compareRank)
}

// compareRank puts what has happened first, then other errors, then advice. Within each, rows that were seen to cross come
// before tables that only could, and then the commonest.
func compareRank(a, b Finding) int {
	return cmp.Or(
		a.urgency()-b.urgency(),
		cmp.Compare(a.Note, b.Note),
		compareBool(b.KeysCrossed, a.KeysCrossed),
		cmp.Compare(b.Count, a.Count),
		len(a.Interleaving)-len(b.Interleaving),
		cmp.Compare(a.ID, b.ID),
	)
}

func compareBool(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

func (f *Finding) urgency() int {
	isError := f.Severity == store.Error
	isCycle := f.Kind == store.PotentialDeadlock
	switch {
	case f.Evidence == Observed:
		return 0
	case f.Evidence == Proved:
		return 1
	case isError && isCycle:
		return 2
	case isError:
		return 3
	case isCycle && f.isLoopThroughBody():
		return 5 // the order of the body's own rows is the likelier cause
	case isCycle && f.Assumes != string(fixtures):
		return 4
	}
	return 6
}

func (f *Finding) isLoopThroughBody() bool {
	return f.Assumes == string(ownLoop) && slices.ContainsFunc(f.Statements, func(text string) bool {
		_, body := store.CutBody(text)
		return body != ""
	})
}

func (f *Finding) hasOnlyRings() bool {
	return len(f.Rings) > 0 && !slices.ContainsFunc(f.Rings, func(tables []string) bool { return len(tables) <= 2 })
}

// A hostKey is something by which a finding can be found, to fold another into it.
type hostKey struct {
	relation  hostRelation
	table     string
	statement string // a short form, or a fingerprint
	note      string
}

type hostRelation uint8

const (
	changes  hostRelation = iota // the finding says to change the statement
	waitsIn                      // the statement waits in one of the finding's cycles
	unsorted                     // the finding is about rows of the table that are locked in the planner's order
	lacksTimeout
)

type grouping struct {
	report *Report
	hosts  map[hostKey]int // indexes into the report's Findings
}

func (g *grouping) add(part *Finding) {
	toChange, waiting := g.keysOf(part)
	var wanted []hostKey
	if part.Severity == store.Advice || len(part.Edges) == 0 {
		wanted = slices.Clone(toChange)
		for _, key := range toChange {
			key.relation = waitsIn
			wanted = append(wanted, key)
		}
	}
	at := g.hostOf(part, wanted)
	if at >= 0 {
		g.report.Findings[at].fold(part)
		return
	}
	g.report.Findings = append(g.report.Findings, *part)
	for _, key := range slices.Concat(toChange, waiting) {
		if _, taken := g.hosts[key]; !taken {
			g.hosts[key] = len(g.report.Findings) - 1
		}
	}
}

// hostOf returns the index of the finding to fold a part into, or -1.
func (g *grouping) hostOf(part *Finding, keys []hostKey) int {
	findings := g.report.Findings
	accepts := func(host *Finding) bool { return host.urgency() <= part.urgency() && host.Note == part.Note }
	if part.Evidence == Observed {
		return -1 // what has happened is always listed by itself
	}
	for _, key := range keys {
		if at, found := g.hosts[key]; found && accepts(&findings[at]) {
			return at
		}
	}
	if !part.hasOnlyRings() {
		return -1
	}
	host := -1
	for _, ring := range part.Rings {
		at := slices.IndexFunc(findings, func(f Finding) bool { return accepts(&f) && f.hasCycleWithin(ring) })
		if at < 0 {
			return -1
		}
		if host < 0 {
			host = at
		}
	}
	return host
}

// hasCycleWithin reports whether the finding has a shorter cycle than a ring, between some of the ring's tables.
func (f *Finding) hasCycleWithin(ring []string) bool {
	isOutside := func(table string) bool { return !slices.Contains(ring, table) }
	return slices.ContainsFunc(f.Rings, func(tables []string) bool {
		return len(tables) > 1 && len(tables) < len(ring) && !slices.ContainsFunc(tables, isOutside)
	})
}

// keysOf returns the keys of the statements that a finding says to change, and of all that wait in its cycles.
func (g *grouping) keysOf(f *Finding) (toChange, waiting []hostKey) {
	switch {
	case f.Kind == store.DDLWithoutTimeout:
		return []hostKey{{relation: lacksTimeout}}, nil
	case f.isAboutTiming() || f.Assumes == string(fixtures):
		return nil, nil
	case f.isAboutUnsortedRows():
		toChange = []hostKey{{relation: unsorted, table: f.Tables[0], note: f.Note}}
	}
	if f.Kind == store.Deadlock {
		for _, step := range f.Steps {
			waiting = append(waiting, hostKey{waitsIn, step.Wants, store.Hash(step.Statement).String(), f.Note})
		}
	}
	if len(f.Edges) == 0 && len(f.Tables) > 0 {
		if f.Kind != store.Deadlock && len(f.Statements) > 0 {
			asking := event.ClipShortForm(lexer.ShortFormOf([]byte(f.Statements[min(1, len(f.Statements)-1)]), lexer.Dialect{}))
			toChange = append(toChange, hostKey{changes, f.Tables[len(f.Tables)-1], store.Hash(asking).String(), f.Note})
		}
		for _, fingerprint := range f.Fingerprints {
			toChange = append(toChange, hostKey{changes, f.Tables[len(f.Tables)-1], fingerprint.String(), f.Note})
		}
		return toChange, waiting
	}
	for _, c := range f.Edges {
		for position, edges := range c {
			for _, e := range edges {
				keys := g.keysOfEdge(e, f.Note)
				if position == toChangeIn(c) {
					toChange = append(toChange, keys...)
				}
				for _, key := range keys {
					key.relation = waitsIn
					waiting = append(waiting, key)
				}
			}
		}
	}
	return toChange, waiting
}

func (f *Finding) isAboutUnsortedRows() bool {
	isBulk := f.Kind == store.FindingKind(policy.UnorderedBulk.String()) || f.Assumes == string(plannerOrder)
	return isBulk && len(f.Tables) == 1
}

// toChangeIn returns the position in a cycle of the edges that have to change: a migration's, or else the first.
func toChangeIn(c [][]*store.Edge) int {
	return max(0, slices.IndexFunc(c, func(edges []*store.Edge) bool { return edges[0].Migration }))
}

func (g *grouping) keysOfEdge(e *store.Edge, note string) (keys []hostKey) {
	if e.Statement != 0 {
		keys = append(keys, hostKey{changes, e.Wants.Table, e.Statement.String(), note})
	}
	for _, use := range e.Uses {
		keys = append(keys, hostKey{changes, e.Wants.Table, use.Fingerprint.String(), note})
	}
	return keys
}

// fold lists another finding under f. The slices of f may be shared with a part, so none is changed in place.
func (f *Finding) fold(part *Finding) {
	f.Also = append(f.Also, Folded{ID: part.ID, Kind: part.Kind, Severity: part.Severity, Evidence: part.Evidence, Summary: part.Summary})
	f.IDs = slices.Concat(f.OwnIDs(), part.OwnIDs())
	f.Tables = store.Union(f.Tables, part.Tables, math.MaxInt)
	f.Statements = store.Union(f.Statements, part.Statements, 4*shownStatements)
	f.Fingerprints = store.Union(f.Fingerprints, part.Fingerprints, 4*shownStatements)
	if part.Severity == f.Severity {
		f.Steps = store.Union(f.Steps, part.Steps, maxSteps)
	}
	if f.isAboutUnsortedRows() && len(f.Edges) == 0 {
		f.Changes = fix.Union(f.Changes, part.Changes)
	}
	if f.Kind == part.Kind && f.isAboutTiming() {
		f.Applications = slices.Clone(f.Applications)
		f.AddTally(part.Tally)
	}
}

// OwnIDs returns the ids of the finding's cycles, or else its own.
func (f *Finding) OwnIDs() []string {
	if len(f.IDs) > 0 {
		return f.IDs
	}
	return []string{f.ID}
}

// Find returns the finding with an id. For the id of one that was folded into another, it returns the folded one.
func (r *Report) Find(id string) (Finding, bool) {
	if at := slices.IndexFunc(r.Findings, func(f Finding) bool { return f.ID == id }); at >= 0 {
		return r.Findings[at], true
	}
	if at := slices.IndexFunc(r.Parts, func(f Finding) bool { return f.ID == id || slices.Contains(f.IDs, id) }); at >= 0 {
		return r.Parts[at], true
	}
	return Finding{}, false
}
