// Package lock models PostgreSQL's locks: modes and their conflicts, the tables and keys that identify rows, and the Ledger
// of what one transaction holds.
//
// A Claim is the kind of lock that a statement takes in one table, and a Request is a claim with one execution's rows. A row
// is named if its key is known, as in WHERE id = 7. A search locks rows whose keys are not known, as in WHERE hall = 3. A
// row is learned if its key came from the statement's result, as with RETURNING id. A body is the code of a function, a
// trigger or a DO block.
package lock

import (
	"fmt"
	"slices"
)

// A Mode is a row, table or advisory lock mode. Within each family, later modes are stronger.
type Mode uint8

// The modes, under PostgreSQL's names.
const (
	NoMode Mode = iota
	ForKeyShare
	ForShare
	ForNoKeyUpdate
	ForUpdate
	AccessShare
	RowShare
	RowExclusive
	ShareUpdateExclusive
	Share
	ShareRowExclusive
	Exclusive
	AccessExclusive
	AdvisoryShared
	AdvisoryExclusive
)

var modeNames = [...]string{
	"", "FOR KEY SHARE", "FOR SHARE", "FOR NO KEY UPDATE", "FOR UPDATE",
	"ACCESS SHARE", "ROW SHARE", "ROW EXCLUSIVE", "SHARE UPDATE EXCLUSIVE",
	"SHARE", "SHARE ROW EXCLUSIVE", "EXCLUSIVE", "ACCESS EXCLUSIVE",
	"ADVISORY SHARED", "ADVISORY EXCLUSIVE",
}

func span(from, to Mode) uint16 { return 1<<(to+1) - 1<<from }

// conflicts holds one bit per conflicting mode.
var conflicts = [len(modeNames)]uint16{
	ForKeyShare:          1 << ForUpdate,
	ForShare:             span(ForNoKeyUpdate, ForUpdate),
	ForNoKeyUpdate:       span(ForShare, ForUpdate),
	ForUpdate:            span(ForKeyShare, ForUpdate),
	AccessShare:          1 << AccessExclusive,
	RowShare:             span(Exclusive, AccessExclusive),
	RowExclusive:         span(Share, AccessExclusive),
	ShareUpdateExclusive: span(ShareUpdateExclusive, AccessExclusive),
	Share:                span(RowExclusive, AccessExclusive) &^ (1 << Share),
	ShareRowExclusive:    span(RowExclusive, AccessExclusive),
	Exclusive:            span(RowShare, AccessExclusive),
	AccessExclusive:      span(AccessShare, AccessExclusive),
	AdvisoryShared:       1 << AdvisoryExclusive,
	AdvisoryExclusive:    span(AdvisoryShared, AdvisoryExclusive),
}

// Conflicts reports whether two transactions cannot hold m and other on one thing at once.
func (m Mode) Conflicts(other Mode) bool { return conflicts[m]&(1<<other) != 0 }

// Covers reports whether the holder of m gets other without waiting.
func (m Mode) Covers(other Mode) bool { return conflicts[other]&^conflicts[m] == 0 }

// IsExclusive reports whether m admits one holder at a time.
func (m Mode) IsExclusive() bool { return m.Conflicts(m) }

// OnTable reports whether m locks a whole table.
func (m Mode) OnTable() bool { return m >= AccessShare && m <= AccessExclusive }

// BlocksTraffic reports whether m is a table lock that makes reads or writes wait.
func (m Mode) BlocksTraffic() bool { return m.Conflicts(RowExclusive) }

func (m Mode) String() string { return modeNames[m] }

// MarshalText gives the mode's name.
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads a name that MarshalText wrote.
func (m *Mode) UnmarshalText(text []byte) error {
	i := slices.Index(modeNames[:], string(text))
	if i < 0 {
		return fmt.Errorf("unknown lock mode %q", text)
	}
	*m = Mode(i)
	return nil
}
