package lock

// Sequence says in what order one statement locks its rows.
type Sequence uint8

// The sequences.
const (
	Listed    Sequence = iota // as the statement lists them
	Sorted                    // by ORDER BY, in key order
	Reversed                  // by ORDER BY, against key order
	Unordered                 // as the planner chooses
	Fed                       // already locked by a subquery of the same statement
	ByParent                  // by ORDER BY, in the key order of the parent rows that they are joined to
)

// Proof says what the server's reply to a successful statement proves about whether its locks were taken.
type Proof uint8

// The kinds of Proof.
const (
	Counted Proof = iota // the reported row count is the number of rows locked
	Implied              // no rows reported means none locked, and any means some
	Granted              // success means that it is held
	Unknown              // the reply proves nothing
	Queried              // only the result says: pg_try_advisory_*
)

// A Claim describes the locks that one statement asks for in one table.
type Claim struct {
	Table    *Table
	Key      *Key // the key that names the rows, or that results will name them by; may be nil
	Mode     Mode
	Origin   Origin
	Sequence Sequence
	Proof    Proof
	Part     uint16        // position among the claims of its statement
	Through  ForeignKeyTag // the foreign key by which a cascade reaches its rows
	Reach
	Timing
	Doubts

	// Via is set if a function, a trigger or a row security policy takes the lock, or makes it stronger.
	Via *BodySite
}

// Reach says which rows a claim locks.
type Reach struct {
	Single bool // it locks at most one row
	Exact  bool // it locks every existing row that its keys or its Filter match
}

// Timing says when a claim's locks are taken and given up, if not as usual.
type Timing struct {
	NoWait   bool // they are taken only if they are free: NOWAIT, SKIP LOCKED or a try-lock
	Deferred bool // they are taken at COMMIT
	Session  bool // they are advisory locks that outlive the transaction
}

// Doubts are the things about a claim that only the server knows.
type Doubts struct {
	// MayRekey is set for an UPDATE that sets a unique column. If the value is new, its lock is FOR UPDATE.
	MayRekey bool
	// Rewritten is set for a foreign key's check or cascade, when an UPDATE assigns one of its columns. ORMs write every column,
	// so most often the value is unchanged and the server takes no lock.
	Rewritten bool
	// Doubtful is set if the lock may not be taken at all.
	Doubtful bool
	// MayBeNew is set by the ledger if the rows may be ones that the transaction inserted without seeing their keys. Nobody
	// else could wait for those.
	MayBeNew bool
}

// A Request is a claim with one execution's values.
type Request struct {
	Claim
	Named  bool     // Rows lists every row that may be locked
	Rows   []RowKey // in locking order if that is known, else in key order
	Filter Filter
}

// Ordered reports whether the rules table_order and row_order apply to the lock.
func (c *Claim) Ordered() bool {
	if c.Origin == LockTable {
		// Weaker modes keep no writer out; pg_dump takes them in any order.
		return c.Mode.BlocksTraffic()
	}
	return c.Origin.Traits().Ordered
}

// IsFirm reports whether enforce may reject a later statement because the claim is held. It may not if the claim is inferred
// from the source of a function or a trigger, or if its rows may be new.
func (c *Claim) IsFirm() bool { return !c.Via.InBody() && !c.MayBeNew }

// TableMode is the table-level lock mode of the claim. For row locks it is the mode that the statement takes on their table.
func (c *Claim) TableMode() Mode {
	switch {
	case c.Mode.OnTable():
		return c.Mode
	case c.Origin == Advisory:
		return NoMode
	case c.Origin == Select || c.Origin == ForeignKey || c.Origin == Recheck:
		return RowShare
	}
	return RowExclusive
}

// HoldState says how far a lock is known to be held.
type HoldState uint8

// The states.
const (
	Pending  HoldState = iota // its statement is sent and not yet answered
	Held                      // confirmed by the server
	Likely                    // its statement succeeded, without confirming this row
	Absent                    // its key was asked for, but the result shows that no such row exists
	Missed                    // its statement matched nothing; the server may still hold it
	Waiting                   // a deferred check that has not run yet
	Resolved                  // a search whose rows the result has named; they have entries of their own
	Released                  // given up before the transaction's end
)

// Counts reports whether the rules treat a lock in this state as held.
func (s HoldState) Counts() bool { return s <= Likely }

// A Lock is one entry of a ledger. It is valid until the ledger changes.
type Lock struct {
	*Claim
	Value     RowKey // nil if the row is not known
	State     HoldState
	Statement int  // index for Ledger.Statement
	Learned   bool // its key came from a result row
	Alias     bool // learned, and its statement had named the same row by another key
}

// Exists reports whether l is a lock and not the zero value.
func (l Lock) Exists() bool { return l.Claim != nil }
