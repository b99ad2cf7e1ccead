package session

import (
	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/waits/explain"
	"pglockorder/internal/waits/monitor"
	"pglockorder/policy"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// failed handles an ErrorResponse. Unless whole is set, the message was too large to buffer, and is relayed unchanged.
func (s *Session) failed(body []byte, whole bool) fate {
	failure := wire.ParseErrorFields(body)
	why := s.interruptionOf(failure)
	if whole && (why != nil || isDeadlock(failure) || message.IsLockTimeout(failure)) {
		if !s.call.mayBlock {
			return deferred
		}
		failure = s.explain(failure, why)
	}
	if message.CodeOf(failure) == message.Deadlock && failure.Get(wire.Detail) == "" && why == nil {
		s.shared.Reporter.UnexplainedDeadlock() // an extension such as Citus has found it
	}
	if s.dialogue == nil && message.CodeOf(failure) == message.QueryCancelled {
		s.cancel.pending = false // the cancel request hit this statement, not the held message
	}
	var failing rareRequest
	if head := s.queue.Head(); head != nil {
		s.sendWarnings(&head.Note)
		failing = *head.Note.extra()
	}
	if failing.rejection != nil && failing.rejection.refusal().Caused(failure) {
		failure = s.reword(failing.rejection)
	}
	s.tracker.Failed()
	isSyntaxError := message.CodeOf(failure) == message.SyntaxError
	s.queue.Fail(func(dropped *wire.Outstanding[request]) { s.drop(dropped, isSyntaxError) })
	// If a Query failed, Fail has removed the entries for its statements, and the head is the entry for the Query itself.
	if head := s.queue.Head(); head != nil && head.Note.rare != nil && head.Note.rare.rewrite != nil {
		head.Note.rare.rewrite.RestorePosition(failure)
	}
	if s.dialogue != nil && !failure.Fatal() {
		s.dialogue.NoteFailure(dialogue.FirstError{Failure: failure, Mark: failing.mark, Delivered: !whole})
	} else if whole {
		s.sendFailure(failure)
	}
	return kept
}

func isDeadlock(failure *wire.ErrorFields) bool {
	return message.CodeOf(failure) == message.Deadlock && failure.Get(wire.Routine) == "DeadLockReport"
}

// explain adds the lock cycle to a deadlock error, or the blockers to a lock timeout error. why is non-nil if the proxy
// cancelled the statement itself; the cancellation is then reworded as one of those two errors. explain may block.
func (s *Session) explain(failure *wire.ErrorFields, why *Interruption) *wire.ErrorFields {
	poll := s.watch.TakeSeen()
	where := failure.Get(wire.Where)
	if why != nil {
		s.cancel.interruption.CompareAndSwap(why, nil)
	}
	switch {
	case why != nil && why.Cycle != nil:
		failure = message.AsFields(message.Error(message.Deadlock, "deadlock detected")).Set(wire.Where, where)
		why.Cycle.Edges[0].ReadWhere(where)
		s.addCycle(failure, why.Cycle, nil)
	case why != nil:
		failure.Set(wire.Code, string(message.LockNotAvailable)).Set(wire.Message, "canceling statement due to lock timeout")
		s.addBlockers(failure, why.Poll, true)
	case message.IsLockTimeout(failure):
		s.addBlockers(failure, poll, false)
	default:
		s.counting.deadlocked()
		if edges := explain.ParseDetail(failure.Get(wire.Detail), where); edges != nil {
			s.addCycle(failure, &explain.ObservedCycle{Source: event.Postgres, Edges: edges}, poll)
		}
	}
	return failure
}

func (s *Session) addCycle(failure *wire.ErrorFields, cycle *explain.ObservedCycle, poll *monitor.Poll) {
	var found *event.Deadlock
	var bulks []explain.Bulk
	s.unlocked(func() { found, bulks = s.host.Explain(cycle, poll) })
	for _, bulk := range bulks {
		s.reportBulk(bulk)
	}
	if s.config.Annotate {
		detail, hint := explain.Render(found, failure.Get(wire.Where))
		failure.Extend(wire.Detail, "\n\n", s.encoding.Encodable(detail))
		failure.Extend(wire.Hint, " ", s.encoding.Encodable(hint))
	}
}

// addBlockers adds to a lock timeout error the sessions that were blocking the statement at the given poll, which may be
// nil. For a migration's DDL it only saves the poll, since the migration reports the blockers itself.
func (s *Session) addBlockers(failure *wire.ErrorFields, poll *monitor.Poll, byProxy bool) {
	if head := s.queue.Head(); head != nil && head.Note.rare != nil && head.Note.rare.mark != 0 {
		s.timedOutAt = poll
		return
	}
	var blockers []event.Blocker
	s.unlocked(func() { blockers = s.host.Blockers(poll) })
	timeout := event.NewLockTimeout(s.tracker.Client, s.tracker.RunningStatement(), blockers)
	if len(blockers) > 0 && (s.config.Annotate || byProxy) {
		failure.Extend(wire.Detail, "\n", s.encoding.Encodable(explain.RenderBlockers(timeout)))
	}
	if byProxy {
		s.shared.Reporter.DDLTimeout(timeout)
		failure.Extend(wire.Hint, " ", fix.ForQueue(timeout.Statement.Redacted))
	} else if len(blockers) > 0 {
		s.shared.Reporter.LockTimeout(timeout)
	}
}

// reportBulk reports a statement that was part of a deadlock and that locks several rows in no defined order.
func (s *Session) reportBulk(bulk explain.Bulk) {
	if s.behaviour.Policy.Action(policy.UnorderedBulk) == policy.Off || s.config.Ignore[uint64(bulk.Lock.Fingerprint)] {
		return
	}
	s.observer.Violation(&event.Violation{
		Client:    bulk.Client,
		Rule:      policy.UnorderedBulk,
		Action:    policy.Log,
		Requested: bulk.Lock,
		Remedy:    bulk.Remedy,
	})
}
