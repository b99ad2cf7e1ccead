package telemetry

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"pglockorder/internal/event"
	"pglockorder/internal/limit/budget"
	"pglockorder/internal/limit/panics"
)

const prefix = "pglockorder_"

// A RefusalReason is a reason for which the proxy turns a connection away.
type RefusalReason string

// The refusals.
const (
	TooMany      RefusalReason = "limit"
	BadStartup   RefusalReason = "startup"
	LoginTimeout RefusalReason = "login_timeout"
	Unreachable  RefusalReason = "upstream"
	Trust        RefusalReason = "trust"
	Plaintext    RefusalReason = "tls_required"
	OutOfFiles   RefusalReason = "files"
)

// Sources supplies the metrics that are kept elsewhere.
type Sources struct {
	Statements      func(event.Analysis) uint64
	Parses          func() uint64
	Connections     func() int
	Memory          func() int64
	MonitorsAreUp   func() bool
	ServerDeadlocks func(context.Context) (map[string]int64, error)
}

// Metrics holds the counters that the proxy raises itself.
type Metrics struct {
	Registry *prometheus.Registry

	Panics, VictimRetries, DDLRetries, CatalogFailures, ReloadFailures, SaveFailures, AuditDrops, Polls prometheus.Counter

	violations, deadlocks, refusals, panics *prometheus.CounterVec
	ddlTimeouts, lockWaits                  prometheus.Counter
}

func newMetrics(sources Sources, log *Log) *Metrics {
	m := &Metrics{Registry: prometheus.NewRegistry()}
	m.Registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		serverDeadlocks(sources.ServerDeadlocks))
	auto := promauto.With(m.Registry)
	named := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Name: prefix + name, Help: help}
	}
	read := func(opts prometheus.CounterOpts, value func() uint64) {
		auto.NewCounterFunc(opts, func() float64 { return float64(value()) })
	}

	m.violations = auto.NewCounterVec(named("violations_total", "Statements that broke a rule."), []string{"rule", "table", "action"})
	m.deadlocks = auto.NewCounterVec(named("deadlocks_total", "Deadlocks, by who found them."), []string{"source"})
	m.refusals = auto.NewCounterVec(named("refused_connections_total", "Connections that the proxy turned away."), []string{"reason"})
	m.panics = auto.NewCounterVec(named("panics_total", "Pieces of work that a bug cut short, other than analysis."), []string{"work"})
	m.ddlTimeouts = auto.NewCounter(named("ddl_lock_timeouts_total", "Attempts at DDL that gave up waiting for a lock."))
	m.lockWaits = auto.NewCounter(named("lock_waits_total", "Statements that waited for a lock for over a second."))
	m.Polls = auto.NewCounter(named("monitor_looks_total", "Times that the lock monitor asked who waits for whom."))
	m.DDLRetries = auto.NewCounter(named("ddl_retries_total", "Attempts at DDL after the first."))
	m.VictimRetries = auto.NewCounter(named("deadlock_victim_retries_total", "Victims whose transaction had been a victim shortly before."))
	m.Panics = auto.NewCounter(named("analysis_panics_total", "Connections whose analysis was turned off by a bug."))
	m.CatalogFailures = auto.NewCounter(named("catalog_load_failures_total", "Failed reads of a database's catalog."))
	m.ReloadFailures = auto.NewCounter(named("config_reload_failures_total", "Reloads that kept the old config."))
	m.SaveFailures = auto.NewCounter(named("state_save_failures_total", "Failed writes of the state file."))
	m.AuditDrops = auto.NewCounter(named("audit_dropped_total", "Observations that the audit had no room for."))
	read(named("log_lines_dropped_total", "Log lines lost to a reader that fell behind."), log.sink.dropped.Load)
	read(named("parses_total", "Statements that needed the SQL parser."), sources.Parses)
	for _, analysis := range []event.Analysis{event.Full, event.Partial, event.None} {
		opts := named("statements_total", "Statements, by how much of their locking is known.")
		opts.ConstLabels = prometheus.Labels{"analysis": analysis.String()}
		read(opts, func() uint64 { return sources.Statements(analysis) })
	}
	auto.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + "client_connections", Help: "Open client connections."},
		func() float64 { return float64(sources.Connections()) })
	auto.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + "memory_budget_used_bytes", Help: "Memory in buffered messages and remembered statements."},
		func() float64 { return float64(sources.Memory()) })
	auto.NewGauge(prometheus.GaugeOpts{Name: prefix + "memory_budget_bytes", Help: "The most of that, past which traffic is relayed unanalysed."}).Set(budget.Total)
	auto.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + "monitor_up", Help: "0 while the lock monitor cannot run, and guard leaves cycles to PostgreSQL."},
		func() float64 { return oneIf(sources.MonitorsAreUp()) })

	// Series that exist from the start let increase() see their first event.
	for _, source := range []event.Detector{event.Postgres, event.Proxy} {
		m.deadlocks.WithLabelValues(string(source))
	}
	for _, reason := range []RefusalReason{TooMany, BadStartup, LoginTimeout, Unreachable, Trust, Plaintext, OutOfFiles} {
		m.refusals.WithLabelValues(string(reason))
	}
	for _, work := range panics.All {
		m.panics.WithLabelValues(string(work))
	}
	return m
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

// serverDeadlocks asks the server at each scrape. Its answer also shows whether the server can be reached.
type serverDeadlocks func(context.Context) (map[string]int64, error)

var (
	serverDeadlocksDesc = prometheus.NewDesc(prefix+"server_deadlocks_total",
		"pg_stat_database.deadlocks, which also counts traffic that bypasses the proxy.", []string{"database"}, nil)
	upstreamDesc = prometheus.NewDesc(prefix+"upstream_up", "1 if the server answered the proxy's own connection at this scrape.", nil, nil)
)

func (s serverDeadlocks) Describe(out chan<- *prometheus.Desc) {
	out <- serverDeadlocksDesc
	out <- upstreamDesc
}

func (s serverDeadlocks) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	counts, err := s(ctx)
	out <- prometheus.MustNewConstMetric(upstreamDesc, prometheus.GaugeValue, oneIf(err == nil))
	for database, count := range counts {
		out <- prometheus.MustNewConstMetric(serverDeadlocksDesc, prometheus.CounterValue, float64(count), database)
	}
}
