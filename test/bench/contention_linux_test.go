package bench

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
	"pglockorder/internal/throwaway"
)

const twoRows = `\set a random(1, 8)
\set b 1 + (:a + random(0, 6)) %% 8
\set first %s
\set second %s
BEGIN;
UPDATE seats SET n = n + 1 WHERE id = :first;
\sleep 2 ms
UPDATE seats SET n = n + 1 WHERE id = :second;
COMMIT;
`

// shared runs one pgbench for each replica at once, with the clients divided among them, and gives their commits per second.
func shared(b *testing.B, replicas []testbed.Endpoint, script, deadlockTimeout string) (s sample) {
	const clients = 8
	runs := make([]run, len(replicas))
	var running sync.WaitGroup
	for i, replica := range replicas {
		running.Go(func() {
			runs[i] = route{Endpoint: replica}.pgbench(b, []string{"PGOPTIONS=-c deadlock_timeout=" + deadlockTimeout},
				"-f", script, "-c", strconv.Itoa((clients+i)/len(replicas)), "--max-tries", "100", "-T", strconv.Itoa(2*seconds))
		})
	}
	running.Wait()
	for _, r := range runs {
		s.perSecond += r.perSecond
	}
	return s
}

// BenchmarkGuard has 8 clients update two random rows of 8, and retry deadlocks. It needs pgbench 15 or later.
func BenchmarkGuard(b *testing.B) {
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), "CREATE TABLE seats (id int PRIMARY KEY, n int); INSERT INTO seats SELECT generate_series(1, 8), 0")
	var proxies []*testbed.Proxy
	var replicas []testbed.Endpoint
	for i := range 3 {
		proxies = append(proxies, db.Serve(b, "mode: guard"))
		replicas = append(replicas, proxies[i].Endpoint)
	}
	direct := []testbed.Endpoint{db.Endpoint}
	crossed := testbed.WriteFile(b, "crossed.sql", fmt.Sprintf(twoRows, ":a", ":b"))
	sorted := testbed.WriteFile(b, "sorted.sql", fmt.Sprintf(twoRows, "least(:a, :b)", "greatest(:a, :b)"))
	setups := []struct {
		name                    string
		through                 []testbed.Endpoint
		script, deadlockTimeout string
	}{
		{"PostgreSQL, `deadlock_timeout = 20ms`", direct, crossed, "20ms"},
		{"PostgreSQL alone", direct, crossed, "1s"},
		{"guard, one replica", replicas[:1], crossed, "1s"},
		{"guard, two replicas", replicas[:2], crossed, "1s"},
		{"guard, three replicas", replicas, crossed, "1s"},
		{"rows sorted, PostgreSQL alone", direct, sorted, "1s"},
	}
	table := alternate(len(setups), func(i int) sample { return shared(b, setups[i].through, setups[i].script, setups[i].deadlockTimeout) })
	fmt.Println("| | Commits per s | / `deadlock_timeout = 20ms` |\n|---|--:|--:|")
	for i, s := range setups {
		fmt.Printf("| %s | %.0f | %.2f |\n", s.name, median(table, func(r []sample) float64 { return r[i].perSecond }),
			median(table, func(r []sample) float64 { return r[i].perSecond / r[0].perSecond }))
	}
	var broken, left float64
	for _, p := range proxies {
		broken += p.Metric(`pglockorder_deadlocks_total{source="proxy"}`)
		left += p.Metric(`pglockorder_deadlocks_total{source="postgres"}`)
	}
	fmt.Printf("Guard broke %.0f cycles, and left %.0f to PostgreSQL.\n", broken, left)
}

