package lock

import (
	"time"
)

// Limits of one ledger. Past MaxLocks, maxKeyBytes or maxGroups it is Full. Past maxTextBytes, statements keep only their
// Shape.
const (
	MaxLocks     = 250_000
	maxKeyBytes  = 16 << 20
	maxTextBytes = 4 << 20
	maxGroups    = 4096
	firstBuckets = 16
)

const none = -1

// A LedgerStatement is what a ledger remembers of the SQL that took a lock.
type LedgerStatement struct {
	Number      int           // position in its transaction, from 1
	At, Done    time.Duration // when it was sent and answered, on the caller's clock
	Fingerprint uint64
	Shape       string // the SQL without its literals; shown when Text is not kept
	Text        []byte
	Hidden      bool  // it may take locks that the proxy cannot work out from its SQL
	Commits     bool  // it runs the deferred checks
	Implicit    bool  // its transaction had no BEGIN
	Running     bool  // sent and not yet answered
	Rows        int64 // from its command tag; 0 if it failed
	// Replan is set if the catalog lacked some definitions when the statement was sent.
	Replan Replan
}

// A Replan plans a statement again. It waits for the catalog until the deadline.
type Replan func(deadline time.Time) Replanned

// Replanned is what a Replan has found.
type Replanned struct {
	Requests []Request
	// Hidden is set if the statement may take other locks too.
	Hidden bool
	// LacksDefinitions is set if the catalog has still not been read.
	LacksDefinitions bool
}

// A Ref names a statement of a ledger. It goes stale, harmlessly, when the ledger is rewound past it.
type Ref struct {
	index  int32
	serial uint32
}

type statementRecord struct {
	LedgerStatement
	serial                 uint32
	firstClaim, firstEntry int32
	textStart              int32
}

type claimRecord struct {
	Claim
	statement  int32
	first, end int32 // the range of its entries in Ledger.entries, apart from learned ones
	asked      int32 // how many rows the request named, including those already held
	learned    int32
	named      bool
	alias      bool // an extra record for learned rows, which the statement named by another key
	aliased    bool // the result gave its rows' preferred key too, so it has an alias record
	crowded    bool // thinOut removed some of its entries from the index, so Learn may have missed them
	filter     Filter
}

type entry struct {
	claim      int32
	next       int32 // in its hash bucket
	hash       uint32
	start, end uint32
	state      HoldState
	learned    bool
	listed     bool   // in the index
	extra      uint16 // of a session lock: how many more times it is held
}

// A Ledger records the locks of one transaction in the order they were asked for.
// The zero value is empty. It is not safe for concurrent use.
type Ledger struct {
	statements []statementRecord
	claims     []claimRecord
	entries    []entry
	buckets    []int32
	values     []byte
	text       []byte
	filters    Filter
	groups     []group
	maxima     []maximum
	searches   []int32 // the entries that stand for rows whose keys are not known
	serial     uint32
	full       bool
}

// Full reports whether a limit was reached, after which the ledger no longer knows what is held.
func (l *Ledger) Full() bool { return l.full }

// Len is the number of locks recorded.
func (l *Ledger) Len() int { return len(l.entries) }

// At returns lock i.
func (l *Ledger) At(i int) Lock {
	e := &l.entries[i]
	c := &l.claims[e.claim]
	lock := Lock{Claim: &c.Claim, State: e.state, Statement: int(c.statement), Learned: e.learned, Alias: c.alias}
	if e.end > e.start {
		lock.Value = l.values[e.start:e.end:e.end]
	}
	return lock
}

// Statements is the number of statements recorded.
func (l *Ledger) Statements() int { return len(l.statements) }

// Statement returns statement i, valid until the ledger changes.
func (l *Ledger) Statement(i int) *LedgerStatement { return &l.statements[i].LedgerStatement }

// Find returns the index of a statement, unless the ledger was rewound past it.
func (l *Ledger) Find(ref Ref) (int, bool) {
	i := int(ref.index)
	return i, i < len(l.statements) && l.statements[i].serial == ref.serial
}

