package explain

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// A reading is the likeliest explanation of one wait, with all the others that cannot be ruled out. A row or a statement is
// named as certain only if they agree on it.
type reading struct {
	WaitEdge
	waiter, holder *Snapshot // either may be nil
	transaction    int       // of the holder
	best           match
	fits           []match // best is among them, unless it is unexplained
	hasMore        bool    // there were too many to keep
}

// newReading makes a reading from the matches of an edge, as matches returns them.
func (e WaitEdge) newReading(waiter, holder *Snapshot, transaction int, matches []match) *reading {
	fits := slices.Clone(matches[:len(matches)-1])
	return &reading{e, waiter, holder, transaction, matches[0], fits, len(fits) >= maxMatches}
}

// isOpen reports whether the true explanation may be none of the fits.
func (r *reading) isOpen() bool {
	return len(r.fits) == 0 || r.hasMore || r.holder.hides(r.transaction) || r.mayBeHidden(r.waiter, r.best.waitingFrom)
}

// narrow drops, all round a cycle, each fit that no fit of a neighbouring wait agrees with. Say that an upsert lists rows 1 and
// 3. Then it cannot hold 3 and wait for 1, and so whoever waits for it does not wait for 3.
func narrow(cycle []*reading) {
	for narrowed := true; narrowed; {
		narrowed = false
		for i, r := range cycle {
			next := cycle[(i+1)%len(cycle)]
			count := len(r.fits) + len(next.fits)
			if !next.isOpen() {
				r.keep(func(held match) bool {
					return slices.ContainsFunc(next.fits, func(wanted match) bool { return r.holder.canHoldWhileWanting(r.WaitEdge, held, wanted) })
				})
			}
			if !r.isOpen() {
				next.keep(func(wanted match) bool {
					return slices.ContainsFunc(r.fits, func(held match) bool { return r.holder.canHoldWhileWanting(r.WaitEdge, held, wanted) })
				})
			}
			narrowed = narrowed || len(r.fits)+len(next.fits) < count
		}
	}
}

// keep drops the fits that fail a test, but never the best.
func (r *reading) keep(passes func(match) bool) {
	r.fits = slices.DeleteFunc(r.fits, func(m match) bool { return m != r.best && !passes(m) })
}

// settle makes m the best match, and drops the fits that it rules out.
func (r *reading) settle(m match) {
	r.best = m
	if m.quality == unexplained {
		return
	}
	all := slices.Clone(r.fits)
	r.keep(func(other match) bool {
		return other.waitingFrom == m.waitingFrom && (other.holdIsSure || !m.holdIsSure)
	})
	r.fits = slices.DeleteFunc(r.fits, func(later match) bool {
		return slices.ContainsFunc(all, func(earlier match) bool { return r.preempts(earlier, later) })
	})
	if !slices.Contains(r.fits, m) && len(r.fits) > 0 {
		r.best = r.fits[0]
	}
}

// preempts reports whether one match, if it is sure, shows that another is not the cause. Either the waiter would have stopped
// at its lock first, or the holder had the same lock from an earlier statement.
func (r *reading) preempts(m, other match) bool {
	want, held := r.waiter.Locks[m.want], r.holder.Locks[m.hold]
	if m.quality != sameThing || !held.Confirmed && !r.isHeldAnyway(held) || m.waitingFrom != other.waitingFrom || r.kind == tupleWait {
		return false
	}
	if m.want == other.want || r.kind == tableWait && want.Root == r.waiter.Locks[other.want].Root {
		return held.Statement < r.holder.Locks[other.hold].Statement
	}
	// The waiter may have passed a row before a later statement of the holder's came to it.
	wasHeldFirst := held.Statement <= r.holder.Locks[other.hold].Statement
	return wasHeldFirst && m.want < other.want && want.InOrder && want.Origin == lock.Upsert && isSameRequest(want, r.waiter.Locks[other.want])
}

func isSameRequest(a, b SnapshotLock) bool {
	return a.Statement == b.Statement && a.Part == b.Part && a.KeyID == b.KeyID
}

// isOtherRow reports whether two locks of one party are on different rows, as far as can be told. A statement on a single row
// has a lock for each key that it is known by, and for each new value that it gives a key.
func isOtherRow(a, b SnapshotLock) bool {
	isAlias := a.Single && a.Statement == b.Statement && a.Root == b.Root && (a.Part == b.Part && a.KeyID != b.KeyID || b.Origin == lock.Insert)
	return !isAlias && (a.Root != b.Root || a.KeyID != b.KeyID || a.Digest != b.Digest)
}

func isUnsure(l SnapshotLock) bool { return l.Via != nil && l.Via.May }

