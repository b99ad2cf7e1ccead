// Package deadlock finds cycles among the proxy's connections: as they close, or after PostgreSQL has reported one.
package deadlock

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// A Transaction is a ledger with its lifetime. Ended is 0 while it runs.
type Transaction struct {
	lock.Ledger
	Began, Ended time.Duration
}

// A Party is what other connections may know of one. Its owner holds the mutex while it changes anything.
// Whoever also needs the registry's mutex takes that first.
type Party struct {
	sync.Mutex
	event.Client
	Server string // its address; after a reload or a failover, parties can be on different ones
	View   event.View

	Running *Transaction
	// Recent keeps two finished transactions, since a survivor may commit before the victim's error is read.
	Recent  [2]*Transaction
	Session lock.Ledger // advisory locks that outlive transactions

	waiting atomic.Bool
	wait    wait
}

// A Registry lists the parties.
type Registry struct {
	outOfOrder atomic.Int32 // published waits that do not advance

	mu      sync.Mutex
	parties []*Party
	place   map[uint32]int
}

// NewRegistry returns an empty registry.
func NewRegistry() *Registry { return &Registry{place: map[uint32]int{}} }

// Join lists a party under its PID, in place of any that had the number before. The caller does not hold its mutex.
func (r *Registry) Join(p *Party) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i, taken := r.place[p.PID]; taken {
		r.parties[i] = p
		return
	}
	r.place[p.PID] = len(r.parties)
	r.parties = append(r.parties, p)
}

// Leave undoes Join.
func (r *Registry) Leave(p *Party) {
	r.mu.Lock()
	defer r.mu.Unlock()
	i, listed := r.place[p.PID]
	if !listed || r.parties[i] != p {
		return
	}
	last := len(r.parties) - 1
	r.parties[i] = r.parties[last]
	r.place[r.parties[i].PID] = i
	r.parties = slices.Delete(r.parties, last, last+1)
	delete(r.place, p.PID)
}

// Find returns the party with a PID, or nil.
func (r *Registry) Find(pid uint32) *Party {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i, listed := r.place[pid]; listed {
		return r.parties[i]
	}
	return nil
}

// All returns the parties.
func (r *Registry) All() []*Party {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.parties)
}
