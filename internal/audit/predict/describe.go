package predict

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/fix"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

const (
	// shownStatements is how many statements a potential deadlock lists for each of its transactions.
	shownStatements = 12
	// namedTables is the longest ring that a summary spells out.
	namedTables = 6
	// maxSteps bounds the steps that one finding lists, and maxDatabases its databases.
	maxSteps     = 50
	maxDatabases = 8
)

// A describer turns cycles into findings.
type describer struct {
	state  *store.State
	byPair pairs
	order  *Order
}

// byCause turns cycles into findings. Cycles that the same piece of code causes are merged into one finding.
func (d describer) byCause(cycles []cycle) (findings []Finding) {
	byCause := map[string]int{}
	byID := map[string]int{}
	for _, c := range cycles {
		f := d.describe(c)
		if at, known := byID[f.ID]; known {
			if findings[at].Evidence == f.Evidence { // the same cycle in another database
				findings[at].AddTally(f.Tally)
				findings[at].Databases = store.Union(findings[at].Databases, f.Databases, maxDatabases)
				findings[at].Edges = append(findings[at].Edges, f.Edges...)
			}
			continue
		}
		cause := d.causeOf(c)
		at, known := byCause[cause]
		if known {
			findings[at].absorb(&f, cause)
		} else {
			at = len(findings)
			byCause[cause] = at
			findings = append(findings, f)
		}
		byID[f.ID] = at
	}
	return findings
}

// causeOf returns a grouping key that identifies the code which has to change to remove a cycle.
func (d describer) causeOf(c cycle) string {
	first, why := c[0], c.assumption()
	switch {
	case why == fixtures || why == twoMigrations:
		return string(why)
	case why == ownLoop:
		return string(why) + first.Uses[0].Transaction.String()
	case first.Direction != "":
		return string(why) + cycleID(kindOf(c), []string{first.Held.Table, first.Wants.Table})
	}
	return fmt.Sprint(why, first.Migration, first.Wants.Table, first.Statement)
}

// absorb adds another cycle of the same cause.
func (f *Finding) absorb(other *Finding, cause string) {
	if len(f.Cycles) == 0 {
		f.Cycles = []string{f.Summary}
	}
	f.ID = store.Hash(string(store.PotentialDeadlock), cause).String()
	f.IDs = append(f.IDs, other.ID)
	f.Cycles = append(f.Cycles, other.Summary)
	f.Summary = fmt.Sprintf("%s, and %d more with the same cause", f.Cycles[0], len(f.Cycles)-1)
	count := max(f.Count, other.Count)
	f.AddTally(other.Tally)
	f.Count = count
	f.Tables = store.Union(f.Tables, other.Tables, math.MaxInt)
	f.Statements = store.Union(f.Statements, other.Statements, 4*shownStatements)
	f.Fingerprints = store.Union(f.Fingerprints, other.Fingerprints, 4*shownStatements)
	f.Databases = store.Union(f.Databases, other.Databases, maxDatabases)
	f.Steps = store.Union(f.Steps, other.Steps, maxSteps)
	f.Edges = append(f.Edges, other.Edges...)
	f.Rings = append(f.Rings, other.Rings...)
}

// cycleID returns the finding id of a cycle. Users' baselines hold these ids, so the computation must never change.
func cycleID(kind string, tables []string) string {
	tables = slices.Compact(slices.Sorted(slices.Values(tables)))
	return store.Hash(append([]string{string(store.PotentialDeadlock), kind}, tables...)...).String()
}

// kindOf returns the part of a cycle's id that distinguishes cycles on the same tables. For example, a baseline that accepts
// a migration's cycle must not thereby accept the application's.
func kindOf(c cycle) (kind string) {
	switch direction := c[0].Direction; {
	case byDirection[direction] != noAssumption:
		return string(direction)
	case onOneRow(direction):
		kind = "upgrade"
	}
	if c.migration() >= 0 {
		kind += "migration"
	}
	return kind
}

func (c cycle) tables() (tables []string) {
	for _, e := range c {
		tables = append(tables, e.Held.Table)
	}
	if c[0].Direction == store.Snapshot {
		tables = append(tables, c[0].Wants.Table)
	}
	least := slices.Index(tables, slices.Min(tables))
	return slices.Compact(slices.Concat(tables[least:], tables[:least]))
}

