package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
)

// An Arrow says that transactions lock one table and then another, or the same in both directions.
type Arrow struct {
	From      string `json:"from"`
	To        string `json:"to"`
	Count     int64  `json:"count"`
	Offending bool   `json:"offending,omitempty"`

	toParent bool
}

// arrows sums up, by table, the edges between locks that keep an order.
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

// marked marks the arrows of some cycles, adding those that are missing.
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