// Open starts the record of a statement, copying its text. Add gives it its locks.
func (l *Ledger) Open(s LedgerStatement) Ref {
	if n := len(l.statements); n > 0 {
		// Drop the previous statement if it has finished and took no locks.
		last := &l.statements[n-1]
		if int(last.firstClaim) == len(l.claims) && (!last.Running && !last.Hidden || n >= MaxLocks) {
			l.text = l.text[:last.textStart]
			l.statements = l.statements[:n-1]
		}
	}
	start := len(l.text)
	if start+len(s.Text) <= maxTextBytes {
		l.text = append(l.text, s.Text...)
	}
	s.Text = l.text[start:len(l.text):len(l.text)]
	s.Running = true
	l.serial++
	l.statements = append(l.statements, statementRecord{s, l.serial, int32(len(l.claims)), int32(len(l.entries)), int32(start)})
	return Ref{int32(len(l.statements) - 1), l.serial}
}

// Add records the locks of r as pending, for the statement opened last. Locks already held are left
// with the statement that first took them.
func (l *Ledger) Add(r *Request) {
	if l.full {
		return
	}
	c := int32(len(l.claims))
	l.claims = append(l.claims, claimRecord{
		Claim: r.Claim, statement: int32(len(l.statements) - 1), first: int32(len(l.entries)),
		asked: int32(len(r.Rows)), named: r.Named,
	})
	l.claims[c].MayBeNew = r.Origin.Traits().Target && l.MayHaveCreated(r)
	state := Pending
	if r.Deferred {
		state = Waiting
	}
	switch {
	case r.Mode.OnTable():
		if !l.repeats(r, nil) {
			l.push(c, nil, state)
		}
	case r.Named:
		for _, row := range r.Rows {
			// Session locks are counted, so each call needs an entry.
			if r.Session || !l.repeats(r, row) {
				l.push(c, row, state)
			}
		}
	case l.push(c, nil, state) && r.Ordered():
		start := len(l.filters)
		l.filters = append(l.filters, r.Filter...)
		l.claims[c].filter = l.filters[start:]
		l.searches = append(l.searches, int32(len(l.entries)-1))
	}
	claim := &l.claims[c]
	claim.end = int32(len(l.entries))
	if claim.end == claim.first {
		l.claims = l.claims[:c]
	}
}

// repeats reports whether the ledger already has an entry that makes one for r's lock on row redundant.
func (l *Ledger) repeats(r *Request, row RowKey) bool {
	for i := l.first(r.Table, r.Key, row); i != none; i = l.same(l.entries[i].next, r.Table, r.Key, row) {
		e := &l.entries[i]
		c := &l.claims[e.claim]
		sameStatement := int(c.statement) == len(l.statements)-1
		switch {
		case c.Origin == r.Origin && c.Mode == r.Mode && c.Session == r.Session &&
			(e.state == Held || e.state == Waiting || e.state == Likely && r.Doubtful || e.state == Pending && sameStatement):
			return true
		case e.state == Held && c.Mode.Covers(r.Mode) && !c.Session && !r.Ordered():
			return true
		}
	}
	return false
}

func (l *Ledger) push(claim int32, row RowKey, state HoldState) bool {
	if len(l.entries) >= MaxLocks || len(l.values)+len(row) > maxKeyBytes || len(l.groups) >= maxGroups {
		l.full = true
		return false
	}
	if len(l.entries) >= len(l.buckets) {
		l.grow()
	}
	c := &l.claims[claim]
	start := uint32(len(l.values))
	l.values = append(l.values, row...)
	i := int32(len(l.entries))
	l.entries = append(l.entries, entry{claim: claim, next: none, start: start, end: uint32(len(l.values)), state: state})
	if row != nil || c.Mode.OnTable() {
		l.entries[i].hash = hashOf(c.Table, c.Key, row)
		l.thinOut(i)
		l.link(i)
	}
	if state != Waiting {
		l.raise(i)
	}
	return true
}

// Large reports whether the ledger has grown past what is worth keeping for reuse.
func (l *Ledger) Large() bool {
	return cap(l.entries) > 256 || cap(l.statements) > 256 || cap(l.text)+cap(l.values) > 32<<10
}

// Reset empties the ledger, keeping its memory unless it is Large.
func (l *Ledger) Reset() {
	if l.Large() {
		*l = Ledger{serial: l.serial}
		return
	}
	clear(l.buckets)
	l.statements = l.statements[:0]
	l.claims = l.claims[:0]
	l.entries = l.entries[:0]
	l.values = l.values[:0]
	l.text = l.text[:0]
	l.filters = l.filters[:0]
	l.groups = l.groups[:0]
	l.maxima = l.maxima[:0]
	l.searches = l.searches[:0]
	l.full = false
}
