package store

import (
	"maps"
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
)

// FindingKind is a rule's name or one of the constants.
type FindingKind string

// The kinds of finding that are not rules.
const (
	Deadlock          FindingKind = "deadlock"
	PotentialDeadlock FindingKind = "potential_deadlock"
	RetryStorm        FindingKind = "retry_storm"
	IdleHoldingLocks  FindingKind = "idle_holding_locks"
	DDLWithoutTimeout FindingKind = "ddl_without_timeout"
)

// Severity says whether a finding fails `check`.
type Severity string

// The severities.
const (
	Error  Severity = "error"
	Advice Severity = "advice"
)

// A Participant is one transaction of a deadlock. It takes one lock, and then waits for the lock that the next participant
// took. Reports show each as a column.
type Participant struct {
	Name         string   `json:"name,omitempty"` // its action, job or route, from a call-site comment
	Applications []string `json:"applications"`
	Takes        Move     `json:"takes"`
	WaitsFor     Move     `json:"waits_for"`
	// Change is set if the fix is to change this participant's WaitsFor statement.
	Change bool `json:"change,omitempty"`
	// ChangeTakes is set as well if it is the Takes statement that has to change.
	ChangeTakes bool `json:"change_takes,omitempty"`
	// Transaction lists the statements that locked something, one to a line. A repeated statement is listed once.
	Transaction string `json:"transaction,omitempty"`
}

// A Move is a lock with a statement that takes it.
type Move struct {
	Table     string `json:"table"`
	Lock      string `json:"lock"`
	Statement string `json:"statement"`
	File      string `json:"file,omitempty"`
	Line      int    `json:"line,omitempty"`
}

// NewMove returns a Move whose File and Line come from the statement's call-site comment, if it has one.
func NewMove(table, lock, statement string) Move {
	site := callsite.Of(statement)
	return Move{Table: table, Lock: lock, Statement: statement, File: site.File, Line: site.Line}
}

// An Observation is a finding that was seen happening, unlike a potential deadlock.
type Observation struct {
	Kind       FindingKind `json:"kind"`
	Severity   Severity    `json:"severity"`
	Summary    string      `json:"summary"`
	Tables     []string    `json:"tables"`
	Statements []string    `json:"statements"`
	Tally
	event.Remedy
	// Fingerprints are those of the statements at fault, if listing them under `ignore` ends the finding.
	Fingerprints []event.Fingerprint `json:"fingerprints,omitempty"`
	// Steps are what a baseline has to accept for the finding to pass.
	Steps     []event.Step `json:"steps,omitempty"`
	Databases []string     `json:"databases,omitempty"`
	// ByHour counts the deadlocks that server logs have shown.
	ByHour map[time.Time]int64 `json:"by_hour,omitempty"`
	// Interleaving has a column for each transaction of a deadlock.
	Interleaving []Participant `json:"interleaving,omitempty"`
}

// AddObservation counts an observation under its finding's id.
func (s *State) AddObservation(id string, o *Observation) {
	known := s.Observations[id]
	if known == nil {
		if room := maxObservations - len(s.Observations); room <= 0 || room <= errorRoom && o.Severity != Error {
			s.Drop(OnFindings)
			return
		}
		known = new(*o)
		s.Observations[id] = known
		known.Tally = Tally{}
		known.ByHour = nil
	}
	known.AddHours(o.ByHour)
	known.AddTally(o.Tally)
	if o.Severity == Error {
		known.Severity = Error
	}
	known.Statements = Union(known.Statements, o.Statements, maxNamed)
	known.Databases = Union(known.Databases, o.Databases, maxNamed)
	known.Steps = Union(known.Steps, o.Steps, maxSteps)
}

// AddHours adds to ByHour, without changing the map that it had.
func (o *Observation) AddHours(more map[time.Time]int64) {
	if len(more) == 0 {
		return
	}
	sums := maps.Clone(more)
	for hour, count := range o.ByHour {
		sums[hour] += count
	}
	o.ByHour = sums
}

// DeadlockID returns the id of the finding for all deadlocks on some tables. Users' files hold these, so it must never change.
func DeadlockID(tables []string) string {
	return Hash(append([]string{string(Deadlock)}, slices.Sorted(slices.Values(tables))...)...).String()
}

// Union returns list with those items of more that it lacks, up to a length of most. It modifies neither argument.
func Union[T comparable](list, more []T, most int) []T {
	for _, item := range more {
		if len(list) < most && !slices.Contains(list, item) {
			list = append(slices.Clip(list), item)
		}
	}
	return list
}
