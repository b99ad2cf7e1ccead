package predict

import "pglockorder/internal/audit/store"

// VersionOneCycles returns, by id, the tables of the cycles that an audit of format version 1 would have found, for baselines of that version.
// It knew nothing of families, evidence or the novel kinds of edge, and went by traffic alone.
func VersionOneCycles(s *store.State) map[string][]string {
	old := store.NewState()
	old.Widen()
	for _, e := range s.Edges {
		if e.Has(store.Novel) {
			continue
		}
		plain := store.Edge{EdgeKey: e.EdgeKey, Gates: e.Gates, Tally: e.Tally, Uses: e.Uses}
		plain.Statement = 0
		plain.Traits = 0
		old.AddEdge(&plain)
	}
	byPair := pairsOf(old)
	cycles, _ := byPair.cycles(&Order{Tables: arrange(byPair.arrows())})
	ids := map[string][]string{}
	for _, c := range cycles {
		ids[cycleID(kindOf(c), c.tables())] = c.tables()
	}
	return ids
}
