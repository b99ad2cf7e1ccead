// Package predict finds, in the audit's state, the deadlocks that can happen and the lock order that would end them.
package predict

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"pglockorder/internal/advice"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// A Finding is one cause of trouble.
type Finding struct {
	ID string `json:"id"`
	store.Observation
	// Interleaving has a column for each transaction of a potential deadlock.
	Interleaving []Column `json:"interleaving,omitempty"`
}

// A Column is a transaction that takes one lock and then waits for the next column's.
type Column struct {
	Applications []string `json:"applications"`
	Takes        Move     `json:"takes"`
	WaitsFor     Move     `json:"waits_for"`
}

// A Move is a lock with a statement that takes it.
type Move struct {
	Table     string `json:"table"`
	Lock      string `json:"lock"`
	Statement string `json:"statement"`
}

// A Report is what a state means.
type Report struct {
	Findings     []Finding      `json:"findings"`
	Applications []Application  `json:"applications"`
	Coverage     store.Coverage `json:"coverage"`
	Gaps         []store.Gap    `json:"commonest_gaps"`
	// Incomplete is set if a limit was reached, so that there may be more findings.
	Incomplete bool `json:"incomplete"`

	// Graph is the order graph, and Order its tables as the least traffic breaks.
	Graph []Arrow  `json:"-"`
	Order []string `json:"-"`
}

// An Application is one application's traffic.
type Application struct {
	Name string `json:"name"`
	store.Traffic
}

// An Arrow says that transactions lock one table and then another, or the same in both directions.
type Arrow struct {
	From, To  string
	Count     int64
	Offending bool
}

const (
	// shownGaps is how many of the statements that are not fully analysed a report lists.
	shownGaps = 20
	// shownStatements is how many a potential deadlock lists for each of its transactions.
	shownStatements = 12
	// namedTables is the longest ring that a summary spells out.
	namedTables = 6
)

// Analyse says what a state means. The result shares no memory with it.
func Analyse(s *store.State) *Report {
	byPair := pairsOf(s)
	arrows := byPair.arrows()
	order := arrange(arrows)
	place := places(order)
	cycles, complete := byPair.cycles(place)
	r := &Report{Findings: []Finding{}, Applications: []Application{}, Gaps: []store.Gap{}, Coverage: s.Coverage}
	r.Incomplete = !complete || s.Dropped > 0 || len(cycles) > maxCycles
	cycles = cycles[:min(len(cycles), maxCycles)]
	predicted := map[string]int{}
	for _, c := range cycles {
		f := describe(s, c, byPair)
		if i, known := predicted[f.ID]; known {
			r.Findings[i].AddTally(f.Tally) // the same cycle in another database
		} else {
			predicted[f.ID] = len(r.Findings)
			r.Findings = append(r.Findings, f)
		}
	}
	for id, o := range s.Observations {
		f := Finding{ID: id, Observation: *o}
		f.Tables = append([]string{}, o.Tables...)
		f.Statements = append([]string{}, o.Statements...)
		f.Applications = slices.Clone(o.Applications)
		r.Findings = append(r.Findings, f)
	}
	slices.SortFunc(r.Findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.urgency(), b.urgency()), cmp.Compare(b.Count, a.Count), cmp.Compare(len(a.Interleaving), len(b.Interleaving)), cmp.Compare(a.ID, b.ID))
	})
	for _, name := range slices.Sorted(maps.Keys(s.Applications)) {
		r.Applications = append(r.Applications, Application{name, *s.Applications[name]})
	}
	for _, g := range s.Gaps {
		r.Gaps = append(r.Gaps, *g)
	}
	slices.SortFunc(r.Gaps, func(a, b store.Gap) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Statement, b.Statement))
	})
	r.Gaps = r.Gaps[:min(len(r.Gaps), shownGaps)]
	r.Graph = marked(arrows, cycles)
	r.Order = order
	for _, a := range r.Graph {
		for _, name := range [...]string{a.From, a.To} {
			if _, placed := place[name]; !placed {
				place[name] = len(r.Order)
				r.Order = append(r.Order, name)
			}
		}
	}
	return r
}

// Errors returns the findings that fail `check`.
func (r *Report) Errors() []Finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Severity != store.Error })
}

func (f Finding) urgency() int {
	switch {
	case f.Kind == store.PotentialDeadlock:
		return 0
	case f.Severity == store.Error:
		return 1
	}
	return 2
}

func claimAt(s *store.State, end store.End, way store.Way) event.Claim {
	t := s.Tables[end.Table]
	c := event.Claim{Schema: t.Schema, Name: cmp.Or(t.Name, end.Table), Key: t.Key, Mode: end.Mode, Origin: end.Origin}
	if way.Key != "" && way.Key != columnNames(t.Key) {
		c.Key = nil
		for name := range strings.SplitSeq(way.Key, store.KeySeparator) {
			c.Key = append(c.Key, event.Column{Name: name})
		}
	}
	return c
}

func columnNames(key []event.Column) string {
	names := make([]string, len(key))
	for i, c := range key {
		names[i] = c.Name
	}
	return strings.Join(names, store.KeySeparator)
}

