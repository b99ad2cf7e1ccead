package record

import (
	"hash/maphash"

	"pglockorder/policy"
	"pglockorder/policy/lock"
)

var seed = maphash.MakeSeed()

// finish records the constraint checks that were deferred to COMMIT. It returns hash with the key of every step mixed in,
// and reports whether the steps give any edge.
func (rec *Recorder) finish(held policy.Held, hash uint64) (_ uint64, edges bool) {
	if rec.defers {
		held.Transaction.Deferred(func(check, top lock.Lock) { rec.noteDeferred(held, check, top) })
	}
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.deferred && !rec.holdsParent(s) {
			s.waitAfter(rec.held, false)
			s.firstHand = true
		}
		s.unmatched = s.isCounted && s.mayHaveMatched == 0
		hash = (hash ^ hash>>29 ^ maphash.Comparable(seed, s.stepKey)) * 0x9e3779b97f4a7c15
		edges = edges || s.directed || s.isCrossed || s.bulk || s.uncounted || s.excludes || !s.after.isEmpty() || !s.unkeyed.isEmpty() || !s.upgrades.isEmpty()
	}
	return hash, edges
}

// noteDeferred records that a deferred constraint check can wait for its row at COMMIT, and whether that row sorts above or
// below top, the highest row that is already held.
func (rec *Recorder) noteDeferred(held policy.Held, check, top lock.Lock) {
	at := rec.indexOf(held.Transaction, check)
	if at < 0 || !top.Exists() || check.Table.AnyOrder || held.Guarded(check.Table) || check.Key.Order == lock.Computed {
		return
	}
	s := &rec.steps[at]
	s.waitAfter(rec.held, false)
	s.firstHand = true
	s.rose = s.statement
	s.fell = s.statement
	s.compare(check.Key, top.Value, check.Value, rec.stepOf(held.Transaction, top))
}

// holdsParent reports whether the transaction may itself have locked or inserted the parent row that a deferred check needs.
// The check then has nothing to wait for.
func (rec *Recorder) holdsParent(check *step) bool {
	for i := range rec.steps {
		s := &rec.steps[i]
		covers := s.mode.Covers(check.mode) || s.origin == lock.Insert && !check.mode.OnTable()
		if rec.held.has(i) && s.table.ID == check.table.ID && covers && s.row.Overlaps(check.row) {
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

// migrates reports whether the transaction runs DDL (migration), and whether all of that DDL only enables or disables
// triggers, as loaders of test fixtures do (fixture). DDL that a trigger runs counts as ordinary traffic.
func (rec *Recorder) migrates() (migration, fixture bool) {
	fixture = true
	for i := range rec.steps {
		if s := &rec.steps[i]; s.origin == lock.DDL && (s.via == nil || s.via.Trigger == "") {
			migration = true
			fixture = fixture && s.source != nil && s.source.TogglesTriggers
		}
	}
	return migration, migration && fixture
}
