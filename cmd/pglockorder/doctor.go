package main

import (
	"context"
	"os"

	"pglockorder/config"
	"pglockorder/internal/doctor"
)

type doctorCommand struct{ config.Flags }

func (c *doctorCommand) Run(ctx context.Context) error {
	cfg, err := config.Load(c.Flags)
	if err != nil {
		return err
	}
	return doctor.Run(ctx, cfg, os.Stdout)
}
