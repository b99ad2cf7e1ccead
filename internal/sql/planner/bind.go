package planner

import (
	"bytes"
	"cmp"
	"hash/crc32"
	"hash/maphash"
	"slices"

	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// maxRows bounds the rows that one statement can name. Past it they count as unknown.
const maxRows = lock.MaxLocks

// A Bound is one execution of a plan: the locks that it asks for, and what else it does to its session.
type Bound struct {
	Plan *Plan
	Text []byte

	Requests []lock.Request
	Hints    []lock.Hint // one for each request
	// Unlocks are the session-level advisory locks that it releases. An entry that is not Named may release any or all of them.
	Unlocks []lock.Request
	// Settings are its calls of set_config.
	Settings []lexer.Setting
	// Replan is set by the caller, not by Bind, if Plan.LacksDefinitions.
	Replan lock.Replan
	// MaySetRole is set if it may change the session's role in a way that Settings does not show.
	MaySetRole bool
	// Blind is set if some rows are locked whose keys neither the statement nor its result gives.
	Blind bool
}

// A Binder turns plans into lock requests. Its results are valid until its next call, which reuses their memory.
type Binder struct {
	bound   Bound
	learned []Learned

	args      *Args
	constants []constant
	hint      lock.Hint // of the request being bound
	cells     []byte    // encoded columns
	spans     []span    // into cells; empty for NULL
	keys      []byte
	rows      []lock.RowKey
	filters   lock.Filter
	unescaped []byte
	columns   []span // into spans, one per key part
	position  []span // per list: the present row and the number of rows
}

type span struct{ start, end int32 }

// Shrink drops the binder's references to the last statement, and frees its buffers if an unusually large statement grew them.
func (b *Binder) Shrink() {
	b.args = nil
	b.constants = nil
	b.bound.Text = nil
	if cap(b.cells)+cap(b.unescaped) > 16<<10 || cap(b.rows) > 1024 || cap(b.bound.Requests) > maxTargets*2 {
		*b = Binder{}
	}
}

// Bind computes one execution of a plan.
func (b *Binder) Bind(p *Plan, args *Args) *Bound {
	b.args = args
	b.constants = p.constants
	b.keys = b.keys[:0]
	b.rows = b.rows[:0]
	b.filters = b.filters[:0]

	bound := &b.bound
	bound.Plan = p
	bound.Text = args.Statement.Text
	bound.Blind = false
	bound.Replan = nil
	bound.Requests = bound.Requests[:0]
	bound.Hints = bound.Hints[:0]
	for _, t := range p.targets {
		last := len(bound.Requests)
		bound.Requests = append(bound.Requests, lock.Request{Claim: t.Claim})
		r := &bound.Requests[last]
		b.hint = lock.Hint{StatementFacts: &p.Source, Several: t.several, Excludes: t.excludes, Implied: t.implied}
		if !b.bind(t, r) && !b.keepTableLock(t, r) {
			bound.Requests = bound.Requests[:last]
			continue
		}
		bound.Hints = append(bound.Hints, b.hint)
		if !r.Named && !r.Mode.OnTable() && r.Origin.Traits().Keyed && r.Sequence != lock.Fed && p.LearnedKey(r.Part) == nil {
			bound.Blind = true
		}
	}
	bound.Unlocks = bound.Unlocks[:0]
	for _, t := range p.unlocks {
		r := lock.Request{Claim: t.Claim}
		b.bind(t, &r)
		bound.Unlocks = append(bound.Unlocks, r)
	}
	bound.Settings = b.appendSettings(bound.Settings[:0], p)
	setsUnknownVariable := len(bound.Settings) < len(p.settings)
	bound.MaySetRole = p.MaySetRole || setsUnknownVariable
	return bound
}

// keepTableLock is for a request that turns out to lock no row, as with a key that is NULL. It reports whether the statement
// still takes a table lock that no earlier request implies, and if so changes the request to that.
func (b *Binder) keepTableLock(t *target, r *lock.Request) bool {
	earlier := b.bound.Requests[:len(b.bound.Requests)-1]
	implies := func(other lock.Request) bool {
		return other.Table == t.Table && other.TableMode().Covers(t.TableMode())
	}
	if !t.Origin.Traits().AtParse || t.Mode.OnTable() || t.byOrigin && b.args.NoForeignKeys || slices.ContainsFunc(earlier, implies) {
		return false
	}
	*r = lock.Request{Claim: lock.Claim{Table: t.Table, Mode: t.TableMode(), Origin: lock.Read, Proof: lock.Granted, Part: t.Part, Via: t.Via}}
	r.Doubtful = t.Via != nil
	r.Deferred = t.Deferred
	return true
}

// bind fills in a request, and reports false if this execution does not take the lock.
func (b *Binder) bind(t *target, r *lock.Request) bool {
	if b.args.NoForeignKeys && (t.Origin.Traits().ByForeignKey || t.byOrigin) || b.underNewParent(t) {
		return false
	}
	r.Deferred = r.Deferred || t.deferrable && b.args.Deferring
	b.cells = b.cells[:0]
	b.spans = b.spans[:0]
	if !b.applyChanges(t, r) {
		return false
	}
	if t.Mode.OnTable() {
		return true
	}
	if t.strengthenedBy != nil && r.Mode < lock.ForUpdate && !b.args.NoForeignKeys {
		r.Mode = lock.ForUpdate
		r.MayRekey = false
		r.Via = cmp.Or(r.Via, t.strengthenedBy)
	}
	if t.sortedBy != nil && !b.rises(t.sortedBy) {
		r.Sequence = lock.Unordered
	}
	b.nameRows(t, r)
	r.Single = r.Single || len(r.Rows) == 1 && r.Key.Unique
	holds := b.truthOfAll(t.truths)
	b.hint.Vacuous = holds == never
	r.Exact = r.Exact && (r.Named || len(t.parts) == 0) && holds == always
	if t.limit.slot != noSlot {
		limit, known := b.encoded(t.limit, keys.Integer)
		r.Single = r.Single || known && keys.Int(limit) <= 1
		r.Exact = r.Exact && known && r.Named && keys.Int(limit) >= int64(len(r.Rows))
	}
	if r.Ordered() && (!r.Named || b.args.WantFilter) {
		b.filter(t, r)
	}
	return !r.Named || len(r.Rows) > 0
}

// applyChanges adjusts a request according to whether an UPDATE gives key columns new values. It reports false if the lock is
// then not taken.
//
// SET id = 9 WHERE id = 2 surely changes the key, SET id = 2 WHERE id = 2 surely does not, and SET id = $1 WHERE code = $2 possibly does.
func (b *Binder) applyChanges(t *target, r *lock.Request) bool {
	surely, possibly := b.changed(t.changes)
	switch {
	case t.onChange:
		r.Rewritten = !surely
		return possibly
	case t.unlessSame && !possibly:
		r.Origin = lock.Recheck
		return t.Origin != lock.Insert
	case t.unlessSame && t.Origin == lock.ForeignKey:
		r.Rewritten = r.Rewritten && !surely
	case surely && t.Origin.Traits().Target:
		// SET id = id + $1 leaves the key unchanged if $1 is 0, so the stronger mode is not certain.
		shifted := slices.ContainsFunc(t.changes, func(c change) bool { return c.always })
		r.MayRekey = (shifted || t.mayKeepKey) && r.Mode < lock.ForUpdate
		r.Mode = lock.ForUpdate
	case possibly && t.Origin.Traits().Target:
		r.MayRekey = true
	}
	return true
}

// underNewParent reports whether all of a target's rows refer, by a foreign key, to parent rows that this transaction inserted.
// Other transactions cannot see those parents, so they cannot have or lock such child rows.
func (b *Binder) underNewParent(t *target) bool {
	if b.args.Held == nil || b.args.Held.Len() == 0 || t.Origin == lock.Upsert { // an upsert's new rows must be in the ledger
		return false
	}
	keys, rows := len(b.keys), len(b.rows)
	for _, parent := range t.parents {
		b.cells = b.cells[:0]
		b.spans = b.spans[:0]
		own := b.name(parent) && len(b.rows) > rows
		for _, row := range b.rows[rows:] {
			own = own && b.args.Held.Created(parent.Table, parent.Key, row)
		}
		b.keys = b.keys[:keys]
		b.rows = b.rows[:rows]
		if own {
			return true
		}
	}
	return false
}

// changed says whether an UPDATE surely, or possibly, gives one of the columns a new value.
func (b *Binder) changed(changes []change) (surely, possibly bool) {
	for _, c := range changes {
		first := len(b.spans)
		if len(c.before.sources) == 0 || !b.read(c.after) || len(b.spans) != first+1 || !b.read(c.before) {
			surely = surely || c.always
			possibly = true
			continue
		}
		for _, old := range b.spans[first+1:] {
			if !bytes.Equal(b.bytes(old), b.bytes(b.spans[first])) {
				return true, true
			}
		}
	}
	return surely, possibly
}

// truthOfAll evaluates constant conditions, such as 1 = 1 or false.
func (b *Binder) truthOfAll(truths [][2]source) truth {
	result := always
	for _, pair := range truths {
		result = min(result, b.truthOf(pair[0], pair[1]))
	}
	return result
}

// truthOf evaluates a = other, or a by itself if other is computed.
func (b *Binder) truthOf(a, other source) truth {
	if other == computed {
		value, known := b.encoded(a, keys.Boolean)
		switch {
		case !known:
			return perhaps
		case value[1] == 1:
			return always
		}
		return never
	}
	left, known := b.scalar(a, keys.Text)
	right, alsoKnown := b.scalar(other, keys.Text)
	switch {
	case !known || !alsoKnown || left.Null || left.As != right.As:
		return perhaps
	case bytes.Equal(left.Data, right.Data):
		return always
	case len(left.Data) == 1 && len(right.Data) == 1:
		return never // as in 1 = 0; longer values may be two spellings of one
	}
	return perhaps
}

// filter gives a request the equalities of its WHERE clause, by which later statements can be compared with it.
func (b *Binder) filter(t *target, r *lock.Request) {
	start := len(b.filters)
	for _, e := range t.filter {
		b.cells = b.cells[:0]
		b.spans = b.spans[:0]
		if !b.read(e.column) {
			r.Exact = r.Exact && r.Named
			continue
		}
		b.filters = append(b.filters, lock.Equality{Column: uint16(e.index), Many: len(b.spans) != 1, Hash: maphash.Bytes(seed, b.cells)})
		if !r.Named {
			b.noteEquality(e, b.filters[len(b.filters)-1])
		}
	}
	if slices.ContainsFunc(b.filters[start:], func(e lock.Equality) bool { return e.Many }) {
		b.hint.Values = 0
	}
	r.Filter = b.filters[start:]
}

// noteEquality adds a condition on a column to the hint of a request whose rows no key names, such as state = 'new'. The
// encoded value must be in b.cells.
func (b *Binder) noteEquality(e equality, hashed lock.Equality) {
	b.hint.Values += hashed.Hash * uint64(2*e.index+1)
	isKind := e.typ.Kind == keys.Text || e.typ.Kind == keys.Enum || e.typ.Kind == keys.Boolean
	if isKind && !hashed.Many && b.hint.Condition == 0 {
		// This hash is saved and compared across runs, so it cannot use maphash, whose seed differs in each process.
		b.hint.Condition = lock.Condition(e.index+1)<<16 | lock.Condition(uint16(crc32.ChecksumIEEE(b.cells)))
	}
}
