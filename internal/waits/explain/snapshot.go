package explain

import (
	"hash/fnv"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/redact"
	"pglockorder/policy/lock"
)

// A Snapshot is a copy of one connection's ledgers at one moment: its recent statements and the locks that they took.
// Replicas of the proxy exchange it as JSON.
type Snapshot struct {
	event.Client
	Statements []SnapshotStatement `json:"statements"`
	Locks      []SnapshotLock      `json:"locks"`
	// LacksDefinitions is set if some statement could not be analysed, even when tried again, because the catalog was not read.
	LacksDefinitions bool `json:"lacks_definitions,omitempty"`

	view         redact.View
	copied       Span
	transactions int   // how many have been added
	hasRunning   bool  // the last of those has not ended
	cycle        *Span // when the deadlock being explained existed; nil if that is not known
}

// session is the value of SnapshotStatement.Transaction for session-level advisory locks, which outlive transactions.
const session = 0

// unknownAge is the value of SnapshotStatement.Sent for a Parse that has not been answered.
const unknownAge = time.Nanosecond

// A SnapshotStatement is a statement of a snapshot. Times are ages at the moment of the copy; 0 means not yet.
type SnapshotStatement struct {
	event.ShownStatement
	Transaction int           `json:"transaction"`
	Sent        time.Duration `json:"sent"`
	Done        time.Duration `json:"done"`
	Ended       time.Duration `json:"ended"` // of its transaction
	Hidden      bool          `json:"hidden"`
	Commits     bool          `json:"commits"`
	Implicit    bool          `json:"implicit,omitempty"` // its transaction had no BEGIN

	// source is the original statement. It is redacted only when it is shown, since few of a long transaction's statements
	// ever are.
	source *lock.LedgerStatement
}

// A SnapshotLock is a lock of a snapshot.
type SnapshotLock struct {
	*SnapshotClaim `json:"claim"`
	Row            lock.RowKey `json:"row,omitempty"`
	Digest         uint64      `json:"digest,omitempty"` // hash of Row, for when the config forbids sending Row to a replica
	Statement      int         `json:"statement"`
	Deferred       bool        `json:"deferred,omitempty"`
	Doubtful       bool        `json:"doubtful,omitempty"` // its statement may not have taken it
	// Confirmed is set if the server's reply has shown that it is held.
	Confirmed bool `json:"confirmed,omitempty"`

	// These say how it is to be shown: as a Cause, or as the table lock that comes with it.
	cause   event.Cause
	onTable bool
}

// withoutRow returns the lock as it is shown when its row is not known.
func (l SnapshotLock) withoutRow() SnapshotLock {
	l.Row = nil
	l.Digest = 0
	return l
}

// A SnapshotClaim is what the locks of one request have in common.
type SnapshotClaim struct {
	event.LockKind
	Place
	Part       uint16    `json:"part"`
	TableMode  lock.Mode `json:"table_mode"`
	Single     bool      `json:"single,omitempty"`
	MayRekey   bool      `json:"may_rekey,omitempty"`
	NeverWaits bool      `json:"never_waits,omitempty"` // for its rows
	Bulk       bool      `json:"bulk,omitempty"`        // several rows, in an order that the planner chooses
	InOrder    bool      `json:"in_order,omitempty"`    // its rows are locked in the order in which the snapshot lists them
	Excludes   bool      `json:"excludes,omitempty"`    // its table has an exclusion constraint
}

// A Place identifies a table and one of its keys, and gives the table's position in the configured order. The fields are
// those of lock.Table and lock.Key.
type Place struct {
	ID     uint32   `json:"oid"`
	Root   uint32   `json:"root"`
	KeyID  uint32   `json:"key_id"`
	Owners []uint32 `json:"owners,omitempty"`
	Rank   int      `json:"rank"`
}

// A position is a row's place in the order of all rows.
type position struct {
	Place
	row lock.RowKey
}

func placeOf(c *lock.Claim, row lock.RowKey) position {
	p := position{Place{ID: c.Table.ID, Root: c.Table.Root, Owners: c.Table.Owners, Rank: c.Table.Rank}, row}
	if c.Key != nil {
		p.KeyID = c.Key.ID
	}
	return p
}

// tables lists the tables in which the snapshot has locks. The snapshot may be nil.
func (d *Snapshot) tables() (tables []catalog.Summary) {
	if d == nil {
		return nil
	}
	seen := map[uint32]bool{0: true}
	for _, l := range d.Locks {
		if !seen[l.ID] {
			seen[l.ID] = true
			tables = append(tables, catalog.Summary{OID: l.ID, Root: l.Root, Schema: l.Schema, Name: l.Name})
		}
	}
	return tables
}

// hidesBefore reports whether an earlier statement of the same transaction may have taken locks unseen.
func (d *Snapshot) hidesBefore(statement int) bool {
	transaction := d.Statements[statement].Transaction
	return slices.ContainsFunc(d.Statements[:statement], func(s SnapshotStatement) bool { return s.Hidden && s.Transaction == transaction })
}

