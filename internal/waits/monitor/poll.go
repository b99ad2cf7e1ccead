// Package monitor polls pg_locks to learn who waits for whom, and cancels statements on behalf of package guard.
//
// A Monitor takes a Poll whenever a watched statement has been unanswered for a while (watch.go, schedule.go). A Poll is the
// waits in pg_locks at one moment, and can list its cycles (cycle.go) and its root blockers (root.go).
package monitor

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"slices"
	"time"

	"pglockorder/internal/pool"
	"pglockorder/policy/lock"
)

// A LockType is pg_locks.locktype.
type LockType string

// The lock types that the proxy distinguishes.
const (
	OnRelation    LockType = "relation"
	OnTuple       LockType = "tuple"         // a place in the queue for a row
	OnTransaction LockType = "transactionid" // a wait for a row or a unique value that the transaction has locked
	OnAdvisoryKey LockType = "advisory"
	OnObject      LockType = "object" // a schema, a type or the like
)

// A Tag identifies the locked object, by the columns of pg_locks that make up PostgreSQL's lock tag.
type Tag struct {
	Type                     LockType
	Database, Relation       uint32
	Page, Tuple, Transaction uint32
	Virtual                  string
	Class, Object, Sub       uint32
}

// A Holder is a process, or else a prepared transaction.
type Holder struct {
	PID uint32
	GID string
}

// Microseconds is a time on the server's clock, on which all replicas of the proxy agree.
type Microseconds int64

// Since returns the time that has passed since an earlier one.
func (m Microseconds) Since(earlier Microseconds) time.Duration {
	return time.Duration(m-earlier) * time.Microsecond
}

// Add returns a later time.
func (m Microseconds) Add(d time.Duration) Microseconds { return m + Microseconds(d.Microseconds()) }

// A Wait is a lock that has been asked for and not granted.
type Wait struct {
	Tag
	PID     uint32 // of the session
	Process uint32 // the PID that waits: the session's own, or that of one of its parallel workers
	Mode    lock.Mode
	Start   Microseconds // 0 for the first instant of a wait
	// Table is the relation that is waited for, or whose row is. It is 0 if the server does not say, as for a unique value.
	Table uint32

	// Holders have been granted a lock that conflicts. PostgreSQL's deadlock detector calls these hard edges.
	Holders []Holder
	// Ahead lists earlier waits for the same object in a conflicting mode, only the oldest of each mode. PostgreSQL calls
	// these soft edges: it resolves a cycle through one by reordering the wait queue.
	Ahead []*Wait
}

// BlocksTraffic reports whether reads or writes have to queue behind the wait.
func (w *Wait) BlocksTraffic() bool { return w.Type == OnRelation && w.Mode.BlocksTraffic() }

// Blockers lists the holders, and then those who are ahead.
func (w *Wait) Blockers() []Holder {
	blockers := slices.Clone(w.Holders)
	for _, ahead := range w.Ahead {
		if !slices.Contains(blockers, Holder{PID: ahead.PID}) {
			blockers = append(blockers, Holder{PID: ahead.PID})
		}
	}
	return blockers
}

// A Poll is the waits on a server at one moment. It is not changed once it has been handed out.
type Poll struct {
	Now             Microseconds
	DeadlockTimeout time.Duration // of a session that has not set its own
	// SynchronousStandby is set if a commit may wait for a standby.
	SynchronousStandby bool
	Waits              map[uint32]*Wait // by session
	// Backends has the pg_stat_activity rows of those who wait or are waited for. It is nil until Describe is called, which
	// a poll that only looks for cycles skips.
	Backends map[uint32]Backend

	locks []lockRow
	size  int           // the number of rows in all of pg_locks
	took  time.Duration // how long the query ran on the server
}

// Waited says how long a wait has lasted.
func (l *Poll) Waited(w *Wait) time.Duration {
	if w.Start == 0 {
		return 0
	}
	return l.Now.Since(w.Start)
}

// A lockRow is a row of pg_locks.
type lockRow struct {
	Tag
	Holder
	Mode    string
	Granted bool
	Start   Microseconds
}

