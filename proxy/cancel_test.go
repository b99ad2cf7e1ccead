package proxy_test

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
)

// cancel sends a cancel request, and does not wait for it to be acted on.
func cancel(t *testing.T, address string, c *testbed.Raw) {
	canceller, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	testbed.Must(t, err)
	_, err = canceller.Write(testbed.Encode(t, &pgproto3.CancelRequest{ProcessID: c.PID, SecretKey: c.Key}))
	testbed.Must(t, errors.Join(err, canceller.Close()))
}

func TestCancelOfWhatRunsSparesTheDDLBehindIt(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	p := db.Proxy(t, governsDDL)
	db.Connect(t).Must("BEGIN; LOCK seats")
	for _, blocked := range []script{query("TABLE seats"), join(parse("", "TABLE seats"), sync)} {
		c := p.Raw(t)
		c.Send(join(blocked, query("TRUNCATE notes"))...)
		testbed.Eventually(t, "the first statement waits", func() bool {
			return db.Admin.Value("SELECT count(*) FROM pg_locks WHERE pid = $1 AND NOT granted", fmt.Sprint(c.PID)) == "1"
		})
		cancel(t, p.Addr, c)
		testbed.Contains(t, strings.Join(script{}.play(c), "\n"), "Error 57014", "CommandComplete TRUNCATE")
	}
}

func TestCancelOfARetrySparesTheNextStatement(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	c, p := db.Connect(t), db.Proxy(t, "mode: guard\nddl: {lock_timeout: 1ms, retry_for: 1m}")
	c.Must("BEGIN; TABLE notes")
	migration := p.Raw(t)
	for range 20 {
		migration.Send(query("TRUNCATE notes")...)
		migration.Until("Notice")
		cancel(t, p.Addr, migration)
		testbed.Contains(t, strings.Join(migration.Until("ReadyForQuery"), "\n"), "Error 57014")
		migration.Send(query("SELECT pg_sleep(0.02)")...)
		testbed.Lacks(t, strings.Join(migration.Until("ReadyForQuery"), "\n"), "Error")
	}
}

func TestCancelReachesAStatementThatWaitsForTheCatalog(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]script{
		"query":              query(bump),
		"extended":           synced(bump),
		"behind another":     join(run("SHOW port", bump), sync),
		"several statements": query("BEGIN; " + bump + "; COMMIT"),
		"DDL":                query("TRUNCATE seats CASCADE"),
		"extended DDL":       synced("TRUNCATE seats CASCADE"),
		"script":             query("BEGIN; TRUNCATE seats CASCADE; COMMIT"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testbed.NewDatabase(t, "")
			var gate testbed.Gate
			p := db.Proxy(t, governsDDL, gate.Hook)
			open := gate.Close()
			defer open()
			db.Admin.Must(shop)
			holds := p.InProcess.WatchSlowWork()
			c := p.Raw(t)
			c.Send(s...)
			testbed.Eventually(t, "the proxy holds the statement", holds)
			cancel(t, p.Addr, c)
			testbed.Contains(t, strings.Join(c.Until("ReadyForQuery"), "\n"), "Error 57014")
			open()
			testbed.Contains(t, strings.Join(query("ROLLBACK", "SELECT count(*), sum(n) FROM seats").play(c), "\n"), `DataRow ["9" "0"]`)
		})
	}
}
