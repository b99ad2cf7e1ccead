package audit

import (
	"math/bits"
	"slices"

	"pglockorder/internal/keyvalue"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

const (
	// maxSteps bounds the distinct pairs of statement and table that are followed in one transaction.
	maxSteps = 64
	// keyColumns is how many columns of a key have a direction of their own. Later ones share the last's.
	keyColumns = 3
	// maxSessionLocks bounds the session advisory locks that count as held when a transaction starts.
	maxSessionLocks = 4
	// sessionSearch is how many of the session's latest locks are looked at to see whether one is still held.
	sessionSearch = 32
)

// Steps is a set of a recorder's steps.
type Steps uint64

func (s Steps) has(i int) bool { return s&(1<<i) != 0 }

// A step is one statement's locking of one table in one mode, however often a transaction repeats it.
type step struct {
	table       *lock.Table
	key         *lock.Key
	mode        lock.Mode
	tableMode   lock.Mode
	origin      lock.Origin
	deferred    bool
	picks       bool // it takes whichever row is free, as a queue's worker does
	firstHand   bool // it has waited for a row that was not yet held exclusively
	row         RowTag
	fingerprint uint64
	shape       string
	statement   lock.Ref
	inSession   int // its statement in the session's ledger, plus one

	// The steps that were held when it could wait: at some time, and every time.
	after, always Steps
	// Those of the same table whose row it went above or below, by the column that decided, or took again more strongly.
	above, below [keyColumns]Steps
	upgrades     Steps
	strengthens  Steps // like upgrades, where the two modes do not conflict or the first was exclusive
	// The repeats of the statement that first did so, which may come from other call sites.
	rose, fell lock.Ref
}

// A Recorder follows the order in which one transaction takes its locks. The zero value is ready.
type Recorder struct {
	// Held is what is held now. Saving and restoring it follows a savepoint.
	Held Steps

	steps     []step
	session   Steps // those that an unlock can release
	overflown bool
}

// Reset readies the recorder for another transaction.
func (rec *Recorder) Reset() { *rec = Recorder{steps: rec.steps[:0]} }

// Note records a request of the statement that the ledger opened last, before the request is added to it.
func (rec *Recorder) Note(held policy.Held, r *lock.Request, statement lock.Ref) {
	if r.Origin == lock.Recheck || r.Rewritten {
		return
	}
	if rec.session&rec.Held != 0 {
		rec.dropReleased(held.Session)
	}
	if len(rec.steps) == 0 && held.Session.Len() > 0 {
		rec.inherit(held.Session)
	}
	mode := r.Mode
	tableMode := r.TableMode()
	if r.Origin == lock.Insert {
		mode = tableMode // nobody else can see the new rows
	}
	revisits, covered := false, false
	for i := range rec.steps {
		if s := &rec.steps[i]; s.table.ID == r.Table.ID && rec.Held.has(i) {
			if mode.OnTable() && s.tableMode.Covers(mode) || s.tableMode.Covers(lock.Exclusive) && !mode.OnTable() {
				return
			}
			revisits = true
			covered = covered || s.mode.Covers(mode) || s.origin == lock.Insert
		}
	}
	tx := held.Transaction
	waits := !r.NoWait && r.Sequence != lock.Fed
	var lowest lock.Value
	if r.Named {
		lowest = r.Rows[0]
	}
	var holding lock.Holding
	if revisits && !mode.OnTable() {
		surely, maybe, _ := tx.Searched(r)
		lowest, holding = firstFresh(held, r)
		if surely || r.Named && lowest == nil || r.Origin == lock.Cascade && tx.DeletedFrom(r.Table) {
			return
		}
		// Rows that may be the transaction's own, such as the unnamed parents of new children, get the benefit of the doubt.
		if tx.MayHoldByAnotherName(r) || covered && !r.Named && r.Origin == lock.ForeignKey {
			return
		}
		waits = waits && !maybe
	}

	source := tx.Statement(tx.Statements() - 1)
	at := rec.step(&r.Claim, mode, source, tagOf(r))
	if at < 0 {
		return
	}
	s := &rec.steps[at]
	if s.statement == (lock.Ref{}) {
		s.statement = statement
	}
	s.deferred = r.Deferred
	if s.deferred {
		return
	}
	if waits {
		s.after = s.after | rec.Held
		s.always = s.always & rec.Held
		if holding.Weaker.Exists() && !holding.Shared.Exists() && !r.Table.IsAdvisory() {
			s.strengthens |= rec.stepOf(tx, holding.Weaker)
		}
		s.firstHand = s.firstHand || !holding.Exclusive || len(r.Rows) != 1
		if holding.Shared.Exists() {
			s.upgrades |= rec.stepOf(tx, holding.Shared)
		} else if !mode.OnTable() && (revisits || !r.Single) && !r.Table.AnyOrder && !held.Guarded(r.Table) {
			rec.noteDirections(held, r, at, lowest)
			if s.rose == (lock.Ref{}) && s.above != [keyColumns]Steps{} {
				s.rose = statement
			}
			if s.fell == (lock.Ref{}) && s.below != [keyColumns]Steps{} {
				s.fell = statement
			}
		}
	}
	rec.Held |= 1 << at
	if r.Session {
		rec.session |= 1 << at
	}
}

func (rec *Recorder) dropReleased(session *lock.Ledger) {
	for i := range rec.steps {
		stays := !rec.session.has(i)
		for n := session.Len() - 1; !stays && n >= max(0, session.Len()-sessionSearch); n-- {
			l := session.At(n)
			stays = l.State.Counts() && rec.steps[i].row.overlaps(tagOfRow(l.Value))
		}
		if !stays {
			rec.Held &^= 1 << i
		}
	}
}

func firstFresh(held policy.Held, r *lock.Request) (lock.Value, lock.Holding) {
	for _, row := range r.Rows {
		h := held.Transaction.Holding(r.Table, r.Key, row, r.Mode)
		if h.Enough || r.Table.IsAdvisory() && held.Session.Holding(r.Table, r.Key, row, r.Mode).Enough {
			continue
		}
		if h.Exclusive {
			h.Shared = lock.Lock{}
		}
		return row, h
	}
	return nil, lock.Holding{}
}

// inherit makes steps of the latest advisory locks that the session holds.
func (rec *Recorder) inherit(session *lock.Ledger) {
	for i := max(0, session.Len()-maxSessionLocks); i < session.Len(); i++ {
		if l := session.At(i); l.State.Counts() {
			at := rec.step(l.Claim, l.Mode, session.Statement(l.Statement), tagOfRow(l.Value))
			rec.steps[at].inSession = l.Statement + 1
			rec.Held = rec.Held | 1<<at
			rec.session = rec.session | 1<<at
		}
	}
}

// step finds or adds a step. With no room left, it makes do with another statement's, or gives -1.
func (rec *Recorder) step(r *lock.Claim, mode lock.Mode, source *lock.Statement, row RowTag) int {
	full := len(rec.steps) == maxSteps
	for i := range rec.steps {
		s := &rec.steps[i]
		// Advisory locks of different keys often have nothing to do with each other, so a few get steps of their own.
		apart := r.Table.IsAdvisory() && s.row != row && len(rec.steps) < maxSessionLocks
		if s.table.ID == r.Table.ID && s.mode == mode && (s.fingerprint == source.Fingerprint && s.origin == r.Origin && !apart || full) {
			s.row = s.row.with(row)
			return i
		}
	}
	rec.overflown = rec.overflown || full
	if full {
		return -1
	}
	rec.steps = append(rec.steps, step{
		table: r.Table, key: r.Key, mode: mode, tableMode: r.TableMode(), origin: r.Origin, row: row, picks: r.NoWait && !r.Exact && !r.Table.IsAdvisory() && row == Varied,
		fingerprint: source.Fingerprint, shape: source.Shape, always: ^Steps(0),
	})
	return len(rec.steps) - 1
}

func (rec *Recorder) stepOf(in *lock.Ledger, l lock.Lock) (found Steps) {
	fingerprint := in.Statement(l.Statement).Fingerprint
	tag := tagOfRow(l.Value)
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID == l.Table.ID && s.mode == l.Mode && s.fingerprint == fingerprint && (s.row == tag || s.row == Varied) {
			found = 1 << i
		}
	}
	return found
}

