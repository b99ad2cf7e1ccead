// Package deadlock explains waits. The server says who waits for whom, and on what table (edge.go). The parties'
// ledgers (dossier.go) add what it has forgotten: the key, and the statement that took the lock (match.go, explain.go).
package deadlock

import (
	"pglockorder/internal/event"
)

// A Cycle is a deadlock that is yet to be explained. It has a witness for each edge, the victim first.
type Cycle struct {
	Source    event.Source
	Edges     []Edge
	Witnesses []Witness
}

// An Order is the audit's, which the fix must agree with.
type Order interface {
	// ComesFirst reports whether a's table comes before b's, given whether it is b's parent or child by a foreign key.
	ComesFirst(a, b event.Claim, isParent, isChild bool) bool
	// Sorted returns a claim with its key in the order's direction.
	Sorted(event.Claim) event.Claim
}
