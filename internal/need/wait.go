// Package need answers two questions about a lock request: whether it can wait for another transaction, and whether
// its rows are new to its own. The rules, the audit and the explanation all take their answers from here, so that
// they cannot disagree.
package need

import "pglockorder/policy/lock"

// Wait says when a request can wait for its rows.
type Wait uint8

// The kinds of Wait.
const (
	Never     Wait = iota // NOWAIT, SKIP LOCKED or a try-lock
	ToUpgrade             // a subquery has locked the rows, so only a stronger mode can wait
	AtCommit              // a deferred check
	Now
)

// WaitOf says when a claim can wait.
func WaitOf(c *lock.Claim) Wait {
	switch {
	case c.NoWait:
		return Never
	case c.Deferred:
		return AtCommit
	case c.Sequence == lock.Fed:
		return ToUpgrade
	}
	return Now
}

// Traits is what follows from a lock's origin.
type Traits struct {
	// Target is set for the rows that a statement itself finds and locks.
	Target bool
	// Keyed is set where the statement is expected to give keys, so that unknown ones are a gap.
	Keyed bool
	// AtParse is set if the server takes the table's lock as soon as it parses or binds the statement.
	AtParse bool
	// ByForeignKey is set for the locks that a foreign key's triggers take.
	ByForeignKey bool
	// Judged is set if some rule looks at such a request.
	Judged bool
}

var traits = [...]Traits{
	lock.Select:     {Target: true, Keyed: true, AtParse: true, Judged: true},
	lock.Update:     {Target: true, Keyed: true, AtParse: true, Judged: true},
	lock.Delete:     {Target: true, Keyed: true, AtParse: true, Judged: true},
	lock.Upsert:     {Target: true, Keyed: true, AtParse: true, Judged: true},
	lock.Advisory:   {Keyed: true, Judged: true},
	lock.LockTable:  {Judged: true},
	lock.Insert:     {AtParse: true, Judged: true},
	lock.ForeignKey: {ByForeignKey: true, Judged: true},
	lock.Recheck:    {ByForeignKey: true},
	lock.Cascade:    {ByForeignKey: true, Judged: true},
	lock.Read:       {AtParse: true},
	lock.DDL:        {},
}

// TraitsOf returns the traits of an origin.
func TraitsOf(o lock.Origin) Traits {
	if int(o) >= len(traits) {
		return Traits{}
	}
	return traits[o]
}

// IsJudged reports whether the rules look at a claim when its statement is sent.
func IsJudged(c *lock.Claim) bool {
	wait := WaitOf(c)
	return (wait == Now || wait == ToUpgrade) && TraitsOf(c.Origin).Judged
}
