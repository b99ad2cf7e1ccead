package catalog

import (
	"context"
	"sync"
	"time"

	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
)

// forgetAfter is how long a database without clients keeps its catalog.
const forgetAfter = 5 * time.Minute

// A Registry keeps the catalog of every database that clients use.
type Registry struct {
	pool      *pool.Pool
	container panics.Container
	report    ReadObserver
	ctx       context.Context
	stop      context.CancelFunc
	readers   sync.WaitGroup

	mu        sync.Mutex // guards databases, and their clients and left
	databases map[string]*Database
}

// A ReadObserver is called for each read that fails, and with a nil error for the first read that succeeds afterwards. The
// argument first is set for the first failure of a series.
type ReadObserver func(database string, first bool, err error)

// NewRegistry returns an empty registry.
func NewRegistry(pool *pool.Pool, container panics.Container, report ReadObserver) *Registry {
	r := &Registry{pool: pool, container: container, report: report, databases: map[string]*Database{}}
	r.ctx, r.stop = context.WithCancel(context.Background())
	return r
}

// Close ends all reading.
func (r *Registry) Close() {
	r.mu.Lock()
	r.stop()
	r.mu.Unlock()
	r.readers.Wait()
}

// Acquire returns a database and keeps it fresh until Release. It does not block.
func (r *Registry) Acquire(name string) *Database {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := r.databases[name]
	if d == nil {
		d = &Database{Catalog: New(), Name: name, registry: r, retry: make(chan struct{}, 1)}
		var ctx context.Context
		ctx, d.stop = context.WithCancel(r.ctx)
		r.databases[name] = d
		if ctx.Err() == nil {
			r.readers.Go(func() { d.run(ctx) })
		}
	}
	d.noteLogin(d.clients.Add(1) == 1)
	return d
}

// Release undoes Acquire. After the last client it closes the database's connection, and waits for that.
func (d *Database) Release() {
	r := d.registry
	r.mu.Lock()
	last := d.clients.Add(-1) == 0
	d.left = time.Now()
	r.mu.Unlock()
	if last {
		// Give the proxy's own login, if one is under way, time to fail. Otherwise each short-lived client would start another.
		r.pool.Bar(100*time.Millisecond, d.Name)()
	}
}

func (r *Registry) find(name string) *Database {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.databases[name]
}

// IsCrowded reports whether a database is so near a CONNECTION LIMIT that the proxy's own connection could take a client's place. It may block.
func (r *Registry) IsCrowded(name string) bool {
	const maxWait = 250 * time.Millisecond
	d := r.find(name)
	if d == nil {
		return false
	}
	r.pool.AwaitLogin(name, maxWait) // it brings the limits up to date
	return d.isCrowded()
}

// Forget invalidates all entries of the named databases, which may have been dropped or created again.
func (r *Registry) Forget(names ...string) {
	for _, name := range names {
		if d := r.find(name); d != nil {
			d.Doubt(Everything)
			d.wantsReadAhead.Store(true)
		}
	}
}

// Retry ends the pauses of the databases that could not be read, as after a change of credentials.
func (r *Registry) Retry() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.databases {
		d.retryNow()
	}
}

// Tidy starts the periodic checks that are due, and forgets databases that nobody uses. Call it about once a second.
func (r *Registry) Tidy() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, d := range r.databases {
		switch {
		case d.clients.Load() > 0:
			d.checkIfDue()
		case time.Since(d.left) > forgetAfter:
			d.stop()
			delete(r.databases, name)
		}
	}
}

func (r *Registry) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.databases)
}
