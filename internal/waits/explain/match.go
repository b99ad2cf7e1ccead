package explain

import (
	"cmp"
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

const (
	// grace is how long before a snapshot was copied its party may have stopped waiting.
	grace = 2 * time.Second
	// maxFinished bounds the finished statements that are tried as the one that waited.
	maxFinished = 16
	// maxLoose bounds the holder's locks that are tried against one request, per row and per table.
	maxLoose = 256
	// maxMatches bounds the explanations kept for one edge, and maxTries the work of combining them.
	maxMatches = 64
	maxTries   = 10_000
	// maxSuspects bounds the statements that are named as the one that may have taken a lock.
	maxSuspects    = 4
	anyTransaction = -1
)

// quality says how well a pair of locks explains a wait.
type quality uint8

const (
	unexplained quality = iota
	sameTable           // the modes conflict, and the rows may be the same
	sameThing
)

// A match pairs a lock that the waiter asks for with a lock of the holder that may block it. want is an index into the
// waiter's Snapshot.Locks, and hold into the holder's.
type match struct {
	quality     quality
	want, hold  int
	waitingFrom int // the waiter's statement
	criteria
}

// criteria decide which of several matches is the likeliest, each one only if those before it are equal. For example:
//
//	the holder   1: UPDATE t ... WHERE hall = 3   finished; its rows are not known
//	             2: UPDATE t ... WHERE id = 7     finished
//	             3: UPDATE u ... WHERE id = 1     still running
//	the waiter   2: UPDATE t ... WHERE id = 7     still running
//
// Statements 1 and 2 of the holder both match the waiter's. The second wins by its quality, since it names the same row.
// Had the waiter named no row either, they would be equal until the last criterion, and the first would win as the earlier.
type criteria struct {
	// waiterRank is 0 if the waiter's statement is still running. For a finished one it is its position, from 1, in the list
	// that Snapshot.waiting returns. Lower is likelier.
	waiterRank int
	// holdIsSure is false if the holder's statement may not have taken the lock.
	holdIsSure bool
	// holdFitsWait is set if the holder's statement has finished, as it usually has. For a tuple lock it is the other way round,
	// since that is held only by a statement which is itself waiting for the row.
	holdFitsWait bool
}

// isLikelierThan compares two matches by quality and then by criteria. A tie goes to the later request and the earlier lock,
// since the statement to blame is the first that took the lock.
func (m match) isLikelierThan(other match) bool {
	return cmp.Or(
		cmp.Compare(m.quality, other.quality),
		cmp.Compare(other.waiterRank, m.waiterRank),
		compareBool(m.holdIsSure, other.holdIsSure),
		compareBool(m.holdFitsWait, other.holdFitsWait),
		cmp.Compare(m.want-m.hold, other.want-other.hold),
	) > 0
}

func compareBool(a, b bool) int { return score(a) - score(b) }

type lockName struct {
	table  uint32
	digest uint64
}

// waiting lists the statements that may have been waiting when the cycle was found, the likeliest first.
func (d *Snapshot) waiting() []int {
	var running, finished []int
	for i, s := range d.Statements {
		switch {
		case d.beganAfterCycle(s):
		case s.Done == 0 && s.Ended == 0:
			running = append(running, i)
		case s.Done < grace:
			finished = append(finished, i)
		}
	}
	overlaps := func(i int) int { return score(!d.endedBeforeCycle(d.Statements[i])) }
	slices.SortStableFunc(finished, func(a, b int) int { return cmp.Or(overlaps(b)-overlaps(a), cmp.Compare(d.ran(b), d.ran(a))) })
	return append(running, finished[:min(len(finished), maxFinished)]...)
}

// ran is how long a finished statement took, not counting the time that it spent behind earlier statements of a pipeline.
func (d *Snapshot) ran(i int) time.Duration {
	s := d.Statements[i]
	if i > 0 && d.Statements[i-1].Transaction == s.Transaction {
		s.Sent = min(s.Sent, d.Statements[i-1].Done)
	}
	return s.Sent - s.Done
}

// conflicts reports whether want must wait for hold, if they are on the same thing, in a wait of this kind.
func (e WaitEdge) conflicts(want, hold SnapshotLock) bool {
	onRows := want.Mode.Conflicts(hold.Mode) && !want.Mode.OnTable() && !want.NeverWaits
	onTables := want.TableMode.Conflicts(hold.TableMode)
	switch e.kind {
	case advisoryWait:
		return onRows && want.Origin == lock.Advisory
	case rowWait:
		return onRows && want.Origin != lock.Advisory
	case tupleWait:
		return !want.Mode.OnTable() && !hold.Mode.OnTable() && want.Origin != lock.Advisory
	case tableWait:
		return e.mode.Conflicts(hold.TableMode) && want.TableMode != lock.NoMode
	}
	return onRows || onTables
}

// judge rates how well the wait is explained by want being blocked by hold. An empty case means that it is not explained.
func (e WaitEdge) judge(want, hold SnapshotLock) quality {
	switch {
	case e.contradicts(want):
	case e.kind == rowWait && (want.MayRekey && hold.Mode == lock.ForKeyShare || hold.MayRekey && want.Mode == lock.ForKeyShare):
		// An UPDATE that changes a unique column locks FOR UPDATE, which conflicts with FOR KEY SHARE. Only the server knows
		// whether the value really changed, so this is never better than sameTable.
		if want.Digest == 0 || hold.Digest == 0 || want.KeyID != hold.KeyID || want.Digest == hold.Digest {
			return sameTable
		}
	case !e.conflicts(want, hold):
	case want.Origin == lock.Insert && e.kind == rowWait && (hold.Origin == lock.Select || hold.Mode == lock.ForKeyShare):
		// Inserting a unique value waits only for a transaction that writes that value, not for one that only locks the row.
	case e.kind == tableWait:
		if e.confirms(hold) {
			return sameThing
		}
		return sameTable
	case want.Digest != 0 && want.KeyID == hold.KeyID && want.Digest == hold.Digest:
		return sameThing
	case want.Excludes && writes(want) && writes(hold):
		return sameTable // rows with different keys can still overlap
	case want.Digest != 0 && hold.Digest != 0 && want.KeyID == hold.KeyID:
	case want.Origin == lock.Insert && hold.Origin == lock.Insert && want.KeyID != hold.KeyID:
		// An INSERT has a lock for each unique key, and each of those is compared with its like.
	case hold.Origin == lock.Insert && want.Origin != lock.Insert && want.Origin != lock.Upsert:
		// Others cannot see a new row, so only a second insert waits for it.
	default:
		return sameTable
	}
	return unexplained
}

// matches lists the pairs of locks that may explain why waiter waits for holder, the likeliest first. It considers one of
// the holder's transactions, or all for anyTransaction. The last item is always the zero match, of quality unexplained.
func (e WaitEdge) matches(waiter, holder *Snapshot, transaction int) []match {
	best := []match{{}}
	if waiter == nil || holder == nil {
		return best
	}
	byName := map[lockName][]int{}
	for i, l := range holder.Locks {
		if s := holder.Statements[l.Statement]; transaction == anyTransaction || s.Transaction == transaction || s.Transaction == session {
			for _, name := range slices.Compact([]lockName{{l.Root, l.Digest}, {l.Root, 0}}) {
				if len(byName[name]) < maxLoose {
					byName[name] = append(byName[name], i)
				}
			}
		}
	}
	ranks := map[int]int{} // of the statements that may have waited
	commit := map[int]int{}
	for n, i := range waiter.waiting() {
		ranks[i] = 1 + n
		if waiter.Statements[i].Done == 0 {
			ranks[i] = 0
		}
		if waiter.Statements[i].Commits {
			commit[waiter.Statements[i].Transaction] = i
		}
	}
	var loose *SnapshotClaim
	for w, want := range waiter.Locks {
		from := want.Statement
		if at, commits := commit[waiter.Statements[from].Transaction]; want.Deferred && commits {
			from = at
		}
		if _, mayWait := ranks[from]; !mayWait {
			continue
		}
		// Skip a lock in a branch of a function that may not have run, if its statement also seems to have ended before the
		// victim's began. That is too little evidence to blame it.
		if isUnsure(want) && waiter.endedBeforeCycle(waiter.Statements[from]) {
			continue
		}
		candidates := byName[lockName{want.Root, want.Digest}]
		if want.SnapshotClaim != loose {
			loose = want.SnapshotClaim
			candidates = slices.Concat(candidates, byName[lockName{want.Root, 0}])
		}
		for _, h := range candidates {
			hold := holder.Locks[h]
			m := match{quality: e.judge(want, hold), want: w, hold: h, waitingFrom: from}
			asked := waiter.Statements[from]
			taken := holder.Statements[hold.Statement]
			if m.quality == unexplained || !mayHaveWaited(waiter, asked, holder, taken) {
				continue
			}
			hasFinished := taken.Done != 0 && !hold.Deferred
			m.criteria = criteria{waiterRank: ranks[from], holdIsSure: !hold.Doubtful || e.isHeldAnyway(hold), holdFitsWait: hasFinished != (e.kind == tupleWait)}
			at := slices.IndexFunc(best, m.isLikelierThan)
			best = slices.Insert(best, at, m)
			if len(best) > maxMatches+1 {
				best = slices.Delete(best, maxMatches, maxMatches+1)
			}
		}
	}
	return best
}

// isHeldAnyway reports whether the wait is for a table lock that a statement takes whether or not it matches a row.
func (e WaitEdge) isHeldAnyway(l SnapshotLock) bool {
	return e.kind == tableWait && l.Origin.Traits().AtParse && !l.Via.InBody()
}

// canHoldWhileWanting reports whether two matches agree about the party between them: it can already have the lock that
// holding says it holds, while it waits for the lock that wanting says it wants. The edge e is the wait that the party
// blocks.
func (d *Snapshot) canHoldWhileWanting(e WaitEdge, holding, wanting match) bool {
	if holding.quality == unexplained || wanting.quality == unexplained || e.kind == tupleWait || e.kind == tableWait {
		return true
	}
	h, w := holding.hold, wanting.want
	want := d.Locks[w]
	alone := func(i int) bool {
		return i < 0 || i >= len(d.Locks) || d.Locks[i].Part != want.Part || d.Locks[i].Statement != want.Statement
	}
	// A statement that locks a single row and is waiting for it cannot already hold that row under another key. Nor can it
	// hold a lock that comes later in its list.
	if want.Single && !alone(h) {
		return false
	}
	if held := d.Locks[h]; isSameRequest(held, want) && want.Digest != 0 && (h == w || want.InOrder) {
		return h < w
	}
	return h < w || want.Deferred || d.Locks[h].Statement == want.Statement && (want.Digest == 0 || !alone(w-1) || !alone(w+1))
}

// agree picks one match for each edge, so that each party's held lock and wanted lock are consistent. It backtracks through
// the candidates, the likeliest first. If it finds no such combination within maxTries, it takes the likeliest of each edge.
func agree(edges []WaitEdge, snapshot func(int) *Snapshot, candidates [][]match) []match {
	n, budget := len(edges), maxTries
	picked := make([]match, n)
	fits := func(i int) bool { return snapshot(i+1).canHoldWhileWanting(edges[i], picked[i], picked[(i+1)%n]) }
	var pick func(i int) bool
	pick = func(i int) bool {
		if i == n {
			return fits(n - 1)
		}
		for _, picked[i] = range candidates[i][:max(1, len(candidates[i])-1)] {
			budget--
			if budget > 0 && (i == 0 || fits(i-1)) && pick(i+1) {
				return true
			}
		}
		return false
	}
	if !pick(0) {
		for i := range picked {
			picked[i] = candidates[i][0]
		}
	}
	return picked
}

func score(b bool) int {
	if b {
		return 1
	}
	return 0
}

// mayHold reports whether a lock is of the kind that the edge waits for, whatever it is on.
func (e WaitEdge) mayHold(l SnapshotLock) bool {
	switch e.kind {
	case otherWait:
		return false
	case advisoryWait:
		return l.Origin == lock.Advisory
	case tableWait:
		return e.mode.Conflicts(l.TableMode)
	case rowWait, tupleWait:
		return l.Origin != lock.Advisory && !l.Mode.OnTable()
	}
	return true
}

// suspects lists the holder's locks that the edge may be waiting for, the likeliest first and one per statement. Unlike
// matches, it needs no request of the waiter. A statement that may have hidden locks is listed as an inferred lock.
func (e WaitEdge) suspects(holder *Snapshot, transaction int, wantIsHidden bool) []SnapshotLock {
	const (
		// Other locks of the right kind rank from 0 to 2.
		hiddenRank     = 3
		namedRowsRank  = 4
		waitingPenalty = 10
		namedTableRank = waitingPenalty + 5 // a statement may well hold one table while it waits for the next
	)
	type suspect struct {
		SnapshotLock
		rank int
	}
	var found []suspect
	add := func(l SnapshotLock, rank int) {
		s := holder.Statements[l.Statement]
		if holder.beganAfterCycle(s) {
			return
		}
		if transaction == anyTransaction && s.Ended == 0 || s.Transaction == transaction || s.Transaction == session {
			// The statement that is itself waiting comes last.
			found = append(found, suspect{l, rank - waitingPenalty*score(s.Done == 0)})
		}
	}
	for i, s := range holder.Statements {
		// The lock of NOTIFY is taken by the statement that commits.
		if e.cause == event.Notify && s.Done == 0 || e.cause != event.Notify && s.Hidden {
			add(e.inferred(i), hiddenRank)
		}
	}
	for _, l := range holder.Locks {
		switch {
		case !e.mayHold(l) || e.contradicts(l):
		case e.confirms(l) && e.kind == tableWait:
			add(l, namedTableRank)
		case e.confirms(l) && wantIsHidden:
			add(l, namedRowsRank)
		default:
			add(l, score(wantIsHidden)+score(l.Origin != lock.Insert && l.Mode.IsExclusive()))
		}
	}
	slices.SortStableFunc(found, func(a, b suspect) int { return cmp.Compare(b.rank, a.rank) })
	var locks []SnapshotLock
	for _, s := range found {
		if len(locks) < maxSuspects && !slices.ContainsFunc(locks, func(l SnapshotLock) bool { return l.Statement == s.Statement }) {
			locks = append(locks, s.SnapshotLock)
		}
	}
	return locks
}

// asks returns the lock that a statement waits for, judging by the waiter's snapshot alone, and whether that is only a
// guess.
func (e WaitEdge) asks(waiter *Snapshot, statement int) (want SnapshotLock, guess bool) {
	var candidates []SnapshotLock
	for _, l := range waiter.Locks {
		deferred := l.Deferred && waiter.Statements[statement].Commits && waiter.Statements[l.Statement].Transaction == waiter.Statements[statement].Transaction
		if (l.Statement == statement || deferred) && (e.kind == tableWait || e.mayHold(l)) && !e.contradicts(l) {
			candidates = append(candidates, l)
		}
	}
	if len(candidates) == 0 || e.mayBeHidden(waiter, statement) && e.kind != tableWait {
		return e.inferred(statement), false
	}
	want = candidates[0]
	want.Statement = statement
	if len(candidates) > 1 {
		want = want.withoutRow()
	}
	several := slices.ContainsFunc(candidates, func(l SnapshotLock) bool { return l.Root != want.Root })
	return want, several || !e.confirms(want) && e.mayBeHidden(waiter, statement)
}

// mayBeHidden reports whether the wait may be for a lock of a statement that its ledger lacks.
func (e WaitEdge) mayBeHidden(waiter *Snapshot, statement int) bool {
	s := waiter.Statements[statement]
	return !e.outermost && (s.Hidden || s.Commits && waiter.hidesBefore(statement))
}
