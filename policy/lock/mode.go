// Package lock is the vocabulary of the lock model: modes and their conflicts, the tables and keys
// that name rows, and the ledger of what one transaction holds.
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
