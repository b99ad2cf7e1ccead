package report

import (
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
)

var meetings = map[store.Meeting]string{
	store.AsRecorded: "as the suite ran them",
	store.Aligned:    "with one's keys pointed at the other's rows",
	store.Planted:    "with a row planted for a statement that matched none",
}

// Proof says what `check --prove` has found out about a finding. It is empty if the finding was not tried.
func Proof(f predict.Finding) string {
	switch p := f.Proof; {
	case p == nil:
		return ""
	case p.Result == store.Refuted:
		return "Refuted: when the suite's transactions were replayed, one of these statements never took its lock."
	case p.Result != store.Proved && p.QueuedOn != "":
		return "Not reproduced, which does not clear it: the transactions first queued on " + p.QueuedOn + "."
	case p.Result != store.Proved:
		return "Not reproduced, which does not clear it."
	}
	return "Proved: PostgreSQL found a deadlock between the suite's transactions, " + meetings[f.Proof.Meeting] + "." + provedCycles(f) + " " + fixTrial(f.Proof)
}

func provedCycles(f predict.Finding) string {
	if len(f.Cycles) < 2 {
		return ""
	}
	var cycles []string
	for _, c := range f.Proof.Cycles {
		cycles = append(cycles, strings.Join(c.Tables, " and ")+" ("+string(c.Meeting)+")")
	}
	return " Of its cycles, that is so for: " + strings.Join(cycles, "; ") + "."
}

func fixTrial(p *store.FindingProof) string {
	switch {
	case !p.FixVerified:
		return "Its fix was NOT seen to hold."
	case p.WithOtherFixes:
		return "Its fix held, together with the other findings' fixes to the same transactions."
	case p.Replacement != nil:
		return "The first fix that was tried did not hold; this one did."
	}
	return "Its fix held, wherever they were interrupted."
}
