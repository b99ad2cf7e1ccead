package proxy

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/config"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/guard"
	"pglockorder/internal/pool"
)

const (
	// keepCluster is how long a server without clients is remembered.
	keepCluster = 5 * time.Minute
	// The monitor's connection stays open while its database has clients, so that no cycle waits for a login. Otherwise it
	// closes after unusedIdle, well under the five seconds that DROP and CREATE DATABASE wait for others to leave.
	unusedIdle = time.Second
)

// A watched is a PostgreSQL server whose locks are monitored. It is identified by the address that was connected to, since a
// host name can move to another server.
type watched struct {
	*guard.Cluster
	server *Server
	host   host
	pool   *pool.Pool
	stop   context.CancelFunc

	clients int // guarded by the server's mutex, as is used
	used    time.Time

	mu       sync.Mutex
	under    *epoch // the config that dsn was made from
	dsn      *pgconn.Config
	database string // used instead of the DSN's database, while that does not exist
}

// newWatched returns the server at a host that has been connected to; for the zero host, whichever the DSN leads to.
func (s *Server) newWatched(h host) *watched {
	w := &watched{server: s, host: h}
	w.pool = pool.NewPool(w.config, w.password, 1)
	setup := guard.Setup{
		NoteIncident: func(i *store.Incident) { s.auditor.Incident(i) },
		Config:       func() *config.Config { return s.epoch.Load().Config },
		Reporter:     s.reporter,
		Container:    s.container,
		AskPeers:     s.peers.Ask,
		Catalog:      s.catalogOf,
		Order:        s.currentOrder,
	}
	w.Cluster = guard.New(setup, h.connected, w.use)
	return w
}

// config returns a DSN with the current credentials that leads only to this server. If a reload has removed this server from
// upstream, it returns the previous DSN.
func (w *watched) config() *pgconn.Config {
	e := w.server.epoch.Load()
	if w.host.connected == "" {
		return e.Upstream
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.under != e {
		w.under = e
		w.dsn = cmp.Or(pinned(e.Upstream, w.host), w.dsn, e.Upstream)
	}
	return w.dsn
}

// password returns the current password for this server. If a reload has removed the server from upstream, it returns the
// old one, so that the new upstream's password is never sent to the old server.
func (w *watched) password() string {
	if e := w.server.epoch.Load(); w.host.connected == "" || pinned(e.Upstream, w.host) != nil {
		return e.Password()
	}
	return w.config().Password
}

func (w *watched) ownDatabase() string {
	dsn := w.config()
	w.mu.Lock()
	defer w.mu.Unlock()
	return cmp.Or(w.database, pool.DefaultDatabase(dsn))
}

// use lends the monitor's connection. Locks can be seen from any database, so a client's will do if the DSN's has been dropped.
func (w *watched) use(ctx context.Context, work func(context.Context, *pool.Conn) error) error {
	const noSuchDatabase = "3D000"
	useIn := func(name string) error {
		return w.pool.Use(ctx, name, func() bool { return !w.server.catalogs.IsCrowded(name) }, work)
	}
	name := w.ownDatabase()
	err := useIn(name)
	if refusal, refused := errors.AsType[*pgconn.PgError](err); !refused || refusal.Code != noSuchDatabase {
		return err
	}
	other := ""
	for _, m := range w.Members() {
		if m.Client.Database != name {
			other = m.Client.Database
		}
	}
	w.mu.Lock()
	w.database = other
	w.mu.Unlock()
	if other == "" {
		return err
	}
	return useIn(other)
}

// join registers a connection with its server. The server's first connection starts its monitor.
func (s *Server) join(h host, m *guard.Member) *watched {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := s.clusters[h.connected]
	isNew := w == nil
	if isNew {
		w = s.newWatched(h)
		s.clusters[h.connected] = w
	}
	w.Join(m)
	w.clients++
	if isNew {
		var ctx context.Context
		ctx, w.stop = context.WithCancel(s.ctx)
		s.workers.Go(func() {
			defer w.pool.Close()
			w.Run(ctx)
		})
	}
	return w
}

func (s *Server) part(w *watched, m *guard.Member) {
	w.Leave(m)
	s.mu.Lock()
	defer s.mu.Unlock()
	w.clients--
	w.used = time.Now()
}

// allClusters lists every watched server, including anyCluster.
func (s *Server) allClusters() []*watched {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append(slices.Collect(maps.Values(s.clusters)), s.anyCluster)
}

// shownClusters lists the servers that have clients, or else whichever the DSN leads to.
func (s *Server) shownClusters() (shown []*watched) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, address := range slices.Sorted(maps.Keys(s.clusters)) {
		if s.clusters[address].clients > 0 {
			shown = append(shown, s.clusters[address])
		}
	}
	if len(shown) == 0 {
		return []*watched{s.anyCluster}
	}
	return shown
}

func (s *Server) monitorsAreUp() bool {
	return !slices.ContainsFunc(s.shownClusters(), func(w *watched) bool { return w.IsFailing() })
}

// barMonitors keeps the monitors out of some databases until lift is called.
func (s *Server) barMonitors(databases ...string) (lift func()) {
	var lifts []func()
	for _, w := range s.allClusters() {
		lifts = append(lifts, w.pool.Bar(readGrace, databases...))
	}
	return func() {
		for _, lift := range lifts {
			lift()
		}
	}
}

func (s *Server) tidyClusters() {
	for _, w := range s.allClusters() {
		if s.catalogOf(w.ownDatabase()) == nil || w == s.anyCluster {
			w.pool.CloseIdle(unusedIdle)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for address, w := range s.clusters {
		if w.clients == 0 && time.Since(w.used) > keepCluster {
			w.stop()
			delete(s.clusters, address)
		}
	}
}
