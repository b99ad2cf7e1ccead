package store

import (
	"cmp"
	"hash/maphash"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

const (
	// maxUses bounds the pairs of statements kept as examples of one edge.
	maxUses = 12
	// MaxGates bounds the gates kept with one edge.
	MaxGates = 4
	// KeyColumns is how many leading columns of a key have their direction (rising or falling) tracked separately. Any
	// further columns are counted with the last of these.
	KeyColumns = 3
)

// An Edge says that transactions held one lock and then asked for another.
type Edge struct {
	EdgeKey
	Gates []Gate
	Tally
	Uses []Use

	// Pair is a hash of the fingerprints of the edge's two statements, and is the same in either order. Pair and the two
	// conditions each become 0 once edges with different values have been merged.
	Pair                          uint32
	HeldCondition, WantsCondition lock.Condition
}

// An EdgeKey identifies an edge, together with the tables and modes of the edge's gates. Edges that agree in these are
// merged.
type EdgeKey struct {
	Database string
	Held     End
	Wants    End
	Way
	Already   lock.Mode // a lock that was held on the wanted table, or on the wanted row
	Migration bool
	Statement TextID // the short form of the statement that asks for Wants
	Traits    EdgeTraits
}

// EdgeTraits is a set of facts about an edge.
type EdgeTraits uint16

// The traits.
const (
	// Loop means that the asking statement also ran before the held lock was taken, as when a loop updates tables a, b, a,
	// b.
	Loop EdgeTraits = 1 << iota
	// Fixture marks the loading of test data: the transaction's only DDL enables or disables triggers, or both statements of
	// the edge delete all rows of a table.
	Fixture
	// OnlyLogged means that enforce mode would not reject the statement, whatever order is configured.
	OnlyLogged
	// ToParent and ToChild mean that foreign keys join the two tables, and that the wanted table is the parent or the child.
	ToParent
	ToChild
	_ // old files have this bit set; see package migrate
	// HeldUntaken and WantsUntaken mean that the lock may never have been taken, as when its statement matched no row.
	HeldUntaken
	WantsUntaken
	// IfMatched means that the statement of the held lock matched no row, so that enforce would have let the other one pass.
	IfMatched
	// ByOrderBy means that the direction is that of the statement's own ORDER BY.
	ByOrderBy
)

// Has reports whether the edge has at least one of the given traits.
func (e *Edge) Has(traits EdgeTraits) bool { return e.Traits&traits != 0 }

// An End is one of the two locks of an edge.
type End struct {
	Table   string
	Mode    lock.Mode
	Origin  lock.Origin
	Row     RowTag             // set only for an advisory lock
	Through lock.ForeignKeyTag // set only for a cascade
}

// A Way says how the two locks of an edge relate when both are in the same table. It is empty for an edge between two
// tables.
type Way struct {
	Direction Direction
	Key       string // the key's column names, joined by KeySeparator
	Column    int    // the index in Key of the column that rose or fell
}

// Direction says how the row that was asked for relates to the row that was held: a higher key (Rising), a lower key
// (Falling), the same row in a stronger mode (Upgrade), and so on.
type Direction string

// The directions.
const (
	Rising  Direction = "rising"
	Falling Direction = "falling"
	Upgrade Direction = "upgrade"
	// Stronger is like Upgrade, but two runs of the same transaction cannot deadlock on it. An example is FOR NO KEY UPDATE
	// and then FOR UPDATE: only one of them can hold the first lock.
	Stronger Direction = "stronger"
	// Across leads from one advisory key to another, where the server computes them and so their order is not known.
	Across Direction = "across"
	// Unkeyed leads from one row to another of the same table, when their keys are not known or do not compare.
	Unkeyed Direction = "unkeyed"

	// An edge with one of the remaining directions is a cycle by itself: it needs no opposite edge.

	// Crossed means that two values have been taken in both orders. They are the unique keys of inserted rows, or values in
	// a WHERE clause that does not name a key.
	Crossed Direction = "crossed"
	// Bulk means that one statement locks several rows in the planner's order.
	Bulk Direction = "bulk"
	// Snapshot means that a session builds an index CONCURRENTLY while it holds a session-level advisory lock. The build
	// waits for older snapshots, including that of any session that is waiting for the advisory lock.
	Snapshot Direction = "snapshot"
	// Overlapping means that a row is inserted under an exclusion constraint. Each of two such rows has its index entry in
	// place before it looks for the other's.
	Overlapping Direction = "overlapping"
)

// IsAlone reports whether an edge of this direction makes a cycle with another run of its own transaction.
func (d Direction) IsAlone() bool {
	return d == Crossed || d == Bulk || d == Snapshot || d == Overlapping
}

// KeySeparator stands between the columns of a Way's key.
const KeySeparator = "\t"

// KeyName returns a key's column names in the form of Way.Key. The key may be nil.
func KeyName(k *lock.Key) string {
	if k == nil {
		return ""
	}
	names := make([]string, len(k.Columns))
	for i, c := range k.Columns {
		names[i] = c.Name
	}
	return strings.Join(names, KeySeparator)
}

// A Use is an example of an edge: the statement that took the held lock, and the one that asked for the other.
type Use struct {
	Held            TextID
	Wants           TextID
	Fingerprint     event.Fingerprint // of Wants
	HeldFingerprint event.Fingerprint // 0 in files from before format version 3
	Count           int64
	Transaction     TextID // all the statements of one transaction that ran this pair
}

// A Gate is a lock that was already held when an edge's request was made, and that may block other transactions. If two
// transactions both lock the same account row first, they run one after the other, and cannot deadlock on its invoices.
type Gate struct {
	Table      string
	Mode       lock.Mode
	Row        RowTag
	Owner      bool // its table is a foreign-key parent of both tables of the edge
	Deliberate bool // taken by a statement whose purpose is to lock: SELECT ... FOR UPDATE, an advisory lock
	Unsure     bool // a function or trigger takes it only under some condition
	// Fallen is set by the analysis, and is not stored. It means that the gate was seen not to keep transactions apart.
	Fallen bool
}

// A FallenGate says that one row of a table has been locked behind two different keys of a gate. Both go by their bare names.
type FallenGate struct {
	Gate  string `json:"gate"`
	Table string `json:"table"`
}

// AddFallen notes gates that have fallen. Past maxFallen, further ones are still assumed to hold.
func (s *State) AddFallen(gates ...FallenGate) { s.Fallen = Union(s.Fallen, gates, maxFallen) }

var seed = maphash.MakeSeed()

// ids returns two hashes of the edge's identity: exact includes its advisory lock keys, and loose leaves them out.
func (e *Edge) ids() (exact, loose uint64) {
	key := e.EdgeKey
	key.Held.Row = Varied
	key.Wants.Row = Varied
	loose = maphash.Comparable(seed, key)
	for _, g := range e.Gates {
		loose = loose*0x9e3779b97f4a7c15 + maphash.String(seed, g.Table) + uint64(g.Mode)
	}
	return loose ^ uint64(e.Held.Row)<<16 ^ uint64(e.Wants.Row), loose
}

// Clone returns a copy that shares no memory.
func (e *Edge) Clone() *Edge {
	c := *e
	c.Gates = slices.Clone(e.Gates)
	c.Uses = slices.Clone(e.Uses)
	c.Applications = slices.Clone(e.Applications)
	return &c
}

func (e *Edge) merge(other *Edge) {
	e.AddTally(other.Tally)
	if e.Pair != other.Pair {
		e.Pair = 0
	}
	e.HeldCondition = e.HeldCondition.With(other.HeldCondition)
	e.WantsCondition = e.WantsCondition.With(other.WantsCondition)
	e.Held.Row, e.Wants.Row = e.Held.Row.With(other.Held.Row), e.Wants.Row.With(other.Wants.Row)
	for i, g := range other.Gates[:min(len(other.Gates), len(e.Gates))] {
		own := &e.Gates[i]
		own.Row = own.Row.With(g.Row)
		own.Owner = own.Owner && g.Owner
		own.Deliberate = own.Deliberate && g.Deliberate
		own.Unsure = own.Unsure || g.Unsure
		own.Fallen = own.Fallen || g.Fallen
	}
	for _, use := range other.Uses {
		if i := slices.IndexFunc(e.Uses, func(u Use) bool { return u.Held == use.Held && u.Wants == use.Wants }); i >= 0 {
			e.Uses[i].Count += use.Count
		} else {
			e.Uses = append(e.Uses, use)
		}
	}
	slices.SortStableFunc(e.Uses, func(a, b Use) int { return cmp.Compare(b.Count, a.Count) })
	e.Uses = e.Uses[:min(len(e.Uses), maxUses)]
}
