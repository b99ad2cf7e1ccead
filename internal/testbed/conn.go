package testbed

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
)

// A Conn is a client that fails its test when the connection breaks or hangs.
// SQL without arguments goes as a Query, and with them as an unnamed statement.
type Conn struct {
	*pgconn.PgConn
	t        testing.TB
	running  sync.WaitGroup
	ctx      context.Context
	abort    context.CancelFunc
	hijacked bool

	mu      sync.Mutex
	notices []*pgconn.Notice
}

// Connect opens a connection that lasts as long as the test. Parameters are "name=value".
func (e Endpoint) Connect(t testing.TB, parameters ...string) *Conn {
	t.Helper()
	c, err := Dial(t, strings.Join(append([]string{e.DSN()}, parameters...), "&"))
	Must(t, err)
	return c
}

// Dial is Connect for a DSN that may fail.
func Dial(t testing.TB, dsn string) (*Conn, error) {
	config, err := pgconn.ParseConfig(dsn)
	if err != nil {
		return nil, err
	}
	c := &Conn{t: t}
	config.OnNotice = func(_ *pgconn.PgConn, notice *pgconn.Notice) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.notices = append(c.notices, notice)
	}
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	c.PgConn, err = pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	c.ctx, c.abort = context.WithCancel(context.Background())
	t.Cleanup(c.Close)
	return c, nil
}

// Close ends the connection, and any statement that was started on it.
func (c *Conn) Close() {
	c.abort()
	c.running.Wait()
	_ = c.PgConn.Close(context.Background()) // the socket is closed either way
	if !c.hijacked {
		<-c.CleanupDone()
	}
}

// Process is the server's process id, as text.
func (c *Conn) Process() string { return fmt.Sprint(c.PID()) }

// Notices returns those received so far.
func (c *Conn) Notices() []*pgconn.Notice {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.notices)
}

// Send runs SQL, and returns the rows of its last statement and any kind of error.
func (c *Conn) Send(sql string, args ...string) ([][][]byte, error) {
	ctx, cancel := context.WithTimeout(c.ctx, Timeout)
	defer cancel()
	if len(args) == 0 {
		results, err := c.Exec(ctx, sql).ReadAll()
		if err != nil || len(results) == 0 {
			return nil, err
		}
		return results[len(results)-1].Rows, nil
	}
	values := make([][]byte, len(args))
	for i, arg := range args {
		values[i] = []byte(arg)
	}
	result := c.ExecParams(ctx, sql, values, nil, nil, nil).Read()
	return result.Rows, result.Err
}

// Value runs SQL that must succeed, and returns its rows: columns joined by "|", and rows by ",".
func (c *Conn) Value(sql string, args ...string) string {
	c.t.Helper()
	rows, err := c.Send(sql, args...)
	if err != nil {
		c.t.Fatalf("%.300s: %s", sql, describe(err))
	}
	lines := make([]string, len(rows))
	for i, row := range rows {
		for n, column := range row {
			lines[i] += strings.Repeat("|", min(n, 1)) + string(column)
		}
	}
	return strings.Join(lines, ",")
}

// Must runs SQL that must succeed.
func (c *Conn) Must(sql string, args ...string) {
	c.t.Helper()
	c.Value(sql, args...)
}

// Expect runs SQL that must give a certain Value.
func (c *Conn) Expect(sql, want string) {
	c.t.Helper()
	if got := c.Value(sql); got != want {
		c.t.Errorf("%.300s: got %q, want %q", sql, got, want)
	}
}

// Fails runs SQL that must fail with a SQLSTATE.
func (c *Conn) Fails(code, sql string, args ...string) *pgconn.PgError {
	c.t.Helper()
	return c.Start(sql, args...).Fails(code)
}

// A Pending is a statement that runs in the background.
type Pending struct {
	conn *Conn
	sql  string
	done chan struct{}
	err  error
}

// Start sends SQL without waiting for the answer.
func (c *Conn) Start(sql string, args ...string) *Pending {
	p := &Pending{conn: c, sql: sql, done: make(chan struct{})}
	c.running.Go(func() {
		defer close(p.done)
		_, p.err = c.Send(sql, args...)
	})
	return p
}

// Done reports whether the answer has come.
func (p *Pending) Done() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait returns the server's error, or nil.
func (p *Pending) Wait() *pgconn.PgError {
	p.conn.t.Helper()
	<-p.done
	failure, fromServer := errors.AsType[*pgconn.PgError](p.err)
	if p.err != nil && !fromServer {
		p.conn.t.Fatalf("%.300s: %v", p.sql, p.err)
	}
	return failure
}

// Must waits for success.
func (p *Pending) Must() {
	p.conn.t.Helper()
	if failure := p.Wait(); failure != nil {
		p.conn.t.Fatalf("%.300s: %s", p.sql, describe(failure))
	}
}

// Fails waits for an error with a SQLSTATE.
func (p *Pending) Fails(code string) *pgconn.PgError {
	p.conn.t.Helper()
	failure := p.Wait()
	if Code(failure) != code {
		p.conn.t.Fatalf("%.300s: got %s, want %s", p.sql, describe(p.err), code)
	}
	return failure
}

// Code is an error's SQLSTATE, or "" for success.
func Code(failure *pgconn.PgError) string {
	if failure == nil {
		return ""
	}
	return failure.Code
}

func describe(err error) string {
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok {
		return fmt.Sprintf("%v\n%s", failure, failure.Detail)
	}
	return fmt.Sprint(err)
}
