// Package report presents what the audit has found: as text, JSON, SARIF or JUnit XML.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/fix"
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

// Finding formats one finding as text, without any of the suite's values.
func Finding(f predict.Finding) string {
	if f.Proof != nil {
		f.Proof = new(*f.Proof)
		f.Proof.Transcript = nil
	}
	return FindingWithValues(f)
}

// FindingWithValues is Finding for a terminal: it has the statements of a proof that has just been made.
func FindingWithValues(f predict.Finding) string {
	lines := []string{fmt.Sprintf("%s %s [%s]: %s", strings.ToUpper(string(f.Severity)), f.Kind, f.ID, f.Summary), evidence(f) + " " + Seen(f)}
	if overTime := OverTime(f); overTime != "" {
		lines = append(lines, overTime)
	}
	if f.Note != "" {
		lines = append(lines, f.Note)
	}
	related := Related(f)
	for _, line := range related[:min(len(related), shownCycles)] {
		lines = append(lines, "- "+line)
	}
	if more := len(related) - shownCycles; more > 0 {
		lines = append(lines, fmt.Sprintf("- and %d more, which --finding %s lists", more, f.ID))
	}
	for i, line := range lines {
		lines[i] = event.OneLine(line)
	}
	for first := 0; first < len(f.Interleaving); first += mostColumns {
		lines = append(lines, sideBySide(f.Interleaving[first:min(first+mostColumns, len(f.Interleaving))], first)...)
	}
	if len(f.Interleaving) == 0 {
		for _, statement := range f.Statements {
			lines = append(lines, "> "+event.OneLine(statement))
		}
	}
	if f.Proof != nil {
		lines = append(lines, event.OneLine(Proof(f)))
		for _, line := range f.Proof.Transcript {
			lines = append(lines, "  "+line)
		}
	}
	if place := PlaceOf(f); place.File != "" {
		lines = append(lines, "At: "+event.OneLine(place.Place()))
	}
	lines = append(lines, "Fix: "+event.OneLine(f.Fix))
	for _, line := range fix.Lines(f.Remedy) {
		lines = append(lines, "  "+line)
	}
	if trial := Trial(f.Remedy); trial != "" {
		lines = append(lines, event.OneLine(trial))
	}
	if f.Severity == store.Error && f.Note == "" {
		lines = append(lines, "To accept it for now: check --baseline FILE --update-baseline")
	}
	return strings.Join(lines, "\n  ") + "\n"
}

// Trial says what the audit expects a fix to do to the cycles that it knows. It is empty if the fix was not tried.
func Trial(r event.Remedy) string {
	if len(r.Removes) == 0 {
		return ""
	}
	removes := "On the traffic seen, that removes " + Count(len(r.Removes), "cycle")
	if len(r.Adds) == 0 {
		return removes + " and adds none."
	}
	return removes + ", but adds: " + strings.Join(r.Adds, "; ") + "."
}

// Related lists a finding's cycles if it has several, and then the findings that were folded into it.
func Related(f predict.Finding) []string {
	lines := slices.Clone(f.Cycles)
	for _, other := range f.Also {
		lines = append(lines, fmt.Sprintf("also %s %s [%s]: %s", other.Evidence, other.Kind, other.ID, other.Summary))
	}
	return lines
}

func evidence(f predict.Finding) string {
	switch {
	case f.Deadlocks > 0:
		return "It has happened " + Count(f.Deadlocks, "time") + "."
	case f.Assumes != "":
		return "It is possible, if " + f.Assumes + "."
	}
	return "Evidence: " + string(f.Evidence) + "."
}

// sideBySide lays out the transactions of a cycle, with time running down.
func sideBySide(columns []store.Participant, first int) (lines []string) {
	width := pageWidth/len(columns) - len(" | ")
	row := func(cell func(i int, c store.Participant) []string) {
		cells := make([][]string, len(columns))
		height := 0
		for i, c := range columns {
			for _, paragraph := range cell(i, c) {
				cells[i] = append(cells[i], wrap(paragraph, width)...)
			}
			height = max(height, len(cells[i]))
		}
		for n := range height {
			parts := make([]string, len(columns))
			for i, cell := range cells {
				parts[i] = fmt.Sprintf("%-*s", width, append(cell, make([]string, height)...)[n])
			}
			lines = append(lines, strings.TrimRight(strings.Join(parts, " | "), " "))
		}
	}
	rule := func(int, store.Participant) []string { return []string{strings.Repeat("-", width)} }
	row(func(i int, c store.Participant) []string {
		return []string{fmt.Sprintf("Transaction %d: %s", first+i+1, cmp.Or(c.Name, Applications(c.Applications...)))}
	})
	row(rule)
	mark := map[bool]string{true: " <- change this"}
	row(func(_ int, c store.Participant) []string {
		return []string{"1. takes " + c.Takes.Lock + mark[c.ChangeTakes], brief(c.Takes)}
	})
	row(rule)
	row(func(_ int, c store.Participant) []string {
		return []string{"2. waits for " + c.WaitsFor.Lock + mark[c.Change && !c.ChangeTakes], brief(c.WaitsFor)}
	})
	row(rule)
	return lines
}

// brief shortens a statement to a few lines. The --finding flag shows all of it.
func brief(m store.Move) string { return store.ShortenTo(m.Statement, 3*pageWidth) }

// wrap breaks text at spaces. A word longer than width stays whole, so that a call site can be copied.
func wrap(text string, width int) []string {
	var lines []string
	for word := range strings.FieldsSeq(event.OneLine(text)) {
		if last := len(lines) - 1; last >= 0 && len(lines[last])+len(word) < width {
			lines[last] += " " + word
		} else {
			lines = append(lines, word)
		}
	}
	return lines
}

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
