package bench

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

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

// BenchmarkGuard has 8 clients update two random rows of 8, and retry deadlocks. It needs pgbench 15 or later.
func BenchmarkGuard(b *testing.B) {
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), "CREATE TABLE seats (id int PRIMARY KEY, n int); INSERT INTO seats SELECT generate_series(1, 8), 0")
	p := db.Serve(b, "mode: guard")
	crossed := testbed.WriteFile(b, "crossed.sql", fmt.Sprintf(twoRows, ":a", ":b"))
	sorted := testbed.WriteFile(b, "sorted.sql", fmt.Sprintf(twoRows, "least(:a, :b)", "greatest(:a, :b)"))
	setups := []struct {
		name                    string
		through                 testbed.Endpoint
		script, deadlockTimeout string
	}{
		{"PostgreSQL alone", db.Endpoint, crossed, "1s"}, {"PostgreSQL, `deadlock_timeout = 20ms`", db.Endpoint, crossed, "20ms"},
		{"guard", p.Endpoint, crossed, "1s"}, {"rows sorted, PostgreSQL alone", db.Endpoint, sorted, "1s"},
	}
	const guarded = 2
	table := alternate(len(setups), func(i int) sample {
		s := setups[i]
		r := route{Endpoint: s.through}.pgbench(b, []string{"PGOPTIONS=-c deadlock_timeout=" + s.deadlockTimeout},
			"-f", s.script, "-c", "8", "-j", "2", "--max-tries", "100", "-T", strconv.Itoa(5*seconds))
		return sample{perSecond: r.perSecond}
	})
	fmt.Println("| | Commits per s | Guard / this |\n|---|--:|--:|")
	for i, s := range setups {
		fmt.Printf("| %s | %.0f | %.2f |\n", s.name, median(table, func(r []sample) float64 { return r[i].perSecond }),
			median(table, func(r []sample) float64 { return r[guarded].perSecond / r[i].perSecond }))
	}
	fmt.Printf("Guard broke %.0f cycles, and left %.0f to PostgreSQL.\n",
		p.Metric(`pglockorder_deadlocks_total{source="proxy"}`), p.Metric(`pglockorder_deadlocks_total{source="postgres"}`))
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