func (rec *Recorder) noteDirections(held policy.Held, r *lock.Request, at int, lowest lock.Value) {
	s := &rec.steps[at]
	if r.Key == nil || r.Key.Order == lock.Computed {
		return
	}
	if !r.Named {
		if r.Sequence == lock.Sorted || r.Sequence == lock.Reversed {
			s.went(r.Key, 0, r.Sequence == lock.Sorted, 1<<at)
		}
		return
	}
	for _, in := range [...]*lock.Ledger{held.Transaction, held.Session} {
		for _, class := range [...]lock.Class{lock.InOrder, lock.Pinned} {
			if top := in.Highest(r.Table, r.Key, class); top.Exists() {
				s.compare(r.Key, top.Value, lowest, rec.stepOf(in, top))
			}
		}
	}
	if r.Sequence == lock.Unordered || r.Single {
		return
	}
	// Rows that are already held may be listed in any order.
	var previous lock.Value
	for _, row := range r.Rows {
		if held.Transaction.Holding(r.Table, r.Key, row, r.Mode).Enough {
			continue
		}
		if previous != nil {
			s.compare(r.Key, previous, row, 1<<at)
		}
		previous = row
	}
}

func (s *step) compare(key *lock.Key, before, row lock.Value, holder Steps) {
	column, offset := keyvalue.Difference(before, row)
	if offset == len(row) || offset == len(before) {
		return
	}
	// Between lower-case letters and digits, collations agree with bytes.
	plain := func(c byte) bool { return c >= 'a' && c <= 'z' || c >= '0' && c <= '9' }
	if key.Order != lock.Linguistic || plain(before[offset]) && plain(row[offset]) {
		s.went(key, column, before[offset] < row[offset], holder)
	}
}

