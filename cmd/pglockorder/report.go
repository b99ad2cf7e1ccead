package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/admin"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/report"
)

// sources are the audits that report and suggest merge.
type sources struct {
	TokenFile string   `placeholder:"FILE" help:"The admin token, for URLs that need it."`
	Sources   []string `arg:"" name:"source" help:"A state file, or an admin URL such as http://127.0.0.1:9433."`
}

func (s *sources) merge(ctx context.Context) (merged *store.State, err error) {
	// These commands keep nearly all that they read, and soon exit.
	debug.SetGCPercent(400)
	var token string
	if s.TokenFile != "" {
		token, err = config.ReadToken(s.TokenFile)
		if err != nil {
			return nil, &config.Error{Where: "--token-file", Problem: err.Error()}
		}
	}
	for _, source := range s.Sources {
		var state *store.State
		if strings.Contains(source, "://") {
			state, err = admin.FetchState(ctx, source, token)
		} else {
			state, err = store.Load(source)
			if errors.Is(err, fs.ErrNotExist) && strings.Contains(source, ":") {
				err = fmt.Errorf("%w; for a running proxy, write http://%s", err, source)
			}
		}
		switch {
		case err != nil:
			return nil, err
		case merged == nil:
			merged = state
		default:
			merged.Merge(state)
		}
	}
	return merged, nil
}

type reportCommand struct {
	Format string `enum:"text,json,html" default:"text" help:"text, json or html."`
	sources
}

func (c *reportCommand) Run(ctx context.Context) error {
	state, err := c.merge(ctx)
	if err != nil {
		return err
	}
	out := bufio.NewWriter(os.Stdout)
	switch r := predict.Analyse(state); c.Format {
	case "json":
		err = report.JSON(out, r)
	case "html":
		err = report.HTML(out, r, nil)
	default:
		err = report.Text(out, r)
	}
	if err != nil {
		return err
	}
	return out.Flush()
}
