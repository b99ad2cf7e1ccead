package main

import (
	"context"
	"fmt"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/ui/report"
)

type suggestCommand struct {
	Write string `placeholder:"FILE" help:"Replace the order in this config file, and keep the rest of it."`
	sources
}

func (c *suggestCommand) Run(ctx context.Context) error {
	state, err := c.merge(ctx, nil)
	if err != nil {
		return err
	}
	if c.Write != "" && state.Coverage.Total() == 0 {
		return fmt.Errorf("%s is left as it is. %s", c.Write, report.NothingSeen)
	}
	suggestion := predict.Suggest(state)
	if c.Write == "" {
		_, err = fmt.Print(suggestion)
		return err
	}
	if err := config.WriteOrder(c.Write, suggestion, predict.IsSuggestionComment); err != nil {
		return err
	}
	// The comments at its top say what to do next.
	heading, _, _ := strings.Cut(suggestion, "\norder:")
	_, err = fmt.Printf("%s\nThe order is now in %s.\n", heading, c.Write)
	return err
}
