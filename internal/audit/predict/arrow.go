package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
)

// An Arrow says that transactions lock table From and then table To. If the two are the same table, they lock several of its
// rows. Offending is set if the arrow is part of a likely deadlock.
type Arrow struct {
	From      string `json:"from"`
	To        string `json:"to"`
	Count     int64  `json:"count"`
	Offending bool   `json:"offending,omitempty"`

	toParent bool
}

// arrows sums up the edges that the ordering rules apply to, giving one arrow for each pair of tables.
func (byPair pairs) arrows() []Arrow {
	arrows := make([]Arrow, 0, len(byPair))
	for _, e := range byPair {
		if !isJudged(e) {
			continue
		}
		if a := (Arrow{From: e.Held.Table, To: e.Wants.Table}); len(arrows) == 0 || compareArrows(arrows[len(arrows)-1], a) != 0 {
			arrows = append(arrows, a)
		}
		arrows[len(arrows)-1].Count += e.Count
		arrows[len(arrows)-1].toParent = arrows[len(arrows)-1].toParent || e.Has(store.ToParent)
	}
	return arrows
}

func compareArrows(a, b Arrow) int {
	return comparePairs(tablePair{from: a.From, to: a.To}, tablePair{from: b.From, to: b.To})
}

// marked sets Offending on the arrows that the cycles pass through, and adds any of those arrows that are missing.
func marked(arrows []Arrow, cycles []cycle) []Arrow {
	for _, c := range cycles {
		for _, e := range c {
			a := Arrow{From: e.Held.Table, To: e.Wants.Table, Count: e.Count}
			i, known := slices.BinarySearchFunc(arrows, a, compareArrows)
			if !known {
				arrows = slices.Insert(arrows, i, a)
			}
			arrows[i].Offending = true
		}
	}
	return arrows
}
