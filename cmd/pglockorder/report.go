package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/cli/check"
	"pglockorder/internal/ui/admin"
	"pglockorder/internal/ui/page"
	"pglockorder/internal/ui/report"
)

// sources are the audits that report and suggest merge.
type sources struct {
	TokenFile string   `placeholder:"FILE" help:"The admin token, for URLs that need it."`
	Since     since    `placeholder:"WHEN" help:"Leave out what was last seen before this: an age such as 36h, or a date."`
	Sources   []string `arg:"" name:"source" help:"A state file, or an admin URL such as http://127.0.0.1:9433."`
}

// since is a time, given as an age or a date.
type since time.Time

func (s *since) UnmarshalText(text []byte) error {
	if age, err := time.ParseDuration(string(text)); err == nil && age >= 0 {
		*s = since(time.Now().Add(-age))
		return nil
	}
	for _, layout := range []string{time.DateOnly, time.RFC3339} {
		if at, err := time.Parse(layout, string(text)); err == nil {
			*s = since(at)
			return nil
		}
	}
	return fmt.Errorf("%q is neither an age such as 36h nor a date such as 2026-01-31", text)
}

// merge reads all the sources. It tells each one's blind spots to note, which may be nil.
func (s *sources) merge(ctx context.Context, note func(source string, spots []store.BlindSpot)) (merged *store.State, err error) {
	// These commands keep nearly all that they read, and soon exit.
	debug.SetGCPercent(400)
	var token string
	if s.TokenFile != "" {
		token, err = config.ReadToken(s.TokenFile)
		if err != nil {
			return nil, &config.Error{Where: "--token-file", Problem: err.Error()}
		}
	}
	names := s.names()
	for i, source := range s.Sources {
		var state *store.State
		if strings.Contains(source, "://") {
			state, err = admin.FetchState(ctx, source, token)
		} else {
			state, err = store.Load(source)
			if errors.Is(err, fs.ErrNotExist) && strings.Contains(source, ":") {
				err = fmt.Errorf("%w; for a running proxy, write http://%s", err, source)
			}
		}
		if err != nil {
			return nil, err
		}
		if note != nil {
			note(names[i], state.BlindSpots(time.Time(s.Since)))
		}
		if merged == nil {
			merged = state
		} else {
			merged.Merge(state)
		}
	}
	merged.Forget(time.Time(s.Since))
	return merged, nil
}

// names lists the sources, without the token that a URL may hold.
func (s *sources) names() (names []string) {
	for _, source := range s.Sources {
		if address, err := url.Parse(source); err == nil && address.User != nil {
			address.User = nil
			source = address.String()
		}
		names = append(names, source)
	}
	return names
}

type reportCommand struct {
	Format  string `enum:"text,json,html,sarif,junit" default:"text" help:"text, json, html, sarif or junit."`
	Finding string `placeholder:"ID" help:"Give only this finding, with its transactions whole."`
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
	out := bufio.NewWriter(os.Stdout)
	switch c.Format {
	case "json":
		err = report.JSON(out, r)
	case "html":
		err = page.Page{Report: r, Sources: c.names()}.Write(out)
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
