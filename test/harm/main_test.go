// Package harm checks that clients do not notice the proxy: on odd and large schemas, and when it runs short of something.
package harm

import (
	"fmt"
	"os"
	"testing"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const (
	seats   = "CREATE TABLE seats (id int PRIMARY KEY, n int); INSERT INTO seats SELECT generate_series(1, 9), 0;"
	enforce = "mode: enforce\norder: [seats]\n"
	crossed = "UPDATE seats SET n = 1 WHERE id = 2; UPDATE seats SET n = 1 WHERE id = 1"
)

func unanalysed(p *testbed.Proxy) float64 {
	return p.Metric(`pglockorder_statements_total{analysis="none"}`)
}

// as returns a connection of a role whose password is its name.
func as(t *testing.T, e testbed.Endpoint, role string) (*testbed.Conn, error) {
	return testbed.Dial(t, fmt.Sprintf("postgres://%s:%[1]s@%s/%s?sslmode=disable", role, e.Addr, e.Name))
}
