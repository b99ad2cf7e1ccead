package planner

import (
	"slices"
	"strings"
	"sync/atomic"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
)

// A Basis is the entries of the catalog that something was made from.
type Basis struct {
	// Unread lists those that could not be used yet. They have been asked for.
	Unread []*catalog.Version

	catalog *catalog.Catalog
	current []*catalog.Version
	checked atomic.Uint64 // one more than the catalog's generation when they were last found unchanged
}

// Holds reports whether making the thing again would give the same.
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
	// problems is what does not fit in the order's entries for those tables.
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

// definition returns the definition of nothing if the key has not been read.
func (r *resolver) definition(key catalog.EntryKey) catalog.Definition {
	if e := r.lookUp(key); e != nil {
		return e.Definition
	}
	return catalog.Definition{}
}

// A resolution is what a name in SQL stands for.
type resolution struct {
	summary   *catalog.Summary // nil unless it is a user's lasting relation or index
	temporary bool
	system    bool
	// absent lists the entries that say that there is nothing of that name, if that is the outcome.
	absent []*catalog.Version
}

// resolve finds a name as the server does: among temporary tables, then along the path. It stops at a schema
// that has not been read, since unknown is better than another tenant's table.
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
	for _, in := range schemas {
		// All are asked for, so that one read serves.
		e := r.lookUp(catalog.EntryKey{Kind: catalog.Named, Schema: in, Name: name})
		switch {
		case e == nil:
			unread = true
		case e.Named == nil:
			found.absent = append(found.absent, e.Version)
		case unread:
			return resolution{}
		default:
			return resolution{summary: e.Named}
		}
	}
	if schema == "" && (strings.HasPrefix(name, "pg_") || path.readsSystem) {
		return resolution{system: true}
	}
	return found
}

// schemasOn leaves out the "$user" that every default path has, and that most databases lack.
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
		next := r.schema.history.typeOf(&defined).Kind
		if i > 0 && next != kind {
			return keys.Unreadable
		}
		kind = next
	}
	return kind
}
