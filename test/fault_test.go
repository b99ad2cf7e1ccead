package test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/config"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
	"pglockorder/proxy"
)

// expectRecovery checks that no connection is left over, and that the proxy still does its job.
func expectRecovery(t *testing.T, db *testbed.Database, p *testbed.Proxy) {
	t.Helper()
	testbed.Eventually(t, "every connection is closed", func() bool {
		return p.Metric("pglockorder_client_connections") == 0 && db.Admin.Value(`SELECT count(*) FROM pg_stat_activity
			WHERE datname = current_database() AND pid <> pg_backend_pid() AND application_name <> 'pglockorder' AND backend_type = 'client backend'`) == "0"
	})
	c := p.Connect(t)
	c.Fails("LK001", book(2)+";"+book(1))
	c.Close()
}

func TestServerRestart(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{})
	db := testbed.NewDatabaseOn(t, server, migrated+"CHECKPOINT")
	p := db.Proxy(t, enforceSeats+"ddl: {lock_timeout: 50ms, retry_for: 1h}")
	idle, holder, migration := p.Raw(t), p.Raw(t), p.Raw(t)
	holder.Send(&pgproto3.Query{String: "BEGIN; " + book(1)})
	holder.Until("ReadyForQuery")
	migration.Send(&pgproto3.Query{String: addPrice})
	migration.Until("Notice")

	server.Stop()
	for _, c := range []*testbed.Raw{idle, holder, migration} {
		testbed.Lacks(t, strings.Join(c.Until(""), "\n"), "ReadyForQuery")
	}
	if _, err := testbed.Dial(t, p.DSN()); err == nil || !strings.Contains(err.Error(), "cannot reach") {
		t.Errorf("while the server is down: %v", err)
	}
	if up := p.Metric("pglockorder_upstream_up"); up != 0 {
		t.Errorf("upstream_up is %v", up)
	}
	testbed.Must(t, server.Resume(t.Context()))
	db.Admin = db.Connect(t)
	expectRecovery(t, db, p)
}

func TestCatalogConnectionDrops(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats+"CREATE ROLE flaky LOGIN PASSWORD 'secret'")
	p := db.Proxy(t, fmt.Sprintf("upstream: postgres://flaky:secret@%s/%s\nmode: enforce\norder: [seats, later]", db.Addr, db.Name))
	c := p.Connect(t)
	p.Metric("pglockorder_upstream_up") // opens a connection that stays for a moment
	db.Admin.Must("ALTER ROLE flaky NOLOGIN")
	db.Admin.Must("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'flaky'")

	const inLater = "UPDATE later SET id = id WHERE id = 1; "
	c.Must("CREATE TABLE later AS SELECT 1 AS id")
	p.Await("cannot read the catalog")
	c.Must(inLater + book(1))
	c.Fails("LK001", book(2)+";"+book(1))

	db.Admin.Must("ALTER ROLE flaky LOGIN")
	p.Await("reading the catalog again")
	c.Fails("LK001", inLater+book(1))
	c.Close()
	expectRecovery(t, db, p)
}

func reset(conn net.Conn) {
	_ = conn.(*net.TCPConn).SetLinger(0) // it may be closed already
	_ = conn.Close()
}

func TestClientLeavesMidMessage(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, enforceSeats)
	stream := testbed.Encode(t, &pgproto3.Query{String: "BEGIN; " + book(1)}, &pgproto3.Query{String: "TRUNCATE notes"},
		&pgproto3.Parse{Query: "COPY notes FROM STDIN"}, &pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.CopyData{Data: []byte("1\n2\n")}, &pgproto3.CopyDone{},
		&pgproto3.Query{String: "SELECT repeat('x', 1000000) FROM seats"}, &pgproto3.Query{String: "COMMIT"})
	for cut := 1; cut < len(stream); cut += 5 {
		c := p.Raw(t)
		_, err := c.Write(stream[:cut])
		if testbed.Must(t, err); cut%2 == 0 {
			reset(c.Conn)
		} else {
			testbed.Must(t, c.Close())
		}
	}
	expectRecovery(t, db, p)
	db.Admin.Expect(booked, "0")
}

