package session

import (
	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/waits/explain"
	"pglockorder/wire"
	"pglockorder/wire/message"
)

// A rejection is the reason why a statement must not run. The proxy sends something that fails in the statement's place, so
// that the server really aborts the transaction, and then replaces the server's error with its own.
type rejection struct {
	violation *event.Violation
	cancelled bool
}

func (r *rejection) refusal() dialogue.ForcedError {
	if r.cancelled {
		return "cancelled by the client"
	}
	return dialogue.ForcedError("rejected by " + r.violation.Rule.String())
}

func (r *request) reject(why *rejection) dialogue.ForcedError {
	r.extra().rejection = why
	return why.refusal()
}

// reword gives the error that the client gets for a rejection, now that the transaction has failed.
func (s *Session) reword(r *rejection) *wire.ErrorFields {
	if r.cancelled {
		return message.Cancellation()
	}
	s.observer.Violation(r.violation)
	return message.AsFields(s.wordViolation(r.violation))
}

func (s *Session) wordViolation(v *event.Violation) *pgproto3.ErrorResponse {
	wants := explain.WithoutBody(v.Requested)
	involvesBody := v.Requested.Via.InBody()
	detail := "This transaction"
	if v.Held != nil {
		involvesBody = involvesBody || v.Held.Via.InBody()
		detail += "\n  holds  " + explain.Since(explain.WithoutBody(*v.Held))
	}
	detail += "\n  wants  " + explain.In(wants)

	encodable := s.encoding.Encodable
	failure := message.Error(message.Rejected, "lock order violation ("+v.Rule.String()+"): ")
	failure.Detail = encodable(detail)
	failure.ConstraintName = v.Rule.String()
	if involvesBody {
		// Leave out the summary and the fix, which would reveal to the client a table that the function or trigger uses.
		failure.Message += "a function or a trigger takes one of the locks"
		failure.Hint = "pglockorder's log has the fix."
		return failure
	}
	failure.Message += encodable(v.Summary())
	failure.Hint = encodable(fix.Hint(v.Remedy))
	failure.SchemaName = encodable(v.Requested.Claim.Schema)
	failure.TableName = encodable(v.Requested.Claim.Name)
	return failure
}

// sendWarnings tells the client of a statement's violations, ahead of its last reply.
func (s *Session) sendWarnings(r *request) {
	for _, v := range r.step.Warnings() {
		s.sendToClient(message.AsWarning(s.wordViolation(v)))
	}
}
