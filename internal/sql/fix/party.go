// Package fix works out the remedies for a cycle of transactions, and words them.
//
// A cycle is a list of parties, the one that is most at fault first. Options lists the ways to break it, the weakest first,
// and Option.Changes gives the sites and the SQL of one way. The hint of an error takes the first option. The audit tries
// each on its own steps, and takes the first that closes no new cycle.
package fix

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// A PartyStep is one lock of a transaction, with the statement that takes it.
type PartyStep struct {
	event.LockKind
	Statement   string // without its literals
	Fingerprint event.Fingerprint
	// Body names the function or trigger that takes the lock, if the statement does not take it itself.
	Body string
	// IsGate is set if the lock is taken only to keep other transactions out, and would keep out the others of the cycle too.
	IsGate bool
}

// StepOf converts a lock that an error or the log shows.
func StepOf(l event.ShownLock) PartyStep {
	step := PartyStep{LockKind: l.Claim, Statement: l.Redacted, Fingerprint: l.Fingerprint}
	if l.Via.InBody() {
		step.Body = l.Via.String()
	}
	return step
}

func (s PartyStep) isPin() bool { return s.Origin == lock.ForeignKey || s.Origin == lock.Recheck }

// isNew reports whether the rows may not exist yet, so that no SELECT can lock them beforehand.
func (s PartyStep) isNew() bool { return s.Origin == lock.Insert || s.Origin == lock.Upsert }

func (s PartyStep) isAdvisory() bool { return s.Origin == lock.Advisory }

func (s PartyStep) isKnown() bool { return s.Name != "" && !s.Inferred }

// isWeak reports whether the step is only the table lock of a read or an INSERT.
func (s PartyStep) isWeak() bool { return s.Origin == lock.Read || s.Origin == lock.Insert }

// A Crossing says how the lock that a party wants relates to the one that it holds.
type Crossing uint8

// The kinds of Crossing.
const (
	Tables    Crossing = iota // they are in two tables
	InOrder                   // two rows of a table, in key order
	Rows                      // two rows of a table, against key order or in an order that is not known
	Unsorted                  // rows that one statement locks in the planner's order
	Values                    // two values that are not the table's key, such as those of a WHERE clause
	Upgrade                   // one row or table, in a stronger mode
	Exclusion                 // two rows that overlap in an exclusion constraint
	Snapshot                  // an index that is built concurrently, under an advisory lock
)

// A Contender is one transaction of a cycle.
type Contender struct {
	Steps        []PartyStep // as many of its locks as are known, in order
	Holds, Wants int         // indexes into Steps
	How          Crossing
	// Autocommit is set if it is a single statement, without BEGIN.
	Autocommit bool
}

// NewParty makes a party of which only two locks are known.
func NewParty(held, wanted PartyStep, how Crossing) Contender {
	return Contender{Steps: []PartyStep{held, wanted}, Holds: 0, Wants: 1, How: how}
}

// After returns the party with one more step, before all the others.
func (p Contender) After(first PartyStep) Contender {
	p.Steps = append([]PartyStep{first}, p.Steps...)
	p.Holds++
	p.Wants++
	return p
}

func (p Contender) held() PartyStep   { return p.Steps[p.Holds] }
func (p Contender) wanted() PartyStep { return p.Steps[p.Wants] }

func (p Contender) isOneStatement() bool { return p.held().Fingerprint == p.wanted().Fingerprint }

// picks reports whether the party holds a row that it took with SKIP LOCKED. It cannot know any key before it has that row.
func (p Contender) picks() bool {
	return p.held().Origin == lock.Select && rewrite.Mentions(p.held().Statement, "skip locked")
}

// needsUpdateMode reports whether the party deletes a row of a table, or changes its key.
func (p Contender) needsUpdateMode(table string) bool {
	return slices.ContainsFunc(p.Steps, func(s PartyStep) bool {
		return s.Table() == table && s.Mode == lock.ForUpdate && s.Origin != lock.Select && s.Origin != lock.Insert
	})
}

// An AgreedOrder is the lock order that every fix keeps to.
type AgreedOrder interface {
	// IsBefore reports whether the order has both tables, with a's first.
	IsBefore(a, b event.LockKind) bool
	// Sorted returns the lock with the key that its table is to be locked by.
	Sorted(event.LockKind) event.LockKind
}

// Unordered is an AgreedOrder that has no opinion.
type Unordered struct{}

// IsBefore is false.
func (Unordered) IsBefore(_, _ event.LockKind) bool { return false }

// Sorted returns its argument.
func (Unordered) Sorted(c event.LockKind) event.LockKind { return c }
