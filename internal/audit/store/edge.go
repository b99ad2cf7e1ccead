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
	maxUses = 4
	// MaxGates bounds the gates kept with one edge.
	MaxGates = 4
	// KeyColumns is how many columns of a key have a direction of their own. Later ones share the last's.
	KeyColumns = 3
)

// An Edge says that transactions held one lock and then asked for another.
type Edge struct {
	EdgeKey
	Gates []Gate
	Tally
	Uses []Use

	// Pair tags the shapes of its two statements, whichever comes first. These three are 0 once they have varied.
	Pair                          uint32
	HeldCondition, WantsCondition lock.Condition
}

// An EdgeKey is what tells edges apart, with the tables of their gates.
type EdgeKey struct {
	Database string
	Held     End
	Wants    End
	Way
	Already   lock.Mode // a lock that was held on the wanted table, or on the wanted row
	Migration bool
	Statement TextID // the short form of the one that asks
	Traits    EdgeTraits
}

// EdgeTraits is a set of facts about an edge.
type EdgeTraits uint16

// The traits.
const (
	// Loop means that the statement had locked its table before the held lock was taken, and is doing so again.
	Loop EdgeTraits = 1 << iota
	// Fixture means that the transaction's only DDL enables or disables triggers.
	Fixture
	// OnlyLogged means that enforce would not reject it, whatever the order.
	OnlyLogged
	// ToParent and ToChild mean that a foreign key joins the two tables.
	ToParent
	ToChild
	// The next bit is not free: old files have it set. See package migrate.
)

// Has reports whether an edge has any of some traits.
func (e *Edge) Has(traits EdgeTraits) bool { return e.Traits&traits != 0 }

// An End is one of the two locks of an edge.
type End struct {
	Table  string
	Mode   lock.Mode
	Origin lock.Origin
	Row    RowTag // of an advisory lock
}

// A Way says how an edge runs within one table. It is empty between tables.
type Way struct {
	Direction Direction
	Key       string // its columns, joined by KeySeparator
	Column    int    // the one that rose or fell
}

// Direction is the step from the row that was held to the one that was asked for.
type Direction string

// The directions.
const (
	Rising  Direction = "rising"
	Falling Direction = "falling"
	Upgrade Direction = "upgrade"
	// Stronger is an Upgrade that two copies of one transaction cannot both wait in.
	Stronger Direction = "stronger"
	// Across leads from one advisory key to another, where the server computes them and so their order is not known.
	Across Direction = "across"

	// The edges of the next three need no other to make a cycle.

	// Crossed means that the same two values, which are no key or are new, have been seen in the other order too.
	Crossed Direction = "crossed"
	// Bulk means that one statement locks several rows in the planner's order.
	Bulk Direction = "bulk"
	// Snapshot leads from a session's advisory lock to an index that is built concurrently, which waits for whoever waits for that lock.
	Snapshot Direction = "snapshot"
)

// KeySeparator stands between the columns of a Way's key.
const KeySeparator = "\t"

// KeyName spells a key as a Way has it.
func KeyName(k *lock.Key) string {
	names := make([]string, len(k.Columns))
	for i, c := range k.Columns {
		names[i] = c.Name
	}
	return strings.Join(names, KeySeparator)
}

// A Use is a pair of statements that makes an edge.
type Use struct {
	Held        TextID
	Wants       TextID
	Fingerprint event.Fingerprint // of Wants
	Count       int64
	Transaction TextID // all the statements of one that made it
}

// A Gate is a lock that was held at the time, and that may keep other transactions out.
type Gate struct {
	Table      string
	Mode       lock.Mode
	Row        RowTag
	Owner      bool // foreign keys lead to it from both ends of the edge
	Deliberate bool // taken by a statement that does nothing else
	Unsure     bool // a body takes it only under some condition
}

var seed = maphash.MakeSeed()

// ids gives hashes of what tells edges apart, with and without their advisory keys.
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
		*own = Gate{own.Table, own.Mode, own.Row.With(g.Row), own.Owner && g.Owner, own.Deliberate && g.Deliberate, own.Unsure || g.Unsure}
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
