package page

import (
	"fmt"
	"slices"
	"time"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/telemetry/history"
	"pglockorder/internal/ui/report"
)

// A chart has a unit of width for each sample, and a height of 100.
type chart struct {
	Width, MostWaiting, Deadlocks int
	Unwatched                     int // the width, from the left, of the time before this proxy started
	Bars                          []bar
}

type bar struct {
	X, Y     int
	Deadlock bool
	Title    string
	Incident *store.Incident // a pile-up that overlaps this period, if any
}

// withIncidents adds to the samples from before the proxy started what the incidents of its state say of them.
func withIncidents(past history.Past, incidents []*store.Incident) history.Past {
	past.Samples = slices.Clone(past.Samples)
	for _, i := range incidents {
		for x := range past.Samples {
			if s := &past.Samples[x]; i.End.Before(past.Began) && overlaps(i, *s) {
				s.Waiting = max(s.Waiting, i.Peak)
				if i.IsDeadlock() {
					s.Deadlocks++
				}
			}
		}
	}
	return past
}

func overlaps(i *store.Incident, s history.Sample) bool {
	return i.Start.Before(s.Start.Add(history.Period)) && !i.End.Before(s.Start)
}

func drawChart(past history.Past, incidents []*store.Incident) chart {
	past = withIncidents(past, incidents)
	const height, tallest, lowest = 100, 85, 4 // the top is for the marks of deadlocks
	c := chart{Width: len(past.Samples)}
	for _, s := range past.Samples {
		c.MostWaiting = max(c.MostWaiting, s.Waiting)
		c.Deadlocks += s.Deadlocks
		if s.Start.Add(history.Period).Before(past.Began) {
			c.Unwatched++
		}
	}
	for x, s := range past.Samples {
		if s.Waiting == 0 && s.Deadlocks == 0 {
			continue
		}
		b := bar{X: x, Y: height, Deadlock: s.Deadlocks > 0}
		if s.Waiting > 0 {
			b.Y -= max(lowest, tallest*s.Waiting/c.MostWaiting)
		}
		b.Title = fmt.Sprintf("%s UTC: %d waiting, %s", s.Start.UTC().Format(time.TimeOnly), s.Waiting, report.Count(s.Deadlocks, "deadlock"))
		for _, incident := range incidents {
			if !incident.IsDeadlock() && overlaps(incident, s) {
				b.Incident = incident
			}
		}
		c.Bars = append(c.Bars, b)
	}
	return c
}

// A timeline is one party's row in the picture of a deadlock. Took and Asked say when it took its lock and when it began to
// wait, as percentages of the picture's width.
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
