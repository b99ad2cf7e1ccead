package record

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

const (
	// MaxSteps bounds the distinct pairs of statement and table that are followed in one transaction. MaxStepsInCheck takes
	// its place under `pglockorder check`.
	MaxSteps        = 256
	MaxStepsInCheck = 4096
	// maxSessionLocks bounds the session advisory locks that count as held when a transaction starts.
	maxSessionLocks = 4
	// sessionSearch is how many of the session's latest advisory locks dropReleased searches, to see whether a step's lock
	// is still held.
	sessionSearch = 32
)

// A Recorder follows the order in which one transaction takes its locks. The zero value is ready.
type Recorder struct {
	// Checking is set under `pglockorder check`. It raises the limit on steps to MaxStepsInCheck.
	Checking bool
	// OnlyLogged is set while enforce would reject nothing in the transaction, since it may hold locks that were not seen.
	OnlyLogged bool

	steps     []step
	held      StepSet
	missed    StepSet // the steps whose statements have matched no row, each time that they ran
	session   StepSet // the steps of session-level advisory locks, which pg_advisory_unlock can release
	values    []value
	rewrites  bool         // the latest UPDATE is of a row that the transaction has written before
	ownRow    bool         // the latest UPDATE is of a row that the transaction has inserted, or may have
	recheck   lock.Request // a copy of the request for that UPDATE's foreign-key check
	defers    bool         // some step has been deferred
	overflown bool
}

// Reset readies the recorder for another transaction.
func (rec *Recorder) Reset() {
	if cap(rec.steps) > lowBits {
		rec.steps = nil
	}
	*rec = Recorder{steps: rec.steps[:0], values: rec.values[:0]}
}

// HasDeferred reports whether the transaction has put off a lock until its COMMIT.
func (rec *Recorder) HasDeferred() bool { return rec.defers }

// A RecorderMark is what a recorder goes back to at ROLLBACK TO.
type RecorderMark struct {
	held   StepSet
	values int
}

// Mark returns the recorder's current position, for a SAVEPOINT.
func (rec *Recorder) Mark() RecorderMark { return RecorderMark{rec.held, len(rec.values)} }

// Rewind marks the locks taken since m as released, for a ROLLBACK TO. Their steps stay recorded, because those statements
// could have waited before they were rolled back.
func (rec *Recorder) Rewind(m RecorderMark) {
	rec.held = m.held
	rec.values = rec.values[:min(m.values, len(rec.values))]
}

// A HintedRequest is a lock request together with its hint and its statement, which must be the ledger's latest.
type HintedRequest struct {
	*lock.Request
	*lock.Hint
	Statement lock.Ref
}

// Note records a request before it is added to the ledger.
//
// For example, a transaction updates a row of table a, then a row of b, then a lower row of a with the first statement
// again. That makes two steps. The step of b has after = {a}. The step of a has after = {a, b}, from its second run, and
// below = {a}, because its second row sorts below its first.
func (rec *Recorder) Note(held policy.Held, r HintedRequest) {
	// Updating a row checks its foreign keys only if they change, or if the transaction has written the row before.
	// A row that is given its parent after its INSERT takes a first lock on that parent.
	if givesParent := r.Rewritten && r.Origin == lock.ForeignKey && rec.ownRow; !givesParent && (r.Origin == lock.Recheck || r.Rewritten) {
		if !rec.rewrites || r.Origin == lock.Cascade || r.Mode.OnTable() {
			return
		}
		rec.recheck = *r.Request
		rec.recheck.Origin = lock.Recheck
		r.Request = &rec.recheck
	}
	rec.followSession(held.Session)
	otherArms := rec.inOtherArms(r)
	rec.held.remove(otherArms)
	at := rec.note(held, r)
	rec.held.add(otherArms)
	if at >= 0 && (r.Via == nil || !r.Via.May) {
		rec.noteValues(r, at)
	}
}

