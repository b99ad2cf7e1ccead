package lock

import (
	"fmt"
	"slices"
)

// Origin says what makes a statement take a lock.
type Origin uint8

// The origins. OriginTraits says what follows from each.
const (
	Select     Origin = iota // SELECT ... FOR
	Update                   // UPDATE, or MERGE that only matches
	Delete                   // DELETE
	Upsert                   // a row that is either locked or created
	Advisory                 // pg_advisory_*
	LockTable                // LOCK TABLE
	Insert                   // a new row, or a new value of a unique key
	ForeignKey               // KEY SHARE on a parent row
	Recheck                  // the same, taken again when a transaction writes a child row twice
	Cascade                  // rows that a foreign key's action reaches
	Read                     // the table lock of a plain read
	DDL                      // the table lock of DDL or TRUNCATE
)

var originNames = [...]string{
	"select", "update", "delete", "upsert", "advisory", "lock table",
	"insert", "foreign key", "recheck", "cascade", "read", "ddl",
}

// MarshalText gives the origin's name.
func (o Origin) MarshalText() ([]byte, error) { return []byte(originNames[o]), nil }

// UnmarshalText reads a name that MarshalText wrote.
func (o *Origin) UnmarshalText(text []byte) error {
	i := slices.Index(originNames[:], string(text))
	if i < 0 {
		return fmt.Errorf("unknown lock origin %q", text)
	}
	*o = Origin(i)
	return nil
}

// OriginTraits is what follows from a lock's origin.
type OriginTraits struct {
	// Target is set for the rows that a statement itself finds and locks.
	Target bool
	// Keyed is set if the statement is expected to give the keys of its rows. Unknown keys then count as a gap in the
	// analysis.
	Keyed bool
	// Ordered is set if the order rules check such locks, and compare later requests with them.
	Ordered bool
	// AtParse is set if the server takes the table's lock as soon as it parses or binds the statement.
	AtParse bool
	// ByForeignKey is set for the locks that a foreign key's triggers take.
	ByForeignKey bool
	// Judged is set if some rule looks at such a request.
	Judged bool
	// Upgradable is set if taking a conflicting table lock after such a lock counts as a lock upgrade.
	Upgradable bool
}

var originTraits = [...]OriginTraits{
	Select:     {Target: true, Keyed: true, Ordered: true, AtParse: true, Judged: true, Upgradable: true},
	Update:     {Target: true, Keyed: true, Ordered: true, AtParse: true, Judged: true, Upgradable: true},
	Delete:     {Target: true, Keyed: true, Ordered: true, AtParse: true, Judged: true, Upgradable: true},
	Upsert:     {Target: true, Keyed: true, Ordered: true, AtParse: true, Judged: true, Upgradable: true},
	Advisory:   {Keyed: true, Ordered: true, Judged: true, Upgradable: true},
	LockTable:  {Ordered: true, Judged: true, Upgradable: true},
	Insert:     {AtParse: true, Judged: true, Upgradable: true},
	ForeignKey: {ByForeignKey: true, Judged: true},
	Recheck:    {ByForeignKey: true},
	Cascade:    {ByForeignKey: true, Judged: true},
	Read:       {AtParse: true},
	DDL:        {},
}

// Traits returns what follows from an origin.
func (o Origin) Traits() *OriginTraits { return &originTraits[o] }