// hides reports whether any statement of a transaction may have taken locks unseen.
func (d *Snapshot) hides(transaction int) bool {
	return slices.ContainsFunc(d.Statements, func(s SnapshotStatement) bool {
		return s.Hidden && (transaction == anyTransaction || s.Transaction == transaction) && !d.beganAfterCycle(s)
	})
}

// mayHaveTakenEarlier reports whether an earlier statement of the same transaction may already have locked held's row: it
// locked rows of that table, at least as strongly, and their keys are not known.
func (d *Snapshot) mayHaveTakenEarlier(held SnapshotLock) bool {
	return slices.ContainsFunc(d.Locks, func(l SnapshotLock) bool {
		sameTransaction := d.Statements[l.Statement].Transaction == d.Statements[held.Statement].Transaction
		unseen := l.Row == nil && !l.Mode.OnTable() && !l.Doubtful && l.Origin != lock.Insert && l.Mode.Covers(held.Mode)
		return l.Statement < held.Statement && sameTransaction && l.Root == held.Root && unseen
	})
}

// NewSnapshot returns an empty snapshot. The caller adds the party's ledgers, the oldest first, and then calls AddLateLocks.
func NewSnapshot(client event.Client, view redact.View) *Snapshot {
	now := event.Now()
	return &Snapshot{Client: client, view: view, copied: Span{From: now, To: now}}
}

// AddSessionLocks copies the ledger of the advisory locks that outlive transactions.
func (d *Snapshot) AddSessionLocks(l *lock.Ledger) { d.add(l, session, 0) }

// AddTransaction copies the ledger of a transaction. Ended is 0 if that is still running.
func (d *Snapshot) AddTransaction(l *lock.Ledger, ended time.Duration) {
	d.transactions++
	d.add(l, d.transactions, ended)
	d.hasRunning = ended == 0
}

// AddParsing adds a statement that the server is parsing or binding, unless another is in flight.
// The server takes the statement's table locks at Parse or Bind, so it can wait before any ledger has recorded it.
func (d *Snapshot) AddParsing(number int, sql []byte) {
	if d.sent() != 0 {
		return
	}
	if !d.hasRunning {
		d.transactions++
	}
	parsed := &lock.LedgerStatement{Number: number, At: d.copied.To, Text: lexer.Redact(nil, sql, d.view.Dialect)}
	d.Statements = append(d.Statements, SnapshotStatement{Transaction: d.transactions, Sent: unknownAge, Hidden: true, source: parsed})
}

func (d *Snapshot) add(l *lock.Ledger, transaction int, ended time.Duration) {
	now := d.copied.To
	age := func(at time.Duration) time.Duration {
		if at == 0 {
			return 0
		}
		return max(1, now-at)
	}
	first := len(d.Statements)
	for i := range l.Statements() {
		s := *l.Statement(i)
		s.Text = slices.Clone(s.Text)
		d.Statements = append(d.Statements, SnapshotStatement{
			Transaction: transaction, Sent: age(s.At), Done: age(s.Done), Ended: age(ended), Hidden: s.Hidden, Commits: s.Commits, Implicit: s.Implicit, source: &s,
		})
	}
	d.addLocks(l, first)
}

// addLocks copies the locks of a ledger whose statements begin at first.
func (d *Snapshot) addLocks(l *lock.Ledger, first int) {
	claims := map[*lock.Claim]*SnapshotClaim{}
	written := writtenRows{}
	firstWrite := noStatement // the latest statement that updated only rows which the transaction had not written yet
	for i := range l.Len() {
		held := l.At(i)
		if held.State == lock.Released || held.State == lock.Missed && held.NoWait {
			continue
		}
		if held.Origin == lock.Recheck && held.Statement == firstWrite {
			continue // the server checks an unchanged foreign key only when a row is written again
		}
		if claims[held.Claim] == nil {
			claims[held.Claim] = claimOf(held.Claim)
		}
		copied := SnapshotLock{
			SnapshotClaim: claims[held.Claim],
			Row:           slices.Clone(held.Value),
			Statement:     first + held.Statement,
			Deferred:      held.State == lock.Waiting,
			Doubtful:      held.State == lock.Missed || held.State == lock.Absent || held.State == lock.Resolved || held.Origin == lock.Recheck,
			Confirmed:     held.State == lock.Held,
		}
		if held.Value != nil {
			h := fnv.New64a()
			h.Write(held.Value)
			copied.Digest = h.Sum64() | 1
		}
		if written.add(copied) && held.Origin == lock.Update && held.Single {
			firstWrite = held.Statement
		}
		d.Locks = append(d.Locks, copied)
	}
}

