package proxy

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"pglockorder/internal/connection/session"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/planner"
)

const (
	// keepDatabase is how long a database without clients keeps its plans.
	keepDatabase = 7 * time.Minute
	// catalogConnections bounds the connections that read catalogs, over all databases. Each closes when it has been idle for catalogIdle.
	catalogConnections = 4
	catalogIdle        = time.Minute
	// readGrace is how long one of the proxy's own queries may go on once a client needs that connection closed, as for DROP
	// DATABASE.
	readGrace = 100 * time.Millisecond
)

// A database is one database's catalog with the order applied.
type database struct {
	*catalog.Database
	schema   atomic.Pointer[planner.Schema]
	history  planner.KnownTypes
	counters *session.Counters

	clients int // guarded by the server's mutex, as is used
	used    time.Time

	mu       sync.Mutex
	checked  *planner.Schema // the schema that checkOrder last checked; basis is the definitions it used
	basis    *planner.Basis
	problems []string
}

func (d *database) Schema() *planner.Schema { return d.schema.Load() }

func (d *database) Counters() *session.Counters { return d.counters }

func (d *database) applyOrder(e *epoch) {
	d.schema.Store(planner.NewSchema(d.Catalog, e.OrderOf(d.Name), e.edition, &d.history))
}

func (s *Server) acquire(name string) *database {
	read := s.catalogs.Acquire(name)
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.databases[name]
	if d == nil || d.Database != read {
		d = &database{Database: read, counters: s.countersOf(name)}
		d.applyOrder(s.epoch.Load())
		s.databases[name] = d
	}
	d.clients++
	return d
}

// maxCounted bounds the databases whose traffic is counted, for `pglockorder check` to compare with the server's statistics.
const maxCounted = 100_000

// countersOf returns a database's counters, or nil unless the proxy is serving `pglockorder check`. The caller holds the
// mutex.
func (s *Server) countersOf(name string) *session.Counters {
	if s.counters[name] == nil && s.epoch.Load().Checking && len(s.counters) < maxCounted {
		s.counters[name] = new(session.Counters)
	}
	return s.counters[name]
}

// Counters returns, by database, counts of the traffic that has come through the proxy. It is empty except under
// `pglockorder check`.
func (s *Server) Counters() map[string]*session.Counters {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.counters)
}

// catalogOf returns nil for a database that has no clients.
func (s *Server) catalogOf(name string) *catalog.Catalog {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.databases[name]; d != nil && d.clients > 0 {
		return d.Catalog
	}
	return nil
}

// releaseDatabase may block, as it closes the proxy's own connections after a database's last client.
func (s *Server) releaseDatabase(d *database) {
	s.mu.Lock()
	d.clients--
	d.used = time.Now()
	last := d.clients == 0
	s.mu.Unlock()
	d.Release()
	if last {
		s.barMonitors(d.Name)()
	}
}

// makeWay keeps the proxy's own connections out of databases that a client is about to drop, rename or copy.
func (s *Server) makeWay(databases []string) (done func()) {
	liftCatalogs := s.catalogPool.Bar(readGrace, databases...)
	liftMonitor := s.barMonitors(databases...)
	return func() {
		s.catalogs.Forget(databases...)
		liftCatalogs()
		liftMonitor()
	}
}

// makeWayForLogin keeps the proxy's own connections from taking a client's place under a CONNECTION LIMIT.
func (s *Server) makeWayForLogin(name string) (done func()) {
	if !s.catalogs.IsCrowded(name) {
		return func() {}
	}
	liftCatalogs := s.catalogPool.Bar(readGrace, name)
	liftMonitor := s.barMonitors(name)
	return func() {
		liftCatalogs()
		liftMonitor()
	}
}

// tidyDatabases drops databases that have had no clients for keepDatabase, checks the order of those in use, and closes idle
// catalog connections. keepDatabase is a little longer than catalog.Registry keeps a catalog, so that a database is never
// dropped while its catalog is kept.
func (s *Server) tidyDatabases() {
	s.mu.Lock()
	maps.DeleteFunc(s.databases, func(_ string, d *database) bool {
		return d.clients == 0 && time.Since(d.used) > keepDatabase
	})
	used := slices.DeleteFunc(slices.Collect(maps.Values(s.databases)), func(d *database) bool { return d.clients == 0 })
	s.mu.Unlock()
	for _, d := range used {
		s.checkOrder(d, 0)
		s.checkVersion(d)
	}
	s.catalogs.Tidy()
	s.catalogPool.CloseIdle(catalogIdle)
}

// reorder applies a new config to every database.
func (s *Server) reorder(e *epoch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.databases {
		d.applyOrder(e)
	}
}

// checkOwnDatabase reads the catalog of the DSN's database, so that a wrong DSN or order is logged at once, rather than when
// the first client connects.
func (s *Server) checkOwnDatabase() {
	d := s.acquire(pool.DefaultDatabase(s.epoch.Load().Upstream))
	defer s.releaseDatabase(d)
	d.Find(catalog.EntryKey{Kind: catalog.Schema, Name: s.epoch.Load().Upstream.User})
	d.AwaitReadAhead(session.LongCatalogWait)
	s.checkOrder(d, session.LongCatalogWait)
	s.checkVersion(d)
}

// checkVersion warns, once for each version, of a server that is newer than those tested.
func (s *Server) checkVersion(d *database) {
	version := d.ServerVersion.Load()
	if version > pool.NewestTested && s.warnedVersion.Swap(version) != version {
		s.log.Warn("the server is newer than those tested", zap.Int32("server_version", version), zap.Int("newest_tested", pool.NewestTested),
			zap.String("remedy", "Start in shadow mode, and look under \"Not fully analysed\" in the report. Syntax that is not understood is relayed unchanged."))
	}
}

// checkOrder logs the entries of the configured order that do not fit a database's schema, unless the last check logged
// them. If the catalog has not read the definitions within maxWait, the check is left to a later call.
func (s *Server) checkOrder(d *database, maxWait time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	schema := d.Schema()
	if d.checked == schema && d.basis.Holds() {
		return
	}
	deadline := time.Now().Add(maxWait)
	problems, basis := schema.CheckOrder()
	for len(basis.Unread) > 0 {
		if !time.Now().Before(deadline) || !d.Await(basis.Unread, time.Until(deadline)) {
			return
		}
		problems, basis = schema.CheckOrder()
	}
	for _, problem := range problems {
		if !slices.Contains(d.problems, problem) {
			s.log.Warn("config does not fit the database", zap.String("database", d.Name), zap.String("problem", problem))
		}
	}
	d.checked = schema
	d.basis = basis
	d.problems = problems
}

// catalogRead logs that a database's catalog cannot be read, or can be read again.
func (s *Server) catalogRead(name string, first bool, err error) {
	if err == nil {
		s.log.Info("reading the catalog again", zap.String("database", name))
		return
	}
	s.reporter.CatalogFailures.Inc()
	if first {
		s.log.Warn("cannot read the catalog", zap.String("database", name), zap.Error(err))
	}
}
