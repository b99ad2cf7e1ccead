package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/ui/page"
	"pglockorder/internal/ui/report"
)

func (s *HTTPServer) report() (r *predict.Report) {
	s.auditor.With(func(state *store.State, _ uint64) { r = predict.Analyse(state) })
	return r
}

// activity is the open transactions.
type activity struct {
	Transactions []*event.OpenTransaction `json:"transactions"`
	Error        string                   `json:"error,omitempty"` // why the server could not say who waits
}

func (s *HTTPServer) activity(ctx context.Context) (a activity) {
	var err error
	a.Transactions, err = s.proxy.Transactions(ctx)
	if err != nil {
		a.Error = err.Error()
	}
	a.Transactions = append([]*event.OpenTransaction{}, a.Transactions...)
	return a
}

func (s *HTTPServer) page(ctx context.Context, w io.Writer) error {
	return page.Page{Live: s.live(ctx), Report: s.report()}.Write(w)
}

func (s *HTTPServer) live(ctx context.Context) *page.Live {
	live := &page.Live{Mode: s.proxy.Config().Mode(), Deadlocks: s.proxy.Deadlocks(), Past: s.proxy.Past()}
	var err error
	if live.Roots, err = s.proxy.Roots(ctx); err != nil {
		live.Unknown = err.Error()
	}
	if waitsNow := live.Past.Samples[len(live.Past.Samples)-1].Waiting > 0; waitsNow && len(live.Roots) == 0 {
		// With no root, whoever waits is in a cycle or behind one.
		live.Stuck = slices.DeleteFunc(s.activity(ctx).Transactions, func(t *event.OpenTransaction) bool { return len(t.BlockedBy) == 0 })
	}
	var statements int64
	s.auditor.With(func(state *store.State, _ uint64) {
		live.Incidents = state.NewestIncidents()
		statements = state.Coverage.Total()
	})
	if statements == 0 {
		host, port, _ := net.SplitHostPort(s.proxy.Addr()) // it is a bound address
		if net.ParseIP(host).IsUnspecified() {
			host = "PROXY-HOST"
		}
		live.DSN = "postgres://USER@" + net.JoinHostPort(host, port) + "/" + cmp.Or(s.proxy.Config().Upstream.Database, "DATABASE")
		if cfg := s.proxy.Config(); cfg.ListensInFolder() {
			live.DSN = fmt.Sprintf("postgres:///%s?user=USER&host=%s&port=%d", cmp.Or(cfg.Upstream.Database, "DATABASE"), cfg.Listen, cfg.Upstream.Port)
		}
	}
	return live
}

func (s *HTTPServer) findings(_ context.Context, w io.Writer) error {
	return report.JSON(w, s.report())
}

func (s *HTTPServer) deadlocks(_ context.Context, w io.Writer) error {
	return json.NewEncoder(w).Encode(map[string][]*event.Deadlock{"deadlocks": s.proxy.Deadlocks()})
}

func (s *HTTPServer) transactions(ctx context.Context, w io.Writer) error {
	return json.NewEncoder(w).Encode(s.activity(ctx))
}

func (s *HTTPServer) waits(ctx context.Context, w io.Writer) error {
	var answer struct {
		Roots []event.RootBlocker `json:"roots"`
		Error string              `json:"error,omitempty"`
	}
	roots, err := s.proxy.Roots(ctx)
	if err != nil {
		answer.Error = err.Error()
	}
	answer.Roots = append([]event.RootBlocker{}, roots...)
	return json.NewEncoder(w).Encode(answer)
}

func (s *HTTPServer) state(_ context.Context, w io.Writer) (err error) {
	s.auditor.With(func(state *store.State, _ uint64) { err = state.Write(w) })
	return err
}
