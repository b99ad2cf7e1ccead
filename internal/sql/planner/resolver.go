package planner

import (
	"slices"
	"strings"
	"sync/atomic"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
)

// A Basis lists the catalog entries that a plan, or another result, was made from.
type Basis struct {
	// Unread lists the entries that were needed but had not been read. The catalog has queued reads for them.
	Unread []*catalog.Version

	catalog *catalog.Catalog
	current []*catalog.Version
	checked atomic.Uint64 // one more than the catalog's generation when they were last found unchanged
}

// Holds reports whether every entry still has the status that it had, so that planning again would give the same result.
func (b *Basis) Holds() bool {
	generation := b.catalog.Generation() + 1
	if b.checked.Load() == generation {
		return true
	}
	isNot := func(status catalog.Freshness) func(*catalog.Version) bool {
		return func(v *catalog.Version) bool { return v.Status() != status }
	}
	if slices.ContainsFunc(b.current, isNot(catalog.Current)) || slices.ContainsFunc(b.Unread, isNot(catalog.Unread)) {
		return false
	}
	b.checked.Store(generation)
	return true
}

// A resolver looks things up in the catalog for one plan, and notes what it has relied on. It never waits: what has
// not been read counts as absent, and the plan is then made again once it has been.
type resolver struct {
	schema  *Schema
	basis   *Basis
	entries map[catalog.EntryKey]*catalog.Entry // nil for those that are unread
	tables  map[uint32]*table
	// problems describes the mistakes found in the configured order's entries for those tables.
	problems []string
}

func newResolver(s *Schema) resolver {
	return resolver{schema: s, basis: &Basis{catalog: s.Catalog}, entries: map[catalog.EntryKey]*catalog.Entry{}, tables: map[uint32]*table{}}
}

// lookUp returns nil if the key has not been read.
func (r *resolver) lookUp(key catalog.EntryKey) *catalog.Entry {
	e, seen := r.entries[key]
	if seen {
		return e
	}
	e, status := r.schema.Catalog.Find(key)
	if status == catalog.Current {
		r.basis.current = append(r.basis.current, e.Version)
	} else {
		r.basis.Unread = append(r.basis.Unread, e.Version)
		e = nil
	}
	r.entries[key] = e
	return e
}

// definition returns the zero Definition, which means "no such thing", if the key has not been read.
func (r *resolver) definition(key catalog.EntryKey) catalog.Definition {
	if e := r.lookUp(key); e != nil {
		return e.Definition
	}
	return catalog.Definition{}
}

// A resolution is what a name in SQL stands for.
type resolution struct {
	summary   *catalog.Summary // nil unless it is a permanent, non-system relation or index
	temporary bool
	system    bool
	// absent is set if the name was not found. It lists the catalog entry that says so for each schema searched.
	absent []*catalog.Version
}

// resolve finds a name as the server does: among temporary tables, then along the search_path. If a schema earlier on the path
// has not been read, the name stays unknown, since a match in a later schema could be another tenant's table.
func (r *resolver) resolve(path *Path, schema, name string) (found resolution) {
	switch {
	case strings.HasPrefix(schema, "pg_temp") || schema == "" && slices.Contains(path.temporary, name):
		return resolution{temporary: true}
	case catalog.IsSystemSchema(schema):
		return resolution{system: true}
	}
	schemas := []string{schema}
	if schema == "" {
		schemas = r.schemasOn(path)
	}
	unread := false
	for i, in := range schemas {
		// Carry on past an unread entry, so that one catalog read fetches the entries of all the schemas.
		e := r.lookUp(catalog.EntryKey{Kind: catalog.Named, Schema: in, Name: name})
		switch {
		case e == nil:
			unread = true
		case e.Named == nil:
			found.absent = append(found.absent, e.Version)
		case unread:
			return resolution{}
		case i < len(schemas)-1 && !r.mayUse(path.role, in):
		default:
			return resolution{summary: e.Named}
		}
	}
	if schema == "" && (strings.HasPrefix(name, "pg_") || path.readsSystem) {
		return resolution{system: true}
	}
	return found
}

// mayUse reports whether a role has USAGE on a schema. Without it, the server leaves the schema out of the search_path.
func (r *resolver) mayUse(role, schema string) bool {
	if role == "" {
		return true
	}
	e := r.lookUp(catalog.EntryKey{Kind: catalog.Usage, Schema: schema, Name: role})
	return e == nil || e.Exists
}

// schemasOn returns the schemas to search. It leaves out the "$user" schema if that is known not to exist: the default
// search_path lists it, but most databases lack it.
func (r *resolver) schemasOn(path *Path) []string {
	if path.user == "" {
		return path.schemas
	}
	if e := r.lookUp(catalog.EntryKey{Kind: catalog.Schema, Name: path.user}); e != nil && !e.Exists {
		return slices.DeleteFunc(slices.Clone(path.schemas), func(schema string) bool { return schema == path.user })
	}
	return path.schemas
}

// kindNamed returns the kind of a type, or Unreadable if types of that name differ.
func (r *resolver) kindNamed(name string) keys.TypeKind {
	if t, builtin := builtinByName[name]; builtin {
		return t.Kind
	}
	kind := keys.Unreadable
	for i, defined := range r.definition(catalog.EntryKey{Kind: catalog.UserType, Name: name}).Types {
		next := r.schema.knownTypes.typeOf(&defined).Kind
		if i > 0 && next != kind {
			return keys.Unreadable
		}
		kind = next
	}
	return kind
}
