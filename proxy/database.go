package proxy

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"pglockorder/internal/catalog"
	"pglockorder/internal/statement"
)

// keepDatabase is how long a database without clients keeps its plans.
const keepDatabase = 7 * time.Minute

// A database is one database's catalog with the order applied.
type database struct {
	*catalog.Database
	schema atomic.Pointer[statement.Schema]
	turns  statement.Turns
	// lookups limits the loads that statements with unknown tables may start and wait for.
	lookups *rate.Limiter

	clients int // guarded by the server's mutex, as is used
	used    time.Time

	mu       sync.Mutex
	problems []string
	failure  string
}

func (d *database) Schema() *statement.Schema { return d.schema.Load() }

func (d *database) MayLookUp() bool { return d.lookups.Allow() }

func ownDatabase(upstream *pgconn.Config) string { return cmp.Or(upstream.Database, upstream.User) }

func (s *Server) acquire(name string) *database {
	s.mu.Lock()
	defer s.mu.Unlock()
	loader := s.catalogs.Acquire(name)
	d := s.databases[name]
	if d == nil || d.Database != loader {
		d = &database{Database: loader, lookups: rate.NewLimiter(rate.Every(2*time.Second), 10)}
		s.databases[name] = d
	}
	d.clients++
	return d
}

func (s *Server) releaseDatabase(d *database) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d.clients = d.clients - 1
	d.used = time.Now()
	d.Release()
}

// forgetDatabases runs a little behind the registry, so that a database is never forgotten while its catalog is kept.
func (s *Server) forgetDatabases() {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.databases, func(_ string, d *database) bool {
		return d.clients == 0 && time.Since(d.used) > keepDatabase
	})
}

func (s *Server) allDatabases() []*database {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.databases))
}

func (s *Server) catalogLoaded(loader *catalog.Database, changed bool, err error) {
	s.mu.Lock()
	d := s.databases[loader.Name]
	s.mu.Unlock()
	if d == nil {
		return
	}
	if changed {
		s.applyOrder(d)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	before := d.failure
	d.failure = ""
	if err != nil {
		d.failure = err.Error()
		s.reporter.CatalogFailures.Inc()
	}
	if err != nil && before == "" {
		s.log.Warn("cannot read the catalog", zap.String("database", d.Name), zap.Error(err))
	} else if err == nil && before != "" {
		s.log.Info("reading the catalog again", zap.String("database", d.Name))
	}
}

func (s *Server) applyOrder(d *database) {
	d.mu.Lock()
	defer d.mu.Unlock()
	snapshot := d.Snapshot()
	e := s.epoch.Load()
	if snapshot == nil {
		return
	}
	schema := statement.NewSchema(snapshot, e.Order, e.edition, &d.turns)
	d.schema.Store(schema)
	for _, problem := range schema.Problems {
		if !slices.Contains(d.problems, problem) {
			s.log.Warn("config does not fit the database", zap.String("database", d.Name), zap.String("problem", problem))
		}
	}
	d.problems = schema.Problems
}
