package lock

// StatementFacts is what the audit needs to know of a statement, besides its locks. All its executions share it.
type StatementFacts struct {
	ShortForm string // see lexer.Statement.ShortForm
	// TogglesTriggers is set for DDL that only enables or disables triggers, as fixture loaders do.
	TogglesTriggers bool
	// AwaitsSnapshots is set for an index that is built concurrently, which waits for every older statement to end.
	AwaitsSnapshots bool
	// DiscardsTables is set for TRUNCATE and DROP TABLE. Test suites and fixture loaders name several at once to reset.
	DiscardsTables bool
	// EmptiesTable is set for a DELETE with no WHERE. Several in one transaction suggest a fixture loader clearing its
	// tables.
	EmptiesTable bool
}

// A Hint is what the audit needs to know of a request, besides its claim and its rows.
type Hint struct {
	*StatementFacts
	// Several is set if the request may lock several rows in no set order, and no row count from the server will show
	// whether it did.
	Several bool
	// Excludes is set for an INSERT whose rows an exclusion constraint checks, with no ON CONFLICT clause.
	Excludes bool
	// Vacuous is set if a constant condition, such as WHERE false, keeps it from matching any row.
	Vacuous bool
	// Implied is set for a table that DDL locks without naming it, such as the parent of a table that is dropped.
	Implied bool
	// Values is a hash of the equalities that select the request's rows, when those are not on a key. It is 0 if there are
	// none.
	Values uint64
	// Condition identifies one of those equalities that seems to test a type or a status, such as state = 'queued'.
	Condition Condition
}

// A ForeignKeyTag is a hash of a foreign key's name. 0 stands for none, or for several.
type ForeignKeyTag uint32

// A Condition stands for `column = 'text'`. Its high 16 bits are the column's number, and its low 16 bits a hash of the
// text. 0 means unknown.
type Condition uint32

// With merges the conditions of two executions of one step of the audit: it returns c if they are equal, and otherwise 0.
func (c Condition) With(other Condition) Condition {
	if c != other {
		return 0
	}
	return c
}

// Excludes reports whether the two conditions compare the same column with different texts, so that no row seems able to
// meet both.
func (c Condition) Excludes(other Condition) bool { return c != 0 && c != other && c>>16 == other>>16 }
