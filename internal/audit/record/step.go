package record

import (
	"pglockorder/internal/audit/store"
	"pglockorder/internal/keyvalue"
	"pglockorder/internal/need"
	"pglockorder/internal/site"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// A step is one statement's locking of one table in one mode, however often a transaction repeats it.
type step struct {
	table       *lock.Table
	key         *lock.Key // under which its directions were seen
	namedBy     uint32    // the ID of the key that its statement names rows by, or 0
	mode        lock.Mode
	tableMode   lock.Mode
	origin      lock.Origin
	deferred    bool
	noWait      bool
	waits       bool     // it has been able to
	bulk        bool     // it has locked several rows in the planner's order
	byOrderBy   bool     // its direction is that of an ORDER BY, on rows that were not named
	heldBy      lock.Ref // the statement since which it is held
	directed    bool     // above or below is not empty
	picks       bool     // it takes whichever row is free, as a queue's worker does
	firstHand   bool     // it has waited for a row that was not yet held exclusively
	row         store.RowTag
	condition   need.Condition
	via         *site.Site
	source      *need.Source // nil for a session's lock from an earlier transaction
	fingerprint uint64
	shape       string
	statement   lock.Ref
	inSession   int // its statement in the session's ledger, plus one

	// The steps that were held when it could wait: at some time, and every time.
	after, always Steps
	// Those that were held when it could wait and was not yet held itself. The rest of after it has met as a loop.
	firstAfter Steps
	// Those of the same table whose row it went above or below, by the column that decided, or took again more strongly.
	above, below directions
	upgrades     Steps
	strengthens  Steps // like upgrades, where the two modes do not conflict or the first was exclusive
	// The repeats of the statement that first did so, which may come from other call sites.
	rose, fell lock.Ref
	// The statements that took two values which another transaction has taken in the other order.
	crossed [2]lock.Ref
}

// directions holds a set of steps for each column of a key.
type directions = [store.KeyColumns]Steps

// noteDirections compares a request's first new row with the highest that is held, and its rows with each other.
func (rec *Recorder) noteDirections(held policy.Held, r *lock.Request, at int, first lock.Value) {
	s := &rec.steps[at]
	if r.Key == nil || r.Key.Order == lock.Computed {
		return
	}
	if !r.Named {
		if r.Sequence == lock.Sorted || r.Sequence == lock.Reversed {
			s.byOrderBy = true
			s.went(r.Key, 0, r.Sequence == lock.Sorted, only(at))
		}
		return
	}
	for _, in := range [...]*lock.Ledger{held.Transaction, held.Session} {
		for _, class := range [...]lock.Class{lock.InOrder, lock.InBodies, lock.Pinned} {
			if top := in.Highest(r.Table, r.Key, class); top.Exists() {
				s.compare(r.Key, top.Value, first, rec.stepOf(in, top))
			}
		}
	}
	s.noteOwnOrder(held.Transaction, r, at)
}

// noteOwnOrder compares the rows of a request with each other.
func (s *step) noteOwnOrder(tx *lock.Ledger, r *lock.Request, at int) {
	if r.Sequence == lock.Unordered || r.Single || !r.Named || r.Key.Order == lock.Computed {
		return
	}
	// Rows that are already held may be listed in any order.
	var previous lock.Value
	for _, row := range r.Rows {
		if !need.IsNew(tx, r, row) {
			continue
		}
		if previous != nil {
			s.compare(r.Key, previous, row, only(at))
		}
		previous = row
	}
}

// compare notes whether a row lies above or below one that the steps in holder locked before it.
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

// noteCallSites remembers the statement, if it is the first repeat of the step to rise or to fall.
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

// waitAfter records that the step can wait while some others are held.
func (s *step) waitAfter(held Steps, repeats bool) {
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

func (s *step) isUnsure() bool { return s.via != nil && s.via.May }

// gatedBy records what is held while an INSERT runs in a table whose own lock is held, so that only a value can make it wait.
func (s *step) gatedBy(held Steps) {
	after, firstAfter := s.after, s.firstAfter
	s.waitAfter(held, false)
	s.after = after
	s.firstAfter = firstAfter
}
