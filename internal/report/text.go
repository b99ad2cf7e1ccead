// Package report presents what the audit has found: as text, JSON or a page, and against a baseline.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

const (
	// pageWidth is what the columns of an interleaving share. Those past mostColumns go on below.
	pageWidth   = 116
	mostColumns = 4
)

// JSON writes the report as /api/findings gives it.
func JSON(w io.Writer, r *predict.Report) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// Text writes the report for a terminal.
func Text(w io.Writer, r *predict.Report) error {
	var out strings.Builder
	errors := len(r.Errors())
	fmt.Fprintf(&out, "%s, %s.\n", Count(errors, "error"), Count(len(r.Findings)-errors, "advisory finding"))
	if r.Incomplete {
		out.WriteString(incomplete + "\n")
	}
	for _, f := range r.Findings {
		out.WriteString("\n" + Finding(f))
	}
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	if len(r.Applications) > 0 {
		fmt.Fprint(table, "\nApplication\tTransactions\tEnforce would reject\n")
	}
	for _, a := range r.Applications {
		fmt.Fprintf(table, "%s\t%d\t%d (%s)\n", applications(a.Name), a.Transactions, a.Rejectable, share(a.Rejectable, a.Transactions))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Fprintf(&out, "\nCoverage: %s.\n", coverage(r.Coverage))
	for _, g := range r.Gaps {
		fmt.Fprintf(&out, "  %d x %s: %s\n", g.Count, event.OneLine(g.Reason), event.OneLine(g.Statement))
	}
	_, err := io.WriteString(w, out.String())
	return err
}

const incomplete = "The audit reached one of its limits, so there may be more."

// Finding words one finding.
func Finding(f predict.Finding) string {
	lines := []string{fmt.Sprintf("%s %s [%s]: %s", strings.ToUpper(string(f.Severity)), f.Kind, f.ID, f.Summary), seen(f.Tally)}
	for i, line := range lines {
		lines[i] = event.OneLine(line)
	}
	shown := map[string]bool{}
	for first := 0; first < len(f.Interleaving); first += mostColumns {
		lines = append(lines, sideBySide(f.Interleaving[first:min(first+mostColumns, len(f.Interleaving))], first)...)
	}
	for _, c := range f.Interleaving {
		shown[c.Takes.Statement], shown[c.WaitsFor.Statement] = true, true
	}
	for _, statement := range f.Statements {
		if !shown[statement] {
			lines = append(lines, "> "+event.OneLine(statement))
		}
	}
	lines = append(lines, "Fix: "+event.OneLine(f.Fix))
	if len(f.Fingerprints) > 0 {
		lines = append(lines, "If it is harmless: "+ignoring(f.Fingerprints))
	}
	return strings.Join(lines, "\n  ") + "\n"
}

// ignoring spells the line of config that has the rules and the audit skip some statements.
func ignoring(fingerprints []event.Fingerprint) string {
	quoted := make([]string, len(fingerprints))
	for i, f := range fingerprints {
		quoted[i] = `"` + f.String() + `"`
	}
	return "ignore: [" + strings.Join(quoted, ", ") + "]"
}

// sideBySide lays out the transactions of a cycle, with time running down.
func sideBySide(columns []predict.Column, first int) (lines []string) {
	width := pageWidth/len(columns) - len(" | ")
	row := func(cell func(i int, c predict.Column) []string) {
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
	rule := func(int, predict.Column) []string { return []string{strings.Repeat("-", width)} }
	row(func(i int, c predict.Column) []string {
		return []string{fmt.Sprintf("Transaction %d: %s", first+i+1, applications(c.Applications...))}
	})
	row(rule)
	row(func(_ int, c predict.Column) []string { return []string{"1. takes " + c.Takes.Lock, c.Takes.Statement} })
	row(rule)
	row(func(_ int, c predict.Column) []string {
		return []string{"2. waits for " + c.WaitsFor.Lock, c.WaitsFor.Statement}
	})
	row(rule)
	return lines
}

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

func applications(names ...string) string {
	shown := make([]string, len(names))
	for i, name := range names {
		shown[i] = cmp.Or(event.OneLine(name), "(unnamed)")
	}
	return strings.Join(shown, ", ")
}

func seen(t store.Tally) string {
	when := "at " + t.Last.UTC().Format(time.DateTime)
	if !t.First.Equal(t.Last) {
		when = fmt.Sprintf("first %s, last %s", t.First.UTC().Format(time.DateTime), t.Last.UTC().Format(time.DateTime))
	}
	return fmt.Sprintf("Seen %s, %s UTC, from %s.", Count(t.Count, "time"), when, applications(t.Applications...))
}

// share never rounds to none or all.
func share(part, whole int64) string {
	percent := 100 * float64(part) / float64(max(whole, 1))
	if part > 0 && part < whole {
		percent = min(max(percent, 0.1), 99.9)
	}
	return fmt.Sprintf("%.1f%%", percent)
}

func coverage(c store.Coverage) string {
	return fmt.Sprintf("%s of %s fully analysed, %d in part, %d not at all", share(c.Full, c.Total()), Count(c.Total(), "statement"), c.Partial, c.None)
}
