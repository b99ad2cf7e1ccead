package record

import (
	"math/bits"
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/need"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

const (
	// maxSteps bounds the distinct pairs of statement and table that are followed in one transaction.
	maxSteps = 64
	// maxSessionLocks bounds the session advisory locks that count as held when a transaction starts.
	maxSessionLocks = 4
	// sessionSearch is how many of the session's latest locks are looked at to see whether one is still held.
	sessionSearch = 32
)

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
//
// After UPDATE a, UPDATE b and UPDATE a of a lower row, there are two steps. The step of b came after {a}.
// The step of a came after {a, b} the second time, and went below {a}.
func (rec *Recorder) Note(held policy.Held, r *lock.Request, statement lock.Ref) {
	if r.Origin == lock.Recheck || r.Rewritten {
		return
	}
	rec.followSession(held.Session)
	mode := r.Mode
	if r.Origin == lock.Insert {
		mode = r.TableMode() // nobody else can see the new rows
	}
	earlier := rec.earlierIn(r.Table, mode)
	if earlier.coversTable {
		return
	}
	var rows need.Rows
	if earlier.exists && !mode.OnTable() {
		rows.Assess(held.Transaction, held.Session, r)
		if rows.AllHeld || mayBeOwn(held.Transaction, r, earlier) {
			return
		}
	} else if r.Named {
		rows.First = r.Rows[0]
	}

	source := held.Transaction.Statement(held.Transaction.Statements() - 1)
	at := rec.step(&r.Claim, mode, source, store.TagOf(r))
	if at < 0 {
		return
	}
	s := &rec.steps[at]
	if s.statement == (lock.Ref{}) {
		s.statement = statement
	}
	wait := need.WaitOf(&r.Claim)
	s.deferred = wait == need.AtCommit
	if s.deferred {
		return
	}
	if wait == need.Now && !rows.MaybeFound {
		upgrades := rec.noteWait(held.Transaction, r, s, &rows.OnFirst)
		severalRows := earlier.exists || !r.Single
		if !upgrades && !mode.OnTable() && severalRows && !r.Table.AnyOrder && !held.Guarded(r.Table) {
			rec.noteDirections(held, r, at, rows.First)
			s.noteCallSites(statement)
		}
	}
	rec.Held |= 1 << at
	if r.Session {
		rec.session |= 1 << at
	}
}

// earlierSteps sums up the held steps of one table, with a view to a request in some mode.
type earlierSteps struct {
	exists      bool
	coversTable bool // a table lock makes the request needless
	coversMode  bool // some rows are held strongly enough, or are new
}

func (rec *Recorder) earlierIn(table *lock.Table, mode lock.Mode) (earlier earlierSteps) {
	covering := lock.Exclusive
	if mode.OnTable() {
		covering = mode
	}
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID == table.ID && rec.Held.has(i) {
			earlier.exists = true
			earlier.coversTable = earlier.coversTable || s.tableMode.Covers(covering)
			earlier.coversMode = earlier.coversMode || s.mode.Covers(mode) || s.origin == lock.Insert
		}
	}
	return earlier
}

// mayBeOwn gives the benefit of the doubt to rows that may be the transaction's own, such as the unnamed parents of new children.
func mayBeOwn(tx *lock.Ledger, r *lock.Request, earlier earlierSteps) bool {
	switch {
	case r.Origin == lock.Cascade && tx.DeletedFrom(r.Table):
		return true
	case r.Origin == lock.ForeignKey && !r.Named && earlier.coversMode:
		return true
	}
	return tx.MayHoldByAnotherName(r)
}

// noteWait records that a step can wait while the present steps are held, and reports whether it upgrades a shared lock.
func (rec *Recorder) noteWait(tx *lock.Ledger, r *lock.Request, s *step, onRow *lock.Holding) (upgrades bool) {
	s.after |= rec.Held
	s.always &= rec.Held
	s.firstHand = s.firstHand || !onRow.Exclusive || len(r.Rows) != 1
	upgrades = onRow.Shared.Exists() && !onRow.Exclusive
	if upgrades {
		s.upgrades |= rec.stepOf(tx, onRow.Shared)
	} else if onRow.Weaker.Exists() && !r.Table.IsAdvisory() {
		s.strengthens |= rec.stepOf(tx, onRow.Weaker)
	}
	return upgrades
}

