package planner

import (
	"slices"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// A GapReason is a reason why not all of a statement's locks are known.
type GapReason string

// The gaps that planning finds. The lexer's flaws are gaps too.
const (
	NotParsed    GapReason = "not PostgreSQL 16 syntax"
	NoCatalog    GapReason = event.NoCatalog
	UnknownTable GapReason = "unknown table"
	UnknownKeys  GapReason = "unknown keys"
	HiddenLocks  GapReason = "a rule, a cursor or a view may hide locks"
	TooComplex   GapReason = "too many tables"
	SyntaxError  GapReason = "syntax error" // by the server's word
)

// A Plan says which locks the statements of one shape take. It is shared and never changed.
type Plan struct {
	Fingerprint uint64
	Shape       string
	Gap         GapReason // empty if everything is known
	Analysed    bool      // false if nothing is
	Hidden      bool      // it may take locks that the plan lacks
	// Unseen is set if it locks rows of tables that the catalog had not read in time.
	Unseen bool
	// Learns is set if its result rows say which rows it has locked.
	Learns bool

	// Catches is set if it runs a body that handles a deadlock, a cancel or a lock timeout, and CatchesAtCommit if a trigger that can be deferred does.
	Catches, CatchesAtCommit bool
	// SetsTimeout is set if a body sets lock_timeout, and BodiesBlock if one has DDL that can block others.
	SetsTimeout, BodiesBlock bool
	// MaySetRole is set if a body, or SQL that the parser has refused, may change the session's role.
	MaySetRole bool

	effects
	Changes *catalog.Changes // what it may change in the catalog, if DDL.Changes

	Source lock.StatementFacts

	constants []constant
	targets   []*target
	unlocks   []*target
	settings  []setting
	arguments []source // of EXECUTE
	columns   int      // in a result row
	learners  []learner

	origin
}

// effects is what a statement does besides taking locks. Those of a body's statements are not the plan's.
type effects struct {
	DDL          lexer.DDL
	IndexedTable *lock.Table // of a plain CREATE INDEX

	Executes         string   // the statement that EXECUTE runs
	CreatesTemporary string   // a temporary table
	UntilCommit      bool     // that is dropped when the transaction ends
	DropsTemporary   []string // likewise
}

// A setting is the arguments of a set_config.
type setting struct{ name, value, isLocal source }

// A constant is a literal of a body. If As is Unreadable, its place decides its type.
type constant struct{ keys.Datum }

// origin is what a plan was made from.
type origin struct {
	shape  string
	schema uint64
	path   uint64
	basis  *Basis
	absent []*catalog.Version // these say that tables which it names do not exist
}

// A source says where in a statement a value comes from.
type source struct {
	slot   int // noSlot if the value is computed; from firstConstant down, one of the plan's constants
	spread bool
	perRow bool          // it is a field of NEW or OLD, with a value for each row
	first  keys.TypeKind // the innermost cast
	casts  uint16        // one bit per kind that it is cast to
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

// A keyPart places a column in a key. Parts of one list advance together; lists multiply.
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
	always        bool // SET id = id + 1
}

// A target is one claim of a plan, with where its values come from.
type target struct {
	lock.Claim
	parts          []keyPart // empty if the rows are not named
	lists          int
	filter         []equality
	parents        []*target // rows that all of its own refer to
	limit          source
	sortedBy       []source    // the rows come as listed only if these integers rise
	truths         [][2]source // constant conditions: the two are equal, or the first is true
	changes        []change
	onChange       bool // it is taken only if a change is visible
	unlessSame     bool // it is not taken if no change is possible
	deferrable     bool
	several        bool           // see lock.Hint
	byOrigin       bool           // a trigger takes it that does not fire under session_replication_role = replica
	strengthenedBy *lock.BodySite // a trigger makes it FOR UPDATE
	expression     *expression    // of a computed advisory key
	untilUnlock    bool           // a session lock that the plan has not given up yet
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

// Claim returns the plan's claim with this Part, or nil.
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

// Unread lists the entries of the catalog that the plan had to do without.
func (p *Plan) Unread() []*catalog.Version {
	if p.basis == nil {
		return nil
	}
	return p.basis.Unread
}

// LacksDefinitions reports whether the plan hides locks that the catalog may be able to show later:
// it was behind, or DDL kept it from reading a view or a body.
func (p *Plan) LacksDefinitions() bool { return len(p.Unread()) > 0 || p.Hidden && len(p.absent) > 0 }

// Recheck has the catalog look again, now and then, for tables that the statement names and that were not found.
// It reports whether it has, after which the plan no longer fits.
func (p *Plan) Recheck() (doubted bool) {
	for _, v := range p.absent {
		doubted = v.Recheck() || doubted
	}
	return doubted
}
