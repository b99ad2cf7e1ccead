package planner

import (
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// A GapReason is a reason why not all of a statement's locks are known.
type GapReason string

// The reasons that planning can give. Each lexer.Flaw is used as a GapReason too.
const (
	NotParsed    GapReason = "syntax that is not understood"
	NoCatalog    GapReason = event.NoCatalog
	UnknownTable GapReason = "unknown table"
	UnknownKeys  GapReason = "unknown keys"
	HiddenLocks  GapReason = "a rule, a cursor or a view may hide locks"
	TooComplex   GapReason = "too many tables"
	SyntaxError  GapReason = "syntax error" // the server has reported one
)

// A Plan says which locks the statements of one shape take. It is shared and never changed.
type Plan struct {
	Fingerprint uint64
	Shape       string
	Gap         GapReason // why some locks are not known; empty if all are
	Analysed    bool      // false if none of its locks is known
	Hidden      bool      // the statement may take locks that the plan does not list
	// Unseen is set if the statement takes locks, but they are left out because the catalog had not read its tables in time.
	Unseen bool
	// Learns is set if the result rows show what was locked: the keys of locked rows, or whether a try-lock succeeded.
	Learns bool

	// Catches is set if the statement runs a body whose EXCEPTION clause handles a deadlock, a cancel or a lock timeout.
	// CatchesAtCommit is set if that body runs in a deferrable trigger, and so may run at COMMIT.
	Catches, CatchesAtCommit bool
	// SetsTimeout is set if a body sets lock_timeout, and BodiesBlock if one has DDL that can block others.
	SetsTimeout, BodiesBlock bool
	// MaySetRole is set if a body, or SQL that the parser has refused, may change the session's role.
	MaySetRole bool

	// TemporaryInBodies lists the temporary tables that its bodies create. They outlast the call, and hide others of their name.
	TemporaryInBodies []TemporaryTable
	// CoversUnknownRows is set if it locks all the rows of a partition. The proxy does not know which keys those have.
	CoversUnknownRows bool

	effects
	Changes *catalog.Changes // what it may change in the catalog, if DDL.Changes

	Source lock.StatementFacts

	constants []constant
	targets   []*target
	unlocks   []*target
	settings  []setting
	arguments []source // the arguments of EXECUTE name(...)
	columns   int      // the number of columns in a result row
	learners  []learner

	origin
}

// A TemporaryTable is one that a statement creates. UntilCommit is set for ON COMMIT DROP.
type TemporaryTable struct {
	Name        string
	UntilCommit bool
}

// effects is what a statement does besides taking locks. A plan keeps only the effects of the client's own statement, not those
// of the statements in a body.
type effects struct {
	DDL          lexer.DDL
	IndexedTable *lock.Table // the table of a CREATE INDEX without CONCURRENTLY

	Executes         string   // the name of the prepared statement that EXECUTE runs
	CreatesTemporary string   // the name of the temporary table that it creates
	UntilCommit      bool     // that table is ON COMMIT DROP
	DropsTemporary   []string // the names of the temporary tables that it drops
}

// A setting holds the three arguments of a call of set_config.
type setting struct{ name, value, isLocal source }

// A constant is a literal written in a body. If As is Unreadable, the literal has no type of its own (it is a quoted string or
// NULL), and takes that of its cast or of the column that it is used with.
type constant struct{ keys.Datum }

// origin is what a plan was made from.
type origin struct {
	shape  string
	schema uint64
	path   uint64
	basis  *Basis
	absent []*catalog.Version // catalog entries that found no table (or no SQL) for something that the statement uses
}

// A source says where in a statement a value comes from.
type source struct {
	slot   int // an index into Statement.Slots; noSlot if computed; firstConstant or below for Plan.constants
	spread bool
	// isDefault is set for the keyword DEFAULT in a body. In the client's statement, DEFAULT is a value in a slot.
	isDefault bool
	// startsNull is set if the value goes to a column that has no default, so that DEFAULT means NULL.
	startsNull bool
	perRow     bool          // it is a field of NEW or OLD, with a value for each row
	first      keys.TypeKind // the innermost cast
	casts      uint16        // one bit for each keys.TypeKind that the value is cast to
}

const (
	noSlot        = -1
	firstConstant = -2
)

var computed = source{slot: noSlot}

func (s source) cast(kind keys.TypeKind) source {
	if s.casts == 0 {
		s.first = kind
	}
	s.casts |= 1 << kind
	return s
}

// A column is the values that a statement gives one table column, in listed order.
type column struct {
	sources []source
	typ     keys.Type
}

// A keyPart gives the values of one column of a key. Parts with the same list number are read side by side, as in (a, b) IN
// ((1, 2), (3, 4)). Different lists give every combination, as in a IN (1, 2) AND b IN (3, 4).
type keyPart struct {
	column
	list       int
	descending bool
}

type equality struct {
	column
	index int
}

// A change is a column that an UPDATE both compares and assigns.
type change struct {
	before, after column
	always        bool // the new value is an offset from the old, as in SET id = id + 1
}

// A target is one lock that a plan takes (a lock.Claim), with the places in the statement that its keys and other values come
// from.
type target struct {
	lock.Claim
	parts      []keyPart // the key's columns; empty if the statement does not give the key
	lists      int
	filter     []equality
	parents    []*target // parent rows that all the locked rows refer to by a foreign key
	limit      source
	sortedBy   []source    // ORDER BY values: the rows are locked as listed only if these integers rise
	truths     [][2]source // constant conditions: the two are equal, or the first is true
	changes    []change
	onChange   bool // the lock is taken only if one of changes gives a new value
	unlessSame bool // the lock is not taken if all of changes surely keep the old value
	mayKeepKey bool // changes may not be made, although the rows are locked
	deferrable bool
	// several, excludes and implied go to the fields of lock.Hint that have those names.
	several, excludes, implied bool

	byOrigin       bool           // taken by a trigger that does not fire under session_replication_role = replica
	strengthenedBy *lock.BodySite // the BEFORE UPDATE trigger that raises the mode to FOR UPDATE
	expression     *expression    // of a computed advisory key
	untilUnlock    bool           // a session-level advisory lock that the plan has not unlocked yet
	all            bool           // pg_advisory_unlock_all
}

// isPerRow reports whether a trigger takes the lock once for each row, with a key from that row.
func (t *target) isPerRow() bool {
	return slices.ContainsFunc(t.parts, func(part keyPart) bool { return part.sources[0].perRow })
}

// A learner reads a target's key, or a try-lock's answer, from result rows.
type learner struct {
	part    uint16
	key     *lock.Key
	columns []int
	types   []keys.Type
}

// MayWrite reports whether the statement may write or lock a row, or run DDL.
func (p *Plan) MayWrite() bool {
	writes := func(t *target) bool { return t.Origin != lock.Read }
	return p.Gap != "" || p.DDL.Changes || p.CreatesTemporary != "" || slices.ContainsFunc(p.targets, writes)
}

// IsParsed reports whether the parser has accepted the statement.
func (p *Plan) IsParsed() bool { return p.basis != nil }

// Claim returns the claim whose Part field (its position in the plan) is part, or nil.
func (p *Plan) Claim(part int) *lock.Claim {
	if part >= len(p.targets) {
		return nil
	}
	return &p.targets[part].Claim
}

// LearnedKey returns the key that result rows give for a claim, or nil.
func (p *Plan) LearnedKey(part uint16) *lock.Key {
	for _, l := range p.learners {
		if l.part == part {
			return l.key
		}
	}
	return nil
}

// Fits reports whether the plan was made for this schema and path, from definitions that still hold.
func (p *Plan) Fits(s *Schema, path *Path) bool {
	return p.schema == s.id && p.path == path.hash && (p.basis == nil || p.basis.Holds())
}

// Unread lists the catalog entries that planning needed but that had not been read yet.
func (p *Plan) Unread() []*catalog.Version {
	if p.basis == nil {
		return nil
	}
	return p.basis.Unread
}

// LacksDefinitions reports whether the plan is missing locks that planning again later may find: either the catalog had not
// read some entry yet, or concurrent DDL kept it from reading a view or a body.
func (p *Plan) LacksDefinitions() bool { return len(p.Unread()) > 0 || p.Hidden && len(p.absent) > 0 }

// Confirm reads again the definitions that the plan was made from, and those of another table, which may be nil. It reports
// whether they still hold.
func (p *Plan) Confirm(other *lock.Table, maxWait time.Duration) bool {
	if p.basis == nil {
		return true
	}
	known := p.basis.catalog
	versions := slices.Clone(p.basis.current)
	if other != nil && !other.IsAdvisory() {
		for _, key := range []catalog.EntryKey{{Kind: catalog.Named, Schema: other.Schema, Name: other.Name}, {Kind: catalog.Defined, OID: other.ID}} {
			entry, _ := known.Find(key)
			versions = append(versions, entry.Version)
		}
	}
	return known.Confirm(versions, maxWait)
}

// Recheck asks the catalog to search again for the tables that the statement names and that were not found, unless it has
// searched recently. It reports whether any entry was marked for that; if so, Fits is false from then on.
func (p *Plan) Recheck() (doubted bool) {
	for _, v := range p.absent {
		doubted = v.Recheck() || doubted
	}
	return doubted
}
