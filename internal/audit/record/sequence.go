package record

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// A sequence is the list of steps that some transactions have in common, with how often it was seen.
type sequence struct {
	database, application string
	steps                 []step
	sql                   map[lock.Ref][]byte
	dialect               lexer.Dialect
	migration, fixture    bool
	autocommit            bool
	count, rejectable     int64
	first, last           time.Duration
}

func wallTime(at time.Duration) time.Time {
	return time.Now().Add(at - event.Now()).UTC().Truncate(time.Second)
}

// text returns one of a step's statements as the state stores it: without literals, shortened, and with a note of the
// function or trigger that took the lock.
func (q *sequence) text(s *step, statement lock.Ref) string {
	text := s.shape
	if sql := q.sql[statement]; len(sql) > 0 {
		text = strings.ToValidUTF8(lexer.Redacted(sql, q.dialect), "?")
	}
	if s.via != nil {
		text = store.WithBody(text, s.via)
	}
	return store.Shorten(text)
}

// describe returns a name for the transaction, and its statements one to a line. The name comes from a call-site comment, or
// else from the first statement that is not a plain read.
func (q *sequence) describe(texts []string) (name, whole string) {
	const mostOfOne, most = 300, 8 << 10
	var firstWrite string
	var lines []string
	for i, text := range texts {
		s := &q.steps[i]
		if i > 0 && s.statement == q.steps[i-1].statement {
			continue
		}
		name = cmp.Or(name, callsite.Of(text).Name)
		if s.source != nil && s.origin != lock.Read {
			firstWrite = cmp.Or(firstWrite, "begins with "+event.Clip(s.source.ShortForm, mostOfOne))
		}
		lines = append(lines, event.OneLine(store.ShortenTo(text, mostOfOne)))
	}
	return cmp.Or(name, firstWrite), event.Clip(strings.Join(lines, "\n"), most)
}

// A folding turns a sequence into the edges of a state.
type folding struct {
	*sequence
	state       *store.State
	tally       store.Tally
	ends        []store.End
	texts       []store.TextID
	transaction store.TextID
}

func (q *sequence) addTo(state *store.State) {
	state.MakeRoomForTexts()
	f := folding{sequence: q, state: state}
	f.tally = store.Tally{Count: q.count, First: wallTime(q.first), Last: wallTime(q.last), Applications: []string{q.application}}
	var texts []string
	for i := range q.steps {
		s := &q.steps[i]
		end := store.End{Table: state.AddTable(s.table), Mode: s.mode, Origin: s.origin, Through: s.through}
		if s.table.IsAdvisory() {
			end.Row = s.row
		}
		texts = append(texts, q.text(s, s.statement))
		f.ends = append(f.ends, end)
		f.texts = append(f.texts, state.AddText(texts[i]))
	}
	name, whole := q.describe(texts)
	f.transaction = state.AddTransaction(whole)
	state.AddOutline(f.transaction, f.outline())
	if name != "" {
		state.AddKind(name, store.Traffic{Transactions: q.count, Rejectable: q.rejectable, LastRejectable: f.tally.Last, Senders: f.tally.Applications})
	}
	for j := range q.steps {
		f.addEdgesTo(j)
	}
}

// outline lists the sequence's steps, but for plain reads.
func (f *folding) outline() *store.LockOutline {
	o := &store.LockOutline{Autocommit: f.autocommit}
	for i, end := range f.ends {
		if end.Origin != lock.Read && len(o.Steps) < store.MaxOutline {
			o.Steps = append(o.Steps, store.OutlineStep{
				Statement:   f.texts[i],
				Fingerprint: event.Fingerprint(f.steps[i].fingerprint),
				Table:       end.Table,
				Mode:        end.Mode,
				Origin:      end.Origin,
				Through:     end.Through,
			})
		}
	}
	return o
}

// maxStepsWithWeakEdges is how many of a transaction's first steps get edges between two weak table locks (ROW EXCLUSIVE or
// weaker). Such an edge can deadlock only with a migration, and a long transaction would have very many of them.
const maxStepsWithWeakEdges = 64

