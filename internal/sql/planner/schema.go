// Package planner turns SQL and a catalog into lock plans, and a plan with its values into lock requests.
// It is the only package that uses the SQL parser.
//
// Planning (planner.go, and a file for each kind of clause) runs once for each shape, which is a statement with its literals
// taken out, and looks tables up through a resolver. Binding (bind.go) fills in the values of one execution, and allocates
// nothing. For example, the plan of
//
//	UPDATE seats SET holder = ? WHERE id = ?
//
// has one target: FOR NO KEY UPDATE on seats, with the key in the second value. Binding it to ('ann', 10) gives a request for
// the row seats(id=10).
//
// A "body" is the code of a function, a trigger or a DO block. "The order" is the lock order in the configuration.
package planner

import (
	"sync"
	"sync/atomic"

	"pglockorder/config"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
)

// A Schema is a database's catalog together with one edition (version) of the configured lock order. It is not a schema in the
// sense of CREATE SCHEMA.
type Schema struct {
	Catalog *catalog.Catalog

	id         uint64
	order      order
	knownTypes *KnownTypes
}

var schemaIDs atomic.Uint64

// NewSchema applies an edition of the order to a catalog.
func NewSchema(c *catalog.Catalog, entries []config.OrderEntry, edition uint32, knownTypes *KnownTypes) *Schema {
	return &Schema{Catalog: c, id: schemaIDs.Add(1), order: newOrder(entries, edition), knownTypes: knownTypes}
}

// maxKnownTypes bounds the type OIDs that a KnownTypes remembers. Past it, all of them are forgotten.
const maxKnownTypes = 100_000

// KnownTypes remembers the user-defined types of one database. It outlives each Schema, so that an old and a new Schema agree
// on them.
type KnownTypes struct {
	mu sync.RWMutex
	// The kinds of the user-defined types that planning has met. Other types are not needed: a parameter's type matters only if
	// a key column has that type too.
	kindByOID  map[uint32]keys.TypeKind
	kindByName map[string]keys.TypeKind
}

var builtinByOID, builtinByName = keys.Builtins()

// typeOf says how to read the values of a user's type.
func (h *KnownTypes) typeOf(defined *catalog.TypeDefinition) keys.Type {
	t := builtinByOID[defined.Base]
	if defined.Base == 0 {
		t = keys.Type{Kind: keys.Enum, Labels: map[string]int64{}}
		for i, label := range defined.Labels {
			t.Labels[label] = int64(i)
		}
	}
	if t.Array && defined.Array {
		return keys.Type{} // an array of a domain over an array
	}
	t.Array = t.Array || defined.Array

	h.mu.Lock()
	defer h.mu.Unlock()
	if h.kindByOID == nil || len(h.kindByOID) > maxKnownTypes {
		h.kindByOID = map[uint32]keys.TypeKind{}
		h.kindByName = map[string]keys.TypeKind{}
	}
	h.kindByOID[defined.OID] = t.Kind
	h.kindByOID[defined.ArrayOID] = t.Kind
	if earlier, taken := h.kindByName[defined.Name]; taken && earlier != t.Kind {
		h.kindByName[defined.Name] = keys.Unreadable
	} else {
		h.kindByName[defined.Name] = t.Kind
	}
	return t
}

// Kind returns the kind of the type with an OID.
func (s *Schema) Kind(oid uint32) keys.TypeKind {
	if t, builtin := builtinByOID[oid]; builtin {
		return t.Kind
	}
	s.knownTypes.mu.RLock()
	defer s.knownTypes.mu.RUnlock()
	return s.knownTypes.kindByOID[oid]
}

// KindNamed returns the kind of the type that SQL gives this name.
func (s *Schema) KindNamed(name string) keys.TypeKind {
	if t, builtin := builtinByName[name]; builtin {
		return t.Kind
	}
	s.knownTypes.mu.RLock()
	defer s.knownTypes.mu.RUnlock()
	return s.knownTypes.kindByName[name]
}