func claimOf(c *lock.Claim) *SnapshotClaim {
	return &SnapshotClaim{
		LockKind:   event.ClaimOf(c),
		Place:      placeOf(c, nil).Place,
		Part:       c.Part,
		TableMode:  c.TableMode(),
		Single:     c.Single,
		MayRekey:   c.MayRekey,
		NeverWaits: c.Waits() == lock.NeverWaits,
		Bulk:       c.Origin.Traits().Target && c.Sequence == lock.Unordered && !c.Single && !c.Table.AnyOrder,
		InOrder:    c.Sequence == lock.Listed || c.Sequence == lock.Sorted || c.Sequence == lock.Reversed,
		Excludes:   c.Table.Excludes,
	}
}

// writtenRows holds, by table, the rows that a transaction has written.
type writtenRows map[uint32]*tableRows

type tableRows struct {
	keyID   uint32
	digests map[uint64]bool // nil once some row is unknown, or is named by another key
}

// add notes a lock if it writes, and reports whether its row had surely not been written before.
func (w writtenRows) add(l SnapshotLock) (isFirst bool) {
	if !writes(l) {
		return false
	}
	rows := w[l.Root]
	if isFirst = rows == nil; isFirst {
		rows = &tableRows{keyID: l.KeyID, digests: map[uint64]bool{}}
		w[l.Root] = rows
	}
	if l.Digest == 0 || l.KeyID != rows.keyID || rows.digests == nil {
		rows.digests = nil
		return isFirst
	}
	isFirst = !rows.digests[l.Digest]
	rows.digests[l.Digest] = true
	return isFirst
}

func writes(l SnapshotLock) bool {
	return l.Origin == lock.Insert || l.Origin == lock.Update || l.Origin == lock.Upsert || l.Origin == lock.Delete
}

func (d *Snapshot) statement(i int) event.ShownStatement {
	s := &d.Statements[i]
	if s.source != nil {
		s.ShownStatement = d.view.Statement(s.source, s.source.At+s.Sent)
		s.ShortForm = lexer.ShortFormOf(s.source.Text, d.view.Dialect)
		s.source = nil
	}
	return s.ShownStatement
}

// show describes a lock. The snapshot may be nil, and the lock may have no statement.
func (d *Snapshot) show(l SnapshotLock) event.ShownLock {
	var view redact.View
	var statement event.ShownStatement
	if d != nil && l.Statement >= 0 {
		view = d.view
		statement = d.statement(l.Statement)
	}
	if l.SnapshotClaim == nil {
		return event.ShownLock{ShownStatement: statement, Cause: l.cause}
	}
	if l.onTable && !l.Inferred {
		shown := view.Lock(l.LockKind, nil, statement)
		shown.Mode = l.TableMode
		return shown
	}
	shown := view.Lock(l.LockKind, l.Row, statement)
	shown.OneOf = l.Digest == 0 && !l.Single && !l.Inferred && !l.Mode.OnTable()
	shown.Cause = l.cause
	return shown
}

// Idle is how long the party has sent nothing, in seconds.
func (d *Snapshot) Idle() float64 {
	if len(d.Statements) == 0 {
		return 0
	}
	return d.Statements[len(d.Statements)-1].Done.Seconds()
}

// Activity gives the state and the age in seconds of the party's transaction, in the words of pg_stat_activity.
func (d *Snapshot) Activity() (state string, age float64) {
	state = "idle"
	for _, s := range d.Statements {
		if s.Ended != 0 || s.Transaction == session {
			continue
		}
		state = "idle in transaction"
		age = max(age, s.Sent.Seconds())
		if s.Done == 0 {
			return "active", age
		}
	}
	return state, age
}

// maxExported bounds what is sent to a replica. Of too many locks, the first and the last maxExported/2 are kept. The
// statements kept are those that took them, and the last maxExported/2.
const maxExported = 2000

// Export makes the snapshot fit to send to a replica. Statements go without their literals.
func (d *Snapshot) Export() *Snapshot {
	if n := len(d.Locks); n > maxExported {
		d.Locks = slices.Delete(d.Locks, maxExported/2, n-maxExported/2)
	}
	moved := map[int]int{}
	for _, l := range d.Locks {
		moved[l.Statement] = 0
	}
	var kept []SnapshotStatement
	for i := range d.Statements {
		if _, used := moved[i]; used || i >= len(d.Statements)-maxExported/2 {
			d.Statements[i].Text = d.statement(i).Redacted
			moved[i] = len(kept)
			kept = append(kept, d.Statements[i])
		}
	}
	for i := range d.Locks {
		d.Locks[i].Statement = moved[d.Locks[i].Statement]
		if d.view.Values == config.NoValues {
			d.Locks[i].Row = nil
		}
	}
	d.Statements = kept
	return d
}

// Import prepares a snapshot received from another replica, which copied it at some time within copied. It reports whether
// the snapshot is well formed: every lock has a claim and a valid statement index.
func (d *Snapshot) Import(values config.Values, copied Span) bool {
	d.copied = copied
	d.view.Values = values
	for i := range d.Statements {
		d.Statements[i].Redacted = d.Statements[i].Text
	}
	return !slices.ContainsFunc(d.Locks, func(l SnapshotLock) bool {
		return l.SnapshotClaim == nil || l.Statement < 0 || l.Statement >= len(d.Statements)
	})
}
