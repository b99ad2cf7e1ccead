package bench

import (
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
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

const seats = "CREATE TABLE seats (id int PRIMARY KEY, n int); INSERT INTO seats SELECT generate_series(1, 8), 0"

// roundTrips are between the server and all that connects to it, the proxy or a direct client.
var roundTrips = []time.Duration{0, time.Millisecond, 5 * time.Millisecond}

// BenchmarkGuard has 8 clients update two random rows of 8, and retry deadlocks. It needs pgbench 15 or later.
func BenchmarkGuard(b *testing.B) {
	near := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), seats)
	crossed := testbed.WriteFile(b, "crossed.sql", fmt.Sprintf(twoRows, ":a", ":b"))
	sorted := testbed.WriteFile(b, "sorted.sql", fmt.Sprintf(twoRows, "least(:a, :b)", "greatest(:a, :b)"))
	fmt.Println("| Round trip | `deadlock_timeout = 20ms`, commits per s | `1s` | Guard | Guard, three replicas | Rows sorted | Cycles broken, and left to PostgreSQL |\n|---|--:|--:|--:|--:|--:|--:|")
	for _, roundTrip := range roundTrips {
		db := near.Away(b, roundTrip)
		var proxies []*testbed.Proxy
		var replicas []testbed.Endpoint
		for i := range 3 {
			proxies = append(proxies, db.Serve(b, "mode: guard"))
			replicas = append(replicas, proxies[i].Endpoint)
		}
		direct := []testbed.Endpoint{db.Endpoint}
		setups := []struct {
			through                 []testbed.Endpoint
			script, deadlockTimeout string
		}{{direct, crossed, "20ms"}, {direct, crossed, "1s"}, {replicas[:1], crossed, "1s"}, {replicas, crossed, "1s"}, {direct, sorted, "1s"}}
		table := alternate(len(setups), func(i int) sample { return shared(b, setups[i].through, setups[i].script, setups[i].deadlockTimeout) })

		fmt.Printf("| %s | %.0f |", roundTrip, median(table, func(r []sample) float64 { return r[0].perSecond }))
		for i := 1; i < len(setups); i++ {
			fmt.Printf(" %.2f |", median(table, func(r []sample) float64 { return r[i].perSecond / r[0].perSecond }))
		}
		var broken, left float64
		for _, p := range proxies {
			broken += p.Metric(`pglockorder_deadlocks_total{source="proxy"}`)
			left += p.Metric(`pglockorder_deadlocks_total{source="postgres"}`)
			p.Stop()
		}
		fmt.Printf(" %.0f, %.0f |\n", broken, left)
	}
}

// BenchmarkCycle times single cycles, too far apart to keep the monitor hot, beside 100 small transactions a second.
// A cycle stands from when the server gets the statement that closes it until that statement has its lock or has failed.
func BenchmarkCycle(b *testing.B) {
	near := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), seats+"; CREATE ROLE unprivileged LOGIN PASSWORD 'x'")
	light := testbed.WriteFile(b, "light.sql", "\\set id random(3, 8)\nUPDATE seats SET n = n + 1 WHERE id = :id;\n")
	fmt.Println("| Round trip | A cycle stands, ms | Without `pg_signal_backend` | Across two replicas |\n|---|--:|--:|--:|")
	for _, roundTrip := range roundTrips {
		db := near.Away(b, roundTrip)
		one, other := db.Serve(b, "mode: guard"), db.Serve(b, "mode: guard")
		unprivileged := db.Serve(b, "mode: guard\nupstream: "+db.DSN()+"&user=unprivileged&password=x")
		var traffic []*exec.Cmd
		for _, p := range []*testbed.Proxy{one, other, unprivileged} {
			pgbench := p.Program(b, "pgbench", "-n", "-f", light, "-c", "4", "--rate", "100", "-T", "600")
			testbed.Must(b, pgbench.Start())
			traffic = append(traffic, pgbench)
		}
		pairs := [][2]*testbed.Conn{{one.Connect(b), one.Connect(b)}, {unprivileged.Connect(b), unprivileged.Connect(b)}, {one.Connect(b), other.Connect(b)}}
		table := alternate(len(pairs), func(i int) sample { return sample{p99: timeCycle(near, pairs[i][0], pairs[i][1], roundTrip)} })
		fmt.Printf("| %s |", roundTrip)
		for i := range pairs {
			fmt.Printf(" %.1f |", median(table, func(r []sample) float64 { return r[i].p99 / 1000 }))
		}
		fmt.Println()
		for _, pgbench := range traffic {
			testbed.Must(b, pgbench.Process.Kill())
			_ = pgbench.Wait() // it has been killed
		}
	}
}

// timeCycle returns microseconds. The first client waits for 100 ms before the second closes the cycle.
func timeCycle(db *testbed.Database, first, second *testbed.Conn, roundTrip time.Duration) float64 {
	const book = "UPDATE seats SET n = 0 WHERE id = "
	time.Sleep(1100 * time.Millisecond)
	first.Must("BEGIN; " + book + "1")
	second.Must("BEGIN; " + book + "2")
	waiting := first.Start(book + "2")
	db.AwaitBlocked(first)
	time.Sleep(100 * time.Millisecond)
	began := time.Now()
	_ = second.Start(book + "1").Wait() // either may be the victim
	stood := time.Since(began) - roundTrip
	_ = waiting.Wait()
	first.Must("ROLLBACK")
	second.Must("ROLLBACK")
	return float64(stood.Microseconds())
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
	fmt.Println("| Load | Throughput with the monitor / without | Polls per s | Monitor's backend, % of a core |\n|---|--:|--:|--:|")
	measure := func(name string, clients int) {
		polls := func() float64 { return proxies[1].Metric("pglockorder_monitor_looks_total") }
		backend := func() route {
			pid, _ := strconv.Atoi(db.Admin.Value("SELECT max(pid) FROM pg_stat_activity WHERE application_name = 'pglockorder' AND usename = 'postgres' AND query LIKE '%pg_stat_database%'"))
			return route{pid: pid}
		}
		table := alternate(len(proxies), func(i int) sample {
			db.Admin.Must("VACUUM FULL pgbench_tellers, pgbench_branches")
			proxies[i].Connect(b).Must("SELECT 1") // it keeps the monitor's connection open
			began, before := time.Now(), polls()
			monitor := backend()
			used := monitor.cpu(b)
			s := pgbenchWorkload("tpcb-like", "prepared", clients, false).measure(b, route{Endpoint: proxies[i].Endpoint})
			s.cpu = 100 * float64(monitor.cpu(b)-used) / float64(time.Since(began))
			s.p99 = (polls() - before) / time.Since(began).Seconds()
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
