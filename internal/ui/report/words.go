package report

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

// Count spells a number with its noun.
func Count[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Applications lists applications by name.
func Applications(names ...string) string {
	shown := make([]string, len(names))
	for i, name := range names {
		shown[i] = cmp.Or(event.OneLine(name), "(unnamed)")
	}
	return strings.Join(shown, ", ")
}

// Seen says how often, when and from where.
func Seen(f predict.Finding) string {
	t, verb := f.Tally, "Seen"
	if len(f.Edges) > 0 {
		verb = "Its statements ran" // which is not how often it has deadlocked
	}
	if t.Last.IsZero() {
		return fmt.Sprintf("%s %s.", verb, Count(t.Count, "time"))
	}
	when := "at " + t.Last.UTC().Format(time.DateTime)
	if !t.First.Equal(t.Last) {
		when = fmt.Sprintf("first %s, last %s", t.First.UTC().Format(time.DateTime), t.Last.UTC().Format(time.DateTime))
	}
	return fmt.Sprintf("%s %s, %s UTC, from %s.", verb, Count(t.Count, "time"), when, Applications(t.Applications...))
}

// Share formats part/whole as a percentage. It gives 0.0% or 100.0% only when that is exact.
func Share(part, whole int64) string {
	percent := 100 * float64(part) / float64(max(whole, 1))
	if part > 0 && part < whole {
		percent = min(max(percent, 0.1), 99.9)
	}
	return fmt.Sprintf("%.1f%%", percent)
}

// Coverage says how many statements were analysed.
func Coverage(c store.Coverage) string {
	return fmt.Sprintf("%s of %s fully analysed, %d in part, %d not at all", Share(c.Full, c.Total()), Count(c.Total(), "statement"), c.Partial, c.None)
}
