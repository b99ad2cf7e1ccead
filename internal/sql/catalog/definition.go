package catalog

// EntryKind is a kind of thing that can be looked up.
type EntryKind uint8

// The kinds.
const (
	Named        EntryKind = iota // the relation or index with a schema and a name
	Defined                       // the relation with an OID
	ViewQuery                     // the SQL of the view with an OID
	Namesakes                     // some relations with a name, in any schema
	Schema                        // whether there is a schema with a name
	Usage                         // whether the role with a name may use a schema
	Function                      // whether a user has written a function with a name, in any schema
	Routines                      // the functions and procedures with a schema and a name
	BodyQuery                     // the SQL-standard (BEGIN ATOMIC) body of the function with an OID; Name is its revision
	TriggerQuery                  // the CREATE TRIGGER of the trigger with an OID; Name is its revision
	UserType                      // the enums and domains with a name, in any schema
	// plainlyDefined is a shorter query for a Defined entry, for a table with only columns and keys. The server plans it in a
	// third of the time. That matters because creating or dropping any schema makes the server plan every prepared query again.
	plainlyDefined
	kindCount
)

// An EntryKey names one thing to look up. Which of its fields count depends on its kind.
type EntryKey struct {
	Kind   EntryKind `json:"-"`
	Schema string    `json:"schema"`
	Name   string    `json:"name"`
	OID    uint32    `json:"oid"`
}

// A Definition is the answer to a key, in the field for its kind. The zero value says that there is no such thing.
// It is not changed once read.
type Definition struct {
	Named      *Summary
	SeemsPlain bool // with Named: the table can probably be read as plainlyDefined
	Relation   *Relation
	ViewQuery  string // or the body of a function, or the definition of a trigger
	Namesakes  []Summary
	Exists     bool // of a schema, a function or a privilege
	Routines   []Routine
	Types      []TypeDefinition
}

// A Summary says what a name stands for. For an index, it describes the table.
type Summary struct {
	OID, Root    uint32
	Schema, Name string
	Kind         RelationKind
	Index        bool
}

// IsTable reports whether the relation stores rows that can be locked.
func (s *Summary) IsTable() bool { return s.Kind == PlainTable || s.Kind == PartitionedTable }

// IsSystemSchema reports whether a schema is PostgreSQL's own, whose tables take no part in the lock model.
func IsSystemSchema(name string) bool {
	return name == "pg_catalog" || name == "information_schema" || name == "pg_toast"
}

// RelationKind is pg_class.relkind.
type RelationKind string

// The kinds of relation that the lock model tells apart.
const (
	PlainTable       RelationKind = "r"
	PartitionedTable RelationKind = "p"
	View             RelationKind = "v"
)

// A Relation is a table, view or sequence, in a schema that is neither the system's nor temporary.
type Relation struct {
	Summary
	RowSecurity bool
	Inherited   bool // it has children by plain inheritance, which its keys do not span
	// InheritsFrom lists the tables that it inherits from, or the one whose partition it is.
	InheritsFrom     []uint32
	DefaultPartition uint32   // 0 if it has none
	Exclusions       []string // the names of its exclusion constraints
	Rules            bool
	Columns          []Column
	Keys             []UniqueKey  // the primary key first
	ForeignKeys      []ForeignKey // its own
	Referrers        []ForeignKey // foreign keys that reference it or one of its partitions
	Triggers         []Trigger    // its own and its partitions', in the order in which they fire
	Policies         []RowPolicy
	Defaults         []Default
	Checks           []RoutineName // users' functions that its CHECK constraints call

	// Owners lists the tables that its foreign keys reference. SharedBy lists the tables in which several rows can refer to one
	// row of this table, directly or through a link table.
	Owners, SharedBy []uint32
}

// neighbours lists the relations whose entries DDL on r may also change: its partition root, the tables that it inherits from, and those at the other end of
// foreign keys from or to it.
func (r *Relation) neighbours() []uint32 {
	oids := append([]uint32{r.Root}, r.InheritsFrom...)
	for _, fk := range r.ForeignKeys {
		oids = append(oids, fk.Parent)
	}
	for _, fk := range r.Referrers {
		oids = append(oids, fk.Child)
	}
	return oids
}

// A Column is a column of a relation.
type Column struct {
	Name       string
	Type       uint32
	UserType   *TypeDefinition // nil for one of PostgreSQL's own
	StartsNull bool            // it has no default, so it is NULL if an INSERT leaves it out
	Generated  bool
	Linguistic bool // its collation is not bytewise
	Fuzzy      bool // its collation is nondeterministic: different bytes can compare equal
}

