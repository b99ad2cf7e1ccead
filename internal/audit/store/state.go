// Package store holds what the audit knows, and reads and writes it as a state file.
package store

import (
	"cmp"
	"hash/fnv"
	"maps"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/callsite"
	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// Limits of a State. Past one, what is new is counted in Dropped, and what is known is still counted.
const (
	maxEdges = 100_000
	// widerBy multiplies the limits on edges and texts, under check and in commands that soon exit.
	widerBy         = 10
	maxTables       = 20_000
	maxObservations = 10_000
	maxGaps         = 2_000
	MaxApplications = 1_000
	maxTextBytes    = 24 << 20
	maxText         = 1000 // of one statement
	maxNamed        = 8    // applications of one tally, and statements of one observation
	maxSteps        = 200  // of one observation
	// errorRoom is the part of maxObservations that advice cannot take.
	errorRoom = 2_000
	textCost  = 64 // bytes that a text takes besides its own
)

// OtherApplications stands for those past MaxApplications.
const OtherApplications = "(others)"

// A State is all that the audit knows. It holds no row values.
type State struct {
	Format       string                     `json:"format"`
	Version      int                        `json:"version"`
	Coverage     Coverage                   `json:"coverage"`
	Dropped      int64                      `json:"dropped"`
	Limits       map[Limit]int64            `json:"limits,omitempty"` // what each has dropped
	Kinds        map[string]*Traffic        `json:"kinds,omitempty"`  // of transaction, by name
	Wrappers     int64                      `json:"wrappers"`         // transactions that look like a test suite's
	Applications map[string]*Traffic        `json:"applications"`
	Observations map[string]*Observation    `json:"observations"` // by finding id
	Gaps         map[event.Fingerprint]*Gap `json:"gaps"`
	Tables       map[string]Table           `json:"tables"`
	Order        []Listing                  `json:"order,omitempty"` // the latest that was configured
	Texts        map[TextID]string          `json:"-"`               // these two are written piece by piece
	Edges        []*Edge                    `json:"-"`

	scale     int // of the limits on edges and texts
	edgeIndex map[uint64]*Edge
	variants  map[uint64]int // how many edges differ from this one only in their advisory keys
	textBytes int
	usedBytes int // of the texts that edges used when the others were last dropped
}

// A TextID names a statement's text.
type TextID = event.Fingerprint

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
}

// A Listing is an entry of the config's order, as it was written there.
type Listing struct {
	Table     string         `json:"table"`
	Key       []event.Column `json:"key,omitempty"`
	AnyOrder  bool           `json:"any_order,omitempty"`
	GuardedBy string         `json:"guarded_by,omitempty"`
}

// A Table gives the parts of a table's name, and its key.
type Table struct {
	Schema string         `json:"schema,omitempty"`
	Name   string         `json:"name"`
	Key    []event.Column `json:"key,omitempty"`
	Rank   int            `json:"rank,omitempty"` // in the configured order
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

// Kind is a rule's name or one of the constants.
type Kind string

// The kinds of finding that are not rules.
const (
	Deadlock          Kind = "deadlock"
	PotentialDeadlock Kind = "potential_deadlock"
	RetryStorm        Kind = "retry_storm"
	IdleHoldingLocks  Kind = "idle_holding_locks"
	DDLWithoutTimeout Kind = "ddl_without_timeout"
)

// Severity says whether a finding fails `check`.
type Severity string

// The severities.
const (
	Error  Severity = "error"
	Advice Severity = "advice"
)

// A Column is a transaction of a deadlock, which takes one lock and then waits for the next column's.
type Column struct {
	Name         string   `json:"name,omitempty"` // of its action, job or route
	Applications []string `json:"applications"`
	Takes        Move     `json:"takes"`
	WaitsFor     Move     `json:"waits_for"`
	// Change is set if its second move is the one to change.
	Change bool `json:"change,omitempty"`
	// Transaction is the first run of each of its statements that locked something.
	Transaction string `json:"transaction,omitempty"`
}

// A Move is a lock with a statement that takes it.
type Move struct {
	Table     string `json:"table"`
	Lock      string `json:"lock"`
	Statement string `json:"statement"`
	File      string `json:"file,omitempty"`
	Line      int    `json:"line,omitempty"`
}

// NewMove reads the place from the statement's comments.
func NewMove(table, lock, statement string) Move {
	site := callsite.Of(statement)
	return Move{Table: table, Lock: lock, Statement: statement, File: site.File, Line: site.Line}
}

// An Observation is a finding that was seen happening, unlike a potential deadlock.
type Observation struct {
	Kind       Kind     `json:"kind"`
	Severity   Severity `json:"severity"`
	Summary    string   `json:"summary"`
	Tables     []string `json:"tables"`
	Statements []string `json:"statements"`
	Tally
	Fix string `json:"fix"`
	// Fingerprints are those of the statements at fault, if listing them under `ignore` ends the finding.
	Fingerprints []event.Fingerprint `json:"fingerprints,omitempty"`
	// Steps are what a baseline has to accept for the finding to pass.
	Steps     []event.Step `json:"steps,omitempty"`
	Databases []string     `json:"databases,omitempty"`
	// Interleaving has a column for each transaction of a deadlock.
	Interleaving []Column `json:"interleaving,omitempty"`
	// Novel is set if an audit of format version 1 would not have made it an error.
	Novel bool `json:"novel,omitempty"`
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
		Applications: map[string]*Traffic{}, Observations: map[string]*Observation{}, Gaps: map[event.Fingerprint]*Gap{},
		Tables: map[string]Table{}, Texts: map[TextID]string{}, Edges: []*Edge{}, edgeIndex: map[uint64]*Edge{}, variants: map[uint64]int{},
	}
}

