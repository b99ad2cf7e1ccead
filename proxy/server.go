// Package proxy is the server: it accepts connections, connects each to PostgreSQL, and wires its session to the
// catalog, the audit, the log and the admin pages.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"go.uber.org/zap"

	"pglockorder/config"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/connection/osuser"
	"pglockorder/internal/connection/relay"
	"pglockorder/internal/connection/session"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/ui/admin"
	"pglockorder/internal/waits/monitor"
)

const (
	tidyEvery = time.Second
	saveEvery = 5 * time.Second
)

// A Server is a running proxy.
type Server struct {
	epoch       atomic.Pointer[epoch]
	shared      session.Shared
	log         *telemetry.Log
	reporter    *telemetry.Reporter
	auditor     *record.Auditor
	container   panics.Container
	catalogs    *catalog.Registry
	anyCluster  *watched // whichever server the DSN leads to; used when there are no clients
	catalogPool *pool.Pool
	upstream    upstream
	driver      relay.Driver
	listener    net.Listener
	callers     osuser.Identifier
	admin       *admin.HTTPServer
	peers       *admin.Peers

	ctx      context.Context // ends at the last step of Shutdown
	stop     context.CancelFunc
	closing  context.Context // ends at the first step of Shutdown
	drain    context.CancelFunc
	workers  sync.WaitGroup
	open     sync.WaitGroup // connections, from accept to close
	arriving atomic.Int32   // connections that have not sent their start-up packet

	recorder     atomic.Pointer[SuiteRecorder]
	learned      learnedOrder
	stateFile    *store.File
	savedEdition uint64
	saveFailing  bool

	mu          sync.Mutex
	clients     int
	connections map[*connection]bool
	byPID       map[uint32]*connection
	databases   map[string]*database
	counters    map[string]*session.Counters // by database; kept after its entry in databases is dropped
	clusters    map[string]*watched          // by address
	deadlocks   []*event.Deadlock

	warnedVersion atomic.Int32 // the version of PostgreSQL that checkVersion last warned of
}

// An epoch is one loaded config. Each reload makes a new one, with the next edition number.
type epoch struct {
	*config.Config
	edition uint32
}

// Start begins to serve, and writes the log to logTo. The caller must call Shutdown.
func Start(cfg *config.Config, logTo io.Writer) (*Server, error) {
	return start(cfg, logTo, func(c panics.Container) panics.Container { return c })
}

// start is Start with a hook, around, by which tests can wrap the panics.Container.
func start(cfg *config.Config, logTo io.Writer, around func(panics.Container) panics.Container) (*Server, error) {
	accepted, err := acceptedSteps(cfg)
	if err != nil {
		return nil, err
	}
	stateFile, state, err := store.Own(cfg.State)
	if err != nil {
		return nil, &config.Error{Where: "state", Problem: err.Error()}
	}
	s := newServer(cfg, state, logTo, around)
	s.stateFile = stateFile
	s.shared.Accepted.Store(accepted)
	if err := s.listen(cfg); err != nil {
		s.release()
		return nil, err
	}
	s.checkOwnDatabase()
	s.open.Go(s.accept)
	s.every(tidyEvery, func() { s.container.Contain(panics.Tidying, s.tidy) })
	s.every(saveEvery, func() { _ = s.save() }) // it logs a failure
	s.warnAbout(cfg)
	s.workers.Go(func() { s.warnOfChannelBinding(s.epoch.Load()) })
	s.log.Info("listening", zap.String("listen", s.Addr()), zap.String("admin", s.AdminAddr()), zap.String("mode", string(cfg.Mode())))
	return s, nil
}

