//go:build tools

// Package topology puts HAProxy and PgBouncer in front of the proxy.
package topology

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const seats = `CREATE TABLE seats (id int PRIMARY KEY, holder text); INSERT INTO seats SELECT generate_series(1, 20);`

func book(seat int) string {
	return fmt.Sprintf("UPDATE seats SET holder = 'someone' WHERE id = %d", seat)
}

// cross deadlocks two clients, each from a call site of its own, and returns the victim's Detail.
func cross(t *testing.T, a, b *testbed.Conn) (detail string) {
	a.Must("BEGIN; /* site a */ " + book(1))
	b.Must("BEGIN; /* site b */ " + book(2))
	for _, wait := range []*testbed.Pending{a.Start(book(2)), b.Start(book(1))} {
		if wait.Wait() != nil {
			detail = wait.Fails("40P01").Detail
		}
	}
	a.Must("ROLLBACK")
	b.Must("ROLLBACK")
	testbed.Contains(t, detail, "reconstructed by pglockorder")
	return detail
}

func cancels(t *testing.T, db *testbed.Database, c *testbed.Conn) {
	sleep := c.Start("SELECT pg_sleep(600)")
	testbed.Eventually(t, "the statement runs", func() bool {
		return db.Admin.Value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()") == "1"
	})
	testbed.Must(t, c.CancelRequest(t.Context()))
	sleep.Fails("57014")
	c.Expect("SELECT 1", "1")
}

func TestTwoReplicasBehindHAProxy(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	config := "mode: guard\nadmin_token_file: " + testbed.WriteFile(t, "token", "shared")
	a, b := db.Proxy(t, config), db.Proxy(t, config)
	for _, p := range []*testbed.Proxy{a, b} {
		p.Reload(fmt.Sprintf("%s\npeers: [%s, %s]", config, a.Admin, b.Admin))
	}
	shipped, err := os.ReadFile("../../../deploy/haproxy/haproxy.cfg")
	testbed.Must(t, err)
	balancer, _ := a.Front(t, func(port int) string {
		server := func(p *testbed.Proxy) string { return p.Addr + " port " + strings.TrimPrefix(p.Admin, "127.0.0.1:") }
		text := strings.NewReplacer(":5432", fmt.Sprint("127.0.0.1:", port), "10.0.0.1:6433 port 9433", server(a), "10.0.0.2:6433 port 9433", server(b)).Replace(string(shipped))
		if strings.Count(text, "127.0.0.1:") != 3 || strings.Count(text, "\n    server ") != 2 {
			t.Fatalf("the config would not stay on loopback:\n%s", text)
		}
		return text
	}, "haproxy", "-db", "-f")
	through := func(p *testbed.Proxy) (c *testbed.Conn) {
		testbed.Eventually(t, "a client reaches the replica", func() bool {
			c = balancer.Connect(t, "deadlock_timeout=1h") // only guard can end a deadlock
			c.Must("BEGIN; " + book(20))
			p.Token = "shared"
			_, open := p.Get("/api/transactions")
			c.Must("ROLLBACK")
			reached := strings.Contains(open, `"pid":`+c.Process()+",")
			if !reached {
				c.Close()
			}
			return reached
		})
		return c
	}

	first := through(a)
	cancels(t, db, first) // the request goes to the replica with fewer connections, which is the other
	second := through(b)
	// On a busy machine a replica may miss its 80 ms.
	var deadlocks float64
	testbed.Eventually(t, "a deadlock is explained in full", func() bool {
		deadlocks++
		detail := cross(t, first, second)
		return strings.Contains(detail, "site a") && strings.Contains(detail, "site b")
	})
	testbed.Eventually(t, "each deadlock is counted once, as broken by guard", func() bool {
		const broken = `pglockorder_deadlocks_total{source="proxy"`
		return a.Metric(broken)+b.Metric(broken) == deadlocks
	})
	testbed.Lacks(t, a.Log.String()+b.Log.String(), "connection refused")

	a.Stop()
	for range 4 {
		balancer.Connect(t).Must(book(3))
	}
	cancels(t, db, second)
}

func TestPgBouncerInFrontInTransactionMode(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	db.Run(t, "pgbench", "-iq")
	p := db.Proxy(t, "allow_trust: true\norder: [seats, pgbench_accounts, pgbench_tellers, pgbench_branches]\nmode: enforce\noverrides: [{match: {application: legacy}, mode: shadow}]")
	pooler, _ := p.PgBouncer(t, "pool_mode = transaction\ndefault_pool_size = 2")

	// Six clients share two connections, and one's locks must not count against the next.
	for _, protocol := range []string{"simple", "extended"} {
		testbed.Contains(t, pooler.Run(t, "pgbench", "-nc6", "-t40", "-M", protocol), "240/240")
	}
	if n := p.Metric("pglockorder_violations_total"); n != 0 {
		t.Errorf("pgbench caused %v violations", n)
	}

	strict, legacy := pooler.Connect(t, "application_name=checkout"), pooler.Connect(t, "application_name=legacy")
	for range 3 {
		strict.Must("BEGIN; " + book(2))
		strict.Fails("LK001", book(1))
		strict.Must("ROLLBACK")
		legacy.Must(book(2) + ";" + book(1))
	}
	testbed.Contains(t, cross(t, legacy, pooler.Connect(t, "application_name=legacy")), "site a", "site b", "(legacy)")
	cancels(t, db, strict)
}
