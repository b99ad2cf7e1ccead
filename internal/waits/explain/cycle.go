// Package explain explains waits. The server says who waits for whom, and on what table (edge.go). The parties'
// ledgers (snapshot.go) add what it has forgotten: the key, and the statement that took the lock (match.go, explain.go).
package explain

import (
	"pglockorder/internal/event"
)

// An ObservedCycle is a deadlock that is yet to be explained. It has a witness for each edge, the victim first.
type ObservedCycle struct {
	Source    event.Detector
	Edges     []WaitEdge
	Witnesses []Witness
}

// A TableOrder is the audit's, which the fix must agree with.
type TableOrder interface {
	// ComesFirst reports whether a's table comes before b's, given whether it is b's parent or child by a foreign key.
	ComesFirst(a, b event.LockKind, isParent, isChild bool) bool
	// Sorted returns a claim with its key in the order's direction.
	Sorted(event.LockKind) event.LockKind
}