// A UniqueKey is a unique index on plain columns.
type UniqueKey struct {
	Name    string
	Primary bool
	Loose   bool // partial or deferrable, so a value may name several rows
	Columns []string
}

// A ReferentialAction is what a foreign key does to children when their parent changes.
type ReferentialAction string

// The actions that lock children.
const (
	Cascade    ReferentialAction = "c"
	SetNull    ReferentialAction = "n"
	SetDefault ReferentialAction = "d"
)

// A ForeignKey is a foreign key constraint that is being enforced.
type ForeignKey struct {
	Name                   string
	Child, Parent          uint32 // the parent is the root of its partition tree
	Columns, ParentColumns []string
	OnDelete, OnUpdate     ReferentialAction
	Deferrable, Deferred   bool
	// OnlyOnPartitions is set if the parent has no trigger of its own for it, as a partitioned one has not before PostgreSQL 15.
	// DDL then locks fewer tables.
	OnlyOnPartitions bool
}

// Events is a set of bits of pg_trigger.tgtype.
type Events uint16

// The events, and when a trigger fires on them.
const (
	ForEachRow Events = 1 << 0
	Before     Events = 1 << 1
	OnInsert   Events = 1 << 2
	OnDelete   Events = 1 << 3
	OnUpdate   Events = 1 << 4
	OnTruncate Events = 1 << 5
	InsteadOf  Events = 1 << 6
)

// A Trigger is an enabled trigger written by a user.
type Trigger struct {
	OID                  uint32
	Name                 string
	Events               Events
	Columns              []string // of UPDATE OF
	Function             RoutineName
	Arguments            []string
	Revision             string // set if it has a WHEN
	OnSomePartitions     bool   // it is a partition's own, and so does not fire for every row of the table
	Always               bool   // it fires under session_replication_role = replica too
	Deferrable, Deferred bool
	Transitions          []string // the names of its transition tables (REFERENCING OLD TABLE, NEW TABLE)
}

// A RowPolicy is a row security policy, described by the tables and functions that it depends on. Its expressions are not read,
// since decompiling them takes table locks and would wait behind DDL.
type RowPolicy struct {
	Name      string
	Command   string // as in pg_policy.polcmd
	Reads     []uint32
	Functions []RoutineName
}

// A Default is a call of a user's function that gives a column its default value.
type Default struct {
	Column   string
	Function RoutineName
}

// A RoutineName says where to find a routine.
type RoutineName struct {
	OID          uint32
	Schema, Name string
}

// A Routine is a function or a procedure in any language but C.
type Routine struct {
	RoutineName
	Language    string
	Source      string // empty if the body is SQL-standard (BEGIN ATOMIC or RETURN), or too long
	Revision    string // set if the body is SQL-standard; see BodyKey
	Parameters  []RoutineParameter
	Optional    int // how many of the last parameters have a default
	Variadic    bool
	Strict      bool
	ReturnsSet  bool
	SetsTimeout bool    // its SET clause has lock_timeout
	SearchPath  *string // of its SET clause
}

// A RoutineParameter is an input parameter of a routine.
type RoutineParameter struct {
	Name string
	Type uint32
}

// A TypeDefinition is a domain, an enum or an array of those, reduced to what its values are made of.
type TypeDefinition struct {
	OID, ArrayOID uint32
	Name          string
	Base          uint32   // the built-in type; 0 for an enum
	Labels        []string // of an enum
	Array         bool
}

// Key returns the key of the entry that lists the routine, with the others of its name in its schema.
func (n RoutineName) Key() EntryKey { return EntryKey{Kind: Routines, Schema: n.Schema, Name: n.Name} }

// BodyKey returns the key of the entry with the routine's body. The routine must have a Revision.
func (r *Routine) BodyKey() EntryKey { return EntryKey{Kind: BodyQuery, OID: r.OID, Name: r.Revision} }

// WhenKey returns the key of the entry with the trigger's CREATE TRIGGER, which has its WHEN. The trigger must have a Revision.
func (t *Trigger) WhenKey() EntryKey {
	return EntryKey{Kind: TriggerQuery, OID: t.OID, Name: t.Revision}
}

// IsConditional reports whether the trigger fires for only some rows.
func (t *Trigger) IsConditional() bool { return t.Revision != "" || t.OnSomePartitions }