// inOtherArms returns the held steps that the same statement took in another branch of an IF, in a function or trigger. Only
// one branch runs, so those locks are not held at the time of this request.
func (rec *Recorder) inOtherArms(r HintedRequest) (steps StepSet) {
	for i := 0; r.Via != nil && i < len(rec.steps); i++ {
		if s := &rec.steps[i]; s.heldBy == r.Statement && rec.held.has(i) && s.via.Excludes(r.Via) {
			steps.add(only(i))
		}
	}
	return steps
}

// note records a request, and returns the index of its step, or -1 if it gets none.
func (rec *Recorder) note(held policy.Held, r HintedRequest) int {
	mode := r.Mode
	if r.Origin == lock.Insert {
		mode = r.TableMode() // nobody else can see the new rows
	}
	earlier := rec.earlierIn(r.Table, mode, r.TableMode())
	if r.Origin == lock.Update {
		rec.noteUpdate(held.Transaction, r.Request, earlier.exists)
	}
	if earlier.coversTable && (r.Origin != lock.Insert || earlier.insert >= 0 || earlier.keepsWritersOut) {
		return earlier.insertFor(r)
	}
	var rows lock.NewRows
	if earlier.exists && !mode.OnTable() {
		rows.Assess(held.Transaction, held.Session, r.Request)
		if rows.AllHeld && mayPinFirst(held.Transaction, r.Request) {
			rows = allNew(r.Request)
		}
		if rows.AllHeld || mayBeOwn(held.Transaction, r.Request, earlier) {
			if earlier.sharesTable.isEmpty() {
				return -1
			}
			rows.MaybeFound = true
		}
		rows.MaybeFound = rows.MaybeFound || held.Transaction.MayHoldByAnotherName(r.Request)
	} else if r.Named {
		rows = allNew(r.Request)
	}

	at := rec.stepFor(held.Transaction, r, mode)
	if at < 0 {
		return -1
	}
	s := &rec.steps[at]
	wait := r.Waits()
	s.deferred = wait == lock.WaitsAtCommit
	rec.defers = rec.defers || s.deferred
	switch {
	case s.deferred && r.Origin == lock.ForeignKey:
		s.noteOwnOrder(held.Transaction, r.Request, at)
		s.noteCallSites(r.Statement)
	case wait == lock.WaitsNow && earlier.coversTable:
		s.gatedBy(rec.held)
		s.bulk = s.bulk || r.Several
	case wait == lock.WaitsNow && !rows.MaybeFound:
		rec.noteWait(held, r, at, &rows, earlier.exists)
	case !earlier.sharesTable.isEmpty():
		// Its rows may be held already, but its table lock has to wait for any other holder of the shared one.
		rec.noteWhetherRejectable(at)
		s.upgrades.add(earlier.sharesTable)
		s.gatedBy(rec.held)
	}
	if wait == lock.WaitsNow && (!r.Named || rows.MaybeFound) {
		rec.noteUnkeyed(held, r, at, &rows)
	}
	if !s.deferred && r.Origin != lock.Recheck && (r.Via == nil || !r.Via.Undone) {
		rec.hold(at, r)
	}
	return at
}

// allNew describes a request that names its rows, none of which is held.
func allNew(r *lock.Request) lock.NewRows {
	return lock.NewRows{First: r.Rows[0], Lowest: r.Rows[0], Highest: r.Rows[0], Count: len(r.Rows)}
}

func (rec *Recorder) noteUpdate(tx *lock.Ledger, r *lock.Request, tableIsHeld bool) {
	var before lock.Holding
	if tableIsHeld && r.Named {
		before = tx.Holding(r.Table, r.Key, r.Rows[0], r.Mode)
	}
	rec.rewrites = before.Written
	rec.ownRow = before.Own || tableIsHeld && tx.MayHaveCreated(r)
}

