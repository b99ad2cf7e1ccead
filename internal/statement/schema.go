// Package statement turns SQL and a catalog into lock plans, and a plan with its values into lock requests.
// It is the only package that uses the SQL parser.
//
// Planning (planner.go, and a file for each kind of clause) runs once for each shape, and looks tables up through a
// resolver. Binding (bind.go) runs for each execution, and allocates nothing.
package statement

import (
	"sync"
	"sync/atomic"

	"pglockorder/config"
	"pglockorder/internal/catalog"
	"pglockorder/internal/keyvalue"
)

// A Schema is a database's catalog with one edition of the configured order.
type Schema struct {
	Catalog *catalog.Catalog

	id      uint64
	order   order
	history *History
}

var schemaIDs atomic.Uint64

// NewSchema applies an edition of the order to a catalog.
func NewSchema(c *catalog.Catalog, entries []config.OrderEntry, edition uint32, history *History) *Schema {
	return &Schema{Catalog: c, id: schemaIDs.Add(1), order: newOrder(entries, edition), history: history}
}

// maxHistory bounds the tables, and the types, that a History remembers. Past it they are forgotten.
const maxHistory = 100_000

// History is what planning has learned of a database. It outlives the database's schemas, so that they agree.
type History struct {
	mu sync.RWMutex
	// The kinds of the users' types that plans have met. A parameter's type matters only if a key has it too.
	kindByOID  map[uint32]keyvalue.Kind
	kindByName map[string]keyvalue.Kind
}

var builtinByOID, builtinByName = keyvalue.Builtins()

// typeOf says how to read the values of a user's type.
func (h *History) typeOf(defined *catalog.Type) keyvalue.Type {
	t := builtinByOID[defined.Base]
	if defined.Base == 0 {
		t = keyvalue.Type{Kind: keyvalue.Enum, Labels: map[string]int64{}}
		for i, label := range defined.Labels {
			t.Labels[label] = int64(i)
		}
	}
	if t.Array && defined.Array {
		return keyvalue.Type{} // an array of a domain over an array
	}
	t.Array = t.Array || defined.Array

	h.mu.Lock()
	defer h.mu.Unlock()
	if h.kindByOID == nil || len(h.kindByOID) > maxHistory {
		h.kindByOID = map[uint32]keyvalue.Kind{}
		h.kindByName = map[string]keyvalue.Kind{}
	}
	h.kindByOID[defined.OID] = t.Kind
	h.kindByOID[defined.ArrayOID] = t.Kind
	if earlier, taken := h.kindByName[defined.Name]; taken && earlier != t.Kind {
		h.kindByName[defined.Name] = keyvalue.Unreadable
	} else {
		h.kindByName[defined.Name] = t.Kind
	}
	return t
}

// Kind returns the kind of the type with an OID.
func (s *Schema) Kind(oid uint32) keyvalue.Kind {
	if t, builtin := builtinByOID[oid]; builtin {
		return t.Kind
	}
	s.history.mu.RLock()
	defer s.history.mu.RUnlock()
	return s.history.kindByOID[oid]
}

// KindNamed returns the kind of the type that SQL gives this name.
func (s *Schema) KindNamed(name string) keyvalue.Kind {
	if t, builtin := builtinByName[name]; builtin {
		return t.Kind
	}
	s.history.mu.RLock()
	defer s.history.mu.RUnlock()
	return s.history.kindByName[name]
}
