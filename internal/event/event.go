// Package event defines what the proxy reports: violations, deadlocks, lock waits and lock timeouts. Error messages, the log
// and the audit all use these types.
package event

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"pglockorder/policy"
)

// A Client is a connection as PostgreSQL knows it.
type Client struct {
	PID         uint32 `json:"pid"`
	Database    string `json:"database"`
	Role        string `json:"role"`
	Application string `json:"application"`
	// ChangedRole is set once the session may have acted as a role other than its login role, as with SET ROLE.
	ChangedRole bool `json:"changed_role,omitempty"`
}

// MaySee reports whether an error sent to c may show another session's statements, state and age. The two must have the same
// login role and database, and neither may have changed role: one login role can serve many people, each under a role of
// their own, as with PostgREST.
func (c Client) MaySee(other Client) bool {
	return c.Role == other.Role && c.Database == other.Database && !c.ChangedRole && !other.ChangedRole
}

// Title names the process, with its application if it has one.
func (c Client) Title() string {
	if c.Application == "" {
		return fmt.Sprintf("Process %d", c.PID)
	}
	return fmt.Sprintf("Process %d (%s)", c.PID, c.Application)
}

// A Violation is a statement that broke a rule.
type Violation struct {
	Client
	Rule       policy.Rule
	Action     policy.Action
	Rejectable bool
	Requested  ShownLock
	Held       *ShownLock // nil if the statement breaks the rule by itself, and there is no particular row to show
	Remedy
	// Steps is what a baseline must list to accept the violation. It is set only if enforce, without a baseline, would
	// reject the statement. So if Steps is set and Rejectable is not, the baseline has accepted it.
	Steps []Step
}

// Summary says what is wrong, without any value.
func (v *Violation) Summary() string {
	table := v.Requested.Table
	switch {
	case v.Rule == policy.LockUpgrade:
		return fmt.Sprintf("a lock in %s is upgraded from %s to %s", table, v.Held.Mode, v.Requested.Mode)
	case v.Rule == policy.UnorderedBulk:
		return fmt.Sprintf("several rows of %s are locked in an order that the planner chooses", table)
	case v.Rule == policy.AdvisoryOrder:
		return "advisory locks are taken in falling key order"
	case v.Held != nil && v.Held.Table != table:
		return fmt.Sprintf("%s is locked after %s", table, v.Held.Table)
	case v.Rule == policy.ForeignKeyOrder:
		return fmt.Sprintf("a foreign key's lock and a stronger one take rows of %s out of key order", table)
	}
	return fmt.Sprintf("rows of %s are locked out of key order", table)
}

// Detector says who found a deadlock.
type Detector string

// The detectors.
const (
	Postgres  Detector = "postgres"
	Proxy     Detector = "proxy"
	ServerLog Detector = "log" // PostgreSQL found it, and only its log says so
)

// A Deadlock is a cycle, its victim first. Each party wants what the next one holds.
type Deadlock struct {
	ID     ID        `json:"id"`
	At     time.Time `json:"at"`
	Source Detector  `json:"source"`
	Victim uint32    `json:"victim"`
	Cycle  []Party   `json:"cycle"`
	Remedy
	// Sent lists the statements that its parties had sent, as far as the fix was worked out from them.
	Sent []string `json:"-"`
}

// Quotes reports whether a change quotes only statements that the deadlock's own parties have sent.
func (d *Deadlock) Quotes(c Change) bool {
	return slices.Contains(d.Sent, c.Statement) && (c.Recipe.Copies == 0 || slices.ContainsFunc(d.Sent, func(sql string) bool { return strings.Contains(c.SQL, sql) && sql != c.Statement }))
}

// A Party is one transaction of a deadlock.
type Party struct {
	Client
	Holds ShownLock `json:"holds"`
	Wants ShownLock `json:"wants"`
	// Certain is false if Holds or Wants is a guess. Suspects are then the other statements that may have taken the lock.
	Certain    bool        `json:"certain"`
	Suspects   []ShownLock `json:"suspects,omitempty"`
	WantsGuess bool        `json:"wants_guess,omitempty"`
	Bypassed   bool        `json:"bypassed,omitempty"` // this session did not connect through the proxy
	Change     bool        `json:"change,omitempty"`   // this is the transaction that the fix changes
	OutOfOrder bool        `json:"out_of_order,omitempty"`
}

// An ID identifies an event. The client's error quotes it, so that the full details can be found in the log and on the admin
// page.
type ID string

// NewID returns a random 48-bit ID, so that replicas of the proxy need not coordinate to keep IDs distinct.
func NewID() ID { return ID(fmt.Sprintf("%012x", rand.Uint64()>>16)) }

// A LockTimeout is a statement that gave up waiting for a lock.
type LockTimeout struct {
	ID ID
	At time.Time
	Client
	Statement ShownStatement
	Attempt   int // which attempt this was, if the proxy retries DDL
	Blockers  []Blocker
}

// NewLockTimeout describes a lock timeout that has just happened.
func NewLockTimeout(waiter Client, statement ShownStatement, blockers []Blocker) *LockTimeout {
	return &LockTimeout{ID: NewID(), At: time.Now(), Client: waiter, Statement: statement, Attempt: 1, Blockers: blockers}
}

// An OpenTransaction is a session that holds locks, waits for one, or both.
type OpenTransaction struct {
	Client
	State          string         `json:"state,omitempty"`
	TransactionAge float64        `json:"transaction_age"` // in seconds
	Proxied        bool           `json:"proxied"`
	LockCount      int            `json:"lock_count"`
	Locks          []ShownLock    `json:"locks"` // the latest few
	Running        ShownStatement `json:"running"`
	BlockedBy      []Blocker      `json:"blocked_by"`
}

var start = time.Now()

// Now returns the monotonic time since the process started. Ledgers record their times on this clock.
func Now() time.Duration { return time.Since(start) }

// Ago spells an age for people.
func Ago(seconds float64) string {
	age := time.Duration(seconds * float64(time.Second))
	if age < time.Second {
		return age.Round(time.Millisecond).String()
	}
	return age.Round(100 * time.Millisecond).String()
}

// Analysis says how much of a statement's locking is known.
type Analysis uint8

// The levels of Analysis.
const (
	Full Analysis = iota
	Partial
	None
)

func (a Analysis) String() string { return [...]string{"full", "partial", "none"}[a] }

// NoCatalog is the reason given for a statement that ran before its tables' definitions could be read.
const NoCatalog = "catalog not loaded"

// UnreadBody is the prefix of the reason given for a statement that runs a function, trigger or DO block whose code could
// not be analysed. The name of that code and the cause follow.
const UnreadBody = "unread body of "
