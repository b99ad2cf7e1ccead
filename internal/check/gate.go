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
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/event"
	"pglockorder/internal/report"
)

// shownUnseen bounds the entries of a baseline that are listed as not seen, unless advice is asked for.
const shownUnseen = 10

// A Gate is the flags that say how a report is judged. Both check and report have them.
type Gate struct {
	Baseline         string            `placeholder:"FILE" help:"The steps that are accepted."`
	UpdateBaseline   bool              `help:"Accept all that was seen, by writing it to the baseline."`
	FailOn           *predict.Evidence `enum:"observed,likely,possible" placeholder:"likely" help:"The least evidence that fails: observed, likely or possible."`
	FailOnIncomplete bool              `help:"Fail if the audit reached one of its limits."`
	Advice           bool              `help:"Give advice, and errors that the baseline accepts, in full."`

	loaded *baseline.Baseline
}

func (g *Gate) level() predict.Evidence { return *cmp.Or(g.FailOn, new(predict.Likely)) }

// IsAskedFor reports whether any flag is given that is of use only if the report is judged.
func (g *Gate) IsAskedFor() bool { return g.Baseline != "" || g.FailOn != nil || g.FailOnIncomplete }

// Load reads the baseline. A bad path is better known before a suite than after it.
func (g *Gate) Load() (err error) {
	if g.Baseline == "" && g.UpdateBaseline {
		return &config.Error{Where: "--update-baseline", Problem: "name the file with --baseline"}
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
func (g *Gate) Judge(r *predict.Report) baseline.Verdict {
	if g.UpdateBaseline {
		return (*baseline.Baseline)(nil).Judge(r, g.level())
	}
	return g.loaded.Judge(r, g.level())
}

// Conclude writes the baseline if that was asked for, says what the baseline has done, and returns why the verdict fails.
func (g *Gate) Conclude(out io.Writer, r *predict.Report, v baseline.Verdict) error {
	if g.FailOnIncomplete && r.Incomplete {
		return errors.New(report.Incomplete(r))
	}
	if g.UpdateBaseline {
		b := baseline.New(r, g.level())
		if err := b.Save(g.Baseline); err != nil {
			return err
		}
		fmt.Fprintf(out, "\n%s now accepts %s, in %s.\n", g.Baseline, report.Count(len(v.Failures), "error"), report.Count(len(b.Steps), "step"))
		return nil
	}
	if v.Accepted > 0 {
		fmt.Fprintf(out, "\n%s accepts %s.\n", g.Baseline, report.Count(v.Accepted, "error"))
	}
	if g.loaded != nil && g.loaded.IsVersionOne() {
		fmt.Fprintf(out, "\n%s has format version 1, so new kinds of finding are only advice. --update-baseline upgrades it.\n", g.Baseline)
	}
	g.listUnseen(out, v.Unseen)
	if len(v.Failures) == 0 {
		return nil
	}
	var list strings.Builder
	for _, f := range v.Failures {
		fmt.Fprintf(&list, "\n  %s", event.OneLine(fmt.Sprintf("%s [%s]: %s %s", f.Kind, f.ID, f.Summary, report.PlaceOf(f).Place())))
	}
	return fmt.Errorf("%s to fix, or to accept with --baseline FILE --update-baseline:%s", report.Count(len(v.Failures), "new error"), list.String())
}

func (g *Gate) listUnseen(out io.Writer, unseen []string) {
	if len(unseen) == 0 {
		return
	}
	fmt.Fprintf(out, "\n%s lists %d that this run did not show. If it was the whole suite, --update-baseline drops them:\n", g.Baseline, len(unseen))
	for i, entry := range unseen {
		if i == shownUnseen && !g.Advice {
			fmt.Fprintf(out, "  and %d more, which --advice lists\n", len(unseen)-i)
			return
		}
		fmt.Fprintf(out, "  %s\n", event.Clip(event.OneLine(entry), 200))
	}
}
