package track

import (
	"time"

	"pglockorder/internal/event"
)

// idleLimit is how long a client may be idle in a transaction that holds locks before the audit reports it.
const idleLimit = time.Second

// Active notes that the client has sent something.
func (t *Tracker) Active() {
	if t.idleSince != 0 {
		t.checkIdle()
		t.idleSince = 0
	}
}

// Tidy reports an idle transaction and frees old finished ones. Call it about once a second.
func (t *Tracker) Tidy() {
	t.checkIdle()
	for i, txn := range t.recent {
		if txn != nil && t.isOld(txn) {
			t.recent[i] = nil
			recycle(txn)
		}
	}
}

// checkIdle reports, once for each transaction, a client that holds locks and sends nothing.
func (t *Tracker) checkIdle() {
	txn := t.running
	if t.idleSince == 0 || t.now-t.idleSince < idleLimit || txn == nil {
		return
	}
	if txn.wasIdle || txn.failed || t.inWrapper(txn, txn.scope) {
		return
	}
	t.idleSince = 0
	held := txn.scope.HoldsUpOthers()
	if !held.Exists() {
		return
	}
	txn.wasIdle = true
	taken := t.View.Statement(txn.scope.Statement(held.Statement), t.now)
	t.observer.Idle(t.View.Lock(event.ClaimOf(held.Claim), nil, taken), idleLimit)
}