// wanted returns the lock that the waiter asks for, and whether that is only a guess. waiting is the statement to go by if
// nothing matches.
func (r *reading) wanted(waiting int) (want SnapshotLock, guess bool) {
	m := r.best
	switch {
	case m.quality == unexplained && waiting == noStatement:
		return r.inferred(noStatement), false
	case m.quality == unexplained:
		return r.asks(r.waiter, waiting)
	}
	want = r.waiter.Locks[m.want]
	guess = (r.mayBeHidden(r.waiter, m.waitingFrom) || isUnsure(want)) && !r.confirms(want)
	if m.quality != sameThing {
		if asked, _ := r.asks(r.waiter, m.waitingFrom); asked.SnapshotClaim == nil || asked.Inferred {
			return asked, false
		}
	}
	hasOthers := slices.ContainsFunc(r.waiter.Locks, func(l SnapshotLock) bool { return isSameRequest(l, want) && l.Digest != want.Digest })
	isOnlyRow := !hasOthers || !r.isOpen()
	for _, other := range r.fits {
		otherWant := r.waiter.Locks[other.want]
		guess = guess || otherWant.Root != want.Root
		// A match by table alone is tried for one row of a request, and stands for all of them.
		isOnlyRow = isOnlyRow && (otherWant.Root != want.Root || !isOtherRow(want, otherWant) && (other.quality == sameThing || !hasOthers))
	}
	if !isOnlyRow {
		want = want.withoutRow()
	}
	want.Statement = m.waitingFrom
	want.cause = r.causeOf(m)
	want.onTable = r.kind == tableWait
	return want, guess
}

// causeOf returns the cause of a wait between two locks of the ledgers, if that is not a row.
func (r *reading) causeOf(m match) event.Cause {
	want := r.waiter.Locks[m.want]
	if want.Excludes && want.Origin == lock.Insert && m.quality == sameTable && r.kind == rowWait {
		return event.Exclusion
	}
	return ""
}

// A holding lists the holder's locks that the waiter may be waiting for, the likeliest first, and says whether the first is
// certain.
type holding struct {
	suspects []SnapshotLock
	certain  bool
}

// holding finds which of the holder's locks blocks the waiter's request for want.
func (r *reading) holding(want SnapshotLock) holding {
	var loose []SnapshotLock
	if r.holder != nil {
		loose = r.suspects(r.holder, r.transaction, want.SnapshotClaim == nil || want.Inferred)
	}
	switch {
	case r.best.quality != unexplained:
		return r.matchedHolding(loose)
	case len(loose) == 0:
		return holding{suspects: []SnapshotLock{r.inferred(noStatement)}}
	}
	held := loose[0]
	if held.SnapshotClaim == nil || held.Inferred {
		return holding{suspects: loose, certain: r.cause == event.Notify && len(loose) == 1}
	}
	byServer := (r.kind == tableWait || r.kind == advisoryWait) && r.confirms(held)
	return holding{suspects: loose, certain: byServer && held.Confirmed && !isUnsure(held) && !r.holder.hidesBefore(held.Statement)}
}

// matchedHolding is holding for a wait that has a match. loose is what suspects has found without regard to the waiter.
func (r *reading) matchedHolding(loose []SnapshotLock) holding {
	held := r.holder.Locks[r.best.hold]
	// Whatever ran later, a lock that is surely there and surely in the way is the cause.
	isEnough := r.best.quality == sameThing && (held.Confirmed || r.isHeldAnyway(held)) && !r.hasOtherWants()
	suspects := []SnapshotLock{held}
	add := func(l SnapshotLock) {
		isListed := slices.ContainsFunc(suspects, func(other SnapshotLock) bool { return other.Statement == l.Statement })
		if !isListed && len(suspects) < maxSuspects && (l.Statement < held.Statement || !isEnough) {
			suspects = append(suspects, l)
		}
	}
	for _, m := range r.fits {
		other := r.holder.Locks[m.hold]
		if other.Statement == held.Statement && isOtherRow(held, other) && r.kind != tableWait || r.hasMore && !isEnough {
			suspects[0] = held.withoutRow()
		}
		add(other)
	}
	wantIsOpen := r.mayBeHidden(r.waiter, r.best.waitingFrom) && (!r.confirms(held) || r.best.quality != sameThing)
	for _, l := range loose {
		if l.SnapshotClaim == nil || l.Inferred || wantIsOpen && l.Root == held.Root {
			add(l)
		}
	}
	suspects[0].cause = r.causeOf(r.best)
	for i := range suspects {
		suspects[i].onTable = r.kind == tableWait
	}

	mayBeUnseen := r.holder.hidesBefore(held.Statement) || !isEnough && (r.holder.hides(r.transaction) || r.hasMore)
	mayBeEarlier := r.hasMore && r.holder.mayHaveTakenEarlier(held)
	return holding{suspects: suspects, certain: len(suspects) == 1 && !mayBeUnseen && !mayBeEarlier && !wantIsOpen && !isUnsure(held)}
}

// hasOtherWants reports whether the waiter may be waiting for another row than that of the best match.
func (r *reading) hasOtherWants() bool {
	want := r.waiter.Locks[r.best.want]
	if r.kind == tableWait {
		return false
	}
	isOfSameStatement := func(l SnapshotLock) bool {
		return l.Statement == want.Statement && l.Root == want.Root && isOtherRow(want, l)
	}
	isLoose := func(m match) bool { return m.quality != sameThing }
	return slices.ContainsFunc(r.fits, func(m match) bool { return isOtherRow(want, r.waiter.Locks[m.want]) }) ||
		(r.holder.hides(r.transaction) || slices.ContainsFunc(r.fits, isLoose)) && slices.ContainsFunc(r.waiter.Locks, isOfSameStatement)
}
