// Package store holds what the audit knows, and reads and writes it as a state file.
package store

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// Limits of a State. Once one is reached, new items are dropped and counted in Dropped. Items that are already stored go on
// being counted.
const (
	maxEdges = 100_000
	// widerBy multiplies the limits on edges and texts under `pglockorder check` and in other short-lived commands.
	widerBy         = 10
	maxTables       = 20_000
	maxObservations = 10_000
	maxFallen       = 2_000
	maxGaps         = 2_000
	MaxApplications = 1_000
	maxTextBytes    = 24 << 20
	maxText         = 4000 // of one statement
	maxNamed        = 8    // applications of one tally, and statements of one observation
	maxSteps        = 200  // of one observation
	// errorRoom is the part of maxObservations that is reserved for errors, so that advice cannot fill the state.
	errorRoom = 2_000
	textCost  = 64 // bytes of overhead charged for each text
)

// OtherApplications is the name under which applications are counted once there are MaxApplications.
const OtherApplications = "(others)"

// A State is all that the audit knows. It holds no row values.
type State struct {
	Format       string                     `json:"format"`
	Version      int                        `json:"version"`
	Coverage     Coverage                   `json:"coverage"`
	Dropped      int64                      `json:"dropped"`
	Limits       map[Limit]int64            `json:"limits,omitempty"` // the number dropped by each limit
	Kinds        map[string]*Traffic        `json:"kinds,omitempty"`  // by the name of a kind of transaction
	Wrappers     int64                      `json:"wrappers"`         // transactions that seem to wrap a test
	Applications map[string]*Traffic        `json:"applications"`
	Observations map[string]*Observation    `json:"observations"` // by finding id
	Gaps         map[event.Fingerprint]*Gap `json:"gaps"`
	Tables       map[string]TableInfo       `json:"tables"`
	Order        []Listing                  `json:"order,omitempty"` // the latest that was configured
	Blind        map[BlindSpot]time.Time    `json:"blind,omitempty"` // when each was last noted
	Fallen       []FallenGate               `json:"fallen_gates,omitempty"`
	Outlines     map[TextID]*LockOutline    `json:"outlines,omitempty"` // by the id of the transaction's text
	Proofs       map[string]*FindingProof   `json:"proofs,omitempty"`   // by finding id
	Incidents    map[event.ID]*Incident     `json:"incidents,omitempty"`
	Logged       *LogCounts                 `json:"-"`
	Texts        map[TextID]string          `json:"-"` // Write streams Texts and Edges itself
	Edges        []*Edge                    `json:"-"`

	scale     int // multiplies the limits on edges and texts
	edgeIndex map[uint64]*Edge
	variants  map[uint64]int // by loose id: how many edges are kept that differ only in their advisory keys
	textBytes int
	usedBytes int // what textBytes was after MakeRoomForTexts last dropped the unused texts
}

// Coverage counts statements by how much of their locking is known.
type Coverage struct {
	Full    int64 `json:"full"`
	Partial int64 `json:"partial"`
	None    int64 `json:"none"`
}

// Total is the number of statements.
func (c Coverage) Total() int64 { return c.Full + c.Partial + c.None }

// Traffic counts one application's transactions.
type Traffic struct {
	Transactions   int64     `json:"transactions"`
	Rejectable     int64     `json:"would_reject"`
	LastRejectable time.Time `json:"last_would_reject,omitzero"`
	// Senders names the applications that run a kind of transaction.
	Senders []string `json:"senders,omitempty"`
}

// A Listing is an entry of the config's order, as it was written there.
type Listing struct {
	Table     string             `json:"table"`
	Key       []event.SortColumn `json:"key,omitempty"`
	AnyOrder  bool               `json:"any_order,omitempty"`
	GuardedBy string             `json:"guarded_by,omitempty"`
}

// A TableInfo gives the parts of a table's name, and its key.
type TableInfo struct {
	Schema   string             `json:"schema,omitempty"`
	Name     string             `json:"name"`
	Key      []event.SortColumn `json:"key,omitempty"`
	Rank     int                `json:"rank,omitempty"` // in the configured order
	Keys     lock.TableKeys     `json:"keys,omitzero"`
	Bytewise []string           `json:"bytewise,omitempty"` // see lock.Key
}

// A Tally says how often something was seen, when, and from whom.
type Tally struct {
	Count        int64     `json:"count"`
	First        time.Time `json:"first_seen"`
	Last         time.Time `json:"last_seen"`
	Applications []string  `json:"applications"`
}

// AddTally adds another tally to t.
func (t *Tally) AddTally(other Tally) {
	if t.Count == 0 || other.First.Before(t.First) {
		t.First = other.First
	}
	t.Count += other.Count
	if other.Last.After(t.Last) {
		t.Last = other.Last
	}
	for _, name := range other.Applications {
		if at, known := slices.BinarySearch(t.Applications, name); !known && len(t.Applications) < maxNamed {
			t.Applications = slices.Insert(t.Applications, at, name)
		}
	}
}

// A Gap is a statement whose locks are not all known.
type Gap struct {
	Statement string `json:"statement"`
	Reason    string `json:"reason"`
	Count     int64  `json:"count"`
}