// followSession keeps the steps in line with the advisory locks that outlive transactions.
func (rec *Recorder) followSession(session *lock.Ledger) {
	if rec.session&rec.Held != 0 {
		rec.dropReleased(session)
	}
	if len(rec.steps) == 0 && session.Len() > 0 {
		rec.inherit(session)
	}
}

func (rec *Recorder) dropReleased(session *lock.Ledger) {
	for i := range rec.steps {
		stays := !rec.session.has(i)
		for n := session.Len() - 1; !stays && n >= max(0, session.Len()-sessionSearch); n-- {
			l := session.At(n)
			stays = l.State.Counts() && rec.steps[i].row.Overlaps(store.TagOfRow(l.Value))
		}
		if !stays {
			rec.Held &^= 1 << i
		}
	}
}

// inherit makes steps of the latest advisory locks that the session holds.
func (rec *Recorder) inherit(session *lock.Ledger) {
	for i := max(0, session.Len()-maxSessionLocks); i < session.Len(); i++ {
		if l := session.At(i); l.State.Counts() {
			at := rec.step(l.Claim, l.Mode, session.Statement(l.Statement), store.TagOfRow(l.Value))
			rec.steps[at].inSession = l.Statement + 1
			rec.Held = rec.Held | 1<<at
			rec.session = rec.session | 1<<at
		}
	}
}

// step finds or adds a step. With no room left, it makes do with another statement's, or gives -1.
func (rec *Recorder) step(c *lock.Claim, mode lock.Mode, source *lock.Statement, row store.RowTag) int {
	full := len(rec.steps) == maxSteps
	namedBy := keyID(c, mode)
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID != c.Table.ID || s.mode != mode {
			continue
		}
		// Advisory locks of different keys often have nothing to do with each other, so a few get steps of their own.
		apart := c.Table.IsAdvisory() && s.row != row && len(rec.steps) < maxSessionLocks
		same := s.fingerprint == source.Fingerprint && s.origin == c.Origin && s.namedBy == namedBy
		if same && !apart || full {
			s.row = s.row.With(row)
			return i
		}
	}
	if full {
		rec.overflown = true
		return -1
	}
	rec.steps = append(rec.steps, step{
		table:       c.Table,
		key:         c.Key,
		namedBy:     namedBy,
		mode:        mode,
		tableMode:   c.TableMode(),
		origin:      c.Origin,
		row:         row,
		picks:       c.NoWait && !c.Exact && !c.Table.IsAdvisory() && row == store.Varied,
		fingerprint: source.Fingerprint,
		shape:       source.Shape,
		always:      ^Steps(0),
	})
	return len(rec.steps) - 1
}

// keyID tells apart the locks that one statement takes in one table under different keys, as two foreign keys can.
func keyID(c *lock.Claim, mode lock.Mode) uint32 {
	if c.Key == nil || mode.OnTable() {
		return 0
	}
	return c.Key.ID
}

// stepOf returns the step that took a lock of a ledger, or the empty set.
func (rec *Recorder) stepOf(in *lock.Ledger, l lock.Lock) (found Steps) {
	fingerprint := in.Statement(l.Statement).Fingerprint
	tag := store.TagOfRow(l.Value)
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID != l.Table.ID || s.mode != l.Mode || s.fingerprint != fingerprint {
			continue
		}
		sameRow := s.row == tag || s.row == store.Varied
		// A result can name a row by another key than its statement did.
		if sameRow && (found == 0 || s.namedBy == keyID(l.Claim, l.Mode)) {
			found = 1 << i
		}
	}
	return found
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
		directed := s.isDirected()
		for column := 0; directed && column < store.KeyColumns; column++ {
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
		if rec.Held.has(i) && s.table.ID == check.table.ID && (s.mode.Covers(check.mode) || s.origin == lock.Insert) && s.row.Overlaps(check.row) {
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