// Hash names a list of words. Its values are in users' files, so it must never change.
func Hash(parts ...string) event.Fingerprint {
	h := fnv.New64a()
	h.Write([]byte(strings.Join(parts, "\x00")))
	return event.Fingerprint(h.Sum64())
}

// Shorten keeps both ends of a long statement, since call-site comments stand at either.
func Shorten(text string) string { return ShortenTo(text, maxText) }

// ShortenTo is Shorten to some length. A comment at the end is kept whole, if it takes no more than half.
func ShortenTo(text string, length int) string {
	if len(text) <= length {
		return text
	}
	tail := length / 4
	if comment := len(text) - strings.LastIndex(text, "/*"); comment <= length/2 {
		tail = max(tail, comment)
	}
	return event.Clip(text, length-tail-len(" ... ")) + " " + strings.ToValidUTF8(text[len(text)-tail:], "")
}

// AddText keeps a statement's text, if there is room.
func (s *State) AddText(text string) TextID {
	id := Hash(text)
	if _, known := s.Texts[id]; !known && s.textBytes < s.scale*maxTextBytes {
		s.Texts[id] = text
		s.textBytes = s.textBytes + len(text) + textCost
	}
	return id
}

// MakeRoomForTexts drops the texts that no edge uses. A comment with a trace id makes every text a new one.
func (s *State) MakeRoomForTexts() {
	const worthwhile = maxTextBytes / 16
	if s.textBytes < s.usedBytes+worthwhile {
		return
	}
	used := make(map[TextID]string, len(s.Texts))
	s.textBytes = 0
	for _, e := range s.Edges {
		for _, use := range e.Uses {
			for _, id := range [...]TextID{use.Held, use.Wants, use.Transaction, e.Statement} {
				if text, kept := s.Texts[id]; kept && used[id] == "" {
					used[id] = text
					s.textBytes = s.textBytes + len(text) + textCost
				}
			}
		}
	}
	s.Texts = used
	s.usedBytes = s.textBytes
}

// Text returns the text with an id.
func (s *State) Text(id TextID) string { return cmp.Or(s.Texts[id], "(statement not kept)") }

// AddTable notes a table, and returns the name that edges call it by.
func (s *State) AddTable(t *lock.Table) string {
	name := t.String()
	if _, known := s.Tables[name]; known || len(s.Tables) < maxTables { // a migration may have changed its key
		s.Tables[name] = Table{t.Schema, t.Name, event.ClaimOf(&lock.Claim{Table: t}).Key, t.Rank}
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

// AddObservation counts an observation under its finding's id.
func (s *State) AddObservation(id string, o *Observation) {
	known := s.Observations[id]
	if known == nil {
		if room := maxObservations - len(s.Observations); room <= 0 || room <= errorRoom && o.Severity != Error {
			s.Drop(OnFindings)
			return
		}
		known = new(*o)
		s.Observations[id] = known
		known.Tally = Tally{}
	}
	known.AddTally(o.Tally)
	if o.Severity == Error {
		known.Severity = Error
	}
	known.Novel = known.Novel && o.Novel
	known.Statements = Union(known.Statements, o.Statements, maxNamed)
	known.Databases = Union(known.Databases, o.Databases, maxNamed)
	known.Steps = Union(known.Steps, o.Steps, maxSteps)
}

// Union returns a list with the items of another that it lacks, up to some length. It changes neither.
func Union[T comparable](list, more []T, most int) []T {
	for _, item := range more {
		if len(list) < most && !slices.Contains(list, item) {
			list = append(slices.Clip(list), item)
		}
	}
	return list
}

// AddGap counts a gap. With no room left, the rarer half are forgotten.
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

// Uncatalogued reports whether statements ran while their database's catalog could not be read.
func (s *State) Uncatalogued() bool {
	for _, g := range s.Gaps {
		if g.Reason == event.NoCatalog {
			return true
		}
	}
	return false
}

// AddTraffic counts an application's transactions.
func (s *State) AddTraffic(application string, t Traffic) { addTraffic(s.Applications, application, t) }

// AddKind counts the transactions of one kind.
func (s *State) AddKind(name string, t Traffic) { addTraffic(s.Kinds, name, t) }

func addTraffic(counts map[string]*Traffic, name string, t Traffic) {
	// Those that enforce would reject matter most, so they have as much room again.
	if counts[name] == nil && len(counts) >= MaxApplications && (t.Rejectable == 0 || len(counts) >= 2*MaxApplications) {
		name = OtherApplications
	}
	if counts[name] == nil {
		counts[name] = &Traffic{}
	}
	counts[name].Transactions += t.Transactions
	counts[name].Rejectable += t.Rejectable
	if t.Rejectable > 0 && t.LastRejectable.After(counts[name].LastRejectable) {
		counts[name].LastRejectable = t.LastRejectable
	}
}

// Merge adds what other knows, and shares no memory with it that either may change.
func (s *State) Merge(other *State) {
	s.Coverage = Coverage{s.Coverage.Full + other.Coverage.Full, s.Coverage.Partial + other.Coverage.Partial, s.Coverage.None + other.Coverage.None}
	s.Dropped += other.Dropped
	s.Wrappers += other.Wrappers
	if len(other.Order) > 0 {
		s.Order = other.Order
	}
	for name, t := range other.Applications {
		s.AddTraffic(name, *t)
	}
	for name, t := range other.Kinds {
		s.AddKind(name, *t)
	}
	for limit, count := range other.Limits {
		s.Limits[limit] += count
	}
	for id, o := range other.Observations {
		s.AddObservation(id, o)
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
	for _, e := range other.Edges {
		s.AddEdge(e)
	}
}
