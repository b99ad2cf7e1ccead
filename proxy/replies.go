package proxy

import (
	"math/bits"

	"pglockorder/internal/sqltext"
	"pglockorder/policy"
	"pglockorder/policy/lock"
	"pglockorder/wire"
)

// readServer handles the server's messages, and reports false if one needs slow work.
func (s *session) readServer() bool {
	for {
		kind, size, ok := s.fromServer.Next(&s.out.ToClient)
		if !ok {
			return true
		}
		head := s.queue.Head()
		hidden := head != nil && head.Hidden
		var limit int // up to which the message is read
		switch kind {
		case wire.DataRow:
			if hidden || head != nil && head.Note.learns() {
				limit = largeMessage
				break
			}
			fallthrough
		case wire.CopyData:
			s.fromServer.PassAll(&s.out.ToClient, kind)
			continue
		case wire.NoticeResponse, wire.NotificationResponse:
			if hidden && head.Kind == wire.Parse && kind == wire.NoticeResponse {
				limit = maxMessage // the client's own Parse has had it
				break
			}
			s.fromServer.Pass(&s.out.ToClient, size)
			continue
		default:
			limit = maxMessage
		}
		body, arrived := s.fromServer.Body(min(size, limit))
		if !arrived {
			return true
		}
		forward := s.reply(kind, body, size <= limit, hidden)
		switch {
		case s.slow:
			return false
		case forward || size > limit:
			s.fromServer.Pass(&s.out.ToClient, size)
		default:
			s.fromServer.Skip(size)
		}
	}
}

// reply reports whether the client gets the message as it is. Unless whole, body is only its start.
func (s *session) reply(kind byte, body []byte, whole, hidden bool) bool {
	head := s.queue.Head()
	switch kind {
	case wire.ReadyForQuery:
		return s.ready(body)
	case wire.ErrorResponse:
		s.failed(body, whole)
		return false
	case wire.ParameterStatus:
		s.parameterStatus(body)
		return true
	case wire.CopyInResponse:
		s.queue.StartCopy()
	case wire.ParameterDescription:
		if c := wire.Read(body); head != nil && head.Note.prepared != nil && head.Note.prepared.edition == head.Note.edition {
			head.Note.prepared.types = c.OIDs(head.Note.prepared.types[:0])
		}
	case wire.DataRow:
		if c := wire.Read(body); hidden && c.Uint16() > 0 {
			s.migration.values = append(s.migration.values, string(c.Value()))
		} else if !hidden {
			s.learn(&head.Note, body, whole)
		}
	default:
		if done := s.queue.Completed(kind); done != nil {
			hidden = s.completed(&done.Note, kind, body) || hidden
			s.queue.Pop()
		}
	}
	return !hidden
}

func (st *step) learns() bool { return st.plan != nil && st.plan.Learns && !st.unreadRows }

// learn takes the keys of locked rows from a result row.
func (s *session) learn(step *step, body []byte, whole bool) {
	sc, c := s.borrow(), wire.Read(body)
	sc.row = sc.row[:0]
	for n := c.Uint16(); n > 0 && !c.Short(); n-- {
		sc.row = append(sc.row, c.Value())
	}
	step.rows++
	step.unreadRows = !whole || c.Short() || step.locks.Full() ||
		!sc.binder.Learn(step.plan, sc.row, step.formats, s.values, func(part uint16, k *lock.Key, row lock.Value) {
			if k == nil {
				step.locks.Confirm(step.ref, part)
				s.Session.Confirm(step.inSession, part)
				return
			}
			learned := step.locks.Learn(step.ref, part, k, row)
			if learned.Exists() && (step.watched == 0 || step.watched&(1<<part) != 0) {
				step.fresh++
			}
			if learned.Exists() && step.top.Exists() && part == step.topPart {
				s.judgeResult(step, func(v *policy.Verdict) { s.behaviour.Policy.CheckLearned(&step.locks.Ledger, learned, step.top, v) })
			}
		})
}

