package event

// A Remedy says how to mend a finding. The hint of an error, the log, the report, the page and `suggest` all word this one value.
type Remedy struct {
	Fix     string  `json:"fix"`               // one sentence
	FixSQL  string  `json:"fix_sql,omitempty"` // the SQL of the first change
	FixKind FixKind `json:"fix_kind,omitempty"`
	// Changes lists every site that has to change.
	Changes []Change `json:"changes,omitempty"`
	// Removes and Adds list the cycles that the audit expects to go, and to come, once the changes are made.
	Removes []string `json:"fix_removes,omitempty"`
	Adds    []string `json:"fix_adds,omitempty"`
}

// A FixKind is a kind of remedy.
type FixKind string

// The kinds, roughly from the one that locks least to the one that locks most.
const (
	WeakerLock     FixKind = "weaker_lock"     // FOR NO KEY UPDATE in place of FOR UPDATE
	LeaveKeyOut    FixKind = "leave_key_out"   // of an upsert's SET
	SkipConflict   FixKind = "skip_conflict"   // ON CONFLICT DO NOTHING
	Concurrently   FixKind = "concurrently"    // REFRESH MATERIALIZED VIEW CONCURRENTLY
	OwnTransaction FixKind = "own_transaction" // for DDL
	SameGate       FixKind = "same_gate"       // take the lock that the other path takes first
	StrongestFirst FixKind = "strongest_first"
	KeyOrder       FixKind = "key_order"   // within one table
	TableOrder     FixKind = "table_order" // between tables
	OneAtATime     FixKind = "one_at_a_time"
)

// An ChangeAction says what to do with the statement of a Change.
type ChangeAction string

// The actions.
const (
	Replace   ChangeAction = "replace"    // send the change's SQL in its place
	RunBefore ChangeAction = "run_before" // send the change's SQL before its first run in the transaction
	MoveAhead ChangeAction = "move_ahead" // the change's SQL is a later statement, which is to be moved before this one
	SortRows  ChangeAction = "sort_rows"  // send its rows, and its runs in the transaction, in key order
	ByHand    ChangeAction = "by_hand"    // the remedy's sentence says what to do
)

// A Change is one site of a remedy. In its SQL, (...) stands for keys that the application has to fill in.
type Change struct {
	Statement string       `json:"statement"`
	CallSite  string       `json:"call_site"`
	SQL       string       `json:"sql"`
	Action    ChangeAction `json:"action"`
	// Recipe is what a program needs to make the change. It is not stored.
	Recipe Recipe `json:"-"`
}

// A Recipe says how to make a change to statements that have their values in them.
type Recipe struct {
	Site Fingerprint
	// Serves is the statement that waited. The change is needed only in a transaction that has that one too.
	Serves Fingerprint
	// Rewrite changes the statement. It reports false if the statement has a form that it cannot change. It may be nil.
	Rewrite func(sql string) (string, bool)
	// Locks are taken before the statement, in this order; for SortRows, it has the one whose rows are to be sorted.
	Locks []LockKind
	// Copies is another statement, of this transaction or of the other path, whose run is to come before the site.
	Copies Fingerprint
	// Wraps is set if the statement was a transaction by itself, and so needs BEGIN and COMMIT around the change.
	Wraps bool
}
