package proxy_test

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
)

func TestCancelReachesAStatementThatWaitsForTheCatalog(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]script{
		"query":              query(bump),
		"extended":           synced(bump),
		"several statements": query("BEGIN; " + bump + "; COMMIT"),
		"DDL":                query("TRUNCATE seats CASCADE"),
		"extended DDL":       synced("TRUNCATE seats CASCADE"),
		"script":             query("BEGIN; TRUNCATE seats CASCADE; COMMIT"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testbed.NewDatabase(t, shop)
			p := db.Proxy(t, governsDDL+"\nupstream: "+db.DSN()+"&post_auth_delay=3")
			c := p.Raw(t)
			c.Send(s...)
			testbed.Eventually(t, "the proxy holds the statement", func() bool { return p.InProcess.Holds(c.PID) })
			canceller, err := new(net.Dialer).DialContext(t.Context(), "tcp", p.Addr)
			testbed.Must(t, err)
			_, err = canceller.Write(testbed.Encode(t, &pgproto3.CancelRequest{ProcessID: c.PID, SecretKey: c.Key}))
			testbed.Must(t, err)
			_, err = io.ReadAll(canceller)
			testbed.Must(t, errors.Join(err, canceller.Close()))
			testbed.Contains(t, strings.Join(c.Until("ReadyForQuery"), "\n"), "Error 57014")
			testbed.Contains(t, strings.Join(query("ROLLBACK", "SELECT count(*), sum(n) FROM seats").play(c), "\n"), `DataRow ["9" "0"]`)
		})
	}
}
