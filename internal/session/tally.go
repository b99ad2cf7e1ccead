package session

import (
	"bytes"
	"sync/atomic"

	"pglockorder/internal/statement"
	"pglockorder/internal/track"
)

// A Tally counts what has come through the proxy to one database. Check compares it with the server's own counters.
type Tally struct {
	Logins atomic.Int64
	// Writers counts the transactions and savepoints that may have written, each of which can take a transaction id.
	Writers atomic.Int64
	// Rows counts those that INSERT, UPDATE, DELETE, MERGE and COPY have reported.
	Rows atomic.Int64
	// Deadlocks counts those that the server found.
	Deadlocks atomic.Int64
}

// tallier is a session's part in a Tally. Outside check it has none, and counts nothing.
type tallier struct {
	tally      *Tally
	lastWriter track.TransactionID
}

// sent counts a statement of a transaction. The plan is nil if the statement was not read.
func (t *tallier) sent(plan *statement.Plan, in track.TransactionID) {
	if t.tally != nil && in != t.lastWriter && (plan == nil || plan.MayWrite()) {
		t.lastWriter = in
		t.tally.Writers.Add(1)
	}
}

// sentSavepoint begins a subtransaction, whose first write takes an id of its own.
func (t *tallier) sentSavepoint() {
	if t.tally != nil {
		t.tally.Writers.Add(1)
	}
}

func (t *tallier) completed(tag []byte, rows int64) {
	if t.tally != nil && rows > 0 && !bytes.HasPrefix(tag, []byte("SELECT")) && !bytes.HasPrefix(tag, []byte("FETCH")) {
		t.tally.Rows.Add(rows)
	}
}

func (t *tallier) deadlocked() {
	if t.tally != nil {
		t.tally.Deadlocks.Add(1)
	}
}
