package catalog

import (
	"context"
	"maps"
	"slices"
	"time"

	"pglockorder/internal/pool"
)

// A confirmation is a set of Current entries that are to be read again. They stay usable meanwhile.
type confirmation struct {
	keys map[EntryKey]bool
	done chan struct{}
}

// Confirm reads some entries again, and reports whether they still hold. It finds DDL that did not pass through the proxy,
// without waiting for the periodic check. If there is no answer within maxWait, they are taken to hold.
//
// Only names, relations and privileges are read, since the queries for those never wait for a lock.
func (c *Catalog) Confirm(versions []*Version, maxWait time.Duration) bool {
	if done := c.askToConfirm(versions, maxWait); done != nil {
		select {
		case <-done:
		case <-time.After(maxWait):
		}
	}
	return !slices.ContainsFunc(versions, func(v *Version) bool { return v.Status() == Replaced })
}

// askToConfirm joins the next confirmation, so that any number of callers cause one read. It returns nil if there is none to wait for.
func (c *Catalog) askToConfirm(versions []*Version, maxWait time.Duration) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isFixed || c.waitLeft(maxWait) == 0 {
		return nil
	}
	if c.toConfirm == nil {
		c.toConfirm = &confirmation{keys: map[EntryKey]bool{}, done: make(chan struct{})}
	}
	for _, v := range versions {
		if slices.Contains([]EntryKind{Named, Defined, Schema, Usage}, v.key.Kind) {
			c.toConfirm.keys[v.key] = true
		}
	}
	c.noteWork()
	return c.toConfirm.done
}

// confirmAsked does the read that callers of Confirm wait for, if there are any.
func (c *Catalog) confirmAsked(ctx context.Context, conn *pool.Conn) error {
	c.mu.Lock()
	asked := c.toConfirm
	c.toConfirm = nil
	c.mu.Unlock()
	if asked == nil {
		return nil
	}
	defer close(asked.done)
	return c.readAll(ctx, conn, slices.Collect(maps.Keys(asked.keys)))
}
