package store

import (
	"slices"

	"pglockorder/internal/event"
)

// A FindingProof is what `check --prove` has found out about a finding. What is stored of it has no values.
type FindingProof struct {
	Result ProofResult `json:"result"`
	// Meeting says how the parties were made to meet, and FixVerified whether the fix held for every cycle that was proved.
	Meeting     Meeting       `json:"meeting,omitempty"`
	FixVerified bool          `json:"fix_verified"`
	Cycles      []ProvedCycle `json:"cycles,omitempty"`
	// WithOtherFixes is set if the fix held only once other findings' fixes had been made to the same transactions.
	WithOtherFixes bool `json:"with_other_fixes,omitempty"`
	// Replacement is the fix that held, if the finding's first one did not.
	Replacement *event.Remedy `json:"replacement,omitempty"`
	// QueuedOn names a lock that a party waited for before it came to the cycle.
	QueuedOn string `json:"queued_on,omitempty"`
	// Seen is the finding's count at the time. A refutation says nothing of later traffic.
	Seen int64 `json:"seen"`
	// Transcript has the deadlock's statements with their values, and the server's error.
	Transcript []string `json:"-"`
}

// A ProvedCycle is one of a finding's cycles that has deadlocked.
type ProvedCycle struct {
	Tables  []string `json:"tables"`
	Meeting Meeting  `json:"meeting"`
}

// A ProofResult is the outcome of trying a finding.
type ProofResult string

// The results.
const (
	Proved        ProofResult = "proved"
	NotReproduced ProofResult = "not_reproduced"
	Refuted       ProofResult = "refuted"
)

// A Meeting says what it took for two recorded transactions to lock the same rows.
type Meeting string

// The meetings.
const (
	AsRecorded Meeting = "as_recorded"
	Aligned    Meeting = "aligned" // one's keys and equalities were pointed at the other's rows
	Planted    Meeting = "planted" // also, a row was made for a statement that matched none
)

// IsPlainerThan reports whether the meeting needs less help than another.
func (m Meeting) IsPlainerThan(other Meeting) bool {
	order := []Meeting{AsRecorded, Aligned, Planted}
	return slices.Index(order, m) < slices.Index(order, other)
}

// AddProof keeps a finding's proof, unless it has one that says more for the finding. So among the shards of a suite, one that
// proves it outweighs all others, and it is refuted only if all agree.
func (s *State) AddProof(id string, p *FindingProof) {
	order := []ProofResult{Proved, NotReproduced, Refuted}
	known := s.Proofs[id]
	if known == nil && len(s.Proofs) < maxObservations || known != nil && slices.Index(order, p.Result) <= slices.Index(order, known.Result) {
		s.Proofs[id] = p
	}
}
