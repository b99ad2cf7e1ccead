package main

import (
	"context"
	"os"

	"pglockorder/internal/cli/doctor"
)

type doctorCommand struct{ serveFlags }

func (c *doctorCommand) Run(ctx context.Context) error {
	cfg, err := c.load()
	if err != nil {
		return err
	}
	return doctor.Run(ctx, cfg, os.Stdout)
}
