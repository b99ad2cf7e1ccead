package main

import (
	"context"
	"fmt"
)

type suggestCommand struct{ sources }

func (c *suggestCommand) Run(ctx context.Context) error {
	state, err := c.merge(ctx)
	if err == nil {
		_, err = fmt.Print(state.Suggest())
	}
	return err
}