// NewState returns an empty state.
func NewState() *State {
	return &State{
		Format: formatName, Version: formatVersion, scale: 1, Limits: map[Limit]int64{}, Kinds: map[string]*Traffic{},
		Blind: map[BlindSpot]time.Time{}, Applications: map[string]*Traffic{}, Observations: map[string]*Observation{}, Gaps: map[event.Fingerprint]*Gap{},
		Tables: map[string]TableInfo{}, Texts: map[TextID]string{}, Outlines: map[TextID]*LockOutline{}, Proofs: map[string]*FindingProof{},
		Incidents: map[event.ID]*Incident{},
		Edges:     []*Edge{}, edgeIndex: map[uint64]*Edge{}, variants: map[uint64]int{},
	}
}

// AddTable notes a table, and returns the name that edges call it by.
func (s *State) AddTable(t *lock.Table) string {
	name := t.String()
	if _, known := s.Tables[name]; known || len(s.Tables) < maxTables { // a migration may have changed its key
		kind := event.ClaimOf(&lock.Claim{Table: t})
		s.Tables[name] = TableInfo{Schema: t.Schema, Name: t.Name, Key: kind.Key, Rank: t.Rank, Keys: t.Keys, Bytewise: kind.Bytewise}
	}
	return name
}

// AddEdge counts an edge, and keeps no reference to it.
func (s *State) AddEdge(e *Edge) {
	id, loose := e.ids()
	if id != loose && s.edgeIndex[id] == nil {
		if s.variants[loose] == MaxVariants {
			id = loose
		} else if len(s.Edges) < s.scale*maxEdges {
			s.variants[loose]++
		}
	}
	switch known := s.edgeIndex[id]; {
	case known != nil:
		known.merge(e)
	case len(s.Edges) < s.scale*maxEdges:
		s.Edges = append(s.Edges, e.Clone())
		s.edgeIndex[id] = s.Edges[len(s.Edges)-1]
	default:
		s.Drop(OnEdges)
	}
}

// AddGap counts a gap. When there are maxGaps already, it first forgets the half with the lowest counts.
func (s *State) AddGap(id event.Fingerprint, g Gap) {
	if known := s.Gaps[id]; known != nil {
		known.Count += g.Count
		return
	}
	if len(s.Gaps) >= maxGaps {
		byCount := slices.SortedFunc(maps.Keys(s.Gaps), func(a, b event.Fingerprint) int { return cmp.Compare(s.Gaps[a].Count, s.Gaps[b].Count) })
		for _, rare := range byCount[:maxGaps/2] {
			delete(s.Gaps, rare)
		}
	}
	s.Gaps[id] = &g
}

// AddTraffic counts an application's transactions.
func (s *State) AddTraffic(application string, t Traffic) { addTraffic(s.Applications, application, t) }

// AddKind counts the transactions of one kind.
func (s *State) AddKind(name string, t Traffic) { addTraffic(s.Kinds, name, t) }

func addTraffic(counts map[string]*Traffic, name string, t Traffic) {
	// Names with transactions that enforce would reject matter most, so their limit is twice as high.
	if counts[name] == nil && len(counts) >= MaxApplications && (t.Rejectable == 0 || len(counts) >= 2*MaxApplications) {
		name = OtherApplications
	}
	if counts[name] == nil {
		counts[name] = &Traffic{}
	}
	counts[name].Transactions += t.Transactions
	counts[name].Rejectable += t.Rejectable
	counts[name].Senders = Union(counts[name].Senders, t.Senders, maxNamed)
	if t.Rejectable > 0 && t.LastRejectable.After(counts[name].LastRejectable) {
		counts[name].LastRejectable = t.LastRejectable
	}
}

// Merge adds what other knows, and shares no memory with it that either may change.
func (s *State) Merge(other *State) {
	s.Coverage = Coverage{s.Coverage.Full + other.Coverage.Full, s.Coverage.Partial + other.Coverage.Partial, s.Coverage.None + other.Coverage.None}
	s.Dropped += other.Dropped
	s.Wrappers += other.Wrappers
	s.AddFallen(other.Fallen...)
	if len(other.Order) > 0 {
		s.Order = other.Order
	}
	for name, t := range other.Applications {
		s.AddTraffic(name, *t)
	}
	for name, t := range other.Kinds {
		s.AddKind(name, *t)
	}
	for spot, at := range other.Blind {
		s.NoteBlindSpot(spot, at)
	}
	for limit, count := range other.Limits {
		s.Limits[limit] += count
	}
	for id, o := range other.Observations {
		s.AddObservation(id, o)
	}
	for _, incident := range other.Incidents {
		s.AddIncident(incident)
	}
	for id, p := range other.Proofs {
		s.AddProof(id, p)
	}
	for id, g := range other.Gaps {
		s.AddGap(id, *g)
	}
	for name, t := range other.Tables {
		if len(s.Tables) < maxTables {
			s.Tables[name] = t
		}
	}
	s.MakeRoomForTexts()
	for _, text := range other.Texts {
		s.AddText(text)
	}
	for id, outline := range other.Outlines {
		s.AddOutline(id, outline)
	}
	for _, e := range other.Edges {
		s.AddEdge(e)
	}
}
