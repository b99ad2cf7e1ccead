package session

import (
	"pglockorder/internal/advice"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/message"
	"pglockorder/internal/monitor"
	"pglockorder/policy"
	"pglockorder/wire"
)

// failed handles an ErrorResponse. One that is not whole is relayed as it is.
func (s *Session) failed(body []byte, whole bool) fate {
	failure := wire.ParseReport(body)
	why := s.interruptionOf(failure)
	if whole && (why != nil || isDeadlock(failure) || message.IsLockTimeout(failure)) {
		if !s.call.mayBlock {
			return deferred
		}
		failure = s.explain(failure, why)
	}
	if s.dialogue == nil && message.CodeOf(failure) == message.QueryCancelled {
		s.cancel.pending = false // it was meant for this statement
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
	s.queue.Fail(func(dropped *wire.Request[request]) { s.drop(dropped, isSyntaxError) })
	// Of a Query, only its own request is left by now.
	if head := s.queue.Head(); head != nil && head.Note.rare != nil && head.Note.rare.rewrite != nil {
		head.Note.rare.rewrite.RestorePosition(failure)
	}
	if s.dialogue != nil && !failure.Fatal() {
		s.dialogue.NoteFailure(dialogue.Outcome{Failure: failure, Mark: failing.mark, Delivered: !whole})
	} else if whole {
		s.sendFailure(failure)
	}
	return kept
}

func isDeadlock(failure *wire.Report) bool {
	return message.CodeOf(failure) == message.Deadlock && failure.Get(wire.Routine) == "DeadLockReport"
}

// explain adds the cycle to a deadlock, and the blockers to a lock timeout. Why is set if the proxy has caused the error. It blocks.
func (s *Session) explain(failure *wire.Report, why *Interruption) *wire.Report {
	look := s.watch.TakeSeen()
	where := failure.Get(wire.Where)
	if why != nil {
		s.cancel.interruption.CompareAndSwap(why, nil)
	}
	switch {
	case why != nil && why.Cycle != nil:
		failure = message.AsReport(message.Error(message.Deadlock, "deadlock detected")).Set(wire.Where, where)
		why.Cycle.Edges[0].ReadWhere(where)
		s.addCycle(failure, why.Cycle, nil)
	case why != nil:
		failure.Set(wire.Code, string(message.LockNotAvailable)).Set(wire.Message, "canceling statement due to lock timeout")
		s.addBlockers(failure, why.Look, true)
	case message.IsLockTimeout(failure):
		s.addBlockers(failure, look, false)
	default:
		s.tallier.deadlocked()
		if edges := deadlock.ParseDetail(failure.Get(wire.Detail), where); edges != nil {
			s.addCycle(failure, &deadlock.Cycle{Source: event.Postgres, Edges: edges}, look)
		}
	}
	return failure
}

func (s *Session) addCycle(failure *wire.Report, cycle *deadlock.Cycle, look *monitor.Look) {
	var found *event.Deadlock
	var bulks []deadlock.Bulk
	s.unlocked(func() { found, bulks = s.host.Explain(cycle, look) })
	for _, bulk := range bulks {
		s.reportBulk(bulk)
	}
	if s.config.Annotate {
		detail, hint := deadlock.Render(found, failure.Get(wire.Where))
		failure.Extend(wire.Detail, "\n\n", s.encoding.Encodable(detail))
		failure.Extend(wire.Hint, " ", s.encoding.Encodable(hint))
	}
}

// addBlockers names who was in the way at a look, which may be nil. A migration does that itself for its own statements.
func (s *Session) addBlockers(failure *wire.Report, look *monitor.Look, byProxy bool) {
	if head := s.queue.Head(); head != nil && head.Note.rare != nil && head.Note.rare.mark != 0 {
		s.timedOutAt = look
		return
	}
	var blockers []event.Blocker
	s.unlocked(func() { blockers = s.host.Blockers(look) })
	timeout := event.NewLockTimeout(s.tracker.Client, s.tracker.RunningStatement(), blockers)
	if len(blockers) > 0 && (s.config.Annotate || byProxy) {
		failure.Extend(wire.Detail, "\n", s.encoding.Encodable(deadlock.RenderBlockers(timeout)))
	}
	if byProxy {
		s.shared.Reporter.DDLTimeout(timeout)
		failure.Extend(wire.Hint, " ", advice.ForQueue(timeout.Statement.Redacted))
	} else if len(blockers) > 0 {
		s.shared.Reporter.LockTimeout(timeout)
	}
}

// reportBulk reports a statement of a cycle that locks its rows in no set order.
func (s *Session) reportBulk(bulk deadlock.Bulk) {
	if s.behaviour.Policy.Action(policy.UnorderedBulk) == policy.Off || s.config.Ignore[uint64(bulk.Lock.Fingerprint)] {
		return
	}
	s.observer.Violation(&event.Violation{
		Client:    bulk.Client,
		Rule:      policy.UnorderedBulk,
		Action:    policy.Log,
		Requested: bulk.Lock,
		Remedy:    advice.ForRule(policy.UnorderedBulk, bulk.Lock.Claim, event.Claim{}),
	})
}
