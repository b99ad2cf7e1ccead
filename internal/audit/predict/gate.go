package predict

import (
	"slices"

	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

// A separation says how surely a common gate keeps two transactions from competing for a row.
type separation uint8

const (
	_ separation = iota // nothing keeps them apart
	// apartIfTaken and apartIfSameKey each need an assumption: that a function does not skip the gate, or that transactions
	// which reach the same rows also use the same key of the gate.
	apartIfTaken
	apartIfSameKey
	apart
)

// separates compares the gates of two transactions. Keys are mostly unknown. If both gates are parents of the tables behind
// them, it is taken for granted that the same rows have the same parent, until the gate falls.
func separates(g, other store.Gate) (result separation) {
	isAssumed := !g.Fallen && !other.Fallen
	switch {
	case g.Table != other.Table:
	case g.Mode.OnTable() || other.Mode.OnTable():
		// A row lock comes with ROW SHARE at least.
		if max(g.Mode, lock.RowShare).Conflicts(max(other.Mode, lock.RowShare)) {
			result = apart
		}
	case !g.Mode.Conflicts(other.Mode):
	case g.Row != store.Varied && g.Row == other.Row, g.Owner && other.Owner && isAssumed:
		result = apart
	case g.Row.Overlaps(other.Row) && g.Deliberate && other.Deliberate && isAssumed:
		result = apartIfSameKey
	}
	if g.Unsure || other.Unsure {
		return min(result, apartIfTaken)
	}
	return result
}

// bestGate returns the gate that most surely keeps two edges apart.
func bestGate(e, other *store.Edge) (table string, best separation) {
	for _, gate := range e.Gates {
		for _, otherGate := range other.Gates {
			if found := separates(gate, otherGate); found > best {
				table = gate.Table
				best = found
			}
		}
	}
	return table, best
}

func areApart(e, other *store.Edge) bool {
	_, best := bestGate(e, other)
	return best == apart
}

// commonGate returns the table of a gate that both edges always take, and that is assumed to keep them apart. It is empty if
// there is none.
func commonGate(e, other *store.Edge) string {
	if table, best := bestGate(e, other); best >= apartIfSameKey {
		return table
	}
	return ""
}

// OwnGate returns the table of a gate that keeps two transactions from being at this same edge at once, or "".
func OwnGate(e *store.Edge) string { return commonGate(e, e) }

// withFallenGates returns a state whose edges say which of their gates have fallen: those under two of whose keys one row was
// seen, and those behind which a deadlock was. The result shares memory with s.
func withFallenGates(s *store.State) *store.State {
	fallen := map[store.FallenGate]bool{}
	for _, gate := range s.Fallen {
		fallen[gate] = true
	}
	deadlocked := map[[2]string]bool{} // by the held table and the wanted one
	for _, o := range s.Observations {
		for _, party := range o.Interleaving {
			deadlocked[[2]string{party.Takes.Table, party.WaitsFor.Table}] = true
		}
	}
	if len(fallen)+len(deadlocked) == 0 {
		return s
	}
	marked := new(*s)
	marked.Edges = slices.Clone(s.Edges)
	for i, e := range s.Edges {
		for n, gate := range e.Gates {
			isFallenFor := func(end store.End) bool {
				return fallen[store.FallenGate{Gate: s.Tables[gate.Table].Name, Table: s.Tables[end.Table].Name}]
			}
			if !isFallenFor(e.Held) && !isFallenFor(e.Wants) && !deadlocked[[2]string{e.Held.Table, e.Wants.Table}] {
				continue
			}
			if marked.Edges[i] == e {
				marked.Edges[i] = e.Clone()
			}
			marked.Edges[i].Gates[n].Fallen = true
		}
	}
	return marked
}

// prepare returns the state as it is analysed: with its fallen gates marked, and each family joined into one schema.
func prepare(s *store.State, families [][]string) *store.State {
	return joinFamilies(withFallenGates(s), families)
}
