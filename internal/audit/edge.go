package audit

import (
	"cmp"
	"hash/maphash"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// maxUses bounds the pairs of statements kept as examples of one edge.
const maxUses = 4

// An Edge says that transactions held one lock and then asked for another.
type Edge struct {
	EdgeKey
	Gates []Gate
	Tally
	Uses []Use
}

// An EdgeKey is what tells edges apart, with the tables of their gates.
type EdgeKey struct {
	Database string
	Held     End
	Wants    End
	Way
	Already   lock.Mode // a lock that was held on the wanted table, or on the wanted row
	Migration bool
}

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
	Key       string // its columns, joined by keySeparator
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
)

func (d Direction) onOneRow() bool { return d == Upgrade || d == Stronger }

const keySeparator = "\t"

func keyName(k *lock.Key) string {
	names := make([]string, len(k.Columns))
	for i, c := range k.Columns {
		names[i] = c.Name
	}
	return strings.Join(names, keySeparator)
}

// A Use is a pair of statements that makes an edge.
type Use struct {
	Held        TextID
	Wants       TextID
	Fingerprint event.Fingerprint // of Wants
	Count       int64
}

// A Gate is a lock that was held at the time, and that may keep other transactions out.
type Gate struct {
	Table      string
	Mode       lock.Mode
	Row        RowTag
	Owner      bool // foreign keys lead to it from both ends of the edge
	Deliberate bool // taken by a statement that does nothing else
}

// serialises reports whether transactions behind these two gates can be taken never to meet on a row.
// A parent row, or a lock taken for no other purpose, is assumed to be the same whenever their rows are.
func (g Gate) serialises(other Gate) bool {
	switch {
	case g.Table != other.Table:
		return false
	case g.Mode.OnTable() || other.Mode.OnTable():
		// A row lock comes with ROW SHARE at least.
		return max(g.Mode, lock.RowShare).Conflicts(max(other.Mode, lock.RowShare))
	case !g.Mode.Conflicts(other.Mode):
		return false
	case g.Owner && other.Owner:
		return true
	case g.Row != Varied && other.Row != Varied:
		return g.Row == other.Row
	}
	return g.Deliberate && other.Deliberate
}

// commonGate returns the table of a gate that serialises two edges, or "".
func (e *Edge) commonGate(other *Edge) string {
	for _, g := range e.Gates {
		if slices.ContainsFunc(other.Gates, g.serialises) {
			return g.Table
		}
	}
	return ""
}

func (e End) tableMode() lock.Mode { return (&lock.Claim{Mode: e.Mode, Origin: e.Origin}).TableMode() }

func (e End) ordered() bool { return (&lock.Claim{Mode: e.Mode, Origin: e.Origin}).Ordered() }

// ordered reports whether enforce judges the edge.
func (e *Edge) ordered() bool {
	return e.Wants.ordered() && (e.Held.ordered() || e.Direction == Upgrade) && e.Direction != Stronger
}

// waitsFor reports whether e's request can wait for the lock that other holds on the same table.
func (e *Edge) waitsFor(other *Edge) bool {
	wants, held := e.Wants, other.Held
	if e.Already.Conflicts(held.tableMode()) || e.Already.Conflicts(held.Mode) {
		return false // the two could not both have got this far
	}
	// Only a write of the same key meets a row that is not committed yet.
	sameRow := wants.Row.overlaps(held.Row) && (held.Origin != lock.Insert || wants.Origin == lock.Upsert)
	return wants.Mode.Conflicts(held.Mode) && sameRow || wants.tableMode().Conflicts(held.tableMode())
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

func (e *Edge) clone() *Edge {
	c := *e
	c.Gates = slices.Clone(e.Gates)
	c.Uses = slices.Clone(e.Uses)
	c.Applications = slices.Clone(e.Applications)
	return &c
}

func (e *Edge) merge(other *Edge) {
	e.addTally(other.Tally)
	e.Held.Row, e.Wants.Row = e.Held.Row.with(other.Held.Row), e.Wants.Row.with(other.Wants.Row)
	for i, g := range other.Gates[:min(len(other.Gates), len(e.Gates))] {
		own := &e.Gates[i]
		*own = Gate{own.Table, own.Mode, own.Row.with(g.Row), own.Owner && g.Owner, own.Deliberate && g.Deliberate}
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