// completed settles a request that succeeded, and reports whether its tag is withheld.
func (s *session) completed(step *step, kind byte, body []byte) (withheld bool) {
	if step.txn == nil {
		return false
	}
	s.reach(step.txn)
	c := wire.Read(body)
	tag := c.Text()
	outcome := lock.Outcome{Rows: -1, At: s.now}
	if kind == wire.CommandComplete && step.verb == sqltext.Other {
		outcome.Rows = wire.RowCount(tag)
		outcome.Learned = step.learns()
	}
	s.settle(step, outcome)
	if step.watched != 0 {
		s.judgeCount(step, outcome)
	}
	if step.verb != sqltext.Other {
		s.controlDone(step, tag)
	}
	if step.rare == nil {
		return false
	}
	s.out.ToClient = append(s.out.ToClient, step.rare.notices...)
	if step.rare.withheld {
		s.migration.withheld = wire.Append(nil, kind, body)
	}
	return step.rare.withheld
}

func (s *session) settle(step *step, outcome lock.Outcome) {
	s.answered(step)
	if step.ref != (lock.Ref{}) {
		step.locks.Settle(step.ref, outcome)
	}
	if step.inSession != (lock.Ref{}) {
		s.Session.Settle(step.inSession, outcome)
		s.Session.DropReleased()
	}
}

func (s *session) answered(step *step) {
	if step.busy {
		s.busy--
	}
	if step.published {
		s.server.parties.Retract(&s.Party)
	}
}

func (s *session) judgeCount(step *step, outcome lock.Outcome) {
	s.judgeResult(step, func(v *policy.Verdict) {
		for parts := step.watched; parts != 0; parts &= parts - 1 {
			part := bits.TrailingZeros64(parts)
			claim := step.plan.Claim(part)
			rows := outcome.Rows
			if step.learns() && step.plan.LearnedKey(uint16(part)) != nil {
				rows = min(step.fresh, step.rows)
			}
			if claim.Proof != lock.Unknown {
				s.behaviour.Policy.CheckCount(claim, rows, v)
			}
		}
	})
}

// drop undoes what was assumed of a request that failed or was skipped.
func (s *session) drop(request *wire.Request[step]) {
	step := &request.Note
	if step.rare != nil && step.rare.undo != nil {
		s.restore(step.rare.undo)
	}
	s.disown(request)
	s.answered(step)
	if step.txn == nil {
		return
	}
	step.txn.surprised = true
	if step.ref != (lock.Ref{}) {
		step.locks.Abandon(step.ref, s.now)
	}
	if step.inSession != (lock.Ref{}) {
		s.Session.Abandon(step.inSession, s.now)
		s.Session.DropReleased()
	}
	s.controlFailed(step)
}

// failed handles an error, and passes it on unless it is not whole.
func (s *session) failed(body []byte, whole bool) {
	failure := wire.ParseReport(body)
	if whole && isDeadlock(failure) {
		if !s.canBlock() {
			return
		}
		s.explain(failure)
	}
	if s.migration == nil && failure.Get(wire.Code) == codeCancelled {
		s.cancelled = false // it was meant for this statement
	}
	var rare rareStep
	if head := s.queue.Head(); head != nil && head.Note.rare != nil {
		rare = *head.Note.rare
	}
	if rare.rejection != nil && rare.rejection.caused(failure) {
		failure = s.reword(rare.rejection)
	}
	if s.running != nil {
		s.running.failed = true
		s.running.surprised = true
	}
	s.queue.Fail(s.drop)
	if head := s.queue.Head(); head != nil && head.Note.rare != nil && head.Note.rare.rewrite != nil {
		head.Note.rare.rewrite.restorePosition(failure)
	}
	s.out.ToClient = append(s.out.ToClient, rare.notices...)
	if m := s.migration; m != nil && !failure.Fatal() {
		m.noteFailure(failure, rare.attempt, !whole)
	} else if whole {
		s.out.ToClient = failure.Append(s.out.ToClient, wire.ErrorResponse)
	}
}

// ready handles ReadyForQuery, and reports whether the client gets it.
func (s *session) ready(body []byte) bool {
	if len(body) > 0 {
		s.status = wire.Status(body[0])
	}
	request := s.queue.Ready(s.drop)
	if request != nil {
		step := &request.Note
		s.settle(step, lock.Outcome{Rows: -1, At: s.now})
		if t := step.txn; s.status == wire.Idle && t != nil && !t.finished {
			s.reach(t)
			s.finish(!t.failed)
		}
		s.queue.Pop()
	}
	if s.queue.Len() == 0 && !s.queue.Unsynced() {
		s.reconcile()
	}
	if m := s.migration; m != nil && request == nil && m.failure != nil {
		m.strays++
		return false
	}
	return s.migration == nil || request == nil
}
