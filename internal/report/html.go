package report

import (
	_ "embed"
	"html/template"
	"io"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/event"
)

// What the page shows at most. The JSON has all.
const (
	shownFindings  = 500
	shownDeadlocks = 20
	shownWaits     = 100
)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	pageStyle string

	pageTemplate = template.Must(template.New("page").Funcs(template.FuncMap{
		"applications": applications, "seen": seen, "share": share, "coverage": coverage, "ago": event.Ago, "count": Count[int],
		"ring": drawRing, "timelines": drawTimelines, "next": func(i int) int { return i + 1 },
		"names": func(names []string) string { return applications(names...) },
	}).Parse(pageSource))
)

// Activity is the open transactions, as /api/transactions gives them.
type Activity struct {
	Transactions []*event.Transaction `json:"transactions"`
	Error        string               `json:"error,omitempty"` // why the server could not say who waits
}

// Live is what only a running proxy can show.
type Live struct {
	Mode config.Mode
	Activity
	Deadlocks []*event.Deadlock
}

type page struct {
	*predict.Report
	Live             *Live
	Style            template.CSS
	At               time.Time
	Limit            string
	Shown            []predict.Finding
	Recent           []*event.Deadlock
	Waiting          []*event.Transaction
	Offenders, Whole *graph
}

// HTML writes one page that needs nothing else and runs no script. Live may be nil.
func HTML(w io.Writer, r *predict.Report, live *Live) error {
	p := page{
		Report: r, Live: live, Style: template.CSS(pageStyle), At: time.Now().UTC(), Limit: Incomplete(r),
		Shown: r.Findings[:min(len(r.Findings), shownFindings)], Whole: drawGraph("whole", r.Tables, r.Graph),
	}
	const easilyRead = 25 // tables
	if p.Whole != nil && len(p.Whole.Nodes) > easilyRead {
		var offending []predict.Arrow
		for _, a := range r.Graph {
			if a.Offending {
				offending = append(offending, a)
			}
		}
		p.Offenders = drawGraph("offenders", r.Tables, offending)
	}
	if live != nil {
		p.Recent = live.Deadlocks[:min(len(live.Deadlocks), shownDeadlocks)]
		p.Waiting = slices.DeleteFunc(slices.Clone(live.Transactions), func(t *event.Transaction) bool { return len(t.BlockedBy) == 0 })
		p.Waiting = p.Waiting[:min(len(p.Waiting), shownWaits)]
	}
	return pageTemplate.Execute(w, p)
}
