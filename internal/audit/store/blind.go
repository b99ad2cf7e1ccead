package store

import (
	"slices"
	"time"

	"pglockorder/internal/event"
)

// A BlindSpot is a reason why the audit may have missed a deadlock, such as traffic that bypassed the proxy.
type BlindSpot string

// The blind spots. State files hold these names.
const (
	NoSQL           BlindSpot = "no_sql"
	NoCatalog       BlindSpot = "no_catalog"
	UnseenDeadlocks BlindSpot = "unseen_deadlocks"
	UnseenWrites    BlindSpot = "unseen_writes"
)

// NoteBlindSpot stores a blind spot explicitly. One that is only derived from the state, such as NoSQL, would disappear once
// other runs are merged in.
func (s *State) NoteBlindSpot(spot BlindSpot, at time.Time) {
	if at.After(s.Blind[spot]) {
		s.Blind[spot] = at.UTC().Truncate(time.Second)
	}
}

// BlindSpots lists the blind spots that were noted at or after since, and those that follow from the state's own contents.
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
