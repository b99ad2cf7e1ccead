package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
)

const (
	// maxSites bounds the changes of one fix, and maxVariants the pairs of statements that are looked at for one side of a cycle.
	maxSites    = 200
	maxVariants = 100
	// maxAlsoFirst is how many times a fix that closes a new cycle may take in another table, to lock first with its own.
	maxAlsoFirst = 3
)

// A remedier finds the fixes of a report.
type remedier struct {
	describer
	reported map[string]bool // the ids of the likely cycles
}

// A variant is one pair of statements that can fill a position of a cycle.
type variant struct {
	edge *store.Edge
	fix.Contender
}

// An attempt is an option with its changes for one cycle, and the cycles that those would add.
type attempt struct {
	option  fix.Option
	cycle   []fix.Contender
	changes []event.Change
	adds    []string
}

func (r *Report) addFixes(byPair pairs, cycles []cycle) {
	m := remedier{describer: describer{r.State, byPair, r.Order}, reported: map[string]bool{}}
	for _, c := range cycles {
		if c.isLikely() {
			m.reported[cycleID("", c.tables())] = true
		}
	}
	for i := range r.Parts {
		f := &r.Parts[i]
		if m.mend(f); len(f.Remedies) > 0 {
			f.Remedy = r.RemedyWith(f, make([]int, len(f.Remedies)))
			f.markStatement()
		}
	}
}

// mend lists the remedies for each of a finding's cycles. If a program could apply none, it words one for a person.
func (m remedier) mend(f *Finding) {
	if f.Assumes == string(fixtures) {
		f.Remedy = event.Remedy{Fix: "Nothing has to change, unless fixtures are loaded into a database that has other traffic."}
		return
	}
	attempts := m.attempts(f.Edges[0])
	if len(attempts) == 0 {
		first := f.Edges[0][toChangeIn(f.Edges[0])][0]
		f.Remedy = fix.ByHand(partyOf(m.state, m.order, first, first.Uses[0]))
		return
	}
	f.markChanged((toChangeIn(f.Edges[0]) + max(attempts[0].option.Party, 0)) % len(f.Interleaving))
	for i, c := range f.Edges[:min(len(f.Edges), maxSites)] {
		if i > 0 {
			attempts = m.attempts(c)
		}
		var remedies []event.Remedy
		for _, a := range attempts {
			remedy := a.remedy()
			remedy.Removes = []string{cycleOf(c).summary()}
			remedies = append(remedies, remedy)
		}
		f.Remedies = append(f.Remedies, remedies)
	}
}

func (a attempt) remedy() event.Remedy {
	remedy := a.option.Word(a.cycle, a.changes)
	remedy.Adds = a.adds
	return remedy
}

func (f *Finding) markChanged(party int) {
	for i := range f.Interleaving {
		f.Interleaving[i].Change = i == party
	}
}

// markStatement notes where the fix replaces the statement that takes a lock, and not the one that waits.
func (f *Finding) markStatement() {
	for i, p := range f.Interleaving {
		isReplaced := f.Changes[0].Action == event.Replace && f.Changes[0].Statement == p.Takes.Statement
		f.Interleaving[i].ChangeTakes = p.Change && isReplaced && p.Takes.Statement != p.WaitsFor.Statement
	}
}

// cycleOf takes the commonest edge at each position.
func cycleOf(positions [][]*store.Edge) (c cycle) {
	for _, edges := range positions {
		c = append(c, edges[0])
	}
	return c
}

func (c cycle) summary() string { return summarise(c, c.tables()) }

