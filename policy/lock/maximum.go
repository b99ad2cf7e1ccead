package lock

import (
	"bytes"
	"cmp"
)

// A Class is a category of locks for which a ledger tracks the maximum, per table and key. For the exported classes that is
// the row with the highest key. For strongest, direct and asNamed it is the strongest mode. For the rest, any one lock will
// do.
type Class uint8

// The classes that Ledger.Highest answers for.
const (
	InOrder       Class = iota // named rows that take part in row order
	Pinned                     // rows under a foreign key's KEY SHARE
	KeyUpdate                  // named rows held at UPDATE strength
	Infirm                     // like InOrder, for claims that are not firm
	strongest                  // any ordered lock, by mode
	direct                     // the same, of those that are firm
	asNamed                    // the same, of rows under the key that their statement gave
	written                    // any firm UPDATE, DELETE or upsert
	deleted                    // any DELETE
	createdUnseen              // new rows whose key is not known
	createdLocked              // locks on rows that the transaction inserted
	inserted                   // any INSERT
	classes
)

// A group is the maxima of one table and key. Each class has a stack of them in Ledger.maxima, and top has the index of its
// top.
type group struct {
	table *Table
	key   uint32
	top   [classes]int32
}

var noTops = func() (tops [classes]int32) {
	for class := range tops {
		tops[class] = none
	}
	return tops
}()

// A maximum is an entry that was the greatest of its class when it was added. Each links to the previous maximum, so when a
// statement matches no row or is rolled back, the previous one is restored without a scan of the ledger.
type maximum struct {
	entry, below int32
	group        int16
	class        Class
}

func (l *Ledger) findGroup(t *Table, key uint32) int {
	for i := len(l.groups) - 1; i >= 0; i-- {
		if g := &l.groups[i]; g.table.ID == t.ID && g.key == key {
			return i
		}
	}
	return none
}

func (l *Ledger) top(g *group, class Class) int32 {
	for g.top[class] != none {
		p := &l.maxima[g.top[class]]
		// A DELETE counts even if it matched no row: it still leaves no rows for a later ON DELETE CASCADE to lock.
		if class == deleted || l.entries[p.entry].state.Counts() {
			return p.entry
		}
		g.top[class] = p.below
	}
	return none
}

// raise offers a new entry as the maximum of each class that it belongs to.
func (l *Ledger) raise(i int32) {
	e := &l.entries[i]
	c := &l.claims[e.claim]
	named := e.end > e.start
	ordered := c.Ordered()
	creates := !named && c.Key != nil && (c.Origin == Insert || c.Origin == Upsert)
	pins := named && c.Origin == ForeignKey
	if !ordered && !pins && c.Origin != Insert {
		return
	}
	g := l.findGroup(c.Table, c.Key.id())
	if g == none {
		g = len(l.groups)
		l.groups = append(l.groups, group{c.Table, c.Key.id(), noTops})
	}
	if c.Origin == Insert {
		l.offer(g, inserted, i)
	}
	if creates {
		l.offer(g, createdUnseen, i)
	}
	if pins {
		l.offer(g, Pinned, i)
	}
	if !ordered {
		return
	}
	if c.Origin == Delete {
		l.offer(g, deleted, i)
	}
	if named && l.Created(c.Table, c.Key, l.values[e.start:e.end]) {
		l.offer(g, createdLocked, i) // nobody else can see the row, so it takes no part in order
		return
	}
	l.offer(g, strongest, i)
	inOrder := Infirm
	if c.IsFirm() {
		inOrder = InOrder
		l.offer(g, direct, i)
	}
	if c.IsFirm() && c.TableMode() == RowExclusive {
		l.offer(g, written, i)
	}
	if c.named && !c.alias {
		l.offer(g, asNamed, i)
	}
	if named && c.Key.Order != Computed {
		l.offer(g, inOrder, i)
		if c.Mode == ForUpdate {
			l.offer(g, KeyUpdate, i)
		}
	}
}

func (l *Ledger) offer(g int, class Class, i int32) {
	group := &l.groups[g]
	if top := l.top(group, class); top != none {
		old := &l.entries[top]
		e := &l.entries[i]
		order := 0
		if class < strongest {
			order = bytes.Compare(l.values[e.start:e.end], l.values[old.start:old.end])
		} else if class <= asNamed {
			order = cmp.Compare(l.claims[e.claim].Mode, l.claims[old.claim].Mode)
		}
		// The current maximum may still fail. Keep this equal entry so that it can take over.
		if order < 0 || order == 0 && old.state != Pending {
			return
		}
	}
	l.maxima = append(l.maxima, maximum{i, group.top[class], int16(g), class})
	group.top[class] = int32(len(l.maxima) - 1)
}

func (l *Ledger) dropMaxima(entries int32) {
	for n := len(l.maxima); n > 0 && l.maxima[n-1].entry >= entries; n-- {
		p := l.maxima[n-1]
		l.groups[p.group].top[p.class] = p.below
		l.maxima = l.maxima[:n-1]
	}
}
