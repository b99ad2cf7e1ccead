package lock

// StatementFacts is what the audit needs to know of a statement, besides its locks. All its executions share it.
type StatementFacts struct {
	ShortForm string // see lexer.Statement.ShortForm
	// TogglesTriggers is set for DDL that only enables or disables triggers, as fixture loaders do.
	TogglesTriggers bool
	// AwaitsSnapshots is set for an index that is built concurrently, which waits for every older statement to end.
	AwaitsSnapshots bool
	// DiscardsTables is set for TRUNCATE and DROP TABLE. Naming several at once is how suites and loaders start afresh.
	DiscardsTables bool
	// EmptiesTable is set for a DELETE with no condition. Several in one transaction make room for fixtures.
	EmptiesTable bool
}

// A Hint is what the audit needs to know of a request, besides its claim and its rows.
type Hint struct {
	*StatementFacts
	// Several is set if it may lock several rows in no set order, though no reply will say so.
	Several bool
	// Values is a hash of the equalities that pick its rows, where those are no key. It is 0 if there are none.
	Values uint64
	// Condition tags one of them that looks like a kind or a state.
	Condition Condition
}

// A Condition is a column's number in its high half, and a 16-bit hash of the text that it equals in its low half. 0 is unknown.
type Condition uint32

// With is the condition of a step that has run with both.
func (c Condition) With(other Condition) Condition {
	if c != other {
		return 0
	}
	return c
}

// Excludes reports whether no row seems able to meet both.
func (c Condition) Excludes(other Condition) bool { return c != 0 && c != other && c>>16 == other>>16 }
