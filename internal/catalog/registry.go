package catalog

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	refreshEvery = 30 * time.Second
	retryEvery   = 2 * time.Second
	forgetAfter  = 5 * time.Minute // without a client
	loadTimeout  = time.Minute
)

// A Registry keeps the catalog of every database that clients use.
type Registry struct {
	// Monitor watches the server from the DSN's own database.
	Monitor *Monitor

	upstream func() *pgconn.Config
	loaded   func(d *Database, changed bool, err error)
	ctx      context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup

	mu        sync.Mutex // guards databases and their unexported fields
	databases map[string]*Database
}

// A Database is one database's catalog, refreshed in the background.
type Database struct {
	Name    string
	Monitor *Monitor

	registry *Registry
	snapshot atomic.Pointer[Snapshot]
	pending  atomic.Bool

	clients        int
	used, started  time.Time
	failed, absent bool          // the last load failed; because the database did not exist
	running, next  chan struct{} // closed when the present load, and the one queued behind it, end
}

// NewRegistry starts a registry. It calls loaded after each load, before anyone waiting for it goes on.
func NewRegistry(upstream func() *pgconn.Config, loaded func(d *Database, changed bool, err error)) *Registry {
	r := &Registry{upstream: upstream, loaded: loaded, databases: map[string]*Database{}}
	r.ctx, r.stop = context.WithCancel(context.Background())
	r.Monitor = r.monitor("")
	r.workers.Go(r.maintain)
	return r
}

func (r *Registry) monitor(database string) *Monitor {
	return newMonitor(func(ctx context.Context) (*pgconn.PgConn, error) { return Connect(ctx, r.upstream(), database) })
}

// Close ends all loads and connections.
func (r *Registry) Close() {
	r.mu.Lock()
	r.stop()
	r.mu.Unlock()
	r.workers.Wait()
	r.Monitor.close()
	for _, d := range r.databases {
		d.Monitor.close()
	}
}

func (r *Registry) maintain() {
	tick := time.NewTicker(retryEvery)
	defer tick.Stop()
	for {
		select {
		case <-r.ctx.Done():
			return
		case <-tick.C:
		}
		r.mu.Lock()
		for name, d := range r.databases {
			switch {
			case d.running != nil:
			case d.clients > 0 && (d.failed || time.Since(d.started) > refreshEvery):
				d.refresh()
			case d.clients == 0 && time.Since(d.used) > forgetAfter:
				delete(r.databases, name)
			}
		}
		r.mu.Unlock()
	}
}

// Acquire returns a database and keeps it fresh until Release.
func (r *Registry) Acquire(name string) *Database {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := r.databases[name]
	if d == nil {
		d = &Database{Name: name, Monitor: r.monitor(name), registry: r}
		r.databases[name] = d
	}
	d.clients++
	if d.absent {
		// A client has logged in, so it exists now, and the next load is worth waiting for.
		d.failed = false
		d.absent = false
		d.pending.Store(true)
		d.refresh()
	} else if d.clients == 1 && d.running == nil && (d.failed || time.Since(d.started) > refreshEvery) {
		d.refresh()
	}
	return d
}

// Release undoes Acquire.
func (d *Database) Release() {
	d.registry.mu.Lock()
	defer d.registry.mu.Unlock()
	d.clients--
	d.used = time.Now()
}

// Changed notes that DDL has committed in d. It may have dropped other databases or changed their
// defaults, so those without clients are read again before their next use.
func (d *Database) Changed() {
	d.registry.mu.Lock()
	defer d.registry.mu.Unlock()
	for _, other := range d.registry.databases {
		if other.clients == 0 {
			other.started = time.Time{}
		}
	}
	d.refresh()
}

// Suspect starts a load because a name was not found, unless one was started within the last period.
func (d *Database) Suspect(period time.Duration) {
	d.registry.mu.Lock()
	defer d.registry.mu.Unlock()
	if !d.failed && time.Since(d.started) >= period {
		d.refresh()
	}
}

// Snapshot returns the latest catalog, or nil before the first load.
func (d *Database) Snapshot() *Snapshot { return d.snapshot.Load() }

// Loading reports whether a load is under way that is worth waiting for.
func (d *Database) Loading() bool { return d.pending.Load() }

// Await waits, for at most limit, until the loads asked for so far have ended.
func (d *Database) Await(limit time.Duration) {
	d.registry.mu.Lock()
	done := d.next
	if done == nil {
		done = d.running
	}
	d.registry.mu.Unlock()
	if done != nil {
		select {
		case <-done:
		case <-time.After(limit):
		}
	}
}

// refresh asks for a load that starts after now. The caller holds the registry's mutex.
func (d *Database) refresh() {
	switch {
	case d.registry.ctx.Err() != nil:
	case d.running == nil:
		d.running = make(chan struct{})
		d.started = time.Now()
		d.pending.Store(!d.failed)
		d.registry.workers.Go(d.run)
	case d.next == nil:
		d.next = make(chan struct{})
	}
}

func (d *Database) run() {
	r := d.registry
	for more := true; more; {
		changed, err := d.load()
		if r.ctx.Err() == nil {
			r.loaded(d, changed, err)
		}
		r.mu.Lock()
		done := d.running
		d.running = d.next
		d.next = nil
		d.failed = err != nil
		refusal, refused := errors.AsType[*pgconn.PgError](err)
		d.absent = refused && refusal.Code == "3D000"
		more = d.running != nil
		if more {
			d.started = time.Now()
		}
		d.pending.Store(more && !d.failed)
		close(done)
		r.mu.Unlock()
	}
}

// load connects only for as long as it reads, so that the database can be dropped or cloned.
func (d *Database) load() (changed bool, err error) {
	ctx, cancel := context.WithTimeout(d.registry.ctx, loadTimeout)
	defer cancel()
	conn, err := Connect(ctx, d.registry.upstream(), d.Name)
	if err != nil {
		return false, err
	}
	defer Close(conn)
	s, err := Load(ctx, conn, d.Snapshot())
	if err != nil {
		return false, err
	}
	return d.snapshot.Swap(s) != s, nil
}
