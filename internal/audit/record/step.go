package record

import (
	"pglockorder/internal/audit/store"
	"pglockorder/internal/sql/keys"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// A step is one statement's locking of one table in one mode, however often a transaction repeats it.
type step struct {
	stepKey
	stepDetails
}

// A stepKey holds everything that decides which edges a step gives. Transactions whose steps have equal keys are analysed
// once, and after that only counted. The key is hashed as a whole, so a field that is added here cannot be forgotten.
type stepKey struct {
	// after is the steps that were held on at least one occasion when this one could wait. always is those that were held on
	// every occasion.
	after, always StepSet
	// firstAfter is like after, for the time before this step was held itself. A step that is in after and not in firstAfter
	// was held only when this statement ran again, as in a loop.
	firstAfter StepSet
	// above and below are the held steps of the same table whose row this step's row sorted above or below. They are indexed
	// by the first key column that differed.
	above, below directions
	// upgrades and strengthens are the held steps whose row this step locked again in a stronger mode. It is an upgrade if
	// the held lock is a shared one that conflicts with the new mode, as with FOR SHARE and then UPDATE. Any other case is
	// in strengthens, as with FOR NO KEY UPDATE and then FOR UPDATE.
	upgrades, strengthens StepSet
	// unkeyed is the held steps of the same table whose rows could not be compared with this step's.
	unkeyed StepSet
	// loggedAfter is the steps that were held, and this step itself, only while enforce would have rejected nothing.
	loggedAfter StepSet
	// missedAfter is the steps that counted as held although their statements had matched no row.
	missedAfter StepSet

	fingerprint uint64
	table       *lock.Table
	key         *lock.Key // the key by which above and below compared rows
	via         *lock.BodySite
	namedBy     uint32 // the ID of the key that its statement names rows by, or 0
	mode        lock.Mode
	tableMode   lock.Mode
	origin      lock.Origin
	through     lock.ForeignKeyTag

	deferred          bool
	noWait            bool
	waits             bool // it has been able to wait
	bulk              bool // it has locked several rows in the planner's order
	byOrderBy         bool // its direction comes from an ORDER BY, since the key values are unknown
	isSorted          bool // its statement has an ORDER BY on a key
	directed          bool // above or below is not empty
	picks             bool // it takes whichever row is free, as a job queue does with SKIP LOCKED
	firstHand         bool // it could wait for a row that the transaction did not yet hold exclusively
	isCrossed         bool // it has taken two values that another transaction has taken in the other order
	uncounted         bool // it may have locked several rows in the planner's order
	needsRows         bool // it counts as taken only once its statement has matched a row
	unmatched         bool // its statement matched no row, each time that it ran
	implied, excludes bool // see lock.Hint
}

// stepDetails is what may differ between transactions that are counted as one: their rows, and the statements to show.
type stepDetails struct {
	row       store.RowTag
	condition lock.Condition
	source    *lock.StatementFacts // nil for a session's lock from an earlier transaction
	shape     string
	inSession int // for such a lock, 1 + the index of its statement in the session's ledger; otherwise 0

	isCounted      bool // its statement's count of rows shows whether it took a lock
	mayHaveMatched int  // how many runs of its statement have not been reported to match no row

	statement lock.Ref
	latest    lock.Ref // the last run of its statement
	heldBy    lock.Ref // the statement that first made the step held
	// rose and fell are the first runs of the statement that went to a higher key and to a lower key. They are kept
	// separately because the same SQL may be sent from different places in the application.
	rose, fell lock.Ref
	crossed    [2]lock.Ref // the statements that took the two values, if isCrossed
	crossedKey *lock.Key   // the unique key that those values are of, if they are of one
}

// directions holds a set of steps for each column of a key.
type directions = [store.KeyColumns]StepSet

// noteDirections compares a request's new rows with those that are held, and with each other.
func (rec *Recorder) noteDirections(held policy.Held, r *lock.Request, at int, rows *lock.NewRows) {
	s := &rec.steps[at]
	if r.Key == nil || r.Key.Order == lock.Computed {
		return
	}
	s.isSorted = r.Sequence == lock.Sorted || r.Sequence == lock.Reversed
	if !r.Named {
		if s.isSorted {
			s.byOrderBy = true
			s.went(r.Key, 0, r.Sequence == lock.Sorted, only(at))
		}
		return
	}
	for _, in := range [...]*lock.Ledger{held.Transaction, held.Session} {
		for _, class := range [...]lock.Class{lock.InOrder, lock.Infirm, lock.Pinned} {
			if top := in.Highest(r.Table, r.Key, class); top.Exists() {
				rec.compareWithHeld(at, r.Key, rows, in, top)
			}
		}
	}
	// A row below the highest can still be above the lowest, which breaks a falling order.
	if s.directed && s.below != (directions{}) {
		if lowest := held.Transaction.Lowest(r.Table, r.Key); lowest.Exists() {
			rec.compareWithHeld(at, r.Key, rows, held.Transaction, lowest)
		}
	}
	s.noteOwnOrder(held.Transaction, r, at)
}

func (rec *Recorder) compareWithHeld(at int, key *lock.Key, rows *lock.NewRows, in *lock.Ledger, held lock.Lock) {
	s, holder := &rec.steps[at], rec.stepOf(in, held)
	if holder.isEmpty() && held.Ordered() && held.IsFirm() {
		holder = only(at) // its statement got no step, since a function seemed to hold the row already
	}
	s.compare(key, held.Value, rows.Lowest, holder)
	if rows.Count > 1 {
		s.compare(key, held.Value, rows.Highest, holder)
	}
}

// noteOwnOrder compares the rows of a request with each other.
func (s *step) noteOwnOrder(tx *lock.Ledger, r *lock.Request, at int) {
	if r.Sequence == lock.Unordered || r.Single || !r.Named || r.Key.Order == lock.Computed {
		return
	}
	// Rows that are already held may be listed in any order.
	var previous lock.RowKey
	for _, row := range r.Rows {
		if !lock.IsNew(tx, r, row) {
			continue
		}
		if previous != nil {
			s.compare(r.Key, previous, row, only(at))
		}
		previous = row
	}
}

// compare notes whether a row lies above or below one that the steps in holder locked before it.
func (s *step) compare(key *lock.Key, before, row lock.RowKey, holder StepSet) {
	column, offset := keys.Difference(before, row)
	if offset == len(row) || offset == len(before) {
		return
	}
	// Between lower-case letters and digits, collations agree with bytes.
	plain := func(c byte) bool { return c >= 'a' && c <= 'z' || c >= '0' && c <= '9' }
	if key.Order != lock.Linguistic || plain(before[offset]) && plain(row[offset]) {
		s.went(key, column, before[offset] < row[offset], holder)
	}
}

// went records that the step moved forward or backward in key order from the rows of the steps in holder. It stores whether
// the column's value rose or fell, so moving forward in a DESC column counts as falling.
func (s *step) went(key *lock.Key, column int, forward bool, holder StepSet) {
	if s.directed && s.key.ID != key.ID {
		return // in a recorder that is full, one step stands for several keys, whose columns do not compare
	}
	s.key = key
	s.directed = s.directed || !holder.isEmpty()
	slot := min(column, store.KeyColumns-1)
	if forward != key.Columns[column].Descending {
		s.above[slot].add(holder)
	} else {
		s.below[slot].add(holder)
	}
}

// noteCallSites remembers the statement in rose or fell, if it is the step's first run to go to a higher or a lower key.
func (s *step) noteCallSites(statement lock.Ref) {
	if !s.directed {
		return
	}
	if s.rose == (lock.Ref{}) && s.above != (directions{}) {
		s.rose = statement
	}
	if s.fell == (lock.Ref{}) && s.below != (directions{}) {
		s.fell = statement
	}
}

// waitAfter records that the step can wait while the steps in held are held. repeats says that the step itself is already
// held, because its statement has run before.
func (s *step) waitAfter(held StepSet, repeats bool) {
	s.after.add(held)
	if !s.waits {
		s.always = held
	}
	s.always.keep(held)
	s.waits = true
	if !repeats {
		s.firstAfter.add(held)
	}
}

// noteWhetherRejectable keeps loggedAfter and missedAfter up to date. It is called before waitAfter.
func (rec *Recorder) noteWhetherRejectable(at int) {
	if !rec.OnlyLogged && rec.missed.isEmpty() && rec.steps[at].missedAfter.isEmpty() {
		return
	}
	s := &rec.steps[at]
	fresh := rec.held
	fresh.remove(s.after)
	if rec.OnlyLogged {
		s.loggedAfter.add(fresh)
	}
	if rec.OnlyLogged && !s.waits {
		s.loggedAfter.add(only(at))
	}
	s.missedAfter.add(fresh)
	s.missedAfter.keep(rec.missed)
}

// mayBeUntaken reports whether nothing shows that the step's lock was ever taken.
func (s *step) mayBeUntaken() bool {
	return s.unmatched && s.needsRows || s.isUnsure() && !s.via.Reached
}

func (s *step) isUnsure() bool { return s.via != nil && s.via.May }

// gatedBy makes the held steps count as gates (always), without giving edges from them (after). That is for an INSERT into a
// table whose lock is held already, which can wait only for a duplicate unique value, and for rows that may be held already.
func (s *step) gatedBy(held StepSet) {
	after, firstAfter := s.after, s.firstAfter
	s.waitAfter(held, false)
	s.after = after
	s.firstAfter = firstAfter
}