func (f *folding) addEdgesTo(j int) {
	wants := &f.steps[j]
	gates := f.gates(wants, f.ends)
	var shortForm store.TextID
	if wants.source != nil {
		shortForm = f.state.AddText(event.ClipShortForm(wants.source.ShortForm))
	}
	for i := range f.steps {
		held := &f.steps[i]
		if j >= maxStepsWithWeakEdges && held.isWeak() && wants.isWeak() && i != j {
			continue
		}
		for _, way := range f.ways(i, j) {
			e := store.Edge{
				EdgeKey: store.EdgeKey{
					Database: f.database, Held: f.ends[i], Wants: f.ends[j], Way: way, Already: f.already(wants, i),
					Migration: f.migration, Statement: shortForm, Traits: f.traits(i, j, way),
				},
				Gates:          f.guarding(gates, i, j),
				Tally:          f.tally,
				Uses:           []store.Use{f.use(i, j, way)},
				Pair:           uint32(held.fingerprint+wants.fingerprint) | 1,
				HeldCondition:  held.condition,
				WantsCondition: wants.condition,
			}
			if held.origin == lock.Upsert && wants.origin == lock.ForeignKey && held.fingerprint == wants.fingerprint {
				e.Held.Origin = lock.Insert // an upsert checks its parent only if the row is new
			}
			f.state.AddEdge(&e)
		}
	}
}

func (s *step) isWeak() bool { return s.mode.OnTable() && s.mode <= lock.RowExclusive }

func (f *folding) use(i, j int, way store.Way) store.Use {
	wants := &f.steps[j]
	use := store.Use{Held: f.texts[i], Wants: f.texts[j], Fingerprint: event.Fingerprint(wants.fingerprint), Count: f.count, Transaction: f.transaction}
	use.HeldFingerprint = event.Fingerprint(f.steps[i].fingerprint)
	switch way.Direction {
	case store.Rising:
		use.Wants = f.state.AddText(f.text(wants, wants.rose))
	case store.Falling:
		use.Wants = f.state.AddText(f.text(wants, wants.fell))
	case store.Crossed:
		use.Held = f.state.AddText(f.text(wants, wants.crossed[0]))
		use.Wants = f.state.AddText(f.text(wants, wants.crossed[1]))
	}
	return use
}

func (q *sequence) traits(i, j int, way store.Way) (traits store.EdgeTraits) {
	held, wants := &q.steps[i], &q.steps[j]
	inBody := held.via != nil || wants.via != nil
	directed := way.Direction == store.Rising || way.Direction == store.Falling
	// Taking a table lock after a weaker lock breaks the upgrade rule only if the rules count that weaker lock as
	// upgradable.
	weakUpgrade := way.Direction == store.Upgrade && !wants.upgrades.has(i) && !held.origin.Traits().Upgradable
	note := func(trait store.EdgeTraits, has bool) {
		if has {
			traits |= trait
		}
	}
	between := way.Direction == ""
	note(store.Loop, between && !wants.firstAfter.has(i))
	note(store.Fixture, q.fixture || held.empties() && wants.empties())
	note(store.ToParent, between && slices.Contains(held.table.Owners, wants.table.ID))
	note(store.ToChild, between && slices.Contains(wants.table.Owners, held.table.ID))
	note(store.OnlyLogged, held.via.InBody() || wants.via.InBody() || inBody && !between && !directed)
	note(store.OnlyLogged, way.Direction.IsAlone() || weakUpgrade || wants.loggedAfter.has(i))
	note(store.Loop, way.Direction == store.Unkeyed && i == j && wants.unkeyed.has(j))
	note(store.IfMatched, wants.missedAfter.has(i) && i != j)
	note(store.ByOrderBy, directed && i == j && wants.isSorted)
	note(store.HeldUntaken, held.mayBeUntaken())
	note(store.WantsUntaken, wants.mayBeUntaken())
	note(store.OnlyLogged, directed && (wants.byOrderBy || wants.key.Order == lock.Linguistic))
	return traits
}

