// Package statement turns SQL and a catalog into lock plans, and a plan with its values into lock requests.
// It is the only package that uses the SQL parser.
package statement

import (
	"hash/fnv"
	"slices"
	"sync"
	"sync/atomic"

	"pglockorder/config"
	"pglockorder/internal/catalog"
	"pglockorder/internal/keyvalue"
	"pglockorder/policy/lock"
)

// A Schema is a database's catalog with the configured order applied to it.
type Schema struct {
	Snapshot *catalog.Snapshot
	Edition  uint32
	// Problems lists the entries of the order that do not fit the catalog.
	Problems []string

	id        uint64
	advisory  *lock.Table
	byOID     map[uint32]*table
	byName    map[string][]*table
	byIndex   map[string][]*table
	types     map[uint32]keyvalue.Type
	typeNames map[string]keyvalue.Type
	functions map[string]bool
	turns     *Turns
}

type table struct {
	*catalog.Relation
	lock      *lock.Table
	root      *table
	types     []keyvalue.Type
	keys      []*key // in order of preference
	parents   []*reference
	children  []*reference
	events    catalog.Events // that fire a trigger or rule, here or in a partition
	keyIsSet  bool           // the config names its key
	turnTaken sync.Once
}

type key struct {
	lock    *lock.Key
	indexes []string // the unique indexes on these columns
	columns []int
	types   []keyvalue.Type
	partial bool // it serves only as the target of ON CONFLICT
}

type reference struct {
	*catalog.ForeignKey
	child, parent *table
	key           *key  // the parent's; nil if it is not known
	columns       []int // the child's, in the order of key
}

// Turns orders the tables that are not listed by when they were first locked, which makes most
// transactions rise. It outlives the schemas of one database, so that they agree.
type Turns struct {
	mu    sync.Mutex
	taken map[uint32]uint32
}

const (
	firstUnlistedTurn = 1 << 20
	maxTurns          = 100_000
)

func (s *Schema) takeTurn(t *table) {
	t.turnTaken.Do(func() {
		t.lock.Turn = uint32(t.lock.Rank)
		if t.lock.Rank > 0 {
			return
		}
		s.turns.mu.Lock()
		defer s.turns.mu.Unlock()
		if s.turns.taken == nil || len(s.turns.taken) > maxTurns {
			s.turns.taken = map[uint32]uint32{}
		}
		if s.turns.taken[t.OID] == 0 {
			s.turns.taken[t.OID] = firstUnlistedTurn + uint32(len(s.turns.taken))
		}
		t.lock.Turn = s.turns.taken[t.OID]
	})
}

var schemaIDs atomic.Uint64

// NewSchema applies an edition of the order to a catalog.
func NewSchema(snapshot *catalog.Snapshot, order []config.OrderEntry, edition uint32, turns *Turns) *Schema {
	s := &Schema{
		Snapshot: snapshot, Edition: edition, id: schemaIDs.Add(1), turns: turns,
		advisory: &lock.Table{Name: lock.AdvisoryName, Edition: edition},
		byOID:    map[uint32]*table{}, byName: map[string][]*table{}, byIndex: map[string][]*table{}, functions: map[string]bool{},
	}
	s.readTypes()
	for _, name := range snapshot.Functions {
		s.functions[name] = true
	}
	for _, r := range snapshot.Relations {
		t := s.newTable(r)
		s.byOID[r.OID] = t
		s.byName[r.Name] = append(s.byName[r.Name], t)
	}
	for _, index := range snapshot.Indexes {
		if t := s.byOID[index.Table]; t != nil {
			s.byIndex[index.Name] = append(s.byIndex[index.Name], t)
		}
	}
	for _, t := range s.byOID {
		t.root = s.byOID[t.Root]
		if t.root == nil {
			t.root = t
		}
		t.root.events |= t.events
	}
	s.applyOrder(order)
	for _, r := range snapshot.Relations {
		s.byOID[r.OID].addUniqueKeys()
	}
	for _, r := range snapshot.Relations {
		s.linkParents(s.byOID[r.OID])
	}
	return s
}

func (s *Schema) readTypes() {
	s.types, s.typeNames = keyvalue.Builtins()
	named := map[string]int{}
	// Types come in order of OID, so a domain's base is nearly always read before it.
	for _, defined := range s.Snapshot.Types {
		t := s.types[defined.Base]
		if defined.Base == 0 {
			t = keyvalue.Type{Kind: keyvalue.Enum, Labels: map[string]int64{}}
			for i, label := range defined.Labels {
				t.Labels[label] = int64(i)
			}
		}
		s.types[defined.OID] = t
		if earlier, taken := s.typeNames[defined.Name]; !taken {
			s.typeNames[defined.Name] = t
			named[defined.Name]++
		} else if named[defined.Name] > 0 && earlier.Kind != t.Kind {
			s.typeNames[defined.Name] = keyvalue.Type{}
		}
		if !t.Array {
			t.Array = true
			s.types[defined.Array] = t
		}
	}
}

