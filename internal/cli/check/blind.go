package check

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/ui/report"
)

// describe says what a blind spot means, and what to do about it.
func describe(spot store.BlindSpot) string {
	const reroute = "have the suite use PGHOST and PGPORT or DATABASE_URL, or pass its fixed address as --listen"
	switch spot {
	case store.NoSQL:
		return "no SQL came through the proxy; " + reroute
	case store.NoCatalog:
		return "the catalog could not be read, so locks went unseen; check the credentials in upstream with pglockorder doctor"
	case store.UnseenDeadlocks:
		return "the server counted deadlocks that the proxy did not see; " + reroute
	case store.UnseenWrites:
		return "most of the writes that the server counted did not come through the proxy; " + reroute
	}
	return string(spot) // a newer release has written it
}

// NoteBlindSpots records the reasons why the audit may have missed deadlocks. source names the state file or URL that they
// come from, and is empty for check's own run.
func (g *Criteria) NoteBlindSpots(source string, spots []store.BlindSpot) {
	for _, spot := range spots {
		reason := describe(spot)
		if source != "" {
			reason = source + ": " + reason
		}
		g.blindSpots = append(g.blindSpots, reason)
	}
}

// incompleteness returns why a report cannot be judged, or nil.
func (g *Criteria) incompleteness(r *predict.Report) error {
	reasons := slices.Clone(g.blindSpots)
	if r.Incomplete {
		reasons = append(reasons, report.Incomplete(r))
	}
	if len(reasons) == 0 || g.FailOnIncomplete != nil && !*g.FailOnIncomplete {
		return nil
	}
	return fmt.Errorf("too little was seen to judge by:\n  %s\nTo judge what was seen all the same, pass --no-fail-on-incomplete", strings.Join(reasons, "\n  "))
}