// ways lists the kinds of edge from step i to step j.
func (q *sequence) ways(i, j int) (ways []store.Way) {
	held, wants := &q.steps[i], &q.steps[j]
	if i == j && wants.bulk {
		ways = append(ways, store.Way{Direction: store.Bulk})
	}
	if i == j && wants.isCrossed {
		ways = append(ways, store.Way{Direction: store.Crossed, Key: store.KeyName(wants.crossedKey)})
	}
	if i == j && wants.excludes {
		ways = append(ways, store.Way{Direction: store.Overlapping})
	}
	if i == j && wants.uncounted || wants.unkeyed.has(i) {
		ways = append(ways, store.Way{Direction: store.Unkeyed})
	}
	if held.table.ID != wants.table.ID {
		if held.inSession > 0 && !held.noWait && wants.source != nil && wants.source.AwaitsSnapshots {
			ways = append(ways, store.Way{Direction: store.Snapshot})
		}
		if wants.after.has(i) && (held.fingerprint != wants.fingerprint || !wants.discards() || held.implied || wants.implied) {
			ways = append(ways, store.Way{})
		}
		return ways
	}
	onTable := wants.after.has(i) && wants.tableMode.Conflicts(held.tableMode) && !held.tableMode.IsExclusive()
	if wants.upgrades.has(i) || onTable {
		ways = append(ways, store.Way{Direction: store.Upgrade})
	}
	if wants.strengthens.has(i) {
		ways = append(ways, store.Way{Direction: store.Stronger})
	}
	if wants.after.has(i) && held.row != store.Varied && wants.row != store.Varied && held.row != wants.row && wants.table.IsAdvisory() && (held.computed() || wants.computed()) {
		ways = append(ways, store.Way{Direction: store.Across})
	}
	for column := range store.KeyColumns {
		if wants.above[column].has(i) {
			ways = append(ways, store.Way{Direction: store.Rising, Key: store.KeyName(wants.key), Column: column})
		}
		if wants.below[column].has(i) {
			ways = append(ways, store.Way{Direction: store.Falling, Key: store.KeyName(wants.key), Column: column})
		}
	}
	return ways
}

func (s *step) computed() bool { return s.key != nil && s.key.Order == lock.Computed }

// discards reports whether the step is a TRUNCATE or DROP TABLE that the client sent itself. Those are assumed not to run at
// the same time as ordinary traffic.
func (s *step) discards() bool {
	return s.origin == lock.DDL && s.via == nil && s.source != nil && s.source.DiscardsTables
}

// empties reports whether the step is the client's own DELETE of all of a table's rows.
func (s *step) empties() bool { return s.via == nil && s.source != nil && s.source.EmptiesTable }

// already returns the strongest table-level lock that was always held on the wanted table, leaving out step i. For a FOR
// UPDATE on a row that was already held exclusively, it returns FOR NO KEY UPDATE instead, unless the table lock is stronger
// than ROW EXCLUSIVE. Package predict uses this to rule out waits that cannot happen.
func (q *sequence) already(wants *step, i int) (mode lock.Mode) {
	for g := range q.steps {
		if s := &q.steps[g]; g != i && wants.always.has(g) && wants.after.has(g) && s.table.ID == wants.table.ID {
			mode = max(mode, s.tableMode)
		}
	}
	if wants.mode == lock.ForUpdate && !wants.firstHand && mode <= lock.RowExclusive {
		return lock.ForNoKeyUpdate
	}
	return mode
}

type gateStep struct {
	store.Gate
	index int
}

// gates lists the locks that can block other transactions, and that were held every time the step could wait. See
// store.Gate.
func (q *sequence) gates(wants *step, ends []store.End) (gates []gateStep) {
	var unsure []gateStep // taken only under a condition; listed last, so that they never displace a sure gate
	for g := range q.steps {
		s := &q.steps[g]
		keepsOut := s.mode.IsExclusive() || s.mode == lock.ForShare || s.mode == lock.AdvisoryShared || s.mode == lock.Share
		if !wants.always.has(g) || !keepsOut || s.origin == lock.Cascade {
			continue
		}
		gate := store.Gate{Table: ends[g].Table, Mode: s.mode, Row: s.row, Deliberate: s.origin == lock.Select && !s.picks || s.origin == lock.Advisory}
		gate.Unsure = s.isUnsure() || s.unmatched
		switch {
		case !gate.Unsure:
			gates = append(gates, gateStep{gate, g})
		case (gate.Deliberate || s.origin == lock.LockTable) && len(unsure) < store.MaxGates:
			unsure = append(unsure, gateStep{gate, g})
		}
		if len(gates) > store.MaxGates {
			break
		}
	}
	return append(gates, unsure...)
}

// guarding picks the gates of the edge from step i to step j.
func (q *sequence) guarding(gates []gateStep, i, j int) (picked []store.Gate) {
	for _, g := range gates {
		if g.index == j || g.index == i && !g.Mode.OnTable() || len(picked) == store.MaxGates {
			continue
		}
		id := q.steps[g.index].table.ID
		inside := id == q.steps[i].table.ID || id == q.steps[j].table.ID
		g.Owner = !inside && slices.Contains(q.steps[i].table.Owners, id) && slices.Contains(q.steps[j].table.Owners, id)
		shared := slices.Contains(q.steps[i].table.SharedBy, id) && slices.Contains(q.steps[j].table.SharedBy, id)
		g.Deliberate = g.Deliberate && !inside && !shared
		picked = append(picked, g.Gate)
	}
	return picked
}
