// Package report presents what the audit has found: as text, JSON, SARIF or JUnit XML.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
)

const (
	// pageWidth is the total width of the side-by-side columns that show a deadlock's transactions. If there are more than
	// mostColumns, the rest continue below.
	pageWidth   = 116
	mostColumns = 4
)

// JSON writes the report as /api/findings gives it.
func JSON(w io.Writer, r *predict.Report) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// How much the summary lists.
const (
	shownCycles = 15
	shownAdvice = 8
	shownOthers = 5
)

// Detail says which findings the text report gives in full, below its summary.
type Detail struct {
	Advice bool   // advice too, and the errors that a baseline accepts
	ID     string // only this finding, with its transactions whole
}

// NothingSeen keeps a state without traffic from being taken for an all-clear.
const NothingSeen = "No statement has been seen yet. A running proxy writes its state file every 5 s; its admin address is always up to date."

// Text writes the report for a terminal: a summary that fits one screen, and then the findings.
func Text(w io.Writer, r *predict.Report, detail Detail) error {
	if detail.ID != "" {
		return oneFinding(w, r, detail.ID)
	}
	var out strings.Builder
	errors := r.Errors()
	advice := r.Findings[len(errors):]
	fmt.Fprintf(&out, "%s, %s.", Count(len(errors), "error"), Count(len(advice), "advisory finding"))
	if r.Logged == nil || r.Coverage.Total() > 0 {
		fmt.Fprintf(&out, " Coverage: %s.", Coverage(r.Coverage))
	}
	out.WriteString("\n")
	if r.Logged != nil {
		out.WriteString(Logged(r) + "\n")
	} else if r.Coverage.Total() == 0 {
		out.WriteString(NothingSeen + "\n")
	}
	if r.Incomplete {
		out.WriteString(Incomplete(r) + "\n")
	}
	writeList(&out, "Errors", headlines(errors), len(errors))
	writeList(&out, "Advice, given in full by --advice", headlines(advice), shownAdvice)
	writeList(&out, "The latest incidents, given in full by --finding", incidentHeadlines(r.Incidents), shownOthers)
	writeTraffic(&out, r)
	for _, f := range r.Findings {
		if f.Severity == store.Error && f.Note == "" || detail.Advice {
			out.WriteString("\n" + FindingWithValues(f))
		}
	}
	most := shownOthers
	if detail.Advice {
		most = len(r.Gaps)
	}
	var gaps []string
	for _, g := range r.Gaps {
		gaps = append(gaps, event.Clip(fmt.Sprintf("%d x %s: %s", g.Count, g.Reason, g.Statement), 2*pageWidth))
	}
	writeList(&out, "Not fully analysed", gaps, most)
	writeList(&out, "Bodies that were not read", r.Bodies, len(r.Bodies))
	_, err := io.WriteString(w, out.String())
	return err
}

func headlines(findings []predict.Finding) (lines []string) {
	for _, f := range findings {
		line := fmt.Sprintf("%s  %s %s: %s", f.ID, f.Evidence, f.Kind, f.Summary)
		if place := PlaceOf(f); place.File != "" {
			line += " (" + place.Place() + ")"
		}
		if f.Note != "" {
			line += ". " + f.Note
		}
		lines = append(lines, line)
	}
	return lines
}

func writeList(out *strings.Builder, heading string, lines []string, most int) {
	if len(lines) == 0 {
		return
	}
	out.WriteString("\n" + heading + ":\n")
	for _, line := range lines[:min(len(lines), most)] {
		out.WriteString("  " + event.OneLine(line) + "\n")
	}
	if more := len(lines) - most; more > 0 {
		fmt.Fprintf(out, "  and %d more\n", more)
	}
}

// writeTraffic lists what enforce would reject, by application and by kind of transaction. The second list matters because a
// small share of all transactions can still be every run of one job or route.
func writeTraffic(out *strings.Builder, r *predict.Report) {
	describe := func(all []predict.Application) (lines []string) {
		for _, a := range all {
			if a.Rejectable > 0 {
				lines = append(lines, fmt.Sprintf("%d of %d (%s): %s", a.Rejectable, a.Transactions, Share(a.Rejectable, a.Transactions), Applications(a.Name)))
			}
		}
		return lines
	}
	writeList(out, "Enforce would reject, by application", describe(r.Applications), shownOthers)
	writeList(out, "And by kind of transaction", describe(r.Rejected), shownOthers)
}

// Incomplete says which limits were reached.
func Incomplete(r *predict.Report) string {
	names := []string{}
	for _, limit := range r.Limits {
		names = append(names, string(limit))
	}
	return "The audit reached a limit, so there may be more: " + cmp.Or(strings.Join(names, "; "), "one that an older release did not name") + "."
}

// PlaceOf returns the call site of the statement that has to change, as far as its comments give that.
func PlaceOf(f predict.Finding) callsite.Location {
	for _, c := range f.Interleaving {
		if c.ChangeTakes {
			return callsite.Of(c.Takes.Statement)
		}
		if c.Change {
			return callsite.Of(c.WaitsFor.Statement)
		}
	}
	if len(f.Statements) == 0 {
		return callsite.Location{}
	}
	return callsite.Of(f.Statements[min(1, len(f.Statements)-1)]) // a violation lists the holding statement, then the asking one
}

func oneFinding(w io.Writer, r *predict.Report, id string) error {
	if incident := r.Original.Incidents[event.ID(id)]; incident != nil {
		_, err := io.WriteString(w, incidentText(incident))
		return err
	}
	f, found := r.Find(id)
	if !found {
		return fmt.Errorf("no finding has the id %s", id)
	}
	var out strings.Builder
	out.WriteString(Finding(f))
	if related := Related(f); len(related) > shownCycles {
		writeList(&out, "All its cycles", related, len(related))
	}
	writeList(&out, "All its statements", f.Statements, len(f.Statements))
	for i, c := range f.Interleaving {
		lines := slices.Collect(strings.Lines(c.Transaction))
		writeList(&out, fmt.Sprintf("Transaction %d, with each statement that locks something once", i+1), lines, len(lines))
	}
	var fingerprints []string
	for _, fingerprint := range f.Fingerprints {
		fingerprints = append(fingerprints, fingerprint.String())
	}
	writeList(&out, "The fingerprints of the statements at fault", fingerprints, len(fingerprints))
	var lines []string
	for _, step := range f.Steps {
		lines = append(lines, baseline.Line(baseline.AcceptedStep{Step: step})+",")
	}
	writeList(&out, "To accept it, add to the baseline's steps", lines, len(lines))
	_, err := io.WriteString(w, out.String())
	return err
}
