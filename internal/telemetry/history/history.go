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

	// maxTimeouts bounds the lock timeouts that are kept, and maxBlockers the blockers that each lists.
	maxTimeouts = 100
	maxBlockers = 20
)

// A Sample sums up one period.
type Sample struct {
	Start     time.Time
	Waiting   int // the most sessions at once
	Deadlocks int
}

// A History is safe for concurrent use.
type History struct {
	Began time.Time // set once, before any other use

	mu        sync.Mutex
	samples   [Samples]Sample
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

// LockTimeout remembers a lock timeout.
func (h *History) LockTimeout(t *event.LockTimeout) {
	h.mu.Lock()
	defer h.mu.Unlock()
	kept := *t
	kept.Blockers = slices.Clone(t.Blockers[:min(len(t.Blockers), maxBlockers)])
	h.timeouts = slices.Insert(h.timeouts[:min(len(h.timeouts), maxTimeouts-1)], 0, &kept)
}

// A Past is a copy of a history.
type Past struct {
	Samples   []Sample             // the oldest first
	Began     time.Time            // nothing is known of the time before
	Timeouts  []*event.LockTimeout // the newest first
	Deadlocks int                  // since the start
}

// Past returns all that is remembered.
func (h *History) Past() Past {
	h.mu.Lock()
	defer h.mu.Unlock()
	past := Past{Began: h.Began, Timeouts: slices.Clone(h.timeouts), Deadlocks: h.deadlocks}
	now := time.Now()
	for age := time.Duration(Samples - 1); age >= 0; age-- {
		past.Samples = append(past.Samples, *h.sampleAt(now.Add(-age * Period)))
	}
	return past
}
