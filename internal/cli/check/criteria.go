package check

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/filelock"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/event"
	"pglockorder/internal/ui/report"
)

// shownUnseen bounds the entries of a baseline that are listed as not seen, unless advice is asked for.
const shownUnseen = 10

// Criteria holds the flags that say how a report is judged. The check and report commands share them.
type Criteria struct {
	Baseline         string            `placeholder:"FILE" help:"The steps that are accepted."`
	UpdateBaseline   bool              `help:"Accept all that was seen, by adding it to the baseline."`
	Prune            bool              `help:"With --update-baseline, also drop what was not seen. It needs the whole suite."`
	FailOn           *predict.Evidence `enum:"observed,proved,likely,possible" placeholder:"likely" help:"The least evidence that fails: observed, proved, likely or possible."`
	FailOnIncomplete *bool             `negatable:"" help:"Fail if traffic went unseen, or the audit reached a limit (the default)."`
	Advice           bool              `help:"Give advice, and errors that the baseline accepts, in full."`

	loaded     *baseline.Baseline
	blindSpots []string
}

func (g *Criteria) level() predict.Evidence { return *cmp.Or(g.FailOn, new(predict.Likely)) }

// IsAskedFor reports whether the user has asked for the report to be judged, by giving a flag that matters only then.
func (g *Criteria) IsAskedFor() bool {
	return g.Baseline != "" || g.FailOn != nil || g.FailOnIncomplete != nil && *g.FailOnIncomplete
}

// Load validates the flags and reads the baseline. Call it before running the suite, so that a bad path is reported at once.
func (g *Criteria) Load() (err error) {
	if g.Baseline == "" && g.UpdateBaseline {
		return &config.Error{Where: "--update-baseline", Problem: "name the file with --baseline"}
	}
	if g.Prune && !g.UpdateBaseline {
		return &config.Error{Where: "--prune", Problem: "it goes with --update-baseline"}
	}
	if g.Baseline == "" {
		return nil
	}
	g.loaded, err = baseline.Load(g.Baseline)
	if missing := errors.Is(err, fs.ErrNotExist); missing && g.UpdateBaseline {
		_, err = os.Stat(filepath.Dir(g.Baseline))
	} else if missing {
		err = fmt.Errorf("%w; create it with --update-baseline", err)
	}
	if err != nil {
		return &config.Error{Where: "--baseline", Problem: err.Error()}
	}
	return nil
}

// Judge marks the report's findings, and says which fail.
func (g *Criteria) Judge(r *predict.Report) baseline.Comparison {
	if g.UpdateBaseline {
		return (*baseline.Baseline)(nil).Judge(r, g.level())
	}
	return g.loaded.Judge(r, g.level())
}

// Conclude finishes a check. With --update-baseline it writes the baseline. Otherwise it prints what the baseline accepted
// and which of its entries were not seen. It returns an error if the check fails.
func (g *Criteria) Conclude(out io.Writer, r *predict.Report, v baseline.Comparison) error {
	incomplete := g.incompleteness(r)
	if g.UpdateBaseline && incomplete != nil {
		return incomplete
	}
	if g.UpdateBaseline {
		return filelock.Update(g.Baseline, func() error { return g.update(out, r, v) })
	}
	if v.Accepted > 0 {
		fmt.Fprintf(out, "\n%s accepts %s.\n", g.Baseline, report.Count(v.Accepted, "error"))
	}
	if g.loaded != nil && !g.loaded.HasSteps() {
		fmt.Fprintf(out, "\n%s has format version 1, so it accepts none of the kinds of finding that came later. --update-baseline upgrades it.\n", g.Baseline)
	}
	g.listUnseen(out, v.Unseen)
	if len(v.Failures) == 0 {
		return incomplete
	}
	var list strings.Builder
	for _, f := range v.Failures {
		fmt.Fprintf(&list, "\n  %s", event.OneLine(fmt.Sprintf("%s [%s]: %s %s", f.Kind, f.ID, f.Summary, report.PlaceOf(f).Place())))
	}
	failure := fmt.Errorf("%s to fix, or to accept with --baseline FILE --update-baseline:%s", report.Count(len(v.Failures), "new error"), list.String())
	return errors.Join(failure, incomplete)
}

// update adds the report to the baseline file. It reads the file again first, since a parallel CI shard may have added to
// it.
func (g *Criteria) update(out io.Writer, r *predict.Report, v baseline.Comparison) error {
	old, err := baseline.Load(g.Baseline)
	if errors.Is(err, fs.ErrNotExist) {
		old = &baseline.Baseline{Order: &predict.Order{}}
	} else if err != nil {
		return err
	}
	updated := old.With(r, g.level())
	if g.Prune {
		updated = baseline.New(r, g.level())
	}
	if err := updated.Save(g.Baseline); err != nil {
		return err
	}
	fmt.Fprintf(out, "\n%s now accepts %s of this run, and %s in all.\n", g.Baseline, report.Count(len(v.Failures), "error"), report.Count(len(updated.Steps), "step"))
	if dropped := old.Without(updated); len(dropped) > 0 {
		fmt.Fprintf(out, "\n--prune has dropped %s:\n", report.Count(len(dropped), "step"))
		for _, entry := range dropped {
			fmt.Fprintf(out, "  %s\n", event.Clip(event.OneLine(entry), 200))
		}
	}
	if !g.Prune {
		g.listUnseen(out, updated.Unseen(r))
	}
	return nil
}

func (g *Criteria) listUnseen(out io.Writer, unseen []string) {
	if len(unseen) == 0 {
		return
	}
	fmt.Fprintf(out, "\n%s lists %s that this run did not show. If it was the whole suite, --update-baseline --prune drops them:\n",
		g.Baseline, report.Count(len(unseen), "step"))
	for i, entry := range unseen {
		if i == shownUnseen && !g.Advice {
			fmt.Fprintf(out, "  and %d more, which --advice lists\n", len(unseen)-i)
			return
		}
		fmt.Fprintf(out, "  %s\n", event.Clip(event.OneLine(entry), 200))
	}
}
