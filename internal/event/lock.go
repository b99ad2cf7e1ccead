package event

import (
	"fmt"
	"strconv"
	"strings"

	"pglockorder/policy/lock"
)

// A Fingerprint identifies the statements of one shape. Its text is 16 hex digits.
type Fingerprint uint64

func (f Fingerprint) String() string { return fmt.Sprintf("%016x", uint64(f)) }

// MarshalText gives the hex digits.
func (f Fingerprint) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// UnmarshalText reads the hex digits.
func (f *Fingerprint) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 16, 64)
	*f = Fingerprint(n)
	return err
}

// A LockKind says what kind of lock is meant, without any value.
type LockKind struct {
	Schema string       `json:"schema,omitempty"`
	Name   string       `json:"name"`
	Key    []SortColumn `json:"key,omitempty"`
	Mode   lock.Mode    `json:"mode"`
	Origin lock.Origin  `json:"origin"`
	// Bytewise names the columns of Key that SQL must sort with COLLATE "C".
	Bytewise []string       `json:"bytewise,omitempty"`
	Via      *lock.BodySite `json:"via,omitempty"`
	// TableKey is the key that the table's rows are to be locked by, which Key may differ from.
	TableKey []SortColumn       `json:"table_key,omitempty"`
	Keys     lock.TableKeys     `json:"keys,omitzero"`
	Through  lock.ForeignKeyTag `json:"through,omitempty"`
	// Inferred is set if the proxy did not see the lock in any statement, and knows of it only from the server. Its mode is
	// then unknown, and Whole says whether it is a lock on the whole table.
	Inferred, Whole bool `json:"-"`
}

// A SortColumn is a column of a key.
type SortColumn struct {
	Name       string `json:"name"`
	Descending bool   `json:"descending,omitempty"`
}

// ClaimOf converts a claim to a LockKind. If the claim has no key, the table's own key is used.
func ClaimOf(c *lock.Claim) LockKind {
	claim := LockKind{Schema: c.Table.Schema, Name: c.Table.Name, Mode: c.Mode, Origin: c.Origin, Via: c.Via, Keys: c.Table.Keys, Through: c.Through}
	claim.TableKey = columnsOf(c.Table.Key)
	claim.Key = claim.TableKey
	if c.Key != nil && c.Key != c.Table.Key {
		claim.Key = columnsOf(c.Key)
	}
	if c.Table.Key != nil {
		claim.Bytewise = c.Table.Key.Bytewise
	}
	return claim
}

func columnsOf(key *lock.Key) (columns []SortColumn) {
	if key != nil {
		for _, column := range key.Columns {
			columns = append(columns, SortColumn(column))
		}
	}
	return columns
}

// Table gives the table's name, with its schema unless that is public.
func (c LockKind) Table() string { return (&lock.Table{Schema: c.Schema, Name: c.Name}).String() }

// A ShownStatement is a statement prepared for display, with its literals shown or hidden as the `values` setting says.
type ShownStatement struct {
	Text        string      `json:"statement,omitempty"`
	Fingerprint Fingerprint `json:"fingerprint,omitempty"`
	Number      int         `json:"number,omitempty"` // in its transaction
	Age         float64     `json:"age,omitempty"`    // seconds since it was sent
	ShortForm   string      `json:"gist,omitempty"`   // set for a deadlock's statements
	Redacted    string      `json:"-"`                // Text without literals, whatever the `values` setting
}

// A ShownLock is a lock held or asked for, with its statement. Table is empty if only the statement is known.
type ShownLock struct {
	Table string            `json:"table,omitempty"`
	Key   map[string]string `json:"key,omitempty"`
	Mode  lock.Mode         `json:"mode,omitempty"`
	Via   *lock.BodySite    `json:"via,omitempty"`
	// Pending is used in the list of a transaction's locks. It marks a lock that was requested, and may not have been
	// granted yet.
	Pending bool `json:"pending,omitempty"`
	// OneOf is set if the lock is on one of several rows that its statement reaches, and it is not known which.
	OneOf bool `json:"one_of,omitempty"`
	// Cause names what is waited for, if that is neither a table nor one of its rows.
	Cause Cause `json:"cause,omitempty"`
	ShownStatement
	Claim LockKind `json:"-"`
}

// A Cause is something other than a table or a row that a statement can wait for.
type Cause string

// The causes.
const (
	Notify        Cause = "the lock of NOTIFY, which each commit that notifies takes"
	Exclusion     Cause = "an entry of an exclusion constraint"
	CatalogEntry  Cause = "an entry of a system catalog or its index"
	CatalogObject Cause = "a lock on a schema, a type or another object that is not a table"
)

// Subject names what is locked, as seats(id=10).
func (l ShownLock) Subject() string {
	switch {
	case l.Cause != "" && l.Table != "":
		return string(l.Cause) + " on " + l.Table
	case l.Cause != "":
		return string(l.Cause)
	case l.Table == "" && l.Via != nil:
		return "a lock" // a function or trigger took it, and its table is hidden from this reader
	case l.Table == "":
		return "an unseen lock"
	case l.Claim.Whole:
		return l.Table
	case l.Mode.OnTable():
		return fmt.Sprintf("%s (%s)", l.Table, l.Mode)
	case len(l.Key) == 0 && l.Claim.Origin == lock.Advisory:
		return "an advisory lock"
	case len(l.Key) == 0 && l.OneOf:
		return "one of the rows of " + l.Table
	case len(l.Key) == 0:
		return "rows of " + l.Table
	}
	parts := make([]string, len(l.Claim.Key))
	for i, column := range l.Claim.Key {
		parts[i] = column.Name + "=" + l.Key[column.Name]
	}
	return l.Table + "(" + strings.Join(parts, ", ") + ")"
}

// Clip cuts text to about limit bytes of valid UTF-8.
func Clip(text string, limit int) string {
	if len(text) > limit {
		return strings.ToValidUTF8(text[:limit], "") + " ..."
	}
	return strings.ToValidUTF8(text, "?")
}

// OneLine makes SQL fit a line of a comment or a terminal.
func OneLine(text string) string {
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool {
		return r <= ' ' || r >= 0x7f && r <= 0xa0 || r == '\u2028' || r == '\u2029' || r == '\ufeff' || r == '\ufffe' || r == '\uffff'
	}), " ")
}