// describe makes the finding for a cycle, whose first edge is the one to change. The finding's count is that of the rarest
// edge.
func (d describer) describe(c cycle) Finding {
	f := Finding{Evidence: Likely, Assumes: string(c.assumption()), Edges: make([][][]*store.Edge, 1)}
	f.Kind = store.PotentialDeadlock
	f.Severity = store.Error
	if f.Assumes != "" {
		f.Evidence = Possible
		f.Severity = store.Advice
	}
	changes := max(0, c.migration())
	rarest := int64(math.MaxInt64)
	for i := range c {
		edges := d.byPair.alike(c, i)
		f.Edges[0] = append(f.Edges[0], edges)
		f.Interleaving = append(f.Interleaving, d.column(c, i, i == changes))
		rarest = min(rarest, pairs(edges).traffic())
		d.addEdges(&f, edges, i == changes)
	}
	f.Count = rarest
	f.KeysCrossed = c[0].Direction != "" && byDirection[c[0].Direction] == noAssumption
	f.Rings = [][]string{c.tables()}
	f.Tables = c.tables()
	f.Databases = []string{c[0].Database}
	f.ID = cycleID(kindOf(c), f.Tables)
	f.IDs = []string{f.ID}
	f.Summary = summarise(c, f.Tables)
	return f
}

func (d describer) addEdges(f *Finding, edges []*store.Edge, toChange bool) {
	most := len(f.Statements) + shownStatements
	for _, e := range edges {
		f.AddTally(e.Tally)
		for _, use := range e.Uses {
			f.Statements = store.Union(f.Statements, []string{d.state.Text(use.Held), d.state.Text(use.Wants)}, most)
			if toChange {
				f.Fingerprints = store.Union(f.Fingerprints, []event.Fingerprint{use.Fingerprint}, shownStatements)
			}
		}
		if toChange {
			f.Steps = store.Union(f.Steps, []event.Step{StepOf(d.state, e)}, maxSteps)
		}
	}
}

// StepOf converts an edge to the step that a baseline would list for it.
func StepOf(s *store.State, e *store.Edge) event.Step {
	return event.NewStep(s.Texts[e.Statement], claimAt(s, e.Wants, e.Way), claimAt(s, e.Held, e.Way))
}

func summarise(c cycle, tables []string) (summary string) {
	first := c[0]
	table := first.Held.Table
	switch {
	case first.Direction == store.Snapshot:
		return fmt.Sprintf("an index on %s is built concurrently under an advisory lock that other sessions wait for", first.Wants.Table)
	case first.Direction == store.Bulk:
		return fmt.Sprintf("statements lock several rows of %s in orders that the planner chooses", table)
	case first.Direction == store.Unkeyed:
		return fmt.Sprintf("several rows of %s are locked without keys that show their order", table)
	case first.Direction == store.Overlapping:
		return fmt.Sprintf("inserts into %s can wait for each other in its exclusion constraint", table)
	case onOneRow(first.Direction):
		summary = fmt.Sprintf("transactions share a lock in %s and then each wait to upgrade it", table)
	case first.Direction == store.Across:
		summary = "two advisory locks are taken in both orders"
	case first.Direction == store.Crossed:
		summary = fmt.Sprintf("the same two values of %s are written in both orders", table)
	case len(tables) == 1:
		column := strings.Split(first.Key, store.KeySeparator)[first.Column]
		summary = fmt.Sprintf("%s is locked in both rising and falling order of %s", table, column)
	case len(tables) > namedTables:
		summary = fmt.Sprintf("%d tables are locked in a ring, which %s -> %s closes", len(tables), table, first.Wants.Table)
	default:
		summary = "tables are locked in a ring: " + strings.Join(tables, " -> ") + " -> " + tables[0]
	}
	if c.migration() >= 0 {
		return "with a migration, " + summary
	}
	return summary
}

// OfStep makes a finding for a single edge that goes against an order, when no cycle through that edge has been seen.
func OfStep(s *store.State, order *Order, e *store.Edge) Finding {
	d, step := describer{state: s, order: order}, StepOf(s, e)
	f := Finding{ID: store.Hash(step.String()).String(), Evidence: Likely}
	f.Severity = store.Error
	f.Tables = slices.Compact([]string{e.Held.Table, e.Wants.Table})
	f.Databases = []string{e.Database}
	f.Interleaving = []store.Participant{d.column(cycle{e}, 0, true)}
	f.Remedy = fix.First([]fix.Contender{partyOf(s, order, e, e.Uses[0])}, order)
	d.addEdges(&f, []*store.Edge{e}, true)
	rule := policy.TableOrder
	f.Summary = fmt.Sprintf("%s is locked after %s", e.Wants.Table, e.Held.Table)
	if e.Direction == store.Upgrade {
		rule = policy.LockUpgrade
		f.Summary = fmt.Sprintf("a lock in %s is upgraded from %s to %s", e.Wants.Table, e.Held.Mode, e.Wants.Mode)
	} else if e.Direction != "" {
		rule = policy.RowOrder
		f.Summary = fmt.Sprintf("rows of %s are locked out of key order", e.Wants.Table)
	}
	f.Kind = store.FindingKind(rule.String())
	return f
}

