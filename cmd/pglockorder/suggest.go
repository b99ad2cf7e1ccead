package main

import (
	"context"
	"fmt"

	"pglockorder/internal/audit/predict"
)

type suggestCommand struct{ sources }

func (c *suggestCommand) Run(ctx context.Context) error {
	state, err := c.merge(ctx)
	if err == nil {
		_, err = fmt.Print(predict.Suggest(state))
	}
	return err
}
