package page

import (
	"encoding/json"
	"fmt"
	"html/template"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/ui/report"
)

var functions = template.FuncMap{
	"applications": report.Applications,
	"names":        func(names []string) string { return report.Applications(names...) },
	"seen":         report.Seen,
	"share":        report.Share,
	"coverage":     report.Coverage,
	"count":        report.Count[int],
	"place":        func(f predict.Finding) string { return report.PlaceOf(f).Place() },
	"ago":          event.Ago,
	"join":         strings.Join,
	"next":         func(i int) int { return i + 1 },
	"time":         func(at time.Time) string { return at.UTC().Format(time.DateTime) + " UTC" },
	"summary":      report.IncidentSummary,
	"overTime":     report.OverTime,
	"logged":       report.Logged,
	"pileUps": func(all []*store.Incident) []*store.Incident {
		return slices.DeleteFunc(slices.Clone(all), (*store.Incident).IsDeadlock)
	},
	"deadlocks":   deadlocksIn,
	"isLong":      func(sql string) bool { return len(sql) > longSQL },
	"clip":        func(sql string) string { return event.Clip(event.OneLine(sql), longSQL/2) },
	"facets":      facetsAsJSON,
	"ending":      ending,
	"baseline":    baselineLines,
	"sites":       fix.Sites,
	"instruction": func(c event.Change) string { return instructions[c.Action] },
	"trial":       report.Trial,
	"related":     report.Related,
	"proof":       report.Proof,
	"chart":       drawChart,
	"timelines":   drawTimelines,
}

// longSQL is the length from which a statement is folded.
const longSQL = 400

func deadlocksIn(all []*store.Incident) []*store.Incident {
	return slices.DeleteFunc(slices.Clone(all), func(i *store.Incident) bool { return !i.IsDeadlock() })
}

func facetsAsJSON(f predict.Finding) (string, error) {
	text, err := json.Marshal(facets(f))
	return string(text), err
}

// ending returns the SQL that ends a root blocker's transaction.
func ending(root event.RootBlocker) string {
	if root.PID != 0 {
		return fmt.Sprintf("SELECT pg_terminate_backend(%d);", root.PID)
	}
	return "ROLLBACK PREPARED E'" + strings.NewReplacer(`'`, `''`, `\`, `\\`).Replace(root.GID) + "';"
}

func baselineLines(f predict.Finding) string {
	var lines []string
	for _, step := range f.Steps {
		lines = append(lines, baseline.Line(baseline.AcceptedStep{Step: step})+",")
	}
	return strings.Join(lines, "\n")
}

// instructions say what to do with a site's statement, and with the SQL that is shown below it.
var instructions = map[event.ChangeAction]string{
	event.Replace:   "Replace this statement with the one below it",
	event.RunBefore: "Before this statement, run the one below it",
	event.MoveAhead: "Move the second statement ahead of the first",
	event.SortRows:  "Send the rows of this statement in order",
	event.ByHand:    "Change this statement",
}