// attempts tries each option for a cycle, and returns those that apply. Those that close no new cycle come first, but for the
// one that makes transactions run one at a time.
func (m remedier) attempts(positions [][]*store.Edge) (found []attempt) {
	blamed := toChangeIn(positions)
	var variants [][]variant
	var parties []fix.Contender
	for _, edges := range slices.Concat(positions[blamed:], positions[:blamed]) {
		variants = append(variants, m.variantsOf(edges))
		parties = append(parties, variants[len(variants)-1][0].Contender)
	}
	for _, option := range fix.Options(parties) {
		if a, applies := m.attempt(option, parties, variants); applies {
			found = append(found, a)
		}
	}
	cost := func(a attempt) int {
		if a.option.Kind == event.OneAtATime {
			return 2
		}
		return min(len(a.adds), 1)
	}
	slices.SortStableFunc(found, func(a, b attempt) int { return cost(a) - cost(b) })
	return found
}

func (m remedier) variantsOf(edges []*store.Edge) (variants []variant) {
	for _, e := range edges {
		for _, use := range e.Uses[:min(len(e.Uses), maxVariants-len(variants))] {
			variants = append(variants, variant{e, partyOf(m.state, m.order, e, use)})
		}
	}
	return variants
}

// attempt gathers an option's changes for every variant of a cycle. It reports false unless the option serves them all.
func (m remedier) attempt(option fix.Option, parties []fix.Contender, variants [][]variant) (a attempt, applies bool) {
	a = attempt{option: option, cycle: parties}
	first := variants[max(option.Party, 0)][0].edge
	if option.Kind == event.TableOrder && option.Party > 0 && isJudged(first) && !m.order.IsAgainst(first) {
		return a, false // enforce would reject the changed code, under the order that suggest gives
	}
	if option.Kind == event.KeyOrder {
		variants = slices.Concat([][]variant{slices.Concat(variants[0], m.unsortedIn(first))}, variants[1:])
	}
	changed := map[*store.Edge]bool{}
	for position, alike := range variants {
		for _, v := range alike {
			changed[v.edge] = changed[v.edge] || option.Party == position || option.Party == fix.Everyone && v.How != fix.InOrder
		}
	}
	for position, alike := range variants {
		for _, v := range alike {
			cycle := slices.Clone(parties)
			cycle[position] = v.Contender
			changes, adds, ok := m.try(option, cycle, v, changed)
			if !ok {
				return a, false
			}
			a.changes = fix.Union(a.changes, changes)
			a.adds = store.Union(a.adds, adds, maxSites)
		}
	}
	return a, true
}

// unsortedIn returns every way in which the rows of an edge's table are locked in no set order, or against the order. One
// that is left would deadlock with the others once those are sorted.
func (m remedier) unsortedIn(e *store.Edge) []variant {
	isFine := func(other *store.Edge) bool {
		switch other.Direction {
		case store.Bulk:
			return false
		case store.Rising, store.Falling:
			return !m.order.IsAgainst(other) || !isJudged(other)
		}
		return other.Direction != store.Unkeyed || e.Direction != store.Bulk
	}
	return m.variantsOf(slices.DeleteFunc(slices.Clone(m.byPair.between(pairOf(e))), isFine))
}

// try makes an option's changes for a cycle, and looks for new cycles through the locks that they give one variant. If
// locking one more table first avoids those, it does that.
func (m remedier) try(option fix.Option, cycle []fix.Contender, v variant, changed map[*store.Edge]bool) (changes []event.Change, adds []string, applies bool) {
	var alsoFirst []string
	for {
		changes, applies = option.Changes(cycle, m.order, alsoFirst)
		if !applies || !changed[v.edge] {
			return changes, nil, applies
		}
		closed := m.newCycles(changes, v, changed)
		adds = nil
		for _, c := range closed {
			adds = append(adds, c.summary())
		}
		if len(closed) == 0 || len(alsoFirst) == maxAlsoFirst || slices.Contains(alsoFirst, closed[0][0].Wants.Table) {
			return changes, adds, true
		}
		alsoFirst = append(alsoFirst, closed[0][0].Wants.Table)
	}
}

