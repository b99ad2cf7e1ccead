package session

import (
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
)

// A gap is a statement whose locks are not all known. It is reported to the audit only once the server has replied, because
// the reply shows whether the SQL has a syntax error, and the text of such SQL must not be stored.
type gap struct {
	plan   *planner.Plan // nil if there is no gap
	reason planner.GapReason
}

// count adds a statement to the audit's coverage figures, as fully, partly or not analysed, and stores any gap in r.
func (s *Session) count(r *request, plan *planner.Plan, keysUnknown bool) {
	reason := plan.Gap
	if reason == "" && keysUnknown {
		reason = planner.UnknownKeys
	}
	analysis := event.Partial
	switch {
	case !plan.Analysed:
		analysis = event.None
	case reason == "":
		analysis = event.Full
	}
	s.shared.Auditor.Statement(analysis)
	if analysis != event.Full {
		r.gap = gap{plan, reason}
	}
}

// noteGap reports the request's gap, if any, to the audit. The statement's syntax must be known to be valid.
func (s *Session) noteGap(r *request) {
	if g := r.gap; g.plan != nil {
		s.shared.Auditor.Gap(g.plan.Fingerprint, g.plan.Shape, string(g.reason))
	}
}

// noteFailedGap is noteGap for a statement that has failed, or that the server has skipped after an error.
func (s *Session) noteFailedGap(r *request, isSyntaxError bool) {
	g := r.gap
	switch {
	case g.plan == nil:
	case g.plan.IsParsed() && !isSyntaxError:
		s.noteGap(r)
	default:
		if isSyntaxError {
			g.reason = planner.SyntaxError
		}
		keywords := lexer.LeadingKeywords([]byte(g.plan.Shape))
		s.shared.Auditor.Gap(uint64(store.Hash(keywords, string(g.reason))), keywords, string(g.reason))
		s.tracker.ReplaceText(&r.step, keywords)
	}
}
