// Package catalog reads what the lock model needs from PostgreSQL, over the proxy's own connections:
// the tables of each database, and who is waiting for whom.
package catalog

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

//go:embed snapshot.sql
var snapshotSQL string

// A Snapshot is one database's catalog at one time. It is not changed once loaded.
type Snapshot struct {
	Relations []*Relation
	Indexes   []Index
	Types     []Type
	Functions []string // volatile functions written by users, which may take locks
	Defaults  []Default

	// Views holds the SQL of each view that could be read.
	Views map[uint32]string `json:"-"`

	digest      [sha256.Size]byte
	viewsMissed bool
}

// RelationKind is pg_class.relkind.
type RelationKind string

// The kinds of relation that the lock model tells apart.
const (
	PlainTable       RelationKind = "r"
	PartitionedTable RelationKind = "p"
	View             RelationKind = "v"
)

// A Relation is a table, view or sequence.
type Relation struct {
	OID, Root    uint32
	Schema, Name string
	Kind         RelationKind
	System       bool
	RowSecurity  bool
	Inherited    bool // it has children by plain inheritance, which its keys do not span
	Rules        bool
	Columns      []Column
	Keys         []UniqueKey // the primary key first
	ForeignKeys  []ForeignKey
	Triggers     []Trigger
}

// IsTable reports whether r stores rows that can be locked.
func (r *Relation) IsTable() bool {
	return !r.System && (r.Kind == PlainTable || r.Kind == PartitionedTable)
}

// A Column is a column of a relation.
type Column struct {
	Name       string
	Type       uint32
	Linguistic bool // its collation is not bytewise
	Fuzzy      bool // its collation can call different bytes equal
}

// A UniqueKey is a unique index on plain columns.
type UniqueKey struct {
	Name    string
	Primary bool
	Loose   bool // partial or deferrable, so a value may name several rows
	Columns []string
}

// An Action is what a foreign key does to children when their parent changes.
type Action string

// The actions that lock children.
const (
	Cascade    Action = "c"
	SetNull    Action = "n"
	SetDefault Action = "d"
)

// A ForeignKey belongs to its child table.
type ForeignKey struct {
	Name                   string
	Parent                 uint32
	Columns, ParentColumns []string
	OnDelete, OnUpdate     Action
	Deferrable, Deferred   bool
	Disabled               bool
}

// Events is a set of bits of pg_trigger.tgtype.
type Events uint16

// The events.
const (
	OnInsert   Events = 1 << 2
	OnDelete   Events = 1 << 3
	OnUpdate   Events = 1 << 4
	OnTruncate Events = 1 << 5
	InsteadOf  Events = 1 << 6
)

// A Trigger is an enabled trigger written by a user.
type Trigger struct {
	Name   string
	Events Events
}

// An Index names the table that it belongs to.
type Index struct {
	Name  string
	Table uint32
}

// A Type is a domain or an enum.
type Type struct {
	OID, Array, Base uint32
	Name             string
	Labels           []string
}

// A Default is a name=value that sessions start with. Later ones win.
type Default struct {
	Role    string // empty for every role
	Setting string
}

// DefaultsFor lists the settings that a role's sessions start with, as name and value.
func (s *Snapshot) DefaultsFor(role string, set func(name, value string)) {
	for _, d := range s.Defaults {
		if d.Role == "" || d.Role == role {
			name, value, _ := strings.Cut(d.Setting, "=")
			set(strings.ToLower(name), value)
		}
	}
}

// Load reads the catalog. It returns previous itself if nothing has changed.
func Load(ctx context.Context, conn *pgconn.PgConn, previous *Snapshot) (*Snapshot, error) {
	raw, err := queryValue(ctx, conn, snapshotSQL)
	if err != nil {
		return nil, fmt.Errorf("reading the catalog: %w", err)
	}
	s := &Snapshot{digest: sha256.Sum256(raw)}
	unchanged := previous != nil && previous.digest == s.digest
	if unchanged && !previous.viewsMissed {
		return previous, nil
	}
	if err := json.Unmarshal(raw, s); err != nil {
		return nil, fmt.Errorf("reading the catalog: %w", err)
	}
	// Spelling out a view locks its tables. Behind DDL that times out, and the next refresh tries again.
	s.Views, err = Query[map[uint32]string](ctx, conn, `SELECT json_object_agg(oid, pg_get_viewdef(oid)) FROM pg_class
		WHERE relkind = 'v' AND relpersistence <> 't' AND oid >= 16384`)
	s.viewsMissed = err != nil
	if s.viewsMissed && unchanged {
		return previous, nil
	}
	return s, nil
}