func (s *Schema) newTable(r *catalog.Relation) *table {
	t := &table{Relation: r, lock: &lock.Table{ID: r.OID, Root: r.Root, Schema: r.Schema, Name: r.Name, Edition: s.Edition}}
	for _, c := range r.Columns {
		t.types = append(t.types, s.types[c.Type])
		if c.Fuzzy {
			t.types[len(t.types)-1] = keyvalue.Type{}
		}
	}
	for _, trigger := range r.Triggers {
		t.events |= trigger.Events
	}
	if r.Rules {
		t.events |= catalog.OnInsert | catalog.OnUpdate | catalog.OnDelete | catalog.InsteadOf
	}
	return t
}

func (t *table) column(name string) int {
	return slices.IndexFunc(t.Columns, func(c catalog.Column) bool { return c.Name == name })
}

func (t *table) addKey(columns []lock.KeyColumn) *key {
	k := &key{lock: &lock.Key{Columns: columns}}
	for _, c := range columns {
		i := t.column(c.Name)
		k.types = append(k.types, t.types[i])
		k.columns = append(k.columns, i)
		if t.Columns[i].Linguistic && !t.keyIsSet {
			k.lock.Order = lock.Linguistic
		} else if t.Columns[i].Linguistic {
			k.lock.Bytewise = append(k.lock.Bytewise, c.Name)
		}
	}
	k.lock.ID = keyID(k.lock.String())
	t.keys = append(t.keys, k)
	if t.lock.Key == nil {
		t.lock.Key = k.lock
	}
	return k
}

func keyID(spelled string) uint32 {
	h := fnv.New32a()
	h.Write([]byte(spelled))
	return h.Sum32() | 1
}

// keyOn finds the key made of exactly these columns, in any order.
func (t *table) keyOn(names []string) *key {
	for _, k := range t.keys {
		if len(k.columns) == len(names) && !slices.ContainsFunc(k.lock.Columns, func(c lock.KeyColumn) bool {
			return !slices.Contains(names, c.Name)
		}) {
			return k
		}
	}
	return nil
}

func (t *table) addUniqueKeys() {
	if t.root != t {
		return
	}
	configured := t.keyIsSet
	t.keyIsSet = false // only the configured key overrides a collation
	for _, unique := range t.Keys {
		k := t.keyOn(unique.Columns)
		if k == nil {
			columns := make([]lock.KeyColumn, len(unique.Columns))
			for i, name := range unique.Columns {
				columns[i].Name = name
			}
			k = t.addKey(columns)
			k.partial = unique.Loose && !unique.Primary
		}
		k.indexes = append(k.indexes, unique.Name)
		k.lock.Unique = k.lock.Unique || !unique.Loose && !t.Inherited
	}
	t.keyIsSet = configured
}

func (s *Schema) linkParents(child *table) {
	for i := range child.ForeignKeys {
		fk := &child.ForeignKeys[i]
		parent := s.byOID[fk.Parent]
		if parent == nil || fk.Disabled || child.root != child {
			continue
		}
		ref := &reference{ForeignKey: fk, child: child, parent: parent.root, key: parent.root.keyOn(fk.ParentColumns)}
		for n, name := range fk.Columns {
			if ref.key != nil {
				name = fk.Columns[slices.Index(fk.ParentColumns, ref.key.lock.Columns[n].Name)]
			}
			ref.columns = append(ref.columns, child.column(name))
		}
		child.parents = append(child.parents, ref)
		ref.parent.children = append(ref.parent.children, ref)
		child.lock.Owners = append(child.lock.Owners, ref.parent.OID)
	}
	for _, ref := range child.parents {
		ref.parent.lock.SharedBy = append(append(ref.parent.lock.SharedBy, child.OID), child.lock.Owners...)
	}
}

// Table returns the relation with an OID, or nil.
func (s *Schema) Table(oid uint32) *lock.Table {
	if t := s.byOID[oid]; t != nil {
		return t.lock
	}
	return nil
}

// TypeNamed returns the type that SQL gives this name.
func (s *Schema) TypeNamed(name string) keyvalue.Type { return s.typeNames[name] }

// Type returns the type with an OID.
func (s *Schema) Type(oid uint32) keyvalue.Type { return s.types[oid] }
