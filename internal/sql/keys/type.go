// Package keys turns PostgreSQL values, in text or binary form, into bytes that sort as the
// values do, and back into text for people. A value that it cannot read with certainty is unknown.
package keys

import (
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// A TypeKind is a family of types whose values compare with each other.
// It is also the first byte of an encoded value.
type TypeKind byte

// The kinds.
const (
	Unreadable TypeKind = iota
	Integer
	Numeric
	Text
	UUID
	Bytes
	Date
	Timestamp
	Instant // timestamptz
	Boolean
	Enum
	array
)

// A Type says how to read the values of a column. Domains have their base type's.
type Type struct {
	Kind   TypeKind
	Array  bool
	Padded bool             // char(n): trailing spaces do not count
	Labels map[string]int64 // an enum's labels and their positions
}

// Element is the type of an array's elements.
func (t Type) Element() Type {
	t.Array = false
	return t
}

func (k TypeKind) numeric() bool { return k == Integer || k == Numeric }

// Accepts reports whether a value of the kind from can be read as kind k without changing its meaning.
func (k TypeKind) Accepts(from TypeKind) bool {
	return k != Unreadable && (from == k || from == Text || from.numeric() && k.numeric())
}

var builtins = []struct {
	oid, arrayOID uint32
	kind          TypeKind
	names         []string
}{
	{pgtype.Int2OID, pgtype.Int2ArrayOID, Integer, []string{"int2", "smallint"}},
	{pgtype.Int4OID, pgtype.Int4ArrayOID, Integer, []string{"int4", "int", "integer"}},
	{pgtype.Int8OID, pgtype.Int8ArrayOID, Integer, []string{"int8", "bigint"}},
	{pgtype.NumericOID, pgtype.NumericArrayOID, Numeric, []string{"numeric", "decimal"}},
	{pgtype.TextOID, pgtype.TextArrayOID, Text, []string{"text"}},
	{pgtype.VarcharOID, pgtype.VarcharArrayOID, Text, []string{"varchar", "character varying"}},
	{pgtype.BPCharOID, pgtype.BPCharArrayOID, Text, []string{"bpchar"}},
	{pgtype.UUIDOID, pgtype.UUIDArrayOID, UUID, []string{"uuid"}},
	{pgtype.ByteaOID, pgtype.ByteaArrayOID, Bytes, []string{"bytea"}},
	{pgtype.DateOID, pgtype.DateArrayOID, Date, []string{"date"}},
	{pgtype.TimestampOID, pgtype.TimestampArrayOID, Timestamp, []string{"timestamp", "timestamp without time zone"}},
	{pgtype.TimestamptzOID, pgtype.TimestamptzArrayOID, Instant, []string{"timestamptz", "timestamp with time zone"}},
	{pgtype.BoolOID, pgtype.BoolArrayOID, Boolean, []string{"bool", "boolean"}},
}

// Builtins returns the readable built-in types by OID, and by the names that SQL gives them.
func Builtins() (byOID map[uint32]Type, byName map[string]Type) {
	byOID = map[uint32]Type{}
	byName = map[string]Type{}
	for _, b := range builtins {
		t := Type{Kind: b.kind, Padded: b.oid == pgtype.BPCharOID}
		for _, name := range b.names {
			byName[name] = t
		}
		byOID[b.oid] = t
		t.Array = true
		byOID[b.arrayOID] = t
	}
	return byOID, byName
}

// A Datum is one value as it crossed the wire.
type Datum struct {
	Data   []byte
	Binary bool
	Null   bool
	As     TypeKind // the kind that it was sent as
}

// TextSettings holds the session settings that change how values are read.
type TextSettings struct {
	Zone      *time.Location // nil if it is not known
	ASCIIOnly bool           // the client's encoding is not UTF-8
}