// went records a direction as the column's own values run, whichever way the configured key sorts them.
func (s *step) went(key *lock.Key, column int, forward bool, holder Steps) {
	slot := min(column, keyColumns-1)
	s.key = key
	if forward != key.Columns[column].Descending {
		s.above[slot] |= holder
	} else {
		s.below[slot] |= holder
	}
}

// finish runs the deferred checks, and returns a hash of the sequence, or false if it has no edge.
func (rec *Recorder) finish(held policy.Held, hash uint64) (_ uint64, edges bool) {
	if slices.ContainsFunc(rec.steps, func(s step) bool { return s.deferred }) {
		held.Transaction.Deferred(func(check, top lock.Lock) { rec.noteDeferred(held, check, top) })
	}
	mix := func(n uint64) { hash = (hash ^ n ^ hash>>29) * 0x9e3779b97f4a7c15 }
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.deferred && !rec.holdsParent(s) {
			s.after = rec.Held
			s.always = rec.Held
			s.firstHand = true
		}
		if !s.firstHand {
			hash++
		}
		mix(s.fingerprint + uint64(s.table.ID)<<16 + uint64(s.mode)<<8 + uint64(s.origin))
		mix(uint64(s.after + s.always<<1 + s.upgrades<<2 + s.strengthens<<3))
		directed := s.above != [keyColumns]Steps{} || s.below != [keyColumns]Steps{}
		for column := 0; directed && column < keyColumns; column++ {
			mix(uint64(s.above[column]))
			mix(uint64(s.below[column]))
		}
		edges = edges || directed || s.after != 0
	}
	return hash, edges
}

// noteDeferred records that a deferred check waits for its row, and where that lies from the highest one held.
func (rec *Recorder) noteDeferred(held policy.Held, check, top lock.Lock) {
	at := bits.TrailingZeros64(uint64(rec.stepOf(held.Transaction, check)))
	if at == maxSteps || !top.Exists() || check.Table.AnyOrder || held.Guarded(check.Table) {
		return
	}
	s := &rec.steps[at]
	s.after = rec.Held
	s.always = rec.Held
	s.firstHand = true
	s.rose = s.statement
	s.fell = s.statement
	s.compare(check.Key, top.Value, check.Value, rec.stepOf(held.Transaction, top))
}

// holdsParent reports whether the row of a deferred check may have been locked or created since, so that it does not wait.
func (rec *Recorder) holdsParent(check *step) bool {
	for i := range rec.steps {
		s := &rec.steps[i]
		if rec.Held.has(i) && s.table.ID == check.table.ID && (s.mode.Covers(check.mode) || s.origin == lock.Insert) && s.row.overlaps(check.row) {
			return true
		}
	}
	return false
}

// advisoryKeys is a hash of the advisory locks that were taken, or 0 if no key is known.
func (rec *Recorder) advisoryKeys() (hash uint64) {
	for i := range rec.steps {
		if s := &rec.steps[i]; s.table.IsAdvisory() {
			hash = hash*0x9e3779b97f4a7c15 + uint64(s.row)
		}
	}
	return hash
}

func (rec *Recorder) migrates() bool {
	return slices.ContainsFunc(rec.steps, func(s step) bool { return s.origin == lock.DDL })
}
