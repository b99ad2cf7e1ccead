package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/cli/check"
	"pglockorder/internal/event"
	"pglockorder/internal/ui/page"
	"pglockorder/internal/ui/report"
)

type reportCommand struct {
	Format  string `enum:"text,json,html,sarif,junit" default:"text" help:"text, json, html, sarif or junit."`
	Finding string `placeholder:"ID" help:"Give only this finding, with its transactions whole, or this incident. The id in an error is an incident's."`
	check.Criteria
	sources
}

func (reportCommand) Help() string {
	return "It exits 0 whatever it finds, unless --baseline or --fail-on is given: then it judges as check does. That merges the shards of a suite:\n\n" +
		"  pglockorder report --baseline deadlocks.json --update-baseline shard-*.json"
}

func (c *reportCommand) Run(ctx context.Context) error {
	if err := c.Load(); err != nil {
		return err
	}
	state, err := c.merge(ctx, c.NoteBlindSpots)
	if err != nil {
		return err
	}
	r := predict.Analyse(state)
	verdict := c.Judge(r)
	if _, isFinding := r.Find(c.Finding); c.Finding != "" && !isFinding && state.Incidents[event.ID(c.Finding)] == nil {
		return fmt.Errorf("no finding or incident has the id %s", c.Finding)
	}
	out := bufio.NewWriter(os.Stdout)
	switch c.Format {
	case "json":
		err = report.JSON(out, r)
	case "html":
		err = page.Page{Report: r, Sources: c.names(), Opening: c.Finding}.Write(out)
	case "sarif":
		err = report.SARIF(out, r, cmp.Or(c.Baseline, "README.md"))
	case "junit":
		err = report.JUnit(out, r, verdict.Failures)
	default:
		err = report.Text(out, r, report.Detail{Advice: c.Advice, ID: c.Finding})
	}
	if err := errors.Join(err, out.Flush()); err != nil || !c.IsAskedFor() {
		return err
	}
	return c.Conclude(os.Stderr, r, verdict)
}