func newServer(cfg *config.Config, state *store.State, logTo io.Writer, around func(panics.Container) panics.Container) *Server {
	s := &Server{
		log:         telemetry.NewLog(logTo),
		connections: map[*connection]bool{},
		clusters:    map[string]*watched{},
		byPID:       map[uint32]*connection{},
		databases:   map[string]*database{},
		counters:    map[string]*session.Counters{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.closing, s.drain = context.WithCancel(s.ctx)
	s.epoch.Store(&epoch{cfg, 1})
	s.shared.Config.Store(cfg)
	s.shared.Plans = planner.NewCache()
	s.upstream.cancels = make(chan struct{}, maxCancels)
	s.upstream.probing = make(chan struct{}, 1)
	s.reporter = telemetry.NewReporter(s.log, telemetry.Sources{
		Statements:      func(a event.Analysis) uint64 { return s.auditor.Statements(a) },
		Parses:          s.shared.Plans.Parses,
		Connections:     s.clientCount,
		Memory:          s.shared.Budget.Used,
		MonitorsAreUp:   s.monitorsAreUp,
		ServerDeadlocks: s.serverDeadlocks,
	})
	s.container = around(s.reporter)
	s.peers = admin.NewPeers(s.container, s.log.Logger)
	dsn := func() *pgconn.Config { return s.epoch.Load().Upstream }
	s.catalogPool = pool.NewPool(dsn, func() string { return s.epoch.Load().Password() }, catalogConnections)
	s.catalogs = catalog.NewRegistry(s.catalogPool, s.container, s.catalogRead)
	s.anyCluster = s.newWatched(host{})
	s.auditor = record.New(state, s.container, func() { s.reporter.AuditDrops.Inc() })
	if cfg.Checking {
		s.auditor.Widen()
	}
	s.auditor.NoteOrder(listings(cfg))
	s.shared.Container = s.container
	s.shared.Auditor = s.auditor
	s.shared.Reporter = s.reporter
	return s
}

func (s *Server) listen(cfg *config.Config) (err error) {
	s.listener, err = listenForClients(cfg)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	s.callers = osuser.NewIdentifier(s.listener)
	if cfg.Admin != config.AdminOff {
		s.admin, err = admin.Start(cfg.Admin, inspector{s}, s.reporter.Registry, s.auditor, s.container, s.log.Logger)
		if err != nil {
			return fmt.Errorf("%w; choose another address with --admin", err)
		}
	}
	if cfg.Driver == config.Portable {
		s.driver = relay.NewPortable()
		return nil
	}
	s.driver, err = relay.New(cfg.Driver == config.Auto)
	return err
}

// Addr is the address that clients connect to.
func (s *Server) Addr() string { return s.listener.Addr().String() }

// AdminAddr is the address of the HTTP server, or "off".
func (s *Server) AdminAddr() string {
	if s.admin == nil {
		return config.AdminOff
	}
	return s.admin.Addr()
}

// WriteState writes what the audit knows, as a state file holds it.
func (s *Server) WriteState(w io.Writer) (err error) {
	s.auditor.With(func(state *store.State, _ uint64) { err = state.Write(w) })
	return err
}

// Reload applies the config that load returns to every connection. If load fails, the old one stays.
// It must not be called from two goroutines at once.
func (s *Server) Reload(load func() (*config.Config, error)) error {
	cfg, err := load()
	old := s.epoch.Load()
	if err == nil {
		err = refuseWeakening(old.Config, cfg)
	}
	var accepted *map[event.Step]string
	if err == nil {
		accepted, err = acceptedSteps(cfg)
	}
	if err != nil {
		s.reporter.ReloadFailures.Inc()
		s.log.Error("reload failed, keeping the old config", zap.Error(err))
		return err
	}
	if cfg.Listen != old.Listen || cfg.Admin != old.Admin || cfg.State != old.State || cfg.Driver != old.Driver {
		s.log.Warn("listen, admin, state and driver change only at a restart")
	}
	next := *cfg
	next.Listen = old.Listen
	next.Admin = old.Admin
	next.State = old.State
	next.Driver = old.Driver
	e := &epoch{&next, old.edition + 1}
	s.epoch.Store(e)
	s.shared.Accepted.Store(accepted)
	s.shared.Config.Store(&next)
	s.reorder(e)
	s.auditor.NoteOrder(listings(cfg))
	s.catalogs.Retry()
	for _, w := range s.allClusters() {
		w.Monitor.Retry()
	}
	s.checkOwnDatabase()
	s.warnAbout(cfg)
	s.log.Info("config reloaded", zap.String("mode", string(cfg.Mode())))
	return nil
}

// refuseWeakening rejects a reload that would turn off TLS, or remove the token from an admin address that other hosts can
// reach. A config file that was overwritten by mistake must not expose a running proxy.
func refuseWeakening(old, next *config.Config) error {
	switch {
	case next.AdminToken == "" && old.Admin != config.AdminOff && !config.OnLoopback(old.Admin):
		return errors.New("admin_token_file cannot be removed while the old admin address is in use; restart instead")
	case next.TLS.Certificate == nil && old.TLS.Certificate != nil:
		return errors.New("a reload cannot turn TLS off; put tls back in the file, or restart instead")
	}
	return nil
}

func (s *Server) warnAbout(cfg *config.Config) {
	for _, problem := range cfg.Warnings {
		s.log.Warn("config is overridden", zap.String("problem", problem))
	}
}

// Shutdown stops accepting, closes each connection as it becomes idle, and drops the rest when ctx or
// limits.shutdown_timeout ends. Its error is from saving the state.
func (s *Server) Shutdown(ctx context.Context) error {
	s.log.Info("shutting down", zap.Int("connections", s.clientCount()))
	s.shared.Draining.Store(true)
	s.drain()
	_ = s.listener.Close() // accept sees it
	for _, c := range s.allConnections() {
		c.session.Wake()
	}
	ctx, cancel := context.WithTimeout(ctx, s.epoch.Load().Limits.ShutdownTimeout)
	defer cancel()
	go func() {
		s.open.Wait()
		cancel()
	}()
	<-ctx.Done()
	if left := s.clientCount(); left > 0 {
		s.log.Warn("dropping connections that did not become idle", zap.Int("connections", left))
	}
	s.stop()
	s.driver.Close()
	s.open.Wait()
	s.workers.Wait()
	err := s.save()
	s.release()
	return err
}

func (s *Server) release() {
	s.stop()
	if s.listener != nil {
		_ = s.listener.Close() // it may be closed already
	}
	if s.admin != nil {
		s.admin.Close()
	}
	s.peers.Close()
	s.catalogs.Close()
	s.catalogPool.Close()
	for _, w := range s.allClusters() {
		w.pool.Close()
	}
	s.shared.Plans.Close()
	s.stateFile.Close()
	s.log.Close()
}

func (s *Server) every(period time.Duration, do func()) {
	s.workers.Go(func() {
		tick := time.NewTicker(period)
		defer tick.Stop()
		for {
			select {
			case <-s.ctx.Done():
				return
			case <-tick.C:
				do()
			}
		}
	})
}

func (s *Server) tidy() {
	for _, c := range s.allConnections() {
		c.session.Tidy()
	}
	s.tidyDatabases()
	s.tidyClusters()
}

// serverDeadlocks reads pg_stat_database.deadlocks for the metrics. It runs on a goroutine of theirs, so it recovers its own
// panics.
func (s *Server) serverDeadlocks(ctx context.Context) (counts map[string]int64, err error) {
	err = errPanicked
	s.container.Contain(panics.Admin, func() {
		err = s.shownClusters()[0].use(ctx, func(ctx context.Context, conn *pool.Conn) (err error) {
			counts, err = monitor.Deadlocks(ctx, conn)
			return err
		})
	})
	return counts, err
}

func (s *Server) allConnections() []*connection {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.connections))
}

func (s *Server) clientCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.clients
}