// rowNames tells the two rows of an edge within one table apart.
var rowNames = map[store.Direction][2]string{
	store.Rising: {"row A", "row B"}, store.Falling: {"row B", "row A"}, store.Upgrade: {"row A", "row A"}, store.Stronger: {"row A", "row A"}, store.Across: {"row A", "row B"},
}

// describe words a cycle, whose first edge is the one to change. Its count is that of its rarest edge.
func describe(s *store.State, c cycle, byPair pairs) Finding {
	f := Finding{Observation: store.Observation{Kind: store.PotentialDeadlock, Severity: store.Error}}
	rarest := int64(math.MaxInt64)
	for i, e := range c {
		rows := rowNames[e.Direction]
		if e.Direction == store.Across && i == 0 {
			rows = rowNames[store.Falling]
		}
		takes := moveAt(s, e.Held, e.Uses[0].Held, rows[0])
		waits := moveAt(s, e.Wants, e.Uses[0].Wants, rows[1])
		f.Interleaving = append(f.Interleaving, Column{slices.Clone(e.Applications), takes, waits})
		count := int64(0)
		most := len(f.Statements) + shownStatements
		for _, edge := range byPair.alike(c, i) {
			for _, use := range edge.Uses {
				if i == 0 && len(f.Fingerprints) < shownStatements && !slices.Contains(f.Fingerprints, use.Fingerprint) {
					f.Fingerprints = append(f.Fingerprints, use.Fingerprint)
				}
				for _, text := range [...]string{s.Text(use.Held), s.Text(use.Wants)} {
					if len(f.Statements) < most && !slices.Contains(f.Statements, text) {
						f.Statements = append(f.Statements, text)
					}
				}
			}
			f.AddTally(edge.Tally)
			count += edge.Count
		}
		f.Tables = append(f.Tables, e.Held.Table)
		rarest = min(rarest, count)
	}
	first := c[0]
	least := slices.Index(f.Tables, slices.Min(f.Tables))
	f.Count = rarest
	f.Tables = slices.Compact(slices.Concat(f.Tables[least:], f.Tables[:least]))
	cause := ""
	switch {
	case onOneRow(first.Direction):
		cause = "upgrade"
		f.Summary = fmt.Sprintf("transactions share a lock in %s and then each wait to upgrade it", first.Held.Table)
	case first.Direction == store.Across:
		f.Summary = "two advisory locks are taken in both orders"
	case len(f.Tables) == 1:
		column := strings.Split(first.Key, store.KeySeparator)[first.Column]
		f.Summary = fmt.Sprintf("%s is locked in both rising and falling order of %s", first.Held.Table, column)
	case len(f.Tables) > namedTables:
		f.Summary = fmt.Sprintf("%d tables are locked in a ring, which %s -> %s closes", len(f.Tables), first.Held.Table, first.Wants.Table)
	default:
		f.Summary = "tables are locked in a ring: " + strings.Join(f.Tables, " -> ") + " -> " + f.Tables[0]
	}
	// A baseline that accepts a migration's cycle must not accept the application's on the same tables.
	if at := c.migration(); at >= 0 {
		first = c[at]
		cause = cause + "migration"
		f.Summary = "with a migration, " + f.Summary
	}
	f.ID = store.Hash(append([]string{string(store.PotentialDeadlock), cause}, slices.Sorted(slices.Values(f.Tables))...)...).String()
	f.Fix = advice.ForCrossing(claimAt(s, first.Wants, first.Way), claimAt(s, first.Held, first.Way), onOneRow(first.Direction))
	return f
}

func moveAt(s *store.State, end store.End, statement store.TextID, row string) Move {
	what := "a row of " + end.Table
	switch {
	case end.Mode.OnTable():
		what = "table " + end.Table
	case end.Origin == lock.Advisory:
		what = strings.TrimSpace("advisory lock" + strings.TrimPrefix(row, "row"))
	case row != "":
		what = row + " of " + end.Table
	}
	how := map[lock.Origin]string{lock.ForeignKey: ", by a foreign key", lock.Cascade: ", by a cascade", lock.Insert: ", by an insert"}[end.Origin]
	return Move{end.Table, fmt.Sprintf("%s (%s%s)", what, end.Mode, how), s.Text(statement)}
}

// arrows sums up, by table, the edges between locks that keep an order.
func (byPair pairs) arrows() []Arrow {
	arrows := make([]Arrow, 0, len(byPair))
	for _, e := range byPair {
		if !isJudged(e) {
			continue
		}
		if a := (Arrow{From: e.Held.Table, To: e.Wants.Table}); len(arrows) == 0 || compareArrows(arrows[len(arrows)-1], a) != 0 {
			arrows = append(arrows, a)
		}
		arrows[len(arrows)-1].Count += e.Count
	}
	return arrows
}

func compareArrows(a, b Arrow) int {
	return comparePairs(tablePair{from: a.From, to: a.To}, tablePair{from: b.From, to: b.To})
}

// marked marks the arrows of some cycles, adding those that are missing.
func marked(arrows []Arrow, cycles []cycle) []Arrow {
	for _, c := range cycles {
		for _, e := range c {
			a := Arrow{From: e.Held.Table, To: e.Wants.Table, Count: e.Count}
			i, known := slices.BinarySearchFunc(arrows, a, compareArrows)
			if !known {
				arrows = slices.Insert(arrows, i, a)
			}
			arrows[i].Offending = true
		}
	}
	return arrows
}
