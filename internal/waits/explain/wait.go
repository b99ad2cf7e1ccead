package explain

import (
	"slices"

	"pglockorder/internal/event"
)

// running returns the index of the statement that the session is executing, or noStatement. The snapshot may be nil.
func (d *Snapshot) running() int {
	if d == nil {
		return noStatement
	}
	return slices.IndexFunc(d.Statements, func(s SnapshotStatement) bool { return s.Done == 0 && s.Ended == 0 })
}

// Wants names the lock that a waiter asks for. Its snapshot may be nil.
func (e WaitEdge) Wants(waiter *Snapshot) event.ShownLock {
	want, guess := e.newReading(waiter, nil, anyTransaction, []match{{}}).wanted(waiter.running())
	if guess {
		want = e.inferred(want.Statement)
	}
	return waiter.show(want)
}

// Holds names the lock of a holder that a waiter most likely waits for, and says whether that is certain.
// It returns nil if nothing is known. Either snapshot may be nil.
func (e WaitEdge) Holds(waiter, holder *Snapshot) (held *event.ShownLock, certain bool) {
	running := anyTransaction
	if holder != nil {
		for _, s := range holder.Statements {
			if s.Ended == 0 && s.Transaction != session {
				running = s.Transaction
			}
		}
	}
	r := e.newReading(waiter, holder, running, e.matches(waiter, holder, running))
	r.settle(r.best)
	want, _ := r.wanted(waiter.running())
	h := r.holding(want)
	if h.suspects[0].Statement == noStatement && e.cause == "" {
		return nil, false
	}
	return new(holder.show(h.suspects[0])), h.certain
}