var modes = map[string]lock.Mode{
	"AccessShareLock":          lock.AccessShare,
	"RowShareLock":             lock.RowShare,
	"RowExclusiveLock":         lock.RowExclusive,
	"ShareUpdateExclusiveLock": lock.ShareUpdateExclusive,
	"ShareLock":                lock.Share,
	"ShareRowExclusiveLock":    lock.ShareRowExclusive,
	"ExclusiveLock":            lock.Exclusive,
	"AccessExclusiveLock":      lock.AccessExclusive,
}

// ModeNamed returns the mode for a name as pg_locks spells it, such as "RowExclusiveLock", or NoMode.
func ModeNamed(name string) lock.Mode { return modes[name] }

//go:embed locks.sql
var locksSQL string

// ErrHiddenPIDs means that the process ids which clients are given at login are not the server's.
var ErrHiddenPIDs = errors.New("upstream makes up process ids, as a pooler does")

// Read polls pg_locks. It leaves Backends nil; see Poll.Describe.
func Read(ctx context.Context, conn *pool.Conn) (*Poll, error) {
	type answer struct {
		Now, Took          Microseconds
		SynchronousStandby bool
		PID                uint32
		DeadlockMillis     int64
		Size               int
		Locks              []lockRow
	}
	a, err := pool.Query[answer](ctx, conn, locksSQL)
	if err != nil {
		return nil, err
	}
	if a.PID != conn.PID() {
		return nil, ErrHiddenPIDs
	}
	l := &Poll{
		Now:                a.Now,
		DeadlockTimeout:    time.Duration(a.DeadlockMillis) * time.Millisecond,
		SynchronousStandby: a.SynchronousStandby,
		locks:              a.Locks,
		size:               a.Size,
		took:               a.Took.Since(0),
	}
	l.findWaits()
	return l, nil
}

// sessionOf gives the leader of a parallel worker, if that is known, and else the process itself.
func (l *Poll) sessionOf(pid uint32) uint32 { return cmp.Or(l.Backends[pid].Leader, pid) }

func (l *Poll) findWaits() {
	l.Waits = map[uint32]*Wait{}
	granted := map[Tag][]lockRow{}
	rowOf := map[uint32]uint32{} // whoever waits for a row holds a tuple lock on it meanwhile
	var waiting []lockRow
	for _, row := range l.locks {
		if !row.Granted {
			waiting = append(waiting, row)
			continue
		}
		granted[row.Tag] = append(granted[row.Tag], row)
		if row.Type == OnTuple {
			rowOf[row.PID] = row.Relation
		}
	}
	// A start of 0 wraps around, and so comes last.
	slices.SortFunc(waiting, func(a, b lockRow) int { return cmp.Compare(uint64(a.Start-1), uint64(b.Start-1)) })
	firsts := map[Tag][]*Wait{}
	for _, row := range waiting {
		w := &Wait{Tag: row.Tag, PID: l.sessionOf(row.PID), Process: row.PID, Mode: modes[row.Mode], Start: row.Start, Table: row.Relation}
		if w.Type == OnTransaction {
			w.Table = rowOf[row.PID]
		}
		w.Holders = l.holders(w, granted[w.Tag])
		for _, first := range firsts[w.Tag] {
			if first.PID != w.PID && first.Mode.Conflicts(w.Mode) {
				w.Ahead = append(w.Ahead, first)
			}
		}
		if !slices.ContainsFunc(firsts[w.Tag], func(first *Wait) bool { return first.Mode == w.Mode }) {
			firsts[w.Tag] = append(firsts[w.Tag], w)
		}
		l.Waits[w.PID] = cmp.Or(l.Waits[w.PID], w)
	}
}

func (l *Poll) holders(w *Wait, granted []lockRow) (holders []Holder) {
	for _, row := range granted {
		holder := Holder{PID: l.sessionOf(row.PID), GID: row.GID}
		if holder.PID != w.PID && modes[row.Mode].Conflicts(w.Mode) {
			holders = append(holders, holder)
		}
	}
	slices.SortFunc(holders, func(a, b Holder) int { return cmp.Or(cmp.Compare(a.PID, b.PID), cmp.Compare(a.GID, b.GID)) })
	return slices.Compact(holders)
}
