// Package operations runs the proxy as a DBA does: logins, TLS, failover, signals, configs and replicas.
package operations

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/goleak"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) {
	code := testbed.Main(m)
	if err := goleak.Find(); code == 0 && err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

const (
	seats = `CREATE TABLE seats (id int PRIMARY KEY, holder text); INSERT INTO seats SELECT generate_series(1, 20);`
	// backwards breaks the row order.
	backwards = "UPDATE seats SET holder = 'a' WHERE id = 2; UPDATE seats SET holder = 'a' WHERE id = 1"
)

// as is the DSN of a role, which logs in to the database postgres at an address.
func as(credentials, address, options string) string {
	return fmt.Sprintf("postgres://%s@%s/postgres?%s", credentials, address, options)
}

func upstream(dsn string) string { return fmt.Sprintf("upstream: %q\n", dsn) }

func dial(t *testing.T, dsn string) *testbed.Conn {
	t.Helper()
	c, err := testbed.Dial(t, dsn)
	testbed.Must(t, err)
	return c
}

// refused logs in, and expects a FATAL error.
func refused(t *testing.T, dsn, code string, words ...string) {
	t.Helper()
	_, err := testbed.Dial(t, dsn)
	failure, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || failure.Severity != "FATAL" || failure.Code != code {
		t.Fatalf("got %v, want FATAL %s", err, code)
	}
	testbed.Contains(t, failure.Message, words...)
}

func refusals(p *testbed.Proxy, reason string) float64 {
	return p.Metric(`pglockorder_refused_connections_total{reason="` + reason + `"`)
}

// silentAddress completes connections and never answers.
func silentAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.Addr().String()
}

// deadAddress refuses connections. It is the client's end of one, so nothing else can take the port.
func deadAddress(t *testing.T) string { return socket(t, silentAddress(t)).LocalAddr().String() }

func socket(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	testbed.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	testbed.Must(t, conn.SetDeadline(time.Now().Add(testbed.Timeout)))
	return conn
}

// send writes messages in one piece.
func send(t *testing.T, conn net.Conn, messages ...pgproto3.FrontendMessage) {
	t.Helper()
	frontend := pgproto3.NewFrontend(conn, conn)
	for _, message := range messages {
		frontend.Send(message)
	}
	testbed.Must(t, frontend.Flush())
}

func startup(user string, more ...string) *pgproto3.StartupMessage {
	message := &pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": user, "database": "postgres"}}
	for i := 0; i < len(more); i += 2 {
		message.Parameters[more[i]] = more[i+1]
	}
	return message
}

// lastWords returns all that comes before the other side closes the connection.
func lastWords(t *testing.T, conn net.Conn) string {
	t.Helper()
	text, err := io.ReadAll(conn)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the connection stayed open after %q", text)
	}
	return string(text)
}

// cancels checks that a cancel request, sent by cancel, ends a statement and nothing more.
func cancels(t *testing.T, direct, c *testbed.Conn, cancel func()) {
	t.Helper()
	sleep := c.Start("SELECT pg_sleep(600)")
	testbed.Eventually(t, "the statement runs", func() bool {
		return direct.Value("SELECT wait_event FROM pg_stat_activity WHERE pid = $1", c.Process()) == "PgSleep"
	})
	cancel()
	sleep.Fails("57014")
	c.Expect("SELECT 1", "1")
}

func cancelsItself(t *testing.T, direct, c *testbed.Conn) {
	t.Helper()
	cancels(t, direct, c, func() { testbed.Must(t, c.CancelRequest(t.Context())) })
}
