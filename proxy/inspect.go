package proxy

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/telemetry/history"
	"pglockorder/internal/waits/explain"
)

// An inspector is the server as the admin pages see it.
type inspector struct{ server *Server }

func (i inspector) Config() *config.Config { return i.server.epoch.Load().Config }

func (i inspector) Addr() string { return i.server.Addr() }

func (i inspector) Past() history.Past { return i.server.reporter.History.Past() }

func (i inspector) Ready() bool { return !i.server.shared.Draining.Load() }

func (i inspector) Snapshot(pid uint32) *explain.Snapshot {
	for _, c := range i.server.allClusters() {
		if d := c.Snapshot(pid); d != nil {
			return d
		}
	}
	return nil
}

func (i inspector) Deadlocks() []*event.Deadlock {
	i.server.mu.Lock()
	defer i.server.mu.Unlock()
	newest := append([]*event.Deadlock{}, i.server.deadlocks...)
	slices.Reverse(newest)
	return newest
}

func (i inspector) Transactions(ctx context.Context) (all []*event.OpenTransaction, err error) {
	for _, c := range i.server.shownClusters() {
		some, failure := c.Transactions(ctx)
		all = append(all, some...)
		err = errors.Join(err, failure)
	}
	slices.SortFunc(all, func(a, b *event.OpenTransaction) int { return cmp.Compare(b.TransactionAge, a.TransactionAge) })
	return all, err
}

func (i inspector) Roots(ctx context.Context) (all []event.RootBlocker, err error) {
	for _, c := range i.server.shownClusters() {
		some, failure := c.Roots(ctx)
		all = append(all, some...)
		err = errors.Join(err, failure)
	}
	return all, err
}

// keptDeadlocks is how many recent deadlocks the admin pages show.
const keptDeadlocks = 100

func (s *Server) recordDeadlock(d *event.Deadlock) {
	s.reporter.Deadlock(d)
	if s.auditor.Deadlock(d) {
		s.reporter.VictimRetries.Inc()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.deadlocks = append(slices.Delete(s.deadlocks, 0, max(0, len(s.deadlocks)-keptDeadlocks+1)), d)
}
