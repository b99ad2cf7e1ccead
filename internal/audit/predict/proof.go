package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

// A Role is a pair of statements that can fill one position of a cycle.
type Role struct {
	Held, Wanted     event.LockKind
	HeldBy, WantedBy event.Fingerprint
	IsUpgrade        bool // both locks are on one row
	IsLoop           bool // the statement that waits ran before the held one too
	InBody           bool // a function or a trigger takes one of the locks
}

// RolesOf lists the roles of some edges.
func (r *Report) RolesOf(edges []*store.Edge) (roles []Role) {
	for _, e := range edges {
		for _, use := range e.Uses[:min(len(e.Uses), maxVariants-len(roles))] {
			_, heldBody := store.CutBody(r.State.Text(use.Held))
			_, wantedBody := store.CutBody(r.State.Text(use.Wants))
			roles = append(roles, Role{
				Held:      claimAt(r.State, e.Held, e.Way),
				Wanted:    claimAt(r.State, e.Wants, e.Way),
				HeldBy:    use.HeldFingerprint,
				WantedBy:  use.Fingerprint,
				IsUpgrade: onOneRow(e.Direction),
				IsLoop:    e.Has(store.Loop),
				InBody:    heldBody+wantedBody != "",
			})
		}
	}
	return roles
}

// TablesOf returns the tables of one of the finding's cycles.
func (f *Finding) TablesOf(index int) []string { return cycleOf(f.Edges[index]).tables() }

// refuted is what a finding assumes once the server has refuted it.
const refuted = "a statement takes a lock which, when it was replayed, it did not take"

// addProofs gives the findings what `check --prove` has found out about them.
func (r *Report) addProofs(proofs map[string]*store.FindingProof) {
	for i := range r.Parts {
		f := &r.Parts[i]
		proof := proofs[f.ID]
		if proof == nil || proof.Result == store.Refuted && f.Count > proof.Seen {
			continue
		}
		f.Proof = proof
		switch proof.Result {
		case store.Proved:
			f.Evidence = Proved
			f.Severity = store.Error
			f.Assumes = ""
		case store.Refuted:
			f.Evidence = Possible
			f.Severity = store.Advice
			f.Assumes = refuted
		}
		if proof.Replacement != nil {
			f.Remedy = *proof.Replacement
			f.Changes = slices.Clone(f.Changes)
		}
	}
}