// mayPinFirst reports whether a foreign key check that is sure to run may be the first to lock a parent that seems held.
func mayPinFirst(tx *lock.Ledger, r *lock.Request) bool {
	isUnsure := func(row lock.RowKey) bool { return tx.OnlyMayPin(r.Table, r.Key, row) }
	if r.Origin != lock.ForeignKey || r.Doubtful || !slices.ContainsFunc(r.Rows, isUnsure) {
		return false
	}
	found, _, _ := tx.Searched(r)
	return !found
}

func (rec *Recorder) hold(at int, r HintedRequest) {
	if rec.missed.has(at) {
		rec.missed.remove(only(at))
	}
	if !rec.held.has(at) {
		rec.steps[at].heldBy = r.Statement
		rec.held.add(only(at))
	}
	if r.Session {
		rec.session.add(only(at))
	}
}

func (rec *Recorder) stepFor(tx *lock.Ledger, r HintedRequest, mode lock.Mode) int {
	row := store.TagOf(r.Request)
	if r.Via != nil && r.Via.May && r.Table.IsAdvisory() {
		row = store.Varied // both branches of an IF that sorts two keys are recorded, so either key may be meant
	}
	count := len(rec.steps)
	at := rec.step(&r.Claim, mode, tx.Statement(tx.Statements()-1), row)
	if at < 0 {
		return -1
	}
	s := &rec.steps[at]
	if at == count {
		s.condition = r.Condition
	}
	s.condition = s.condition.With(r.Condition)
	s.implied = r.Implied
	s.excludes = s.excludes || r.Excludes
	if at == count {
		s.through = r.Through
	} else if s.through != r.Through {
		s.through = 0
	}
	if s.latest != r.Statement {
		s.latest = r.Statement
		s.mayHaveMatched++
	}
	// A statement is written to match rows, even if it has matched none so far. What follows from those rows is less sure.
	followsRows := !r.Origin.Traits().Target || r.Via.InBody() || r.Vacuous
	s.isCounted = !mode.OnTable() && (r.Proof == lock.Counted || r.Proof == lock.Implied)
	s.needsRows = followsRows && s.isCounted
	if s.statement == (lock.Ref{}) {
		s.statement = r.Statement
		s.source = r.StatementFacts
	}
	return at
}

// earlierSteps sums up what the transaction already holds in one table, compared with the mode of a new request.
type earlierSteps struct {
	exists          bool
	coversTable     bool    // a lock on the whole table already covers the request
	keepsWritersOut bool    // a table lock blocks all other writers (SHARE ROW EXCLUSIVE or stronger)
	insert          int     // an earlier INSERT's step, or -1
	coversMode      bool    // some rows are held strongly enough, or are new
	sharesTable     StepSet // the steps that hold a shared lock on the whole table, which the request's own would upgrade
}

func (rec *Recorder) earlierIn(table *lock.Table, mode, tableMode lock.Mode) (earlier earlierSteps) {
	earlier.insert = -1
	covering := lock.Exclusive
	if mode.OnTable() {
		covering = mode
	}
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID == table.ID && rec.held.has(i) {
			earlier.exists = true
			earlier.keepsWritersOut = earlier.keepsWritersOut || s.tableMode.Covers(lock.ShareRowExclusive)
			if s.origin == lock.Insert {
				earlier.insert = i
			}
			if s.mode.OnTable() && !s.mode.IsExclusive() && s.mode.Conflicts(tableMode) {
				earlier.sharesTable.add(only(i))
			}
			earlier.coversTable = earlier.coversTable || s.tableMode.Covers(covering)
			earlier.coversMode = earlier.coversMode || s.mode.Covers(mode) || s.origin == lock.Insert
		}
	}
	return earlier
}

