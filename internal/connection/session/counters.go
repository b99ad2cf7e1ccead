package session

import (
	"bytes"
	"sync/atomic"

	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/planner"
)

// A Counters counts what has come through the proxy to one database. Check compares it with the server's own counters.
type Counters struct {
	Logins atomic.Int64
	// Writers counts the transactions and savepoints that may have written, each of which can take a transaction id.
	Writers atomic.Int64
	// Rows counts those that INSERT, UPDATE, DELETE, MERGE and COPY have reported.
	Rows atomic.Int64
	// Deadlocks counts those that the server found.
	Deadlocks atomic.Int64
}

// counting is a session's part in a Tally. Outside check it has none, and counts nothing.
type counting struct {
	counters   *Counters
	lastWriter track.TransactionID
}

// sent counts a statement of a transaction. The plan is nil if the statement was not read.
func (t *counting) sent(plan *planner.Plan, in track.TransactionID) {
	if t.counters != nil && in != t.lastWriter && (plan == nil || plan.MayWrite()) {
		t.lastWriter = in
		t.counters.Writers.Add(1)
	}
}

// sentSavepoint begins a subtransaction, whose first write takes an id of its own.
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
