// Package explain works out which statements and rows are behind a deadlock or a lock wait.
//
// PostgreSQL reports who waits for whom, and sometimes on which table (edge.go). It does not report the row's key, or the
// statement that took the lock. Those come from a snapshot of each session's ledgers, the proxy's record of the locks that
// its statements took (snapshot.go). match.go pairs a waiter's request with a holder's lock, fit.go decides what is certain,
// explain.go assembles the cycle and picks the fix, and render.go writes the text of the error.
//
// A party is one session in a cycle or a wait. The victim is the party whose statement fails. A hidden lock is one that the
// proxy cannot work out from the SQL.
package explain

import (
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
)

// An ObservedCycle is a deadlock that is yet to be explained. Edges[i] is the wait of the session that Witnesses[i]
// describes. Each session waits for the next, and the last for the first. The victim is first.
type ObservedCycle struct {
	Source    event.Detector
	Edges     []WaitEdge
	Witnesses []Witness
}

// A TableOrder is the lock order that the audit has worked out. The fix suggested for a deadlock must agree with it.
type TableOrder interface {
	// ComesFirst reports whether a's table comes before b's, given whether it is b's parent or child by a foreign key.
	ComesFirst(a, b event.LockKind, isParent, isChild bool) bool
	fix.AgreedOrder
	// FixFor returns the fix of the audit's finding that has all of some steps, if it has such a finding.
	FixFor(steps []event.Step) (event.Remedy, bool)
}
