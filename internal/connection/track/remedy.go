package track

import (
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// firstLocks is how many of a transaction's first locks are searched for the place where a fix goes.
const firstLocks = 256

var crossings = map[policy.Rule]fix.Crossing{
	policy.LockUpgrade:     fix.Upgrade,
	policy.TableOrder:      fix.Tables,
	policy.RowOrder:        fix.Rows,
	policy.AdvisoryOrder:   fix.Rows,
	policy.ForeignKeyOrder: fix.Rows,
	policy.UnorderedBulk:   fix.Unsorted,
}

// remedyFor returns the fix for a violation. It goes before the first lock that the request is out of order with.
func (t *Tracker) remedyFor(found *policy.Breach, v *event.Violation, txn *transaction, in *scope) event.Remedy {
	wanted := fix.StepOf(v.Requested)
	party := fix.NewParty(wanted, wanted, crossings[v.Rule])
	party.Autocommit = !txn.explicit && v.Requested.Number == 1
	if v.Held != nil {
		party.Steps[party.Holds] = fix.StepOf(*v.Held)
	}
	if found.Claim.Origin == lock.Cascade {
		party.How = fix.Tables
	}
	if v.Held == nil && v.Rule == policy.RowOrder && !found.Claim.Via.InBody() {
		party.How = fix.Unsorted // its ORDER BY goes the wrong way
	}
	if first := firstInTheWay(found, in, v.Requested.Number); first.Exists() && party.How != fix.Upgrade {
		statement := t.View.Statement(in.Statement(first.Statement), t.now)
		earlier := fix.StepOf(t.View.Lock(event.ClaimOf(first.Claim), nil, statement))
		if party.How == fix.Tables {
			party.Steps[party.Holds] = earlier
		} else {
			party = party.After(earlier)
		}
	}
	return fix.First([]fix.Contender{party}, fix.Unordered{})
}

// firstInTheWay returns the first lock of an earlier statement that is in the request's table, or for table_order in one that
// is listed after it.
func firstInTheWay(found *policy.Breach, in *scope, number int) lock.Lock {
	for i := range min(in.Len(), firstLocks) {
		l := in.At(i)
		isInTheWay := l.Table.ID == found.Claim.Table.ID
		if found.Rule == policy.TableOrder || found.Claim.Origin == lock.Cascade {
			isInTheWay = found.Claim.Table.Before(l.Table)
		}
		if isInTheWay && l.Ordered() && l.State.Counts() && in.Statement(l.Statement).Number < number {
			return l
		}
	}
	return lock.Lock{}
}
