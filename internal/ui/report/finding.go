package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
)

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
