package event

// A Blocker is a session, or a prepared transaction, that another waits for.
type Blocker struct {
	Client
	GID            string     `json:"gid,omitempty"`    // of a prepared transaction
	State          string     `json:"state"`            // empty if the server does not show it; TransactionAge is then 0
	TransactionAge float64    `json:"transaction_age"`  // in seconds
	Idle           float64    `json:"idle,omitempty"`   // seconds since its last statement ended
	Holds          *ShownLock `json:"holds,omitempty"`  // if it came through the proxy
	Certain        bool       `json:"certain"`          // Holds is known, not guessed
	Query          string     `json:"query,omitempty"`  // its latest statement, if it did not come through the proxy
	Queued         bool       `json:"queued,omitempty"` // it is waiting for a lock itself
	// SameClient is set if the blocker is idle, and has the same client host and application as the waiter.
	SameClient bool `json:"same_client,omitempty"`
	// Ahead is set if it does not hold the row yet, and is only first in the queue for it.
	Ahead bool `json:"ahead,omitempty"`
	// Replay is set for a standby's startup process, which holds a lock until the transaction that took it on the primary ends.
	Replay bool `json:"replay,omitempty"`
	// Yields is set for an autovacuum worker, unless it is known to be preventing wraparound. PostgreSQL cancels such a
	// worker by itself when it blocks another session.
	Yields bool `json:"-"`
}

// Title names the process or the prepared transaction.
func (b Blocker) Title() string {
	if b.PID == 0 {
		return "Prepared transaction '" + OneLine(b.GID) + "'"
	}
	return b.Client.Title()
}

// A RootBlocker is a blocker that waits for nobody.
type RootBlocker struct {
	Blocker
	Waiting int      `json:"waiting"`           // the number of sessions that wait for it, directly or not
	Waiters []Waiter `json:"waiters,omitempty"` // the nearest of those
	// AlsoHolds has its other locks that sessions wait for, and Running its statement if it is active.
	AlsoHolds   []ShownLock  `json:"also_holds,omitempty"`
	Running     string       `json:"running,omitempty"`
	Obstruction *Obstruction `json:"obstruction,omitempty"`
}

// An Obstruction is a waiting request for a table lock, with how many sessions would go on if it were cancelled.
type Obstruction struct {
	PID    uint32 `json:"pid"`
	Behind int    `json:"behind"`
}

// A Waiter is a session that waits for a lock.
type Waiter struct {
	Client
	Wants  ShownLock `json:"wants"`
	Waited float64   `json:"waited"` // in seconds
}
