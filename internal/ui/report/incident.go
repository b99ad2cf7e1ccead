package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

// Logged sums up the server logs of a report. It is empty if there were none.
func Logged(r *predict.Report) string {
	c := r.Logged
	if c == nil {
		return ""
	}
	text := fmt.Sprintf("The server's log has %s, %s and %s.", Count(c.Deadlocks, "deadlock"), Count(c.LockWaits, "long lock wait"), Count(c.LockTimeouts, "lock timeout"))
	for _, note := range []struct {
		count int64
		words string
	}{
		{c.SeenByProxy, "Deadlocks that a proxy saw too, and that count once"},
		{c.Retried, "Victims that lost again within 30 s"},
		{c.Incomplete, "Further deadlocks whose DETAIL is missing or cut, as with log_error_verbosity = terse"},
		{c.Skipped, "Entries of over 1 MiB that were skipped"},
	} {
		if note.count > 0 {
			text += fmt.Sprintf(" %s: %d.", note.words, note.count)
		}
	}
	return text
}

// OverTime counts a finding's logged deadlocks by the hour, or by the day if they span more than two. It gives the latest 24.
func OverTime(f predict.Finding) string {
	const most = 24
	period, layout := time.Hour, "01-02 15:04"
	if f.Last.Sub(f.First) > 48*time.Hour {
		period, layout = 24*time.Hour, time.DateOnly
	}
	counts := map[time.Time]int64{}
	for hour, count := range f.ByHour {
		counts[hour.UTC().Truncate(period)] += count
	}
	var items []string
	for _, at := range slices.SortedFunc(maps.Keys(counts), time.Time.Compare) {
		items = append(items, fmt.Sprintf("%s: %d", at.Format(layout), counts[at]))
	}
	if len(items) == 0 {
		return ""
	}
	return "Logged deadlocks over time: " + strings.Join(items[max(0, len(items)-most):], "; ") + "."
}

// IncidentSummary says in one line what happened.
func IncidentSummary(i *store.Incident) string {
	var names []string
	for _, root := range i.Roots {
		names = append(names, root.Title)
	}
	if !i.IsDeadlock() {
		return fmt.Sprintf("%s kept %s waiting, for %s", strings.Join(names, ", and then "), Count(i.Peak, "session"), event.Ago(i.Length()))
	}
	for _, p := range i.Parties {
		if p.Takes.Table != "" {
			names = store.Union(names, []string{p.Takes.Table}, len(i.Parties))
		}
	}
	return strings.TrimSuffix("a deadlock on "+strings.Join(names, ", "), " on ")
}

func incidentHeadlines(incidents []*store.Incident) (lines []string) {
	for _, i := range incidents {
		lines = append(lines, fmt.Sprintf("%s  %s  %s", i.ID, i.Start.UTC().Format(time.DateTime), IncidentSummary(i)))
	}
	return lines
}

func incidentText(i *store.Incident) string {
	lines := incidentHeadlines([]*store.Incident{i})
	for first := 0; first < len(i.Parties); first += mostColumns {
		lines = append(lines, sideBySide(i.Parties[first:min(first+mostColumns, len(i.Parties))], first)...)
	}
	if i.Fix != "" {
		lines = append(lines, "Fix: "+event.OneLine(i.Fix))
	}
	for _, root := range i.Roots {
		lines = append(lines, event.OneLine(fmt.Sprintf("From %s, %s (%s) held %s: %s", root.From.UTC().Format(time.TimeOnly), root.Title, root.State, root.Holds.Lock, root.Holds.Statement)))
		for _, w := range root.Waiters {
			lines = append(lines, "  "+event.OneLine(w.Title+" waited for "+w.Lock+": "+w.Statement))
		}
	}
	lines[0] = event.OneLine(lines[0])
	return strings.Join(lines, "\n  ") + "\n"
}
