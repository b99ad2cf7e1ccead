package lock

import (
	"bytes"
	"slices"
	"strings"
)

// AdvisoryName stands for all advisory locks wherever a table's name is expected.
const AdvisoryName = "pg_advisory"

// A Table is a relation with its place in the configured order. Advisory locks form the table with ID 0.
type Table struct {
	ID           uint32 // the relation's OID
	Root         uint32 // the root of its partition tree, else ID
	Schema, Name string
	Key          *Key // the key that names its rows by preference; nil if it has none
	Keys         TableKeys

	Rank      int      // position in the order, from 1; 0 if it is not listed
	Edition   uint32   // counts config loads; ranks compare only within one edition
	AnyOrder  bool     // the config says `key: none`: its rows may be locked in any order
	GuardedBy []uint32 // guarded_by: an exclusive row lock in one of these exempts this table from row order
	Owners    []uint32 // the tables that its foreign keys reference
	SharedBy  []uint32 // tables in which several rows can refer to one row of this, directly or by a link table
	Excludes  bool     // it has an exclusion constraint
}

// TableKeys lists the columns of a table's constraints, which the SQL of a fix is written from.
type TableKeys struct {
	Primary []string                   `json:"primary,omitempty"`
	Unique  []string                   `json:"unique,omitempty"` // the columns of all its unique keys
	Foreign map[ForeignKeyTag][]string `json:"foreign,omitempty"`
}

// IsAdvisory reports whether t stands for advisory locks.
func (t *Table) IsAdvisory() bool { return t.ID == 0 }

// Before reports whether both tables are listed in the configured order, with t first.
func (t *Table) Before(other *Table) bool {
	return t.Rank > 0 && t.Rank < other.Rank && t.Edition == other.Edition
}

// HasLinguisticKey reports whether t's key is text whose collation may not sort by bytes. The proxy compares bytes, so it
// checks the order of t's rows but never rejects a statement for it.
func (t *Table) HasLinguisticKey() bool {
	return t.Key != nil && t.Key.Order == Linguistic && !t.AnyOrder
}

// String gives the name, with its schema unless that is public.
func (t *Table) String() string {
	if t.Schema == "" || t.Schema == "public" {
		return t.Name
	}
	return t.Schema + "." + t.Name
}

// A Key is a list of columns that names rows. Rows named by different keys do not compare.
type Key struct {
	ID      uint32 // never 0; equal for equal columns
	Columns []KeyColumn
	Unique  bool
	Order   KeyOrder
	// Bytewise names the columns that the proxy compares byte by byte, although their collation sorts differently.
	Bytewise []string
}

// A KeyColumn is one column of a key.
type KeyColumn struct {
	Name       string
	Descending bool
}

// KeyOrder says how far the order of a key's values can be trusted.
type KeyOrder uint8

// The kinds of KeyOrder.
const (
	Total      KeyOrder = iota
	Linguistic          // compared by bytes here, but the server's collation may disagree
	Computed            // the server computes the real key, so values can be tested only for equality
)

// String gives the key as the config file spells it.
func (k *Key) String() string {
	names := make([]string, len(k.Columns))
	for i, c := range k.Columns {
		names[i] = c.Name
		if c.Descending {
			names[i] += " desc"
		}
	}
	return strings.Join(names, ", ")
}

func (k *Key) id() uint32 {
	if k == nil {
		return 0
	}
	return k.ID
}

// A RowKey is one row's key, encoded so that bytewise order is lock order.
type RowKey []byte

// An Equality is one `column = value` or `column IN (values)` condition, in hashed form.
type Equality struct {
	Column uint16
	Many   bool
	Hash   uint64
}

// A Filter is the equalities of a WHERE clause.
type Filter []Equality

// within reports whether every row that matches f also matches wider.
func (f Filter) within(wider Filter) bool {
	return !slices.ContainsFunc(wider, func(e Equality) bool { return !slices.Contains(f, e) })
}

// excludes reports whether no row can match both filters.
func (f Filter) excludes(other Filter) bool {
	for _, a := range f {
		for _, b := range other {
			if a.Column == b.Column && !a.Many && !b.Many && a.Hash != b.Hash {
				return true
			}
		}
	}
	return false
}

// Before reports whether v comes before other in lock order.
func (v RowKey) Before(other RowKey) bool { return bytes.Compare(v, other) < 0 }
