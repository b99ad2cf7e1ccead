// Package waits checks the lock monitor against real lock queues, and all that is built on it.
package waits

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const tables = `CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t SELECT generate_series(1, 9), 0;
	CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t;`

// patient keeps PostgreSQL from ending a deadlock, so that one which guard misses hangs the test.
const patient = "deadlock_timeout=1h"

func bump(table string, id int) string {
	return fmt.Sprintf("UPDATE %s SET v = v + 1 WHERE id = %d", table, id)
}

// waiting starts SQL, and returns once it waits for a lock.
func waiting(db *testbed.Database, c *testbed.Conn, sql string) *testbed.Pending {
	pending := c.Start(sql)
	db.AwaitBlocked(c)
	return pending
}

// watcher makes a role with no privilege, and returns a line of config that has the proxy use it.
func watcher(db *testbed.Database) string {
	role := db.Name + "_watcher"
	db.Admin.Must(fmt.Sprintf("CREATE ROLE %s LOGIN PASSWORD '%[1]s'", role))
	return fmt.Sprintf("upstream: postgres://%s:%[1]s@%s/%s?sslmode=disable\n", role, db.Addr, db.Name)
}

// awaitPolls returns once the monitor has polled a few more times.
func awaitPolls(t *testing.T, p *testbed.Proxy) {
	const metric = "pglockorder_monitor_looks_total"
	before := p.Metric(metric)
	testbed.Eventually(t, "the monitor looks", func() bool { return p.Metric(metric) > before+3 })
}

func roots(t *testing.T, p *testbed.Proxy) []event.RootBlocker {
	var answer struct{ Roots []event.RootBlocker }
	_, body := p.Get("/api/waits")
	testbed.Must(t, json.Unmarshal([]byte(body), &answer))
	return answer.Roots
}
