package planner

import (
	"hash/fnv"
	"slices"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/policy/lock"
)

// A table is a relation as one plan sees it, with its place in the order.
type table struct {
	*catalog.Relation
	lock     *lock.Table
	root     *table // of its partition tree; else itself
	types    []keys.Type
	keys     []*key // in order of preference
	keyIsSet bool   // the config names its key
}

type key struct {
	lock    *lock.Key
	indexes []string // the unique indexes on these columns
	columns []int
	types   []keys.Type
	partial bool // its index is partial or deferrable, so it is used only as the target of ON CONFLICT
}

// A reference is a foreign key with its two tables.
type reference struct {
	*catalog.ForeignKey
	child, parent *table
	key           *key  // the parent's; nil if it is not known
	columns       []int // the child's, in the order of key
}

// table returns the relation with an OID, or nil if there is none or it has not been read.
func (r *resolver) table(oid uint32) *table {
	t, made := r.tables[oid]
	if made {
		return t
	}
	r.tables[oid] = nil
	relation := r.definition(catalog.EntryKey{Kind: catalog.Defined, OID: oid}).Relation
	if relation == nil {
		return nil
	}
	t = r.newTable(relation)
	if relation.Root != oid {
		t.root = r.table(relation.Root)
		if t.root == nil || t.root.root != t.root {
			return nil // DDL ran between reading the partition and reading its root
		}
	} else if t.IsTable() {
		r.place(t)
		t.addUniqueKeys()
	}
	r.tables[oid] = t
	return t
}

func (r *resolver) newTable(relation *catalog.Relation) *table {
	t := &table{Relation: relation}
	t.root = t
	t.lock = &lock.Table{
		ID:       relation.OID,
		Root:     relation.Root,
		Schema:   relation.Schema,
		Name:     relation.Name,
		Edition:  r.schema.order.edition,
		Owners:   relation.Owners,
		SharedBy: relation.SharedBy,
		Excludes: len(relation.Exclusions) > 0,
		Keys:     keysOf(relation),
	}
	for _, c := range relation.Columns {
		typ := builtinByOID[c.Type]
		if c.UserType != nil {
			typ = r.schema.knownTypes.typeOf(c.UserType)
		}
		if c.Fuzzy {
			typ = keys.Type{}
		}
		t.types = append(t.types, typ)
	}
	return t
}

func keysOf(relation *catalog.Relation) (k lock.TableKeys) {
	for _, unique := range relation.Keys {
		if unique.Primary {
			k.Primary = unique.Columns
		}
		if !unique.Loose {
			k.Unique = append(k.Unique, unique.Columns...)
		}
	}
	for _, fk := range relation.ForeignKeys {
		if !locksChildren(fk.OnDelete) && !locksChildren(fk.OnUpdate) {
			continue
		}
		if k.Foreign == nil {
			k.Foreign = map[lock.ForeignKeyTag][]string{}
		}
		k.Foreign[lock.ForeignKeyTag(keyID(fk.Name))] = fk.Columns
	}
	return k
}

// column returns the index of a column, or -1.
func (t *table) column(name string) int {
	return slices.IndexFunc(t.Columns, func(c catalog.Column) bool { return c.Name == name })
}

func (t *table) hasColumns(names []string) bool {
	return len(names) > 0 && !slices.ContainsFunc(names, func(name string) bool { return t.column(name) < 0 })
}

// addKey adds a key on columns that the table has. If it is configured, text in it is ordered by bytes whatever its collation.
func (t *table) addKey(columns []lock.KeyColumn, configured bool) *key {
	k := &key{lock: &lock.Key{Columns: columns}}
	for _, c := range columns {
		i := t.column(c.Name)
		k.columns = append(k.columns, i)
		k.types = append(k.types, t.types[i])
		switch {
		case !t.Columns[i].Linguistic:
		case configured:
			k.lock.Bytewise = append(k.lock.Bytewise, c.Name)
		default:
			k.lock.Order = lock.Linguistic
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
	unnamed := func(c lock.KeyColumn) bool { return !slices.Contains(names, c.Name) }
	for _, k := range t.keys {
		if len(k.columns) == len(names) && !slices.ContainsFunc(k.lock.Columns, unnamed) {
			return k
		}
	}
	return nil
}

func (t *table) addUniqueKeys() {
	for _, unique := range t.Keys {
		if !t.hasColumns(unique.Columns) {
			continue
		}
		k := t.keyOn(unique.Columns)
		if k == nil {
			columns := make([]lock.KeyColumn, len(unique.Columns))
			for i, name := range unique.Columns {
				columns[i].Name = name
			}
			k = t.addKey(columns, false)
			k.partial = unique.Loose && !unique.Primary
		}
		k.indexes = append(k.indexes, unique.Name)
		k.lock.Unique = k.lock.Unique || !unique.Loose && !t.Inherited
	}
}

// parents returns a table's foreign keys. It returns none for a partition, whose root's foreign keys are used instead.
func (r *resolver) parents(t *table) (references []*reference) {
	for i := range t.ForeignKeys {
		fk := &t.ForeignKeys[i]
		if ref := newReference(fk, t, r.table(fk.Parent)); ref != nil && t.root == t {
			references = append(references, ref)
		}
	}
	return references
}

// children returns the foreign keys that reference a table and that wanted accepts. A table can have thousands, so it reads the
// child tables of only those, and of no more than a plan has room for.
func (r *resolver) children(t *table, wanted func(*catalog.ForeignKey) bool) (references []*reference) {
	looked := 0
	for i := range t.Referrers {
		fk := &t.Referrers[i]
		if !wanted(fk) || looked > maxTargets {
			continue
		}
		looked++
		if ref := newReference(fk, r.table(fk.Child), t); ref != nil {
			references = append(references, ref)
		}
	}
	return references
}

// newReference returns nil if a table is not known, or has changed since the foreign key was read.
func newReference(fk *catalog.ForeignKey, child, parent *table) *reference {
	if child == nil || parent == nil || !child.hasColumns(fk.Columns) {
		return nil
	}
	ref := &reference{ForeignKey: fk, child: child, parent: parent.root, key: parent.root.keyOn(fk.ParentColumns)}
	for n, name := range fk.Columns {
		if ref.key != nil {
			name = fk.Columns[slices.Index(fk.ParentColumns, ref.key.lock.Columns[n].Name)]
		}
		ref.columns = append(ref.columns, child.column(name))
	}
	return ref
}