// newCycles returns the likely cycles, of two or three tables, that some changes to a variant would close and that the report
// lacks. Each begins with the new edge. The edges in changed are taken to be gone.
func (m remedier) newCycles(changes []event.Change, v variant, changed map[*store.Edge]bool) (closed []cycle) {
	for _, added := range addedEdges(changes, v) {
		for _, c := range m.cyclesThrough(added, changed) {
			if !m.reported[cycleID("", c.tables())] {
				closed = append(closed, c)
				break
			}
		}
	}
	return closed
}

// addedEdges returns an edge from each lock that a change takes ahead of time, to each step that it now comes before.
func addedEdges(changes []event.Change, v variant) (added []*store.Edge) {
	for _, change := range changes {
		early := change.Recipe.Locks
		if change.Action == event.MoveAhead {
			early = []event.LockKind{v.Steps[v.Wants].LockKind}
		}
		if change.Action == event.SortRows || change.Recipe.Serves != v.Steps[v.Wants].Fingerprint {
			continue
		}
		for _, step := range v.LockedAhead() {
			if slices.ContainsFunc(early, func(l event.LockKind) bool { return l.Table() == step.Table() }) {
				continue
			}
			for _, l := range early {
				e := &store.Edge{Gates: v.edge.Gates}
				e.Database = v.edge.Database
				e.Migration = v.edge.Migration
				e.Held = store.End{Table: l.Table(), Mode: l.Mode, Origin: l.Origin}
				e.Wants = store.End{Table: step.Table(), Mode: step.Mode, Origin: step.Origin, Through: step.Through}
				added = append(added, e)
			}
		}
	}
	return added
}

// cyclesThrough returns likely cycles that an edge would close with one or two of the state's.
func (m remedier) cyclesThrough(added *store.Edge, gone map[*store.Edge]bool) (found []cycle) {
	const maxTried = 2000
	closes := func(c cycle) bool { return !gone[c[len(c)-1]] && c.possible() && c.isLikely() }
	for _, back := range m.byPair.between(pairOf(added).reversed()) {
		if c := (cycle{added, back}); closes(c) {
			return []cycle{c}
		}
	}
	onward := m.byPair.from(added.Wants.Table)
	for _, next := range onward[:min(len(onward), maxTried)] {
		if gone[next] || next.Direction != "" || next.Database != added.Database || next.Wants.Table == added.Held.Table || !waitsFor(added, next) {
			continue
		}
		back := m.byPair.between(tablePair{added.Database, next.Wants.Table, added.Held.Table})
		isKnown := m.reported[cycleID("", []string{next.Held.Table, next.Wants.Table})] || m.reported[cycleID("", []string{next.Wants.Table, added.Held.Table})]
		if at := slices.IndexFunc(back, func(e *store.Edge) bool { return closes(cycle{added, next, e}) }); at >= 0 && !isKnown {
			found = append(found, cycle{added, next, back[at]})
		}
	}
	return found
}

// A Guide is what the hints of errors need of a report: its order, and its fixes.
type Guide struct {
	*Order
	fixes []guidedFix
}

type guidedFix struct {
	steps  map[event.Step]bool
	remedy event.Remedy
}

// Guide returns the report's guide, which shares no memory with its state.
func (r *Report) Guide() *Guide {
	g := &Guide{Order: r.Order}
	r.Order.Place("") // it makes its index on first use, which goroutines must not do at once
	for _, f := range r.Parts {
		steps := map[event.Step]bool{}
		for _, e := range f.AllEdges() {
			steps[StepOf(r.State, e)] = true
		}
		if f.FixKind != "" && len(steps) > 0 {
			g.fixes = append(g.fixes, guidedFix{steps, f.Remedy})
		}
	}
	return g
}

// FixFor returns the fix of the finding that has all of some steps, if there is one.
func (g *Guide) FixFor(steps []event.Step) (event.Remedy, bool) {
	for _, f := range g.fixes {
		if len(steps) > 0 && !slices.ContainsFunc(steps, func(step event.Step) bool { return !f.steps[step] }) {
			return f.remedy, true
		}
	}
	return event.Remedy{}, false
}
