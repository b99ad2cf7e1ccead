package track

import (
	"math/bits"

	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy/lock"
)

// result collects what a statement's reply reveals about its locks beyond what its SQL did: which rows, or how many.
type result struct {
	counted partSet   // claims without keys, which are judged again by their count of rows
	top     lock.Lock // the highest row locked before this statement, in the table of claim topPart
	topPart uint16
	unread  bool  // some row's keys could not be read
	rows    int64 // result rows
	fresh   int64 // result rows that the transaction had not already locked
}

// watch arranges for a lock request to be checked again once the result shows which rows it locked, or how many.
func (s *InFlight) watch(r *lock.Request) {
	if !r.Named && !r.Single {
		s.result.counted |= 1 << r.Part
	}
	if key := s.plan.LearnedKey(r.Part); key != nil && !s.result.top.Exists() && r.Sequence != lock.Fed {
		s.result.top = s.scope.Highest(r.Table, key, lock.InOrder)
		s.result.topPart = r.Part
	}
}

// Learns reports whether the statement's result rows name rows that it has locked.
func (s *InFlight) Learns() bool { return s.plan != nil && s.plan.Learns && !s.result.unread }

// Plan returns the statement's plan, or nil.
func (s *InFlight) Plan() *planner.Plan { return s.plan }

// Row records the locks that one result row has revealed. If complete is false, the statement's later rows are ignored.
func (t *Tracker) Row(step *InFlight, learned []planner.Learned, complete bool) {
	step.result.rows++
	step.result.unread = !complete || step.scope.Full()
	for _, l := range learned {
		if l.Key == nil {
			step.scope.Confirm(step.ref, l.Part)
			t.sessionLocks.Confirm(step.inSession, l.Part)
		} else if fresh := step.scope.Learn(step.ref, l.Part, l.Key, l.Row); fresh.Exists() {
			t.judgeRow(step, l.Part, fresh)
		}
	}
}

func (t *Tracker) judgeRow(step *InFlight, part uint16, fresh lock.Lock) {
	r := &step.result
	if r.counted == 0 || r.counted.has(part) {
		r.fresh++
	}
	if r.top.Exists() && part == r.topPart {
		var v Ruling
		t.Rules.Policy.CheckLearned(&step.scope.Ledger, fresh, r.top, &v.found)
		t.reportLate(&v, step)
	}
}

func (t *Tracker) judgeCount(step *InFlight, reported int64) {
	var v Ruling
	for parts := uint64(step.result.counted); parts != 0; parts &= parts - 1 {
		part := bits.TrailingZeros64(parts)
		rows := reported
		if step.Learns() && step.plan.LearnedKey(uint16(part)) != nil {
			rows = min(step.result.fresh, step.result.rows)
		}
		if claim := step.plan.Claim(part); claim.Proof != lock.Unknown {
			t.Rules.Policy.CheckCount(claim, rows, &v.found)
			if rows > 1 && claim.Sequence == lock.Unordered {
				step.scope.recorder.NoteSeveral(claim, step.plan.Fingerprint)
			}
		}
	}
	t.reportLate(&v, step)
}

// reportLate reports the violations that only a reply has shown.
func (t *Tracker) reportLate(v *Ruling, step *InFlight) {
	at, kept := step.scope.Find(step.ref)
	if !kept || len(v.found.Violations) == 0 {
		return
	}
	t.word(v, step.txn, step.scope, step.scope.Statement(at), "")
	t.carryOut(v, step)
	step.result.top = lock.Lock{} // report only the statement's first out-of-order row
}

// NoCount is the count of rows of a reply that gives none.
const NoCount = -1

// A Completion is what the server says of a request that has succeeded.
type Completion struct {
	Rows       int64 // from the command tag, or NoCount
	Suspended  bool  // more rows may follow
	RolledBack bool  // the command tag is ROLLBACK, which a COMMIT of a failed transaction also returns
}

// Done settles a request that has succeeded.
func (t *Tracker) Done(step *InFlight, c Completion) {
	if step.txn == nil {
		return
	}
	t.reach(step.txn)
	step.leave()
	if step.verb != lexer.Ordinary {
		t.settle(step, lock.Outcome{Rows: NoCount})
		t.commandDone(step, c.RolledBack)
		return
	}
	t.settle(step, lock.Outcome{Rows: c.Rows, Learned: !c.Suspended && step.Learns()})
	if c.Rows == 0 && !c.Suspended && step.result.rows == 0 && !step.resumed && step.scope != nil {
		step.scope.recorder.NoteNoRows(step.ref)
	}
	if step.result.counted != 0 {
		t.judgeCount(step, c.Rows)
	}
}

// leave notes that the server is no longer in the statement.
func (s *InFlight) leave() {
	if s.plan != nil && s.plan.Catches {
		s.txn.catching--
	}
}

func (t *Tracker) settle(step *InFlight, outcome lock.Outcome) {
	outcome.At = t.now
	if step.ref != (lock.Ref{}) {
		step.scope.Settle(step.ref, outcome)
	}
	if step.inSession != (lock.Ref{}) {
		t.sessionLocks.Settle(step.inSession, outcome)
		t.sessionLocks.DropReleased()
	}
}

// Failed notes an error from the server. Dropped must follow for the request that failed and for those that the
// server skips because of it, the latest first.
func (t *Tracker) Failed() {
	if t.running != nil {
		t.running.failed = true
		t.running.referenced = true
	}
}

// Dropped undoes what was assumed of a request that failed or was skipped.
func (t *Tracker) Dropped(step *InFlight) {
	if step.txn == nil {
		return
	}
	step.txn.referenced = true
	step.leave()
	if step.ref != (lock.Ref{}) {
		step.scope.Abandon(step.ref, t.now)
	}
	if step.inSession != (lock.Ref{}) {
		t.sessionLocks.Abandon(step.inSession, t.now)
		t.sessionLocks.DropReleased()
	}
	t.undoStackChange(step)
}

// ReplaceText makes the ledger store words instead of a statement's SQL, for example when that has a syntax error.
func (t *Tracker) ReplaceText(step *InFlight, words string) {
	if step.txn == nil {
		return
	}
	if at, kept := step.scope.Find(step.ref); kept {
		s := step.scope.Statement(at)
		s.Text = nil
		s.Shape = words
		s.Replan = nil
	}
}

// BlockStatus is the server's transaction status.
type BlockStatus uint8

// The statuses.
const (
	Idle BlockStatus = iota
	InBlock
	InFailedBlock
)

// Ready handles the ReadyForQuery that answers a request recorded by SentSync.
func (t *Tracker) Ready(step *InFlight, status BlockStatus) {
	t.settle(step, lock.Outcome{Rows: NoCount})
	if txn := step.txn; status == Idle && txn != nil && !txn.finished {
		t.reach(txn)
		t.finish(!txn.failed)
	}
}

// Reconcile corrects the tracker's transaction state to match the status in ReadyForQuery. No request may be in flight.
func (t *Tracker) Reconcile(status BlockStatus) {
	t.awaited = awaitedSettings{}
	if status == Idle {
		for t.running != nil {
			t.finish(!t.running.failed && !t.running.explicit)
		}
		return
	}
	if t.running == nil {
		t.transaction().unjudged = true // SQL that was not read has begun it
	}
	txn := t.running
	txn.next = nil
	txn.explicit = true
	txn.failed = status == InFailedBlock
	t.latest = txn
	t.sending = txn
	t.idleSince = t.now
}
