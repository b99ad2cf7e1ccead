package predict

import (
	"cmp"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/lexer"
)

// A Matcher finds the transactions of a state that could have made a deadlock, of which only the waiting statements are known.
type Matcher struct {
	state   *store.State
	order   *Order
	byShape map[string][]usedEdge // by the shape of the statement that waits
	shapes  []string              // sorted
}

type usedEdge struct {
	*store.Edge
	use store.Use
}

// NewMatcher indexes a state.
func NewMatcher(original *store.State) *Matcher {
	s := prepare(original, Families(original))
	m := &Matcher{state: s, order: pairsOf(s).order(s), byShape: map[string][]usedEdge{}}
	shapeOf := map[store.TextID]string{}
	for _, e := range s.Edges {
		for _, use := range e.Uses {
			shape, isKnown := shapeOf[use.Wants]
			if !isKnown {
				shape = leadingShape(s.Text(use.Wants))
				shapeOf[use.Wants] = shape
			}
			if len(m.byShape[shape]) == 0 {
				m.shapes = append(m.shapes, shape)
			}
			m.byShape[shape] = append(m.byShape[shape], usedEdge{e, use})
		}
	}
	slices.Sort(m.shapes)
	return m
}

// leadingShape returns the shape of a statement that may be cut short, as far as that can be read.
func leadingShape(sql string) string {
	var scanned lexer.Statement
	for range 3 {
		scanned.ScanFirst([]byte(sql), lexer.Dialect{})
		at := strings.LastIndexAny(sql, `'"`)
		if scanned.Flaw != lexer.Unterminated {
			break
		}
		sql = sql[:max(at, strings.LastIndex(sql, "/*"), 0)]
	}
	return string(scanned.Shape)
}

// A WaitingParty is what a log says of one party.
type WaitingParty struct {
	Statement string
	// IsCut is set if the statement may be only the start of the real one.
	IsCut bool
	// Table is the bare name of the table that it waited in, if that is known.
	Table string
}

// cutSlack is how much of a cut statement's shape may differ from the whole one's: its last token, or a list that it ends in.
const cutSlack = 120

func (m *Matcher) candidates(p WaitingParty) (found []usedEdge) {
	shape := leadingShape(p.Statement)
	found = m.byShape[shape]
	if len(found) == 0 && p.IsCut && len(shape) > 2*cutSlack {
		start := shape[:len(shape)-cutSlack]
		at, _ := slices.BinarySearch(m.shapes, start)
		for ; at < len(m.shapes) && strings.HasPrefix(m.shapes[at], start); at++ {
			found = append(found, m.byShape[m.shapes[at]]...)
		}
	}
	found = slices.DeleteFunc(slices.Clone(found), func(u usedEdge) bool {
		return p.Table != "" && m.state.Tables[u.Wants.Table].Name != p.Table
	})
	site := callsite.Of(p.Statement)
	isElsewhere := func(u usedEdge) bool { return callsite.Of(m.state.Text(u.use.Wants)) != site }
	if atSite := slices.DeleteFunc(slices.Clone(found), isElsewhere); len(atSite) > 0 && site != (callsite.Location{}) {
		found = atSite
	}
	// Of the edges between two locks, the one whose held statement came first is kept, since that took the lock.
	slices.SortStableFunc(found, func(a, b usedEdge) int {
		return cmp.Or(compareBool(a.isDoubtful(), b.isDoubtful()), m.heldAt(a)-m.heldAt(b), cmp.Compare(b.use.Count, a.use.Count))
	})
	seen := map[[2]store.End]bool{}
	return slices.DeleteFunc(found, func(u usedEdge) bool {
		isKnown := seen[[2]store.End{u.Held, u.Wants}]
		seen[[2]store.End{u.Held, u.Wants}] = true
		return isKnown
	})
}

func (u usedEdge) isDoubtful() bool { return u.Has(store.HeldUntaken | store.WantsUntaken) }

// heldAt returns the place of an edge's held statement in its transaction.
func (m *Matcher) heldAt(u usedEdge) int {
	outline := m.state.Outlines[u.use.Transaction]
	if outline == nil {
		return store.MaxOutline
	}
	return slices.IndexFunc(outline.Steps, func(step store.OutlineStep) bool { return step.Fingerprint == u.use.HeldFingerprint })
}

// Match returns the likeliest cycle in which each party waits with its statement, as a deadlock that has not been counted yet.
func (m *Matcher) Match(parties []WaitingParty) (o store.Observation, isFound bool) {
	var choices [][]usedEdge
	for _, p := range parties {
		choices = append(choices, m.candidates(p))
	}
	search := ringSearch{choices: choices, budget: 200_000}
	search.extend(nil, 0)
	if search.best == nil {
		return o, false
	}
	o = store.Observation{Kind: store.Deadlock, Severity: store.Error}
	var c cycle
	for _, u := range search.best {
		e := u.Clone()
		e.Uses = []store.Use{u.use}
		c = append(c, e)
	}
	blamed := max(0, slices.IndexFunc(c, func(e *store.Edge) bool { return e.Migration || m.order.IsAgainst(e) }))
	d := describer{state: m.state, order: m.order}
	var contenders []fix.Contender
	for i, e := range c {
		o.Interleaving = append(o.Interleaving, d.column(c, i, i == blamed))
		o.Tables = store.Union(o.Tables, []string{e.Held.Table}, len(c))
		o.Statements = store.Union(o.Statements, []string{m.state.Text(e.Uses[0].Held), m.state.Text(e.Uses[0].Wants)}, 2*len(c))
		o.Steps = store.Union(o.Steps, []event.Step{StepOf(m.state, e)}, len(c))
		next := c[(blamed+i)%len(c)]
		contenders = append(contenders, partyOf(m.state, m.order, next, next.Uses[0]))
	}
	o.Remedy = fix.First(contenders, m.order)
	return o, true
}

// A ringSearch picks one edge for each party, so that each can wait for the next.
type ringSearch struct {
	choices  [][]usedEdge
	budget   int
	best     []usedEdge
	bestCost int
}

func (r *ringSearch) extend(ring []usedEdge, cost int) {
	if r.best != nil && cost >= r.bestCost {
		return
	}
	if len(ring) == len(r.choices) {
		if last := ring[len(ring)-1]; canWaitFor(last, ring[0]) {
			r.best = slices.Clone(ring)
			r.bestCost = cost
		}
		return
	}
	for _, u := range r.choices[len(ring)] {
		if r.budget--; r.budget > 0 && (len(ring) == 0 || canWaitFor(ring[len(ring)-1], u)) {
			r.extend(append(ring, u), cost+u.cost())
		}
	}
}

func canWaitFor(u, holder usedEdge) bool {
	return u.Wants.Table == holder.Held.Table && waitsFor(u.Edge, holder.Edge)
}

// cost says how unlikely an edge is to be the one. A lock that may not be taken is unlikely, and so is a wait in a later round
// of a loop, or for a foreign key that is only checked again.
func (u usedEdge) cost() (cost int) {
	for _, isUnlikely := range []bool{u.Has(store.HeldUntaken), u.Has(store.WantsUntaken), u.Has(store.Loop), u.Direction == store.Unkeyed} {
		if isUnlikely {
			cost++
		}
	}
	return cost
}
