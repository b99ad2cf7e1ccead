// Package policy holds the lock-order rules. It compares the locks that a statement asks for with those
// that its transaction holds, and knows nothing of SQL or I/O.
package policy

import "pglockorder/policy/lock"

// A Rule is one way to break the lock order.
type Rule uint8

// The rules. When a statement breaks several, the error names the one that is first in this list.
const (
	LockUpgrade Rule = iota
	TableOrder
	RowOrder
	AdvisoryOrder
	ForeignKeyOrder
	UnorderedBulk
	ruleCount
)

var ruleNames = [ruleCount]string{
	"lock_upgrade", "table_order", "row_order", "advisory_order", "foreign_key_order", "unordered_bulk",
}

func (r Rule) String() string { return ruleNames[r] }

// Rules lists every rule.
func Rules() []Rule {
	return []Rule{LockUpgrade, TableOrder, RowOrder, AdvisoryOrder, ForeignKeyOrder, UnorderedBulk}
}

// An Action is what a violation leads to. Later actions are stricter.
type Action uint8

// The actions.
const (
	Off Action = iota
	Log
	Warn
	Reject
)

func (a Action) String() string { return [...]string{"off", "log", "warn", "reject"}[a] }

// A Policy gives each rule its action. The zero value checks nothing.
type Policy struct {
	actions [ruleCount]Action
	Enforce bool // without it, Reject acts as Log
}

// Default returns the rules' default actions.
func Default() Policy {
	return Policy{actions: [ruleCount]Action{
		LockUpgrade: Reject, TableOrder: Reject, RowOrder: Reject, AdvisoryOrder: Reject,
		ForeignKeyOrder: Log, UnorderedBulk: Log,
	}}
}

// Set gives a rule its action.
func (p *Policy) Set(r Rule, a Action) { p.actions[r] = a }

// Action returns a rule's action.
func (p *Policy) Action(r Rule) Action { return p.actions[r] }

// A Breach is a request that breaks a rule. It is valid until its ledger or request changes.
type Breach struct {
	Rule       Rule
	Action     Action
	Rejectable bool // enforce would reject it

	Claim *lock.Claim
	Row   lock.RowKey // nil if it is not known

	// Held is the lock that makes the request wrong, and Holder the statement that took it.
	// Holder is nil when the statement is out of order by itself.
	Held   lock.Lock
	Holder *lock.LedgerStatement
}

// Spare turns a breach that enforce would reject into one that it only logs.
func (b *Breach) Spare() {
	b.Rejectable = false
	b.Action = Log
}

// A Verdict collects the violations of one statement, at most one per rule.
type Verdict struct {
	Violations []Breach
}

// Rejection returns the violation for which the statement must be refused, or nil.
func (v *Verdict) Rejection() *Breach {
	var first *Breach
	for i := range v.Violations {
		if found := &v.Violations[i]; found.Action == Reject && (first == nil || found.Rule < first.Rule) {
			first = found
		}
	}
	return first
}

// add records a violation in v, keeping one per rule and preferring one that enforce would reject. logOnly turns Reject into
// Log, for a violation that is uncertain or was found after the statement had run.
func (p *Policy) add(v *Verdict, found Breach, logOnly bool) {
	found.Action = p.actions[found.Rule]
	if found.Action == Off {
		return
	}
	if found.Action == Reject {
		found.Rejectable = !logOnly && found.Claim.Table.Rank > 0
		if !found.Rejectable || !p.Enforce {
			found.Action = Log
		}
	}
	for i, earlier := range v.Violations {
		if earlier.Rule == found.Rule {
			if found.Rejectable && !earlier.Rejectable {
				v.Violations[i] = found
			}
			return
		}
	}
	v.Violations = append(v.Violations, found)
}
