package store

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"pglockorder/internal/event"
)

const (
	// MaxIncidents bounds the deadlocks that a state keeps one by one, and also its pile-ups. The oldest go first.
	MaxIncidents = 250
	// MaxRoots bounds the root blockers of a pile-up, and MaxWaiters the waiters that are listed for each.
	MaxRoots   = 8
	MaxWaiters = 20
)

// An Incident is a deadlock, or a pile-up: sessions that have waited behind another for over a second. It has no row values,
// and is not changed once it has been added.
type Incident struct {
	ID       event.ID  `json:"id"`
	Start    time.Time `json:"start"`
	End      time.Time `json:"end"`
	Database string    `json:"database"`

	// Source, PIDs, Parties and Fix are a deadlock's. Its victim comes first.
	Source  event.Detector `json:"source,omitempty"`
	PIDs    []uint32       `json:"pids,omitempty"`
	Parties []Participant  `json:"parties,omitempty"`
	Fix     string         `json:"fix,omitempty"`

	// Peak is the most sessions that waited at once in a pile-up, and Roots are those that they waited for, in turn.
	Peak  int            `json:"peak,omitempty"`
	Roots []IncidentRoot `json:"roots,omitempty"`
}

// An IncidentRoot is a session that was at the head of a pile-up for a while.
type IncidentRoot struct {
	PID     uint32        `json:"pid"`
	Title   string        `json:"title"`
	State   string        `json:"state"`
	Holds   Move          `json:"holds,omitzero"`
	From    time.Time     `json:"from"`
	Waiters []WaitingMove `json:"waiters,omitempty"`
}

// A WaitingMove is a session, with the lock that it waited for.
type WaitingMove struct {
	Title string `json:"title"`
	Move
}

// MoveOf converts a lock, and leaves out its key and its statement's literals.
func MoveOf(l event.ShownLock) Move {
	l.Key = nil
	return NewMove(l.Table, l.Subject(), Shorten(l.Redacted))
}

// IsDeadlock tells a deadlock from a pile-up.
func (i *Incident) IsDeadlock() bool { return len(i.Roots) == 0 }

// Length is how long a pile-up lasted, in seconds.
func (i *Incident) Length() float64 { return i.End.Sub(i.Start).Seconds() }

// AddIncident keeps an incident, in place of any earlier form of it.
func (s *State) AddIncident(incident *Incident) {
	if known := s.Incidents[incident.ID]; known != nil && known.End.After(incident.End) {
		return
	}
	s.Incidents[incident.ID] = incident
	if len(s.Incidents) <= MaxIncidents {
		return
	}
	alike := slices.DeleteFunc(s.NewestIncidents(), func(other *Incident) bool { return other.IsDeadlock() != incident.IsDeadlock() })
	for _, old := range alike[min(len(alike), MaxIncidents*s.scale):] {
		delete(s.Incidents, old.ID)
	}
}

// NewestIncidents lists the incidents, the newest first.
func (s *State) NewestIncidents() []*Incident {
	return slices.SortedFunc(maps.Values(s.Incidents), func(a, b *Incident) int { return cmp.Or(b.Start.Compare(a.Start), cmp.Compare(a.ID, b.ID)) })
}

// LogCounts sums up the server logs that a report was given. They are never stored.
type LogCounts struct {
	Deadlocks    int64 `json:"deadlocks"`
	SeenByProxy  int64 `json:"seen_by_proxy"` // of those; they are counted once
	Retried      int64 `json:"retried"`       // the victim's process lost again within 30 s, in the same statement
	LockWaits    int64 `json:"lock_waits"`
	LockTimeouts int64 `json:"lock_timeouts"`
	Skipped      int64 `json:"skipped"`    // entries that are too large
	Incomplete   int64 `json:"incomplete"` // deadlocks whose DETAIL is missing or cut
}
