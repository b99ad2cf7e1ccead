package main

import (
	"context"
	"os"

	"pglockorder/internal/cli/demo"
)

type demoCommand struct {
	Keep bool `help:"Leave PostgreSQL and the proxy running until Ctrl-C, and print a psql command."`
}

func (c *demoCommand) Run(ctx context.Context) error { return demo.Run(ctx, os.Stdout, c.Keep) }
