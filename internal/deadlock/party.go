// Package deadlock finds cycles among the proxy's connections: as they close, or after PostgreSQL has reported one.
package deadlock

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"pglockorder/internal/track"
)

// A Party is what other connections may know of one. Its owner holds the mutex while it changes anything.
// Whoever also needs the registry's mutex takes that first.
type Party struct {
	sync.Mutex
	Tracker track.Tracker
	Server  string // its address; after a reload or a failover, parties can be on different ones

	waiting atomic.Bool
	wait    wait
}

// A Registry lists the parties.
type Registry struct {
	outOfOrder atomic.Int32 // published waits that do not advance

	mu      sync.Mutex
	parties map[uint32]*Party
}

// NewRegistry returns an empty registry.
func NewRegistry() *Registry { return &Registry{parties: map[uint32]*Party{}} }

// Join lists a party under its process id, in place of any that had the number before. The caller does not hold its mutex.
func (r *Registry) Join(pid uint32, p *Party) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.parties[pid] = p
}

// Leave undoes Join.
func (r *Registry) Leave(pid uint32, p *Party) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.parties[pid] == p {
		delete(r.parties, pid)
	}
}

// Find returns the party with a process id, or nil.
func (r *Registry) Find(pid uint32) *Party {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.parties[pid]
}

// All returns the parties.
func (r *Registry) All() []*Party {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.parties))
}
