package proxy

import (
	"sync"
	"time"

	"pglockorder/internal/audit/record"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/event"
	"pglockorder/policy"
	"pglockorder/wire"
)

const (
	// keepFinished is how long a finished transaction or a closed session stays available to explain a deadlock.
	keepFinished = time.Second
	// idleLimit is how long a client may sit on its locks before that is a finding.
	idleLimit = time.Second
)

// A scope is what the rules treat as one transaction: a real one, or under `check` a test's outermost savepoint.
type scope struct {
	deadlock.Transaction
	recorder   record.Recorder
	statements int
	rejectable bool
	hides      bool // a statement that was sent may take unseen locks
}

// A transaction is followed from the moment its first statement is sent, which in a pipeline
// can be long before the server begins it.
type transaction struct {
	locks *scope // own, unless a savepoint stands in for the transaction
	own   scope
	next  *transaction

	explicit, failed, finished    bool
	unjudged                      bool // something unread may have released locks
	surprised                     bool // an error or unread SQL may have left requests that refer to it
	deferring, fixedSnapshot      bool
	changesCatalog, idled, nested bool

	savepoints  []savepoint
	before      *overrides // the lasting settings at its start
	after       *overrides // and when its end was sent
	ifCommitted []*event.Violation
}

// transactions is a session's part in this.
type transactions struct {
	running *transaction // the one that the server is in; the start of a list
	latest  *transaction // the end of that list
	sending *transaction // the one that the next statement belongs to; nil if that starts a new one
	recent  [2]*transaction
	begun   uint32 // counts transactions
	serial  uint32 // counts savepoints
	busy    int    // statements in flight that may take locks or fail
}

var spareTransactions = sync.Pool{New: func() any { return new(transaction) }}

func (s *session) transaction() *transaction {
	if s.sending != nil {
		return s.sending
	}
	t := spareTransactions.Get().(*transaction)
	t.locks = &t.own
	t.own.Began = s.now
	t.before = s.lasting
	t.after = s.lasting
	t.fixedSnapshot = isFixedSnapshot(s.value(defaultIsolation))
	if s.running == nil {
		s.setRunning(t)
	} else {
		s.latest.next = t
	}
	s.latest = t
	s.sending = t
	s.begun++
	return t
}

func (s *session) setRunning(t *transaction) {
	s.running = t
	s.Running = nil
	if t != nil {
		s.Running = &t.locks.Transaction
	}
}

func (s *session) held(locks *scope) policy.Held {
	return policy.Held{Transaction: &locks.Ledger, Session: &s.Session}
}

// sendEnd notes that what is sent from now on belongs to another transaction.
func (s *session) sendEnd(commits bool) {
	t := s.sending
	if !commits || t.failed {
		s.lasting = t.before
	}
	s.local = s.lasting
	t.after = s.lasting
	s.sending = nil
	// Its locks may be gone before its replies are read, so its wait proves nothing any more.
	if !s.WaitsForSessionLock() {
		s.server.parties.Retract(&s.Party)
	}
}

// reach notes that the server has got to t, so that all before it have ended.
func (s *session) reach(t *transaction) {
	for !t.finished && s.running != t && s.running != nil {
		s.finish(!s.running.failed)
	}
}

func (s *session) finishAll() {
	for s.running != nil {
		s.finish(!s.running.failed && !s.running.explicit && s.phase != ended)
	}
}

// finish ends the running transaction.
func (s *session) finish(committed bool) {
	t := s.running
	if t == s.sending {
		s.sendEnd(committed)
	}
	if !committed && t.after != t.before && s.lasting == t.after {
		s.settings = settings{t.before, t.before}
	}
	s.leaveSavepoints(t, 0)
	if s.wraps(t) && !committed {
		t.own.recorder.Reset() // it was a test's wrapper, in which each statement stood alone
	}
	if t.nested && !committed && !t.failed {
		s.server.auditor.Wrapper()
	}
	s.audit(&t.own)
	for _, v := range t.ifCommitted {
		if committed {
			s.report(v)
		}
	}
	if committed && t.changesCatalog {
		s.db.Changed()
		s.stale = true
	}
	t.finished = true
	t.own.Ended = s.now
	s.setRunning(t.next)
	t.next = nil
	s.remember(t)
}

func (s *session) audit(locks *scope) {
	if locks.statements > 0 {
		s.source.Finish(&locks.recorder, s.held(locks), s.View, locks.rejectable, s.now)
	}
}

// remember keeps the last transaction, and the slowest of those just before it, which may have waited in a cycle.
func (s *session) remember(t *transaction) {
	length := func(t *transaction) time.Duration { return t.own.Ended - t.own.Began }
	spare := s.recent[0]
	slowest := s.recent[1]
	if spare != nil && (slowest == nil || length(spare) > length(slowest) || s.now-slowest.own.Ended > keepFinished) {
		spare, slowest = slowest, spare
	}
	s.setRecent(0, t)
	s.setRecent(1, slowest)
	recycle(spare)
}

func (s *session) setRecent(i int, t *transaction) {
	s.recent[i] = t
	s.Recent[i] = nil
	if t != nil {
		s.Recent[i] = &t.own.Transaction
	}
}

func recycle(t *transaction) {
	if t == nil || t.surprised {
		return
	}
	t.own.Reset()
	t.own.recorder.Reset()
	t.own.Ended = 0
	t.own.statements = 0
	t.own.rejectable = false
	t.own.hides = false
	t.explicit = false
	t.failed = false
	t.finished = false
	t.unjudged = false
	t.deferring = false
	t.changesCatalog = false
	t.idled = false
	t.nested = false
	t.savepoints = t.savepoints[:0]
	t.ifCommitted = nil
	if cap(t.savepoints) > 8 {
		t.savepoints = nil
	}
	spareTransactions.Put(t)
}

// reconcile corrects what was assumed of transactions by the server's status, once nothing is in flight.
func (s *session) reconcile() {
	if s.status == wire.Idle {
		s.finishAll()
		s.portals = nil
		s.portal.prepared = nil
		return
	}
	if s.running == nil {
		s.transaction().unjudged = true
	}
	t := s.running
	s.latest = t
	s.sending = t
	t.next = nil
	t.explicit = true
	t.failed = s.status == wire.Failed
	s.idleSince = s.now
}

func (s *session) checkIdle() {
	t := s.running
	if s.idleSince == 0 || s.now-s.idleSince < idleLimit || t == nil || t.idled || t.failed || s.wraps(t) && t.locks == &t.own {
		return
	}
	s.idleSince = 0
	if held := t.locks.HoldsUpOthers(); held.Exists() {
		t.idled = true
		taken := s.View.Statement(t.locks.Statement(held.Statement), s.now)
		s.server.auditor.Idle(s.Client, s.View.Lock(event.ClaimOf(held.Claim), nil, taken), idleLimit)
	}
}

// tidy runs now and then, from outside the session's driver.
func (s *session) tidy() {
	if !s.TryLock() {
		return
	}
	defer s.Unlock()
	if s.out != nil || s.phase != following {
		return
	}
	s.now = event.Now()
	s.checkIdle()
	for i, t := range s.recent {
		if t != nil && s.now-t.own.Ended > keepFinished {
			s.setRecent(i, nil)
			recycle(t)
		}
	}
}