// mayBeOwn reports whether the transaction may already hold the request's rows, in which case no wait is recorded. An
// example is a foreign-key check whose parent key is unknown, after the transaction has inserted or locked rows of the
// parent table.
func mayBeOwn(tx *lock.Ledger, r *lock.Request, earlier earlierSteps) bool {
	switch {
	case r.Origin == lock.Cascade && tx.DeletedFrom(r.Table):
		return true
	case r.Origin == lock.ForeignKey && !r.Named && earlier.coversMode:
		return true
	}
	return tx.MayHaveCreated(r) || !r.Origin.Traits().Target && tx.MayHoldByAnotherName(r)
}

// insertFor is for a request that a table lock already covers. If the request is another INSERT, and other writers are not
// blocked, it returns the earlier INSERT's step, which stands for all INSERTs into that table. Otherwise it returns -1.
func (earlier earlierSteps) insertFor(r HintedRequest) int {
	if r.Origin != lock.Insert || earlier.keepsWritersOut {
		return -1
	}
	return earlier.insert
}

// noteWait records that step `at` can wait while the currently held steps are held. It also records whether the step
// upgrades a lock, and whether its rows sort above or below those already held in the same table.
func (rec *Recorder) noteWait(held policy.Held, r HintedRequest, at int, rows *lock.NewRows, tableIsHeld bool) {
	s, tx, onRow := &rec.steps[at], held.Transaction, &rows.OnFirst
	rec.noteWhetherRejectable(at)
	s.waitAfter(rec.held, rec.held.has(at))
	s.firstHand = s.firstHand || !onRow.Exclusive || len(r.Rows) != 1
	if onRow.Shared.Exists() && !onRow.Exclusive {
		s.upgrades.add(rec.stepOf(tx, onRow.Shared))
		if onRow.Shared.Rewritten || lock.MayBeHeld(tx, r.Request, lock.ForNoKeyUpdate) {
			s.loggedAfter.add(rec.stepOf(tx, onRow.Shared))
		}
		return
	}
	if onRow.Weaker.Exists() && !r.Table.IsAdvisory() {
		s.strengthens.add(rec.stepOf(tx, onRow.Weaker))
	}
	if !tableIsHeld && r.Single || r.Origin == lock.Recheck || r.Table.AnyOrder || held.Guarded(r.Table) {
		return
	}
	s.bulk = s.bulk || r.Several || r.Sequence == lock.Unordered && rows.Count > 1 && !r.Single && r.Origin.Traits().Target
	if !s.mode.OnTable() {
		rec.noteDirections(held, r.Request, at, rows)
		s.noteCallSites(r.Statement)
	}
}

// noteUnkeyed is for a request whose rows cannot be compared with those held in its table, because the keys of one or the
// other are unknown, or are different keys. It records which steps hold those rows.
func (rec *Recorder) noteUnkeyed(held policy.Held, r HintedRequest, at int, rows *lock.NewRows) {
	prelocked := rows.MaybeFound && rows.FoundBy == lock.Select && held.Transaction.HasSearches()
	if !r.Origin.Traits().Target || prelocked || r.Table.AnyOrder || held.Guarded(r.Table) {
		return
	}
	s := &rec.steps[at]
	for i := range rec.steps {
		other := &rec.steps[i]
		// Two runs of one statement are compared by their values instead, if those are known.
		if rec.held.has(i) && other.table.ID == r.Table.ID && other.origin.Traits().Target && (i != at || r.Values == 0) {
			s.unkeyed.add(only(i))
		}
	}
	// No count will show how many rows a statement in a WITH clause has locked.
	s.uncounted = s.uncounted || r.Proof == lock.Unknown && r.Sequence == lock.Unordered && !r.Single && !r.Named
	if s.uncounted || !s.unkeyed.isEmpty() {
		s.gatedBy(rec.held)
	}
}

// NoteNoRows records that a statement has matched no row.
func (rec *Recorder) NoteNoRows(statement lock.Ref) {
	for i := range rec.steps {
		if s := &rec.steps[i]; s.latest == statement && s.isCounted {
			s.mayHaveMatched--
			if s.mayHaveMatched == 0 {
				rec.missed.add(only(i))
			}
		}
	}
}