// BenchmarkMonitor compares guard with the same proxy whose role may not read pg_locks, where there is much waiting and no deadlock.
func BenchmarkMonitor(b *testing.B) {
	server := testbed.OwnPostgres(b, throwaway.Options{
		Settings: []string{"max_connections = 300", "max_locks_per_transaction = 128", "autovacuum = off"},
		Access:   []string{"host all all 127.0.0.0/8 trust"},
	})
	db := testbed.NewDatabaseOn(b, server, `CREATE ROLE blind LOGIN; REVOKE SELECT ON pg_locks FROM public;
		DO $$ BEGIN FOR i IN 1..5000 LOOP EXECUTE format('CREATE TABLE held%s ()', i); END LOOP; END $$`)
	db.Run(b, "pgbench", "-i", "-s", "1")
	proxies := []*testbed.Proxy{db.Serve(b, "mode: guard\nupstream: "+db.DSN()+"&user=blind"), db.Serve(b, "mode: guard")}
	fmt.Println("| Load | Throughput with the monitor / without | Looks per s | Monitor's backend, % of a core |\n|---|--:|--:|--:|")
	measure := func(name string, clients int) {
		looks := func() float64 { return proxies[1].Metric("pglockorder_monitor_looks_total") }
		backend := func() route {
			pid, _ := strconv.Atoi(db.Admin.Value("SELECT max(pid) FROM pg_stat_activity WHERE application_name = 'pglockorder' AND usename = 'postgres' AND query LIKE '%pg_stat_database%'"))
			return route{pid: pid}
		}
		table := alternate(len(proxies), func(i int) sample {
			db.Admin.Must("VACUUM FULL pgbench_tellers, pgbench_branches")
			proxies[i].Connect(b).Must("SELECT 1") // it keeps the monitor's connection open
			began, before := time.Now(), looks()
			monitor := backend()
			used := monitor.cpu(b)
			s := pgbenchWorkload("tpcb-like", "prepared", clients, false).measure(b, route{Endpoint: proxies[i].Endpoint})
			s.cpu = 100 * float64(monitor.cpu(b)-used) / float64(time.Since(began))
			s.p99 = (looks() - before) / time.Since(began).Seconds()
			return s
		})
		fmt.Printf("| %s | %.3f | %.0f | %.1f |\n", name, median(table, func(r []sample) float64 { return r[1].perSecond / r[0].perSecond }),
			median(table, func(r []sample) float64 { return r[1].p99 }), median(table, func(r []sample) float64 { return r[1].cpu }))
	}
	proxies[1].Connect(b).Must("SELECT 1")
	measure("TPC-B, 16 clients", 16)
	measure("TPC-B, 200 clients", 200)
	long := proxies[1].Raw(b)
	long.Send(&pgproto3.Query{String: "DO $$ BEGIN FOR i IN 1..5000 LOOP EXECUTE format('TABLE held%s', i); END LOOP; PERFORM pg_sleep(600); END $$"})
	measure("16 clients, beside a query with 5,000 table locks", 16)
}

// BenchmarkMigration gives pgbench's worst latency while an ALTER TABLE waits behind a transaction that is idle for 10 s.
func BenchmarkMigration(b *testing.B) {
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), "")
	db.Run(b, "pgbench", "-i", "-s", "8")
	p := db.Serve(b, enforcePgbench+"ddl: {lock_timeout: 200ms, retry_for: 1m}")
	fmt.Println("| | Worst latency | Transactions per s | Attempts |\n|---|--:|--:|--:|")
	for i, through := range []testbed.Endpoint{db.Endpoint, p.Endpoint} {
		idler, migration := through.Connect(b), through.Connect(b)
		idler.Must("BEGIN; SELECT FROM pgbench_accounts LIMIT 1")
		migrated := make(chan error, 2)
		time.AfterFunc(10*time.Second, func() {
			_, err := idler.Send("COMMIT")
			migrated <- err
		})
		time.AfterFunc(time.Second, func() {
			_, err := migration.Send(fmt.Sprintf("ALTER TABLE pgbench_accounts ADD COLUMN added%d int", i))
			migrated <- err
		})
		s := route{Endpoint: through}.pgbench(b, nil, "-c", "8", "-j", "2", "-T", "15")
		testbed.Must(b, <-migrated)
		testbed.Must(b, <-migrated)
		fmt.Printf("| %s | %.0f ms | %.0f | %d |\n", []string{"directly", "through the proxy"}[i], slices.Max(sortedLatencies(s.commits))/1000, s.perSecond, len(migration.Notices())+1)
	}
}
