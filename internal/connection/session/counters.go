package session

import (
	"bytes"
	"sync/atomic"

	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/planner"
)

// Counters counts what has passed through the proxy to one database. The check command compares it with the server's
// statistics.
type Counters struct {
	Logins atomic.Int64
	// Writers counts the transactions and savepoints that may have written, each of which can take a transaction id.
	Writers atomic.Int64
	// Rows sums the row counts in the command tags of INSERT, UPDATE, DELETE, MERGE and COPY.
	Rows atomic.Int64
	// Deadlocks counts the deadlocks that the server detected.
	Deadlocks atomic.Int64
}

// counting adds one session's activity to its database's Counters. Outside the check command, counters is nil and nothing is
// counted.
type counting struct {
	counters   *Counters
	lastWriter track.TransactionID
}

// sent counts a transaction as a writer at its first statement that may write. plan is nil if the statement could not be
// read.
func (t *counting) sent(plan *planner.Plan, in track.TransactionID) {
	if t.counters != nil && in != t.lastWriter && (plan == nil || plan.MayWrite()) {
		t.lastWriter = in
		t.counters.Writers.Add(1)
	}
}

// sentSavepoint counts a subtransaction as a writer, since its first write takes a transaction id of its own.
func (t *counting) sentSavepoint() {
	if t.counters != nil {
		t.counters.Writers.Add(1)
	}
}

func (t *counting) completed(tag []byte, rows int64) {
	if t.counters != nil && rows > 0 && !bytes.HasPrefix(tag, []byte("SELECT")) && !bytes.HasPrefix(tag, []byte("FETCH")) {
		t.counters.Rows.Add(rows)
	}
}

func (t *counting) deadlocked() {
	if t.counters != nil {
		t.counters.Deadlocks.Add(1)
	}
}
