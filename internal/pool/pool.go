package pool

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// ErrBarred means that Bar interrupted the work, because a client needed the connection closed. It can be tried again at
// once.
var ErrBarred = errors.New("the connection has made way for a client")

// A Pool lends a bounded number of connections, at most one to each database.
type Pool struct {
	upstream func() *pgconn.Config
	password func() string
	size     int

	mu      sync.Mutex
	changed chan struct{} // closed and replaced whenever slots or barred changes
	slots   []*slot       // the least recently used first
	barred  map[string]int
	limits  map[string]int // CONNECTION LIMITs by database; the role's is under ""
}

// A slot is a connection, or the place of one that is being opened or closed.
type slot struct {
	database  string
	conn      *Conn
	dsn       *pgconn.Config // that it was opened with
	busy      bool
	loggingIn bool
	interrupt context.CancelCauseFunc
	used      time.Time
}

// NewPool returns an empty pool. The password is asked for at each login, since it may be a token that expires.
func NewPool(upstream func() *pgconn.Config, password func() string, size int) *Pool {
	return &Pool{upstream: upstream, password: password, size: size, changed: make(chan struct{}), barred: map[string]int{}}
}

// DefaultDatabase is the database that a DSN leads to.
func DefaultDatabase(dsn *pgconn.Config) string { return cmp.Or(dsn.Database, dsn.User) }

func (p *Pool) announce() {
	close(p.changed)
	p.changed = make(chan struct{})
}

// await waits until holds returns true or ctx ends. The caller holds the mutex. await releases it while waiting, and calls
// holds with it locked.
func (p *Pool) await(ctx context.Context, holds func() bool) error {
	for !holds() {
		changed := p.changed
		p.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		p.mu.Lock()
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

func (p *Pool) slotOf(database string) *slot {
	if i := slices.IndexFunc(p.slots, func(s *slot) bool { return s.database == database }); i >= 0 {
		return p.slots[i]
	}
	return nil
}

// Use calls work with a connection to a database. Afterwards the connection is closed, unless keep returns true.
func (p *Pool) Use(ctx context.Context, database string, keep func() bool, work func(context.Context, *Conn) error) error {
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	s, err := p.take(ctx, database, interrupt)
	if err != nil {
		return err
	}
	sound := false // after a panic, nobody knows what state the connection is in
	defer func() { p.giveBack(s, sound && keep()) }()
	err = p.run(ctx, s, work)
	sound = s.conn != nil && !s.conn.pg.IsClosed()
	if err != nil && errors.Is(context.Cause(ctx), ErrBarred) {
		return ErrBarred
	}
	return err
}

// take waits for the database's slot, or for room for one. To make room, it closes the connection that was used least recently.
func (p *Pool) take(ctx context.Context, database string, interrupt context.CancelCauseFunc) (*slot, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	isIdle := func(s *slot) bool { return !s.busy }
	for {
		err := p.await(ctx, func() bool {
			if p.barred[database] > 0 {
				return false
			}
			if s := p.slotOf(database); s != nil {
				return !s.busy
			}
			return len(p.slots) < p.size || slices.ContainsFunc(p.slots, isIdle)
		})
		if err != nil {
			return nil, err
		}
		s := p.slotOf(database)
		if s == nil && len(p.slots) == p.size {
			p.close(p.slots[slices.IndexFunc(p.slots, isIdle)])
			continue
		}
		if s == nil {
			s = &slot{database: database, loggingIn: true}
		}
		s.busy = true
		s.interrupt = interrupt
		p.remove(s)
		p.slots = append(p.slots, s)
		return s, nil
	}
}

func (p *Pool) remove(s *slot) {
	p.slots = slices.DeleteFunc(p.slots, func(other *slot) bool { return other == s })
}

// close closes a slot's connection and removes the slot, which counts towards the pool's size until the backend has exited.
// The caller holds the mutex, which close releases while it waits.
func (p *Pool) close(s *slot) {
	s.busy = true
	if s.conn != nil {
		p.mu.Unlock()
		s.conn.Close()
		p.mu.Lock()
	}
	p.remove(s)
	p.announce()
}

// run calls work on the slot's connection, logging in first if need be. If a reused connection turns out to be dead, it logs
// in again and calls work once more.
func (p *Pool) run(ctx context.Context, s *slot, work func(context.Context, *Conn) error) error {
	dsn := p.upstream()
	if s.conn != nil && s.dsn == dsn {
		err := work(ctx, s.conn)
		if !s.conn.pg.IsClosed() || ctx.Err() != nil {
			return err
		}
	}
	if s.conn != nil {
		s.conn.Close()
		s.conn = nil
	}
	if err := p.logIn(ctx, s, dsn); err != nil {
		return err
	}
	return work(ctx, s.conn)
}

const limitsSQL = `SELECT json_object_agg(name, most) FROM (
	SELECT datname, datconnlimit FROM pg_database WHERE datconnlimit >= 0
	UNION ALL
	SELECT '', rolconnlimit FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0) limited (name, most)`

func (p *Pool) logIn(ctx context.Context, s *slot, dsn *pgconn.Config) (err error) {
	s.dsn = dsn
	current := dsn.Copy()
	current.Password = p.password()
	s.conn, err = Connect(ctx, current, s.database)
	if err != nil {
		return err
	}
	limits, err := Query[map[string]int](ctx, s.conn, limitsSQL)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil {
		p.limits = limits
	}
	s.loggingIn = false
	p.announce()
	return err
}

func (p *Pool) giveBack(s *slot, keep bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !keep {
		p.close(s)
		return
	}
	s.busy = false
	s.used = time.Now()
	p.announce()
}

// ConnectionLimit returns the CONNECTION LIMIT of a database or of the proxy's role, as of the pool's last login.
func (p *Pool) ConnectionLimit(database string) (limit int, limited bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	limit, limited = p.limits[database]
	if ofRole, has := p.limits[""]; has && (!limited || ofRole < limit) {
		return ofRole, true
	}
	return limit, limited
}

// AwaitLogin waits until the pool is not logging in to a database.
func (p *Pool) AwaitLogin(database string, maxWait time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	defer cancel()
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.await(ctx, func() bool { // the caller goes on either way
		s := p.slotOf(database)
		return s == nil || !s.loggingIn
	})
}

// Bar closes the connections to some databases, and opens none until lift is called. Work in progress may go on for grace,
// and is then interrupted with ErrBarred.
func (p *Pool) Bar(grace time.Duration, databases ...string) (lift func()) {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, database := range databases {
		p.barred[database]++
	}
	for _, database := range databases {
		p.vacate(ctx, database)
	}
	return sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, database := range databases {
			p.barred[database]--
			if p.barred[database] == 0 {
				delete(p.barred, database)
			}
		}
		p.announce()
	})
}

func (p *Pool) vacate(grace context.Context, database string) {
	isFree := func() bool {
		s := p.slotOf(database)
		return s == nil || !s.busy
	}
	if p.await(grace, isFree) != nil {
		if s := p.slotOf(database); s != nil {
			s.interrupt(ErrBarred)
		}
		_ = p.await(context.Background(), isFree) // it ends with the work's context
	}
	if s := p.slotOf(database); s != nil {
		p.close(s)
	}
}

// Close closes all connections. None may be in use.
func (p *Pool) Close() { p.CloseIdle(0) }

// CloseIdle closes the connections that have not been used for some time.
func (p *Pool) CloseIdle(longerThan time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		i := slices.IndexFunc(p.slots, func(s *slot) bool { return !s.busy && time.Since(s.used) >= longerThan })
		if i < 0 {
			return
		}
		p.close(p.slots[i])
	}
}
