package predict

import (
	"cmp"
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// overwhelming is the ratio of traffic that overrides a default. A child table is ordered before its parent, or a key is
// ordered from high to low, only if at least this many times as much traffic goes that way as the other.
const overwhelming = 9

// An Order is the lock order that findings, error hints and `pglockorder suggest` all share, so that their advice agrees.
// Tables that the config lists keep their configured order. For the rest, parent tables come before their children and keys
// are locked from low to high, unless traffic is overwhelmingly the other way. Anything still open is decided so that the
// least traffic breaks the order.
type Order struct {
	Tables []string `json:"tables"`
	// Falling gives the key columns that are locked from high to low, for the tables that have any.
	Falling map[string]FallingKey `json:"falling,omitempty"`

	place  map[string]int
	arrows []Arrow
	keys   map[string]string // for the tables that have one, the key by which most transactions go from row to row
}

// A FallingKey is a key of which some columns are locked from high to low.
type FallingKey struct {
	Key     string `json:"key"`     // in the form of store.Way.Key
	Columns []int  `json:"columns"` // the falling columns, numbered like store.Way.Column
}

func (byPair pairs) order(s *store.State) *Order {
	o := &Order{arrows: byPair.arrows(), Falling: map[string]FallingKey{}, keys: map[string]string{}}
	o.Tables = arrange(withConfigured(s, byPair.preferParents(o.arrows)))
	// Among the positions that arrange gave to configured tables, put those tables in their configured order.
	rank := func(name string) int { return s.Tables[name].Rank }
	listed := slices.DeleteFunc(slices.Clone(o.Tables), func(name string) bool { return rank(name) == 0 })
	slices.SortStableFunc(listed, func(a, b string) int { return rank(a) - rank(b) })
	for i, name := range o.Tables {
		if rank(name) > 0 {
			o.Tables[i] = listed[0]
			listed = listed[1:]
		}
	}
	for _, name := range o.Tables {
		key := byPair.fallingKey(s, name)
		o.keys[name] = key.Key
		if len(key.Columns) > 0 {
			o.Falling[name] = key
		}
	}
	return o
}

// withConfigured adds arrows along the configured order that outweigh all traffic, so that other tables are placed to suit it.
func withConfigured(s *store.State, arrows []Arrow) []Arrow {
	var total int64
	var listed []string
	for _, a := range arrows {
		total += a.Count
		listed = append(listed, a.From, a.To)
	}
	rank := func(name string) int { return s.Tables[name].Rank }
	listed = slices.DeleteFunc(listed, func(name string) bool { return rank(name) == 0 })
	slices.SortFunc(listed, func(a, b string) int { return cmp.Or(rank(a)-rank(b), cmp.Compare(a, b)) })
	listed = slices.Compact(listed)
	for i := 1; i < len(listed); i++ {
		if rank(listed[i-1]) < rank(listed[i]) {
			arrows = append(arrows, Arrow{From: listed[i-1], To: listed[i], Count: total + 1})
		}
	}
	return arrows
}

// preferParents returns the arrows reweighted to favour parent tables. Where a child and its parent are locked in both
// orders, the child-first traffic is counted as parent-first, unless it is overwhelming.
func (byPair pairs) preferParents(arrows []Arrow) []Arrow {
	weights := slices.Clone(arrows)
	for i, a := range arrows {
		back, crossed := slices.BinarySearchFunc(arrows, Arrow{From: a.To, To: a.From}, compareArrows)
		if crossed && a.toParent && !arrows[back].toParent && a.Count < overwhelming*arrows[back].Count {
			weights[back].Count += a.Count
			weights[i].Count = 0
		}
	}
	return weights
}

// directions sums up the rising and falling edges within a table, and returns the key that has the most such traffic.
func (byPair pairs) directions(table string) (traffic map[store.Way]int64, key string) {
	traffic = map[store.Way]int64{}
	byKey := map[string]int64{}
	for _, e := range byPair.within(table) {
		if e.Key != "" && isJudged(e) {
			traffic[e.Way] += e.Count
			byKey[e.Key] += e.Count
			if key == "" || cmp.Or(cmp.Compare(byKey[e.Key], byKey[key]), cmp.Compare(key, e.Key)) > 0 {
				key = e.Key
			}
		}
	}
	return traffic, key
}

func (byPair pairs) fallingKey(s *store.State, name string) (falling FallingKey) {
	t := s.Tables[name]
	if t.Rank > 0 {
		falling.Key = columnNames(t.Key)
		for i, column := range t.Key {
			if column.Descending {
				falling.Columns = append(falling.Columns, min(i, store.KeyColumns-1))
			}
		}
		return falling
	}
	traffic, key := byPair.directions(name)
	falling.Key = key
	for column := range store.KeyColumns {
		down := traffic[store.Way{Direction: store.Falling, Key: key, Column: column}]
		up := traffic[store.Way{Direction: store.Rising, Key: key, Column: column}]
		if down > 0 && down >= overwhelming*up && t.Schema != "" { // advisory locks have no key to set
			falling.Columns = append(falling.Columns, column)
		}
	}
	return falling
}

// Place returns a table's index in the order, and whether the order has that table.
func (o *Order) Place(table string) (place int, placed bool) {
	if o.place == nil {
		o.place = places(o.Tables)
	}
	place, placed = o.place[table]
	return place, placed
}

func (o *Order) before(a, b string) bool {
	placeA, _ := o.Place(a)
	placeB, _ := o.Place(b)
	return placeA < placeB
}

// IsAgainst reports whether an edge runs against the order. Tables that have no place come last, by name.
func (o *Order) IsAgainst(e *store.Edge) bool {
	switch e.Direction {
	case "":
		held, heldIsPlaced := o.Place(e.Held.Table)
		wants, wantsIsPlaced := o.Place(e.Wants.Table)
		if heldIsPlaced && wantsIsPlaced {
			return wants < held
		}
		return wantsIsPlaced || !heldIsPlaced && e.Wants.Table < e.Held.Table
	case store.Rising, store.Falling:
		key := o.Falling[e.Wants.Table]
		return (e.Direction == store.Falling) != (key.Key == e.Key && slices.Contains(key.Columns, e.Column))
	}
	return true
}

// Sorted returns c with the one key that its table is to be locked by, and with each column's Descending set as the order has it.
// New rows keep the key that they are given by.
func (o *Order) Sorted(c event.LockKind) event.LockKind {
	name := o.nameOf(c)
	isNew := c.Origin == lock.Insert || c.Origin == lock.Upsert
	if key := o.keys[name]; key != "" && key != columnNames(c.Key) && !isNew && c.Origin != lock.Advisory {
		c.Key = columnsOf(key)
	}
	key := o.Falling[name]
	if key.Key != columnNames(c.Key) {
		return c
	}
	c.Key = slices.Clone(c.Key)
	for i := range c.Key {
		c.Key[i].Descending = slices.Contains(key.Columns, min(i, store.KeyColumns-1))
	}
	return c
}

// nameOf returns what the order calls a lock's table. The tables of a schema family are listed without a schema.
func (o *Order) nameOf(c event.LockKind) string {
	if _, placed := o.Place(c.Table()); placed {
		return c.Table()
	}
	return c.Name
}

// IsBefore reports whether the order has both tables, with a's first.
func (o *Order) IsBefore(a, b event.LockKind) bool {
	placeA, hasA := o.Place(o.nameOf(a))
	placeB, hasB := o.Place(o.nameOf(b))
	return hasA && hasB && placeA < placeB
}

// ComesFirst reports whether a's table will come before b's in the order, once a deadlock between them that has just
// happened is counted. isParent and isChild say how a's table relates to b's by foreign keys. It does not modify the order,
// so goroutines may call it concurrently.
func (o *Order) ComesFirst(a, b event.LockKind, isParent, isChild bool) bool {
	name := o.nameOf
	count := func(from, to event.LockKind) int64 {
		if at, seen := slices.BinarySearchFunc(o.arrows, Arrow{From: name(from), To: name(to)}, compareArrows); seen {
			return o.arrows[at].Count
		}
		return 0
	}
	// Add the deadlock itself, which has one transaction in each direction.
	there, back := count(a, b)+1, count(b, a)+1
	switch {
	case isParent && !isChild:
		return back < overwhelming*there
	case isChild && !isParent:
		return there >= overwhelming*back
	case there == back:
		return name(a) < name(b)
	}
	return o.IsBefore(a, b)
}
