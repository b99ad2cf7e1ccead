// Package page writes the admin page and the saved HTML report, which is the same page without its live part. html/template
// escapes all text. The page's script only shows, hides and fetches HTML that the templates have made.
package page

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io"
	"maps"
	"slices"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/telemetry/history"
	"pglockorder/internal/ui/report"
)

// shownFindings bounds the findings of a page. The JSON has all.
const shownFindings = 2000

var (
	//go:embed *.html
	sources embed.FS
	//go:embed page.css
	style string
	//go:embed page.js
	script string

	templates = template.Must(template.New("").Funcs(functions).ParseFS(sources, "*.html"))

	// Policy is the content security policy, which admits only the page's own style and script.
	Policy = fmt.Sprintf("default-src 'none'; style-src '%s'; script-src '%s'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
		digest(style), digest(script))
)

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "sha256-" + base64.StdEncoding.EncodeToString(sum[:])
}

// Live is what only a running proxy can show.
type Live struct {
	Mode      config.ProxyMode
	Roots     []event.RootBlocker
	Unknown   string // why the server could not say who waits
	Deadlocks []*event.Deadlock
	Past      history.Past
	// Stuck has the sessions that wait in a cycle or behind one.
	Stuck     []*event.OpenTransaction
	Incidents []*store.Incident // as the state keeps them
	// DSN is the connection string to show a new user. It is set only until the proxy has seen its first statement.
	DSN string
}

// Earlier returns the incidents, but for the deadlocks that the proxy still has in full.
func (l *Live) Earlier() []*store.Incident {
	return slices.DeleteFunc(slices.Clone(l.Incidents), func(i *store.Incident) bool {
		return slices.ContainsFunc(l.Deadlocks, func(d *event.Deadlock) bool { return d.ID == i.ID })
	})
}

// Waiting is the number of sessions that wait for a lock.
func (l *Live) Waiting() int {
	count := len(l.Stuck)
	for _, root := range l.Roots {
		count += root.Waiting
	}
	return count
}

// Write writes the live part alone, which the page fetches again and again.
func (l *Live) Write(w io.Writer) error { return templates.ExecuteTemplate(w, "live.html", l) }

// A Page is a self-contained HTML document, with its style and script inline.
type Page struct {
	*predict.Report
	Live    *Live    // nil in a saved report
	Sources []string // of a saved report
	Opening string   // the id of a finding or an incident for a saved report to open at, or empty
}

// Write writes the page.
func (p Page) Write(w io.Writer) error {
	return templates.ExecuteTemplate(w, "page.html", view{
		Page:       p,
		Policy:     Policy,
		Style:      template.CSS(style),
		Script:     template.JS(script),
		At:         time.Now(),
		Limit:      report.Incomplete(p.Report),
		Shown:      p.Findings[:min(len(p.Findings), shownFindings)],
		Picture:    drawGraph(p.Tables, p.Graph),
		Neighbours: neighboursIn(p.Graph),
	})
}

type view struct {
	Page
	Policy     string
	Style      template.CSS
	Script     template.JS
	At         time.Time
	Limit      string
	Shown      []predict.Finding
	Picture    *graph
	Neighbours map[string]*neighbours
}

// OpeningView returns the view that the page shows if its address names none.
func (v view) OpeningView() string {
	if v.Live != nil {
		return "now"
	}
	switch incident := v.Original.Incidents[event.ID(v.Opening)]; {
	case v.Opening == "":
		return "findings"
	case incident == nil:
		return "finding/" + v.Opening
	case incident.IsDeadlock():
		return "deadlock/" + v.Opening
	}
	return "incident/" + v.Opening
}

// KindsOf returns the kinds of an application's transactions that enforce would reject.
func (v view) KindsOf(application string) []predict.Application {
	return slices.DeleteFunc(slices.Clone(v.Rejected), func(kind predict.Application) bool {
		// Files from before format version 3 do not say who sent a kind.
		return !slices.Contains(kind.Senders, application) && (len(kind.Senders) > 0 || len(v.Applications) > 1)
	})
}

// A filter is one of the lists that narrow the findings down.
type filter struct {
	Name    string
	Choices []string
}

// Filters returns the page's filters with their choices. Their names must match the keys that facets returns.
func (v view) Filters() []filter {
	seen := map[string]map[string]bool{"table": {}, "application": {}, "database": {}}
	for name := range v.Neighbours {
		seen["table"][name] = true
	}
	for _, f := range v.Shown {
		for name, values := range seen {
			for _, value := range facets(f)[name] {
				values[value] = true
			}
		}
	}
	var filters []filter
	for _, name := range []string{"table", "application", "database"} {
		delete(seen[name], "")
		filters = append(filters, filter{name, slices.Sorted(maps.Keys(seen[name]))})
	}
	return append(filters, filter{"evidence", []string{string(predict.Observed), string(predict.Proved), string(predict.Likely), string(predict.Possible)}})
}

func facets(f predict.Finding) map[string][]string {
	var applications []string
	for _, name := range f.Applications {
		applications = append(applications, report.Applications(name))
	}
	return map[string][]string{"table": f.Tables, "application": applications, "database": f.Databases, "evidence": {string(f.Evidence)}}
}
