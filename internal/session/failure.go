package session

import (
	"pglockorder/internal/advice"
	"pglockorder/internal/deadlock"
	"pglockorder/internal/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/message"
	"pglockorder/policy"
	"pglockorder/wire"
)

// failed handles an ErrorResponse. One that is not whole is relayed as it is.
func (s *Session) failed(body []byte, whole bool) fate {
	failure := wire.ParseReport(body)
	if whole && isDeadlock(failure) {
		if !s.call.mayBlock {
			return deferred
		}
		s.explain(failure)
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
	s.queue.Fail(s.drop)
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

// explain adds the cycle to PostgreSQL's 40P01. It blocks.
func (s *Session) explain(failure *wire.Report) {
	edges := deadlock.ParseDetail(failure.Get(wire.Detail), failure.Get(wire.Where))
	if edges == nil || edges[0].PID != s.tracker.Client.PID {
		return
	}
	var found *event.Deadlock
	var bulks []deadlock.Bulk
	s.unlocked(func() { found, bulks = s.host.Explain(edges) })
	for _, bulk := range bulks {
		s.reportBulk(bulk)
	}
	s.annotate(failure, found)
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
		Fix:       advice.ForRule(policy.UnorderedBulk, bulk.Lock.Claim, event.Claim{}),
	})
}

func (s *Session) annotate(failure *wire.Report, found *event.Deadlock) {
	s.host.Deadlocked(found)
	if s.config.Annotate {
		failure.Extend(wire.Detail, "\n\n", s.encoding.Encodable(deadlock.Render(found)))
		failure.Extend(wire.Hint, " ", s.encoding.Encodable(found.Fix))
	}
}
