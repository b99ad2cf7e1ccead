// Package demo tells the story of one deadlock, on a real PostgreSQL. Every error and figure that it prints has just happened.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/config"
	"pglockorder/internal/testbed/throwaway"
	"pglockorder/proxy"
)

const schema = `
	CREATE TABLE seats (id int PRIMARY KEY, holder text);
	INSERT INTO seats SELECT generate_series(1, 20);
	CREATE TABLE customers (id int PRIMARY KEY, total int DEFAULT 0);
	CREATE TABLE invoices (LIKE customers INCLUDING ALL);
	CREATE TABLE payments (LIKE customers INCLUDING ALL);
	INSERT INTO customers VALUES (1); INSERT INTO invoices VALUES (1); INSERT INTO payments VALUES (1)`

const policy = "order: [seats]\nddl: {lock_timeout: 300ms}\n"

// A stage is a PostgreSQL server with a proxy in front of it. On an error its methods panic with a mishap, which Run
// recovers and returns.
type stage struct {
	ctx    context.Context
	out    io.Writer
	server *throwaway.Server
	proxy  *proxy.Server
	flags  config.Flags
	open   []*pgx.Conn
	scenes int
	// isChecking makes statements wait for the catalog, as under check, so that none goes unanalysed on a busy machine.
	isChecking bool
}

type mishap struct{ error }

func must(err error) {
	if err != nil {
		panic(mishap{err})
	}
}

// Run plays the story. With keep, it then stays up until ctx ends.
func Run(ctx context.Context, out io.Writer, keep bool) (err error) {
	defer func() {
		cause := recover()
		if m, ok := cause.(mishap); ok {
			err = m.error
		} else if cause != nil {
			panic(cause)
		}
	}()
	s := &stage{ctx: ctx, out: out}
	s.say("Starting a throwaway PostgreSQL, with pglockorder in front of it.")
	s.server, err = throwaway.Start(ctx, throwaway.Options{})
	must(err)
	defer s.server.Remove()
	s.exec(s.connect(s.server.Addr(), "setup"), schema)

	s.flags = config.Flags{
		Upstream: s.server.DSN(s.server.Addr(), "postgres"), Config: filepath.Join(s.server.Dir, "pglockorder.yaml"),
		Listen: "127.0.0.1:0", Admin: "127.0.0.1:0",
	}
	must(os.WriteFile(s.flags.Config, []byte(policy), 0o600))
	cfg, err := config.Load(s.flags)
	must(err)
	s.proxy, err = proxy.Start(cfg, io.Discard)
	must(err)
	defer s.end()

	for _, scene := range []func(){s.bare, s.explained, s.guarded, s.rejected, s.sorted, s.contended, s.migrated, s.predicted} {
		scene()
		s.disconnect()
	}
	if !keep {
		s.say("\nThat is all. With --keep, it stays up for you to try.")
		return nil
	}
	s.setMode(config.Enforce)
	s.say("\nStill running, in enforce mode, until Ctrl-C:\n\n  %s '%s'\n\nThe admin page is at http://%s/",
		filepath.Join(s.server.Bin, "psql"), s.server.DSN(s.proxy.Addr(), "postgres"), s.proxy.AdminAddr())
	<-ctx.Done()
	return nil
}

func (s *stage) end() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = s.proxy.Shutdown(ctx) // it has no state to save
}

func (s *stage) say(format string, args ...any) { fmt.Fprintf(s.out, format+"\n", args...) }

func (s *stage) title(text string) {
	s.scenes++
	s.say("\n== %d. %s\n", s.scenes, text)
}

func (s *stage) quote(text string) {
	s.say("    %s", strings.ReplaceAll(strings.TrimRight(text, "\n"), "\n", "\n    "))
}

// show prints an error as psql would, provided that it is the one that the story needs.
func (s *stage) show(err error, code string) {
	failure, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || failure.Code != code {
		must(errors.Join(fmt.Errorf("expected error %s", code), err))
	}
	s.quote(fmt.Sprintf("ERROR:  %s: %s\nDETAIL:  %s\nHINT:  %s", failure.Code, failure.Message, failure.Detail, failure.Hint))
}

func (s *stage) setMode(mode config.ProxyMode) {
	s.flags.Mode = string(mode)
	cfg, err := config.Load(s.flags)
	must(err)
	cfg.Checking = s.isChecking
	must(s.proxy.Reload(func() (*config.Config, error) { return cfg, nil }))
}

func (s *stage) connect(address, application string) *pgx.Conn {
	conn, err := pgx.Connect(s.ctx, s.server.DSN(address, "postgres")+"&application_name="+application)
	must(err)
	s.open = append(s.open, conn)
	return conn
}

func (s *stage) disconnect() {
	for _, conn := range s.open {
		_ = conn.Close(s.ctx) // the socket is closed either way
	}
	s.open = nil
}

func (s *stage) exec(conn *pgx.Conn, sql string) {
	_, err := conn.Exec(s.ctx, sql)
	must(err)
}

func (s *stage) inBackground(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

// awaitBlocked returns once a connection waits for a lock.
func (s *stage) awaitBlocked(conn *pgx.Conn) {
	watcher := s.connect(s.server.Addr(), "watcher")
	for blocked := false; !blocked; {
		must(watcher.QueryRow(s.ctx, "SELECT cardinality(pg_blocking_pids($1)) > 0", conn.PgConn().PID()).Scan(&blocked))
	}
}
