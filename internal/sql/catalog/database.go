package catalog

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
)

const (
	// checkEvery is the shortest time between two checks for DDL that did not pass through the proxy.
	checkEvery = 10 * time.Second
	// checkShare spaces those checks so that they take about 1/200 of elapsed time, however many tables and databases are in
	// use.
	checkShare = 200

	readTimeout = time.Minute
	// The pause after a failed read starts at firstPause, and doubles up to longestPause.
	firstPause   = 100 * time.Millisecond
	longestPause = 5 * time.Minute

	// spareSlots is how far below its CONNECTION LIMIT a database must be for the proxy to keep a connection to it.
	spareSlots = 16
)

var errPanicked = errors.New("a bug stopped the read")

// A Database is a catalog that is read in the background, for as long as the database has clients.
type Database struct {
	*Catalog
	Name string

	registry *Registry
	stop     context.CancelFunc
	retry    chan struct{}
	clients  atomic.Int32
	left     time.Time // when a client last disconnected

	// ServerVersion is the server's major version, as of the last read; 0 before the first.
	ServerVersion atomic.Int32

	wantsReadAhead atomic.Bool
	wantsCheck     atomic.Bool
	checkAt        atomic.Int64 // on the clock of event.Now
	// loginHelps is set if the last read failed because the server or the database was unavailable. A client's login shows that
	// both are back, so it ends the pause before the next try.
	loginHelps atomic.Bool

	stamp string // the result of stampSQL at the last check; only the reader goroutine uses it
}

func (d *Database) noteLogin(first bool) {
	if d.loginHelps.Swap(false) {
		d.retryNow()
	}
	if !first {
		return
	}
	if d.isCheckDue() {
		// The database has not been checked for a while, and may even have been dropped and created again.
		d.Doubt(Everything)
		d.wantsReadAhead.Store(true)
	}
	d.wakeReader()
}

func (d *Database) isCheckDue() bool { return event.Now() >= time.Duration(d.checkAt.Load()) }

func (d *Database) checkIfDue() {
	if d.isCheckDue() && d.used.Swap(false) {
		d.wantsCheck.Store(true)
		d.wakeReader()
	}
}

func (d *Database) wakeReader() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

func (d *Database) retryNow() {
	d.setFailing(false)
	select {
	case d.retry <- struct{}{}:
	default:
	}
}

func (d *Database) isCrowded() bool {
	limit, limited := d.registry.pool.ConnectionLimit(d.Name)
	return limited && int(d.clients.Load())+spareSlots >= limit
}

// Use runs work on the proxy's own connection to the database. The connection stays open afterwards only if the database has
// clients and is not near its CONNECTION LIMIT.
func (d *Database) Use(ctx context.Context, work func(context.Context, *pool.Conn) error) error {
	keep := func() bool { return d.clients.Load() > 0 && !d.isCrowded() }
	return d.registry.pool.Use(ctx, d.Name, keep, work)
}

// AwaitReadAhead waits until a small database has been read whole, or that has failed.
func (d *Database) AwaitReadAhead(maxWait time.Duration) {
	deadline := time.After(maxWait)
	for {
		d.mu.Lock()
		progress, failing := d.progress, d.failing
		d.mu.Unlock()
		if failing || !d.wantsReadAhead.Load() {
			return
		}
		select {
		case <-progress:
		case <-deadline:
			return
		}
	}
}

func (d *Database) hasWork() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.clients.Load() > 0 && (len(d.queue) > 0 || d.toConfirm != nil || d.wantsReadAhead.Load() || d.wantsCheck.Load())
}

// run is the database's reader: the goroutine that serves queued reads and periodic checks.
func (d *Database) run(ctx context.Context) {
	pauses := &backoff.ExponentialBackOff{InitialInterval: firstPause, MaxInterval: longestPause, Multiplier: 2, RandomizationFactor: 0.2}
	failed := false
	for ctx.Err() == nil {
		if !d.hasWork() {
			select {
			case <-d.wake:
			case <-ctx.Done():
			}
			continue
		}
		err := errPanicked
		d.registry.container.Contain(panics.Catalog, func() { err = d.work(ctx) })
		switch {
		case ctx.Err() != nil, errors.Is(err, pool.ErrBarred):
		case err != nil:
			d.pauseAfter(ctx, err, !failed, pauses)
			failed = true
		default:
			d.setFailing(false)
			pauses.Reset()
			if failed {
				failed = false
				d.registry.report(d.Name, false, nil)
			}
		}
	}
}

func (d *Database) pauseAfter(ctx context.Context, err error, first bool, pauses *backoff.ExponentialBackOff) {
	select {
	case <-d.retry: // it was for an earlier failure
	default:
	}
	d.loginHelps.Store(pool.IsOutage(err))
	d.registry.report(d.Name, first, err)
	d.setFailing(true)
	select {
	case <-time.After(pauses.NextBackOff()):
	case <-d.retry:
	case <-ctx.Done():
	}
}

// work reads the queued entries first, since statements wait for those. Read-ahead and the periodic check come after.
func (d *Database) work(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	began := event.Now()
	return d.Use(ctx, func(ctx context.Context, conn *pool.Conn) error {
		d.ServerVersion.Store(int32(conn.ServerVersion()))
		if err := d.confirmAsked(ctx, conn); err != nil {
			return err
		}
		if read, err := d.ReadQueued(ctx, conn); read && !d.isCrowded() || err != nil {
			return err
		}
		if !d.wantsReadAhead.Load() && !d.wantsCheck.Load() {
			return nil
		}
		if err := d.check(ctx, conn); err != nil {
			return err
		}
		pause := checkShare * (event.Now() - began) * time.Duration(d.registry.count())
		d.checkAt.Store(int64(event.Now() + min(max(checkEvery, pause), longestPause)))
		return nil
	})
}

// check does the read-ahead if one is wanted. Otherwise it reads the entries in use again, if the system catalogs have changed
// since the last check.
func (d *Database) check(ctx context.Context, conn *pool.Conn) error {
	stamp, err := pool.Query[string](ctx, conn, stampSQL)
	switch {
	case err != nil:
	case d.wantsReadAhead.Load():
		err = d.readAhead(ctx, conn)
	case stamp != d.stamp:
		err = d.refresh(ctx, conn)
	}
	if err == nil {
		d.stamp = stamp
		d.wantsReadAhead.Store(false)
		d.wantsCheck.Store(false)
	}
	return err
}