// cutter relays to an address, and resets each connection once the server has sent so many bytes.
func cutter(t *testing.T, to string, after int64) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	var relays sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		relays.Wait()
	})
	relays.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", to)
			if err != nil {
				t.Error(err)
				return
			}
			relays.Go(func() {
				defer reset(server)
				_, _ = io.Copy(server, client)
			})
			relays.Go(func() {
				defer reset(client)
				_, _ = io.CopyN(client, server, after)
			})
		}
	})
	return listener.Addr().String()
}

func TestServerResetsMidMessage(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, enforceSeats+"upstream: "+db.Server.DSN(cutter(t, db.Addr, 1<<20), db.Name))
	for _, sql := range []string{
		"SELECT repeat('x', 2000000)", "SELECT id, repeat('x', 60000) FROM seats ORDER BY id FOR UPDATE", "SELECT repeat('x', 2000000)::int",
		"DO $$BEGIN TRUNCATE seats; RAISE NOTICE '%', repeat('x', 2000000); PERFORM 1/0; END$$",
	} {
		c := p.Raw(t)
		c.Send(&pgproto3.Query{String: sql})
		testbed.Lacks(t, strings.Join(c.Until(""), "\n"), "ReadyForQuery")
	}
	expectRecovery(t, db, p)
}

func TestCancelStorm(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, enforceSeats+"ddl: {retry_for: 1s}")
	var clients sync.WaitGroup
	for range 8 {
		c := p.Connect(t, "lock_timeout=7s")
		clients.Go(func() {
			var cancels sync.WaitGroup
			for i := range 40 {
				cancels.Go(func() { _ = c.CancelRequest(t.Context()) }) // pgconn allows it beside a query
				_, err := c.Send([]string{"SELECT pg_sleep(0.01)", "TRUNCATE notes", "SELECT 1; TRUNCATE notes", book(1)}[i%4])
				if err != nil && !strings.Contains(err.Error(), "57014") || c.TxStatus() != 'I' {
					t.Errorf("%v, with status %c", err, c.TxStatus())
				}
			}
			cancels.Wait()
			if rows, err := c.Send("SHOW lock_timeout"); err == nil && string(rows[0][0]) != "7s" {
				t.Errorf("lock_timeout was left at %s", rows[0][0])
			}
			c.Close()
		})
	}
	clients.Wait()
	expectRecovery(t, db, p)
}

func TestStalledLogReader(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	unread, log := io.Pipe()
	defer unread.Close()
	cfg, err := config.Load(config.Flags{Upstream: db.DSN(), Listen: "127.0.0.1:0", Admin: "127.0.0.1:0", Driver: os.Getenv("PGLOCKORDER_DRIVER")})
	testbed.Must(t, err)
	server, err := proxy.Start(cfg, log)
	testbed.Must(t, err)
	c := testbed.Endpoint{Server: db.Server, Addr: server.Addr(), Name: db.Name}.Connect(t)
	// Each is a new kind of violation, with a line of some 8 KB.
	comment := "/* " + strings.Repeat("x", 3900) + " */ "
	for i := range 600 {
		c.Must(fmt.Sprintf("%s%s; %[1]sUPDATE seats alias%[3]d SET holder = '' WHERE id = 1", comment, book(2), i))
	}
	metrics := testbed.Scrape(t, server.AdminAddr())
	testbed.Contains(t, metrics, `pglockorder_violations_total{action="log",rule="row_order",table="seats"} 600`)
	testbed.Lacks(t, metrics, "pglockorder_log_lines_dropped_total 0")
	testbed.Must(t, server.Shutdown(context.Background()))
}
