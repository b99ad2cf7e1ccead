// Package history remembers the last hour of lock waits and deadlocks, for the admin page.
package history

import (
	"slices"
	"sync"
	"time"

	"pglockorder/internal/event"
)

const (
	// Period is the time that one Sample covers, and Samples how many there are.
	Period  = 30 * time.Second
	Samples = 120

	// MaxIncidents bounds the incidents that are kept, and maxWaiters the waiters that each lists.
	MaxIncidents = 100
	maxWaiters   = 20
)

// A Sample sums up one period.
type Sample struct {
	Start     time.Time
	Waiting   int // the most sessions at once
	Deadlocks int
}

// An Incident is a transaction that has blocked others for a long time. It is described as it was when the latest waiter was
// logged.
type Incident struct {
	event.RootBlocker
	First, Last time.Time
}

// A History is safe for concurrent use. The zero value is ready.
type History struct {
	mu        sync.Mutex
	samples   [Samples]Sample
	incidents []Incident
	timeouts  []*event.LockTimeout
	deadlocks int
}

func (h *History) sampleAt(at time.Time) *Sample {
	start := at.Truncate(Period)
	s := &h.samples[start.Unix()/int64(Period.Seconds())%Samples]
	if !s.Start.Equal(start) {
		*s = Sample{Start: start}
	}
	return s
}

// Waiting notes how many sessions wait for a lock now.
func (h *History) Waiting(sessions int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.sampleAt(time.Now())
	s.Waiting = max(s.Waiting, sessions)
}

// Deadlock counts a deadlock.
func (h *History) Deadlock() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sampleAt(time.Now()).Deadlocks++
	h.deadlocks++
}

// LongWait adds a waiter to the incident of its root blocker, and starts an incident if there is none.
func (h *History) LongWait(waiter event.Waiter, root event.RootBlocker) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	at := slices.IndexFunc(h.incidents, func(i Incident) bool {
		return i.PID == root.PID && i.GID == root.GID && now.Sub(i.Last).Seconds() <= max(root.TransactionAge, waiter.Waited)
	})
	if at < 0 {
		h.incidents = slices.Insert(h.incidents[:min(len(h.incidents), MaxIncidents-1)], 0, Incident{First: now})
		at = 0
	}
	incident := &h.incidents[at]
	root.Waiting = max(root.Waiting, incident.Waiting)
	root.Waiters = incident.Waiters
	if len(root.Waiters) < maxWaiters {
		root.Waiters = append(root.Waiters, waiter)
	}
	incident.RootBlocker = root
	incident.Last = now
}

// LockTimeout remembers a lock timeout.
func (h *History) LockTimeout(t *event.LockTimeout) {
	h.mu.Lock()
	defer h.mu.Unlock()
	kept := *t
	kept.Blockers = slices.Clone(t.Blockers[:min(len(t.Blockers), maxWaiters)])
	h.timeouts = slices.Insert(h.timeouts[:min(len(h.timeouts), MaxIncidents-1)], 0, &kept)
}

// A Past is a copy of a history.
type Past struct {
	Samples   []Sample             // the oldest first
	Incidents []Incident           // the newest first
	Timeouts  []*event.LockTimeout // the newest first
	Deadlocks int                  // since the start
}

// Past returns all that is remembered.
func (h *History) Past() Past {
	h.mu.Lock()
	defer h.mu.Unlock()
	past := Past{Incidents: slices.Clone(h.incidents), Timeouts: slices.Clone(h.timeouts), Deadlocks: h.deadlocks}
	now := time.Now()
	for age := time.Duration(Samples - 1); age >= 0; age-- {
		past.Samples = append(past.Samples, *h.sampleAt(now.Add(-age * Period)))
	}
	return past
}
