package demo

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"

	"pglockorder/config"
)

const (
	contenders   = 8 // and as many seats
	contentionOf = 2 * time.Second
)

func (s *stage) contended() {
	s.title("Under contention")
	s.say("%d clients each book two random seats of %[1]d, 2 ms apart, and retry deadlocks. Commits a second, over %s:\n", contenders, contentionOf)
	s.setMode(config.Guard)
	for _, run := range []struct {
		name, address, deadlockTimeout string
		sorted                         bool
	}{
		{"PostgreSQL alone", s.server.Addr(), "1s", false},
		{"PostgreSQL with deadlock_timeout = 20ms", s.server.Addr(), "20ms", false},
		{"through guard mode", s.proxy.Addr(), "1s", false},
		{"with the seats sorted", s.proxy.Addr(), "1s", true},
	} {
		ctx, cancel := context.WithCancel(s.ctx)
		var conns []*pgx.Conn
		for range contenders {
			conns = append(conns, s.connect(run.address, "rush"))
			s.exec(conns[len(conns)-1], "SET deadlock_timeout = '"+run.deadlockTimeout+"'")
		}
		var commits atomic.Int64
		var clients errgroup.Group
		time.AfterFunc(contentionOf, cancel)
		for _, conn := range conns {
			clients.Go(func() error { return contend(ctx, conn, run.sorted, &commits) })
		}
		must(clients.Wait())
		s.say("    %-42s %7.1f", run.name, float64(commits.Load())/contentionOf.Seconds())
		// Sessions that are stuck in a deadlock would hold up the next run.
		s.exec(s.connect(s.server.Addr(), "setup"), "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'rush'")
		s.disconnect()
	}
}

func contend(ctx context.Context, conn *pgx.Conn, sorted bool, commits *atomic.Int64) error {
	for seats := rand.Perm(contenders); ; {
		first, second := seats[0]+1, seats[1]+1
		if sorted {
			first, second = min(first, second), max(first, second)
		}
		err := pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, book, "rush", first)
			if err == nil {
				time.Sleep(2 * time.Millisecond)
				_, err = tx.Exec(ctx, book, "rush", second)
			}
			return err
		})
		switch failure, _ := errors.AsType[*pgconn.PgError](err); {
		case ctx.Err() != nil:
			return nil
		case err == nil:
			commits.Add(1)
			seats = rand.Perm(contenders)
		case failure == nil || failure.Code != "40P01":
			return err
		}
	}
}
