package catalog

import "slices"

// Changes is what some DDL may have changed, by the names that it mentions.
type Changes struct {
	All bool
	// Names may be those of relations, indexes, functions or types, in any of the schemas In.
	Names, In []string
	// Schemas have been made or dropped, with all that is in them.
	Schemas []string
	// Routines is set if a function or a type may have been made.
	Routines bool
}

// Everything stands for DDL whose reach is not known.
var Everything = &Changes{All: true}

// With returns what either of two statements may have changed. The other may be nil.
func (c *Changes) With(other *Changes) *Changes {
	if other == nil {
		return c
	}
	union := func(a, b []string) []string { return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b)))) }
	return &Changes{
		All:      c.All || other.All,
		Names:    union(c.Names, other.Names),
		In:       union(c.In, other.In),
		Schemas:  union(c.Schemas, other.Schemas),
		Routines: c.Routines || other.Routines,
	}
}

// Doubt invalidates the entries that DDL may have changed, by marking them Unread. It does not read them again.
func (c *Catalog) Doubt(changes *Changes) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.doubt(changes)
	switch {
	case !c.reading:
	case len(c.changes) < maxChangesInRead:
		c.changes = append(c.changes, changes)
	default:
		c.changes[0] = Everything
	}
}

func (c *Catalog) doubt(changes *Changes) {
	if changes.All || changes.Routines {
		c.routineChanges.Add(1)
		c.complete[Function] = false
		c.complete[UserType] = false
	}
	if changes.All {
		for _, e := range c.entries {
			e.Version.doubt()
		}
		return
	}
	for _, name := range changes.Names {
		c.doubtKey(EntryKey{Kind: Namesakes, Name: name})
		if changes.Routines {
			c.doubtKey(EntryKey{Kind: Function, Name: name})
			c.doubtKey(EntryKey{Kind: UserType, Name: name})
		}
		for _, schema := range changes.In {
			c.doubtName(EntryKey{Kind: Named, Schema: schema, Name: name})
			if changes.Routines {
				c.doubtKey(EntryKey{Kind: Routines, Schema: schema, Name: name})
			}
		}
	}
	for _, schema := range changes.Schemas {
		c.doubtSchema(schema)
	}
}

func (c *Catalog) doubtKey(key EntryKey) *Entry {
	e := c.entries[key]
	if e != nil {
		e.Version.doubt()
	}
	return e
}

// doubtName invalidates a name, the relation that it stood for, that relation's partition root, and the tables linked to it by
// foreign keys.
func (c *Catalog) doubtName(key EntryKey) {
	named := c.doubtKey(key)
	if named == nil || named.Named == nil {
		return
	}
	c.doubtKey(EntryKey{Kind: Namesakes, Name: named.Named.Name})
	c.doubtKey(EntryKey{Kind: ViewQuery, OID: named.Named.OID})
	defined := c.doubtKey(EntryKey{Kind: Defined, OID: named.Named.OID})
	if defined == nil || defined.Relation == nil {
		return
	}
	for _, oid := range defined.Relation.neighbours() {
		c.doubtKey(EntryKey{Kind: Defined, OID: oid})
	}
}

// doubtSchema invalidates a schema, and deletes the entries of its relations and routines. They would otherwise pile up, since
// a test suite that drops a schema never names it again.
func (c *Catalog) doubtSchema(schema string) {
	c.doubtKey(EntryKey{Kind: Schema, Name: schema})
	var names []EntryKey
	for key := range c.entries {
		if key.Kind == Routines && key.Schema == schema {
			c.forget(key)
		}
		if key.Kind == Named && key.Schema == schema {
			names = append(names, key)
			c.doubtName(key)
		}
	}
	for _, key := range names {
		if named := c.entries[key].Named; named != nil {
			c.forget(EntryKey{Kind: Defined, OID: named.OID})
			c.forget(EntryKey{Kind: ViewQuery, OID: named.OID})
		}
		c.forget(key)
	}
}

func (c *Catalog) forget(key EntryKey) {
	if e := c.entries[key]; e != nil {
		e.Version.set(Replaced)
		delete(c.entries, key)
	}
}