// Show rewrites the finding's interleaving and fix so that they blame edge e. `of` is one of the cycles in f.Edges, and i is
// e's position in it.
func (f *Finding) Show(s *store.State, order *Order, of [][]*store.Edge, i int, e *store.Edge) {
	d := describer{state: s, order: order}
	var c cycle
	for _, edges := range of {
		c = append(c, edges[0])
	}
	c[i] = e
	f.Interleaving = nil
	for n := range c {
		f.Interleaving = append(f.Interleaving, d.column(c, n, n == i))
	}
	var parties []fix.Contender
	for _, edge := range slices.Concat(c[i:], c[:i]) {
		parties = append(parties, partyOf(s, order, edge, edge.Uses[0]))
	}
	f.Remedy = fix.First(parties, order)
}

func (d describer) column(c cycle, i int, toChange bool) store.Participant {
	e, use := c[i], c[i].Uses[0]
	rows := rowNames[e.Direction]
	if swapped := e.Direction == store.Across || e.Direction.IsAlone() || e.Direction == store.Unkeyed; swapped && i == 0 && len(c) > 1 {
		rows = rowNames[store.Falling]
	}
	return store.Participant{
		Name:         callsite.Of(d.state.Text(use.Wants)).Name,
		Applications: slices.Clone(e.Applications),
		Takes:        moveAt(d.state, e.Held, use.Held, rows[0]),
		WaitsFor:     moveAt(d.state, e.Wants, use.Wants, rows[1]),
		Change:       toChange,
		Transaction:  d.state.Texts[use.Transaction],
	}
}

func claimAt(s *store.State, end store.End, way store.Way) event.LockKind {
	t := s.Tables[end.Table]
	c := event.LockKind{Schema: t.Schema, Name: cmp.Or(t.Name, end.Table), Mode: end.Mode, Origin: end.Origin, Through: end.Through}
	c.Key = t.Key
	c.TableKey = t.Key
	c.Keys = t.Keys
	c.Bytewise = t.Bytewise
	if way.Key != "" && way.Key != columnNames(t.Key) {
		c.Key = columnsOf(way.Key)
	}
	return c
}

// columnsOf undoes columnNames.
func columnsOf(key string) (columns []event.SortColumn) {
	for name := range strings.SplitSeq(key, store.KeySeparator) {
		columns = append(columns, event.SortColumn{Name: name})
	}
	return columns
}

func columnNames(key []event.SortColumn) string {
	names := make([]string, len(key))
	for i, c := range key {
		names[i] = c.Name
	}
	return strings.Join(names, store.KeySeparator)
}

// rowNames gives the labels that a report uses for the held row and the wanted row, when both are in one table.
var rowNames = map[store.Direction][2]string{
	store.Rising:      {"row A", "row B"},
	store.Falling:     {"row B", "row A"},
	store.Across:      {"row A", "row B"},
	store.Crossed:     {"row A", "row B"},
	store.Bulk:        {"row A", "row B"},
	store.Unkeyed:     {"row A", "row B"},
	store.Overlapping: {"row A", "row B"},
	store.Upgrade:     {"row A", "row A"},
	store.Stronger:    {"row A", "row A"},
}

func moveAt(s *store.State, end store.End, statement store.TextID, row string) store.Move {
	what := "a row of " + end.Table
	switch {
	case end.Origin == lock.Insert && row != "" && end.Mode == lock.RowExclusive:
		return store.NewMove(end.Table, "new "+row+" of "+end.Table, s.Text(statement))
	case end.Mode.OnTable():
		what = "table " + end.Table
	case end.Origin == lock.Advisory:
		what = strings.TrimSpace("advisory lock" + strings.TrimPrefix(row, "row"))
	case row != "":
		what = row + " of " + end.Table
	}
	how := map[lock.Origin]string{
		lock.ForeignKey: ", by a foreign key", lock.Recheck: ", by a foreign key", lock.Cascade: ", by a cascade", lock.Insert: ", by an insert",
	}[end.Origin]
	return store.NewMove(end.Table, fmt.Sprintf("%s (%s%s)", what, end.Mode, how), s.Text(statement))
}
