// Package planner turns SQL and a catalog into lock plans, and a plan with its values into lock requests.
// It is the only package that uses the SQL parser.
//
// Planning (planner.go, and a file for each kind of clause) runs once for each shape, and looks tables up through a
// resolver. Binding (bind.go) runs for each execution, and allocates nothing.
package planner

import (
	"sync"
	"sync/atomic"

	"pglockorder/config"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
)

// A Schema is a database's catalog with one edition of the configured order.
type Schema struct {
	Catalog *catalog.Catalog

	id      uint64
	order   order
	history *KnownTypes
}

var schemaIDs atomic.Uint64

// NewSchema applies an edition of the order to a catalog.
func NewSchema(c *catalog.Catalog, entries []config.OrderEntry, edition uint32, history *KnownTypes) *Schema {
	return &Schema{Catalog: c, id: schemaIDs.Add(1), order: newOrder(entries, edition), history: history}
}

// maxHistory bounds the tables, and the types, that a History remembers. Past it they are forgotten.
const maxHistory = 100_000

// KnownTypes is what planning has learned of a database. It outlives the database's schemas, so that they agree.
type KnownTypes struct {
	mu sync.RWMutex
	// The kinds of the users' types that plans have met. A parameter's type matters only if a key has it too.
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
	if h.kindByOID == nil || len(h.kindByOID) > maxHistory {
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
	s.history.mu.RLock()
	defer s.history.mu.RUnlock()
	return s.history.kindByOID[oid]
}

// KindNamed returns the kind of the type that SQL gives this name.
func (s *Schema) KindNamed(name string) keys.TypeKind {
	if t, builtin := builtinByName[name]; builtin {
		return t.Kind
	}
	s.history.mu.RLock()
	defer s.history.mu.RUnlock()
	return s.history.kindByName[name]
}
