package page

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/ui/report"
)

// The graph's measures, in pixels.
const (
	rowHeight   = 30
	letterWidth = 7.3
	// The width for arcs on the right grows with the number of tables, up to mostRoom. The left side gets half as much.
	leastRoom, roomPerTable, mostRoom = 80, 8, 360
	// maxArcs bounds the arcs that are in no cycle, the rarest being left out.
	maxArcs  = 1500
	maxLabel = 48 // letters
)

// A graph draws the tables as one column, in lock order, so that names never overlap however many there are. Arcs on the
// right run downward, and follow that order. Arcs on the left go against it.
type graph struct {
	Width, Height, Left, LabelWidth int
	Nodes                           []node
	room                            int
	LeftOut                         int
}

type node struct {
	Name, Label string
	Y           int
	Offending   bool
	Arcs        []arc
}

type arc struct {
	Path, Title string
	Offending   bool
}

// drawGraph draws some arrows, and the tables of an order that they touch.
func drawGraph(order []string, arrows []predict.Arrow) *graph {
	touched := map[string]bool{}
	for _, a := range arrows {
		touched[a.From], touched[a.To] = true, true
	}
	order = slices.DeleteFunc(slices.Clone(order), func(name string) bool { return !touched[name] })
	if len(order) == 0 {
		return nil
	}
	g := &graph{Height: rowHeight * len(order), room: min(leastRoom+roomPerTable*len(order), mostRoom)}
	place, letters := map[string]int{}, 0
	for i, name := range order {
		label := []rune(name)
		if len(label) > maxLabel {
			// Long names most often differ at their ends.
			label = slices.Concat(label[:maxLabel/2], []rune("…"), label[len(label)-maxLabel/2+1:])
		}
		place[name] = i
		letters = max(letters, len(label))
		g.Nodes = append(g.Nodes, node{Name: name, Label: string(label), Y: i * rowHeight})
	}
	g.Left = g.room / 2
	g.LabelWidth = int(letterWidth * float64(letters+6))
	g.Width = g.Left + g.LabelWidth + g.room
	counts := make([]int64, len(arrows))
	for i, a := range arrows {
		counts[i] = a.Count
	}
	slices.Sort(counts)
	// Arrows with a count above rarest are all drawn. Those whose count equals it are drawn until maxArcs is reached.
	rarest := counts[max(0, len(counts)-maxArcs)]
	above, _ := slices.BinarySearch(counts, rarest+1)
	room := maxArcs - (len(counts) - above)
	for _, a := range arrows {
		from := &g.Nodes[place[a.From]]
		to := &g.Nodes[place[a.To]]
		switch {
		case a.Offending:
			from.Offending = true
			to.Offending = true
		case from == to:
			continue
		case a.Count < rarest || a.Count == rarest && room == 0:
			g.LeftOut++
			continue
		case a.Count == rarest:
			room--
		}
		from.Arcs = append(from.Arcs, arc{g.arcPath(from.Y, to.Y), fmt.Sprintf("%s, then %s: %s", a.From, a.To, report.Count(a.Count, "time")), a.Offending})
	}
	return g
}

func (g *graph) arcPath(from, to int) string {
	x := g.Left + g.LabelWidth
	room := float64(g.room)
	if to <= from {
		x = g.Left
		room = -float64(g.Left)
	}
	// Longer arcs reach further out, but never past the edge. They leave below the middle of a label and arrive above it.
	rows := max(1, math.Abs(float64(to-from))/rowHeight)
	reach := x + int(1.25*room*(rows+1)/(rows+1+float64(g.room)/30))
	from = from + rowHeight/2 + 4
	to = to + rowHeight/2 - 4
	return fmt.Sprintf("M%d %d C%d %d %d %d %d %d", x, from, reach, from, reach, to, x, to)
}

// maxNeighbours bounds the tables that are listed on each side of one.
const maxNeighbours = 40

// neighbours are the tables that transactions lock before one and after it, the commonest first.
type neighbours struct {
	Before, After []neighbour
	LeftOut       int
}

type neighbour struct {
	predict.Arrow
	Table string
}

func neighboursIn(arrows []predict.Arrow) map[string]*neighbours {
	byTable := map[string]*neighbours{}
	add := func(to *neighbours, side *[]neighbour, n neighbour) {
		if len(*side) < maxNeighbours || n.Offending {
			*side = append(*side, n)
		} else {
			to.LeftOut++
		}
	}
	commonest := func(a, b predict.Arrow) int { return cmp.Compare(b.Count, a.Count) }
	for _, a := range slices.SortedStableFunc(slices.Values(arrows), commonest) {
		for _, table := range []string{a.From, a.To} {
			byTable[table] = cmp.Or(byTable[table], &neighbours{})
		}
		if a.From != a.To {
			add(byTable[a.From], &byTable[a.From].After, neighbour{a, a.To})
			add(byTable[a.To], &byTable[a.To].Before, neighbour{a, a.From})
		}
	}
	return byTable
}
