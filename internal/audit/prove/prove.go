// Package prove asks PostgreSQL whether a predicted deadlock is real, and whether its fix holds.
//
// A Recording keeps a suite's statements, and a copy of each database. To prove a cycle, it picks a recorded transaction (a take)
// for each side, and replays the suite on the copy up to where one of them began. There it plays the takes against each other,
// as parties: first as they were recorded, then aligned to each other's rows, and then with a row planted.
package prove

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
)

const (
	// maxCycles bounds the cycles that are tried of one error. Of advice, only the first is.
	maxCycles = 6
	// maxFindings bounds the findings that are tried, and MaxTime the whole of the proving.
	maxFindings = 200
	MaxTime     = 30 * time.Minute
)

// A Job says what to prove.
type Job struct {
	// Report must have been judged, since what a baseline accepts is skipped.
	Report         *predict.Report
	SavepointDepth int
	Directory      string // for the scripts, or empty
	Progress       io.Writer
}

// Prove tries the report's predictions, and returns a proof for each finding that it tried, by its id.
func (r *Recording) Prove(ctx context.Context, job Job) (map[string]*store.FindingProof, error) {
	crossings := crossingsOf(job)
	var sides []*side
	for _, c := range crossings {
		sides = append(sides, c.sides...)
		if name := c.finding.Edges[c.index][0][0].Database; r.notCopied[name] != nil {
			r.note(fmt.Sprintf("database %s was not copied, so nothing in it is proved: %v", name, r.notCopied[name]))
		}
	}
	if err := findTakes(r.tape, sides, job.SavepointDepth); err != nil {
		return nil, err
	}
	if r.tape.IsCut() {
		r.note(fmt.Sprintf("the recording reached its limit (%d GiB, or 64 MiB for one transaction), so the rest of the suite is not proved", tape.MaxBytes>>30))
	}
	limited, cancel := context.WithTimeout(ctx, MaxTime)
	defer cancel()
	p := pass{Recording: r, attempts: attemptsOf(crossings), progress: job.Progress, keepsSetup: job.Directory != ""}
	if err := p.run(limited); ctx.Err() != nil {
		return nil, ctx.Err()
	} else if err != nil {
		r.note(fmt.Sprintf("proving stopped early, after at most %v: %v", MaxTime, err))
	}
	for _, note := range r.notes {
		fmt.Fprintf(job.Progress, "pglockorder check: %s.\n", event.OneLine(note))
	}
	return conclude(job.Report, crossings, job.Directory)
}

func crossingsOf(job Job) (crossings []*crossing) {
	report := job.Report
	shared := &docket{locks: map[tableLock]bool{}, keepsSQL: job.Directory != ""}
	for _, outline := range report.State.Outlines {
		for _, step := range outline.Steps {
			shared.locks[tableLock{step.Fingerprint, step.Table}] = true
		}
	}
	findings := 0
	for i := range report.Parts {
		f := &report.Parts[i]
		if f.Kind != store.PotentialDeadlock || f.Note != "" || f.FixKind == "" && f.Evidence == predict.Possible || findings == maxFindings {
			continue
		}
		findings++
		cycles := f.Edges[:1]
		if f.Severity == store.Error {
			cycles = f.Edges[:min(len(f.Edges), maxCycles)]
			shared.allChanges = fix.Union(shared.allChanges, f.ChangesWith(make([]int, len(f.Remedies))))
		}
		for index, positions := range cycles {
			if index > 0 && len(positions) > 2 && len(cycles[0]) <= 2 {
				continue // a ring that is listed under a shorter cycle
			}
			c := &crossing{docket: shared, finding: f, index: index}
			for _, edges := range positions {
				c.sides = append(c.sides, &side{roles: report.RolesOf(edges)})
			}
			if len(c.sides) == 1 {
				c.sides = append(c.sides, &side{roles: c.sides[0].roles})
			}
			crossings = append(crossings, c)
		}
	}
	return crossings
}

// attemptsOf returns the attempts for some crossings, in the order in which a replay comes to their states.
func attemptsOf(crossings []*crossing) (attempts []attempt) {
	for _, c := range crossings {
		casts := chooseCasts(c.sides)
		if c.finding.Evidence == predict.Possible {
			casts = casts[:min(len(casts), 1)]
		}
		for _, chosen := range casts {
			for first := range chosen.takes {
				attempts = append(attempts, attempt{c, chosen, first})
			}
		}
	}
	slices.SortStableFunc(attempts, func(a, b attempt) int { return a.take().compare(b.take().point) })
	return attempts
}

// conclude makes one proof of each finding's crossings, and writes the scripts.
func conclude(report *predict.Report, crossings []*crossing, directory string) (map[string]*store.FindingProof, error) {
	proofs := map[string]*store.FindingProof{}
	for len(crossings) > 0 {
		f := crossings[0].finding
		count := slices.IndexFunc(append(crossings, &crossing{}), func(c *crossing) bool { return c.finding != f })
		own := crossings[:count]
		crossings = crossings[count:]
		var shown *proof
		proofs[f.ID], shown = proofOf(report, f, own)
		if shown != nil && directory != "" {
			if err := writeScripts(directory, f.ID, shown.script, shown.fixed); err != nil {
				return nil, err
			}
		}
	}
	return proofs, nil
}

// proofOf sums up a finding's crossings, and returns the one proof to show: that which needed the least help.
func proofOf(report *predict.Report, f *predict.Finding, crossings []*crossing) (result *store.FindingProof, shown *proof) {
	result = &store.FindingProof{Result: store.NotReproduced, Seen: f.Count}
	choices := make([]int, len(f.Remedies))
	allHold := true
	for _, c := range crossings {
		if c.proof == nil {
			result.QueuedOn = max(result.QueuedOn, c.queuedOn)
			continue
		}
		if shown == nil || c.proof.meeting.IsPlainerThan(shown.meeting) {
			shown = c.proof
		}
		result.Cycles = append(result.Cycles, store.ProvedCycle{Tables: f.TablesOf(c.index), Meeting: c.proof.meeting})
		allHold = allHold && c.proof.verdict.holds
		result.WithOtherFixes = result.WithOtherFixes || c.proof.verdict.needsOthers
		if c.proof.verdict.holds {
			choices[c.index] = c.proof.verdict.choice
		}
	}
	if shown == nil {
		if len(crossings) == len(f.Edges) && !slices.ContainsFunc(crossings, func(c *crossing) bool { return !c.isRefuted() }) {
			result.Result = store.Refuted
		}
		return result, nil
	}
	result.Result = store.Proved
	result.Meeting = shown.meeting
	result.QueuedOn = ""
	result.FixVerified = allHold
	result.Transcript = shown.transcript
	if slices.Max(append(choices, 0)) > 0 {
		result.Replacement = new(report.RemedyWith(f, choices))
	}
	if !allHold {
		shown.fixed = ""
	}
	return result, shown
}
