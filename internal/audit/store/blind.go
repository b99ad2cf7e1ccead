package store

import (
	"slices"
	"time"

	"pglockorder/internal/event"
)

// A BlindSpot is a reason why a run's findings may lack a deadlock that its traffic has.
type BlindSpot string

// The blind spots. State files hold these names.
const (
	NoSQL           BlindSpot = "no_sql"
	NoCatalog       BlindSpot = "no_catalog"
	UnseenDeadlocks BlindSpot = "unseen_deadlocks"
	UnseenWrites    BlindSpot = "unseen_writes"
)

// NoteBlindSpot records one for good, since it would not show any more once other runs have been merged in.
func (s *State) NoteBlindSpot(spot BlindSpot, at time.Time) {
	if at.After(s.Blind[spot]) {
		s.Blind[spot] = at.UTC().Truncate(time.Second)
	}
}

// BlindSpots lists those that were noted since some time, and those that the state shows by itself.
func (s *State) BlindSpots(since time.Time) (spots []BlindSpot) {
	for spot, at := range s.Blind {
		if !at.Before(since) {
			spots = append(spots, spot)
		}
	}
	if s.Coverage.Total() == 0 {
		spots = append(spots, NoSQL)
	}
	for _, g := range s.Gaps {
		if g.Reason == event.NoCatalog {
			spots = append(spots, NoCatalog)
		}
	}
	slices.Sort(spots)
	return slices.Compact(spots)
}
