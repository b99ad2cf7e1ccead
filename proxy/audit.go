package proxy

import (
	"cmp"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"pglockorder/config"
	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/waits/explain"
)

// learnedOrder caches the lock order and the fixes that the audit has worked out, which the hints of deadlock errors follow.
type learnedOrder struct {
	order      atomic.Pointer[predict.Guide]
	freshUntil atomic.Int64 // on the clock of event.Now
	working    atomic.Bool
}

// currentOrder returns the cached order. If that is stale, it starts to compute it again and waits up to maxWait for the
// result. An order stays fresh for 100 times as long as it took to compute, so computing takes at most 1% of elapsed time.
func (s *Server) currentOrder() explain.TableOrder {
	const maxWait, share = 20 * time.Millisecond, 100
	l := &s.learned
	if event.Now() >= time.Duration(l.freshUntil.Load()) && l.working.CompareAndSwap(false, true) {
		done := make(chan struct{})
		go s.container.Contain(panics.Audit, func() {
			defer close(done)
			defer l.working.Store(false)
			began := event.Now()
			s.auditor.With(func(state *store.State, _ uint64) { l.order.Store(predict.Analyse(state).Guide()) })
			l.freshUntil.Store(int64(began + share*(event.Now()-began)))
		})
		select {
		case <-done:
		case <-time.After(maxWait):
		}
	}
	return cmp.Or(l.order.Load(), &predict.Guide{Order: &predict.Order{}})
}

// acceptedSteps reads the config's baseline, if it has one.
func acceptedSteps(cfg *config.Config) (*map[event.Step]string, error) {
	if cfg.Baseline == "" {
		return new(map[event.Step]string), nil
	}
	b, err := baseline.LoadToEnforce(cfg.Baseline)
	if err != nil {
		return nil, &config.Error{Where: "baseline", Problem: err.Error()}
	}
	return new(b.Gates()), nil
}

func listings(cfg *config.Config) (order []store.Listing) {
	for _, entry := range cfg.Order {
		listing := store.Listing{Table: entry.Table, AnyOrder: entry.AnyOrder, GuardedBy: entry.GuardedBy}
		for _, c := range entry.Key {
			listing.Key = append(listing.Key, event.SortColumn{Name: c.Name, Descending: c.Descending})
		}
		order = append(order, listing)
	}
	return order
}

// forgetOld drops what the audit has not seen for forget_after, if the config sets that.
func (s *Server) forgetOld() {
	if after := s.epoch.Load().ForgetAfter; after > 0 {
		s.auditor.Forget(time.Now().Add(-after))
	}
}

var errPanicked = errors.New("a bug stopped the work; see the log")

func (s *Server) save() error {
	err := errPanicked
	s.container.Contain(panics.Saving, func() {
		s.forgetOld()
		err = s.saveIfChanged()
	})
	if err != nil {
		s.reporter.SaveFailures.Inc()
	}
	if err != nil && !s.saveFailing {
		s.log.Error("cannot save the state", zap.Error(err))
	}
	s.saveFailing = err != nil
	return err
}

func (s *Server) saveIfChanged() (err error) {
	s.auditor.With(func(state *store.State, edition uint64) {
		if edition == s.savedEdition {
			return
		}
		err = s.stateFile.Replace(state)
		if err == nil {
			s.savedEdition = edition
		}
	})
	return err
}
