package store

import (
	"maps"
	"slices"
	"time"

	"pglockorder/internal/event"
)

// A Limit names a size limit that has made the audit drop something.
type Limit string

// The limits.
const (
	OnEdges       Limit = "edges"
	OnFindings    Limit = "findings"
	OnSteps       Limit = "pairs of statement and table in one transaction"
	OnBatch       Limit = "new transactions waiting to be analysed"
	OnPredictions Limit = "potential deadlocks in one report"
)

// Drop counts something that there was no room for.
func (s *State) Drop(limit Limit) {
	s.Dropped++
	s.Limits[limit]++
}

// Widen multiplies the limits on edges and texts by widerBy.
func (s *State) Widen() { s.scale = widerBy }

// Narrow undoes Widen. Edges and texts that are already stored stay, even if they exceed the limits.
func (s *State) Narrow() { s.scale = 1 }

// AddTransaction is AddText for the text of a whole transaction. It stores the text only while at least half of the room for
// texts is free, which leaves the rest for single statements.
func (s *State) AddTransaction(text string) TextID {
	if s.textBytes >= s.scale*maxTextBytes/2 {
		return Hash(text)
	}
	return s.AddText(text)
}

// Forget drops whatever was last seen before the given time: edges, findings, and the counts of transactions that enforce
// would reject. It reports whether it dropped anything.
func (s *State) Forget(before time.Time) bool {
	count := len(s.Edges) + len(s.Observations) + len(s.Incidents)
	maps.DeleteFunc(s.Incidents, func(_ event.ID, i *Incident) bool { return i.End.Before(before) })
	maps.DeleteFunc(s.Observations, func(_ string, o *Observation) bool { return o.Last.Before(before) })
	isOld := func(e *Edge) bool { return e.Last.Before(before) }
	if slices.ContainsFunc(s.Edges, isOld) {
		kept := slices.DeleteFunc(s.Edges, isOld)
		s.Edges = []*Edge{}
		clear(s.edgeIndex)
		clear(s.variants)
		scale := s.scale
		s.Widen()
		for _, e := range kept {
			s.AddEdge(e)
		}
		s.scale = scale
		s.usedBytes = 0
		s.MakeRoomForTexts()
	}
	return s.forgetRejectable(before) || len(s.Edges)+len(s.Observations)+len(s.Incidents) < count
}

func (s *State) forgetRejectable(before time.Time) (forgot bool) {
	for _, counts := range []map[string]*Traffic{s.Applications, s.Kinds} {
		for _, t := range counts {
			// Counts from format version 1 have no LastRejectable, so they are kept as long as any finding remains.
			undated := t.LastRejectable.IsZero() && len(s.Observations) > 0
			if t.Rejectable > 0 && t.LastRejectable.Before(before) && !undated {
				*t = Traffic{Transactions: t.Transactions}
				forgot = true
			}
		}
	}
	return forgot
}
