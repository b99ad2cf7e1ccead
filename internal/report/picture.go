package report

import (
	"fmt"
	"math"
	"slices"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/event"
)

// The graph's measures, in pixels.
const (
	rowHeight   = 30
	letterWidth = 7.3
	// The room for arcs grows with the tables, up to so much on the right, and half of it on the left.
	leastRoom, roomPerTable, mostRoom = 80, 8, 360
	// maxArcs bounds the arcs that are in no cycle, the rarest being left out.
	maxArcs  = 1500
	maxLabel = 48 // letters
)

// A graph lists tables in the order that the least traffic breaks, so that names never overlap however many there are.
// Arcs on the right run down, with that order; those on the left run against it.
type graph struct {
	ID                              string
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
func drawGraph(id string, order []string, arrows []predict.Arrow) *graph {
	touched := map[string]bool{}
	for _, a := range arrows {
		touched[a.From], touched[a.To] = true, true
	}
	order = slices.DeleteFunc(slices.Clone(order), func(name string) bool { return !touched[name] })
	if len(order) == 0 {
		return nil
	}
	g := &graph{ID: id, Height: rowHeight * len(order), room: min(leastRoom+roomPerTable*len(order), mostRoom)}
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
	// Arrows above this count all fit. Those that equal it get the room that is left.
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
		from.Arcs = append(from.Arcs, arc{g.arcPath(from.Y, to.Y), fmt.Sprintf("%s, then %s: %s", a.From, a.To, Count(a.Count, "time")), a.Offending})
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

// A seat is one party's place in the picture of a cycle, with the arrow to the party that it waits for.
type seat struct {
	event.Party
	X, Y  int
	Arrow string
}

// drawRing places the parties on a circle around the origin.
func drawRing(d *event.Deadlock) []seat {
	const radius, gap = 80.0, 0.32 // the angle that an arrow leaves free around a party
	at := func(angle float64) (int, int) {
		return int(math.Round(-radius * math.Cos(angle))), int(math.Round(-radius * math.Sin(angle)))
	}
	step := 2 * math.Pi / float64(len(d.Cycle))
	seats := make([]seat, len(d.Cycle))
	for i, p := range d.Cycle {
		angle := step * float64(i)
		free := min(gap, step/2.2)
		x1, y1 := at(angle + free)
		x2, y2 := at(angle + step - free)
		seats[i] = seat{Party: p, Arrow: fmt.Sprintf("M%d %d A%g %g 0 0 1 %d %d", x1, y1, radius, radius, x2, y2)}
		seats[i].X, seats[i].Y = at(angle)
	}
	return seats
}

// A timeline says where, in percent of the time up to the deadlock, a party took its lock and began to wait.
type timeline struct {
	event.Party
	Took, Asked int
}

func drawTimelines(d *event.Deadlock) []timeline {
	const usable = 96 // the rest keeps the last wait visible
	span := 1e-6
	for _, p := range d.Cycle {
		span = max(span, p.Holds.Age, p.Wants.Age)
	}
	lines := make([]timeline, len(d.Cycle))
	for i, p := range d.Cycle {
		lines[i] = timeline{p, int(usable * (1 - p.Holds.Age/span)), int(usable * (1 - p.Wants.Age/span))}
	}
	return lines
}