// NoteSeveral records that a statement whose keys were unknown has turned out to lock several rows, in whatever order
// PostgreSQL's planner chose.
func (rec *Recorder) NoteSeveral(c *lock.Claim, fingerprint uint64) {
	for i := range rec.steps {
		if s := &rec.steps[i]; s.fingerprint == fingerprint && s.table.ID == c.Table.ID && s.origin == c.Origin && s.via == c.Via {
			s.bulk = s.waits
		}
	}
}

// Held yields the locks of the steps that are held.
func (rec *Recorder) Held(yield func(lock.Claim) bool) {
	for i := range rec.steps {
		if s := &rec.steps[i]; rec.held.has(i) && !yield(lock.Claim{Table: s.table, Mode: s.mode, Origin: s.origin, Via: s.via}) {
			return
		}
	}
}

// step returns the index of the step for a claim, adding one if needed. When the recorder is full, it reuses another
// statement's step on the same table and mode, or returns -1 if there is none.
func (rec *Recorder) step(c *lock.Claim, mode lock.Mode, source *lock.LedgerStatement, row store.RowTag) int {
	room := MaxSteps
	if rec.Checking {
		room = MaxStepsInCheck
	}
	if c.Origin == lock.Read {
		room /= 2 // a plain read conflicts only with DDL, so reads must not use up the room that writes need
	}
	full := len(rec.steps) >= room
	namedBy := keyID(c, mode)
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID != c.Table.ID || s.mode != mode {
			continue
		}
		// Advisory locks of different keys often have nothing to do with each other, so a few get steps of their own.
		apart := c.Table.IsAdvisory() && s.row != row && len(rec.steps) < maxSessionLocks
		same := s.fingerprint == source.Fingerprint && s.origin == c.Origin && s.namedBy == namedBy && s.via == c.Via
		if same && !apart || full {
			s.row = s.row.With(row)
			return i
		}
	}
	if full {
		rec.overflown = rec.overflown || c.Origin != lock.Read || !c.Doubtful // a read that may not happen is no loss
		return -1
	}
	rec.steps = append(rec.steps, step{})
	s := &rec.steps[len(rec.steps)-1]
	s.table = c.Table
	s.key = c.Key
	s.namedBy = namedBy
	s.mode = mode
	s.tableMode = c.TableMode()
	s.origin = c.Origin
	s.via = c.Via
	s.noWait = c.NoWait
	s.row = row
	s.picks = c.NoWait && !c.Exact && !c.Table.IsAdvisory() && row == store.Varied
	s.fingerprint = source.Fingerprint
	s.shape = source.Shape
	return len(rec.steps) - 1
}

// keyID tells apart the locks that one statement takes in one table under different keys, as two foreign keys can.
func keyID(c *lock.Claim, mode lock.Mode) uint32 {
	if c.Key == nil || mode.OnTable() {
		return 0
	}
	return c.Key.ID
}

// indexOf returns the step that took a lock of a ledger, or -1.
func (rec *Recorder) indexOf(in *lock.Ledger, l lock.Lock) int {
	fingerprint := in.Statement(l.Statement).Fingerprint
	tag := store.TagOfRow(l.Value)
	found := -1
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.table.ID != l.Table.ID || s.mode != l.Mode || s.fingerprint != fingerprint || s.via != l.Via {
			continue
		}
		sameRow := s.row == tag || s.row == store.Varied || l.Alias
		// Prefer the step with the same key, but accept another: a statement can select a row by one key and return another.
		if sameRow && (found < 0 || s.namedBy == keyID(l.Claim, l.Mode)) {
			found = i
		}
	}
	return found
}

// stepOf returns the result of indexOf as a set, which is empty if no step took the lock.
func (rec *Recorder) stepOf(in *lock.Ledger, l lock.Lock) StepSet {
	if at := rec.indexOf(in, l); at >= 0 {
		return only(at)
	}
	return StepSet{}
}
