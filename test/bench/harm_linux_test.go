package bench

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// A batch is many statements of one transaction, which a client sends without waiting for replies.
type batch struct {
	name string
	sql  []string // taken in turn
}

var batches = []batch{
	{"UPDATE that matches nothing", []string{"UPDATE t SET v = 1 WHERE id = 1 AND v = 7"}},
	{"children of one parent", []string{"INSERT INTO children (parent) VALUES (1)"}},
	{"FOR UPDATE of one row", []string{"SELECT id FROM t WHERE id = 1 FOR UPDATE"}},
	{"one advisory key", []string{"SELECT pg_advisory_xact_lock(1)"}},
	{"one session advisory key", []string{"SELECT pg_advisory_lock(1)"}},
	{"SAVEPOINT and RELEASE", []string{"SAVEPOINT s", "RELEASE s"}},
	{"inserts in one Query", nil},
}

func (x batch) messages(b *testing.B, statements int) []byte {
	if x.sql == nil {
		return testbed.Encode(b, &pgproto3.Query{String: "BEGIN;" + strings.Repeat("INSERT INTO children (parent) VALUES (1);", statements) + "ROLLBACK"})
	}
	var messages []pgproto3.FrontendMessage
	for i, sql := range slices.Concat(x.sql, []string{"BEGIN", "ROLLBACK"}) {
		messages = append(messages, &pgproto3.Parse{Name: fmt.Sprint(i), Query: sql})
	}
	execute := func(i int) {
		messages = append(messages, &pgproto3.Bind{PreparedStatement: fmt.Sprint(i)}, &pgproto3.Execute{})
	}
	execute(len(x.sql))
	for i := range statements {
		execute(i % len(x.sql))
	}
	execute(len(x.sql) + 1)
	return testbed.Encode(b, append(messages, &pgproto3.Sync{})...)
}

// beside sends a batch while a bystander runs SELECT 1 every millisecond. It gives the bystander's worst time as p99.
func (r route) beside(b *testing.B, messages []byte) (s sample) {
	heavy, bystander := r.Raw(b), r.Connect(b)
	defer heavy.Close()
	defer bystander.Close()
	bystander.Must("SELECT 1")
	before := r.cpu(b)
	var done atomic.Bool
	go heavy.Write(messages) //nolint:errcheck // a failure shows as a reply that is missing
	go func() {
		defer done.Store(true)
		replies := pgproto3.NewFrontend(heavy, io.Discard)
		for {
			switch reply, err := replies.Receive(); reply.(type) {
			case nil, *pgproto3.ErrorResponse:
				b.Error(reply, err)
				return
			case *pgproto3.ReadyForQuery:
				return
			}
		}
	}()
	for ; !done.Load(); time.Sleep(time.Millisecond) {
		began := time.Now()
		bystander.Must("SELECT 1")
		s.p99 = max(s.p99, float64(time.Since(began).Microseconds()))
	}
	s.cpu = float64((r.cpu(b) - before).Microseconds())
	return s
}

// BenchmarkBystander gives the worst SELECT 1 beside each heavy batch, and how the proxy's CPU time grows with the batch.
func BenchmarkBystander(b *testing.B) {
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), `CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0);
		CREATE UNLOGGED TABLE children (id serial PRIMARY KEY, parent int REFERENCES t)`)
	p := db.Serve(b, "mode: guard")
	routes := []route{{db.Endpoint, 0}, {p.Endpoint, p.Process.Process.Pid}}
	fmt.Println("| Batch | Worst at 20,000, ms: direct, proxy | At 200,000 | CPU at 200,000 / 20,000 |\n|---|--:|--:|--:|")
	for _, x := range batches {
		sizes := [][]byte{x.messages(b, 20_000), x.messages(b, 200_000)}
		table := alternate(4, func(i int) sample { return routes[i%2].beside(b, sizes[i/2]) })
		worst := func(i int) float64 { return median(table, func(r []sample) float64 { return r[i].p99 / 1000 }) }
		fmt.Printf("| %s | %.0f, %.0f | %.0f, %.0f | %.1f |\n", x.name, worst(0), worst(1), worst(2), worst(3),
			median(table, func(r []sample) float64 { return r[3].cpu / r[1].cpu }))
	}
}

// makeTenants makes schemas of 20 tables each, in a chain of foreign keys.
func makeTenants(db *testbed.Database, schemas int) {
	const perCall = 250
	for first := 0; first < schemas; first += perCall {
		db.Admin.Must(fmt.Sprintf(`DO $$ BEGIN FOR s IN %d..%d LOOP
			EXECUTE format('CREATE SCHEMA s%%s CREATE TABLE t0 (id int PRIMARY KEY, n int)', s);
			FOR t IN 1..19 LOOP
				EXECUTE format('CREATE TABLE s%%s.t%%s (id int PRIMARY KEY, n int REFERENCES s%%1$s.t%%s)', s, t, t - 1);
			END LOOP;
			COMMIT;
		END LOOP; END $$`, first, min(schemas, first+perCall)-1))
	}
}

func residentKilobytes(b *testing.B, pid int, field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	testbed.Must(b, err)
	_, rest, _ := strings.Cut(string(status), field+":")
	kilobytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	testbed.Must(b, err)
	return kilobytes
}

// BenchmarkLargeSchema runs traffic on 50 of 5,000 schemas, in shadow mode, and then DDL beside them.
func BenchmarkLargeSchema(b *testing.B) {
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{Settings: []string{"shared_buffers = 1GB", "max_wal_size = 20GB"}}), "")
	makeTenants(db, setting("SCHEMAS", 5000))
	p := db.Serve(b, "")
	var clients []*testbed.Conn
	for s := range 50 {
		clients = append(clients, p.Connect(b, fmt.Sprint("search_path=s", s)))
	}
	traffic := func(length time.Duration) {
		var running sync.WaitGroup
		end := time.Now().Add(length)
		for _, c := range clients {
			running.Go(func() {
				for time.Now().Before(end) {
					c.Must(fmt.Sprintf("UPDATE t%d SET n = NULL WHERE id = 1", rand.IntN(20)))
					time.Sleep(5 * time.Millisecond)
				}
			})
		}
		running.Wait()
	}
	counts := func() (full, all float64) {
		return p.Metric(`pglockorder_statements_total{analysis="full"}`), p.Metric("pglockorder_statements_total")
	}
	traffic(time.Second)
	fullBefore, allBefore := counts()
	traffic(10 * time.Second)
	full, all := counts()
	b.ReportMetric(100*fullBefore/allBefore, "%analysed-in-first-second")
	b.ReportMetric(100*(full-fullBefore)/(all-allBefore), "%analysed-after")

	// The idle time includes a periodic check.
	const idle = 30 * time.Second
	own := db.Admin.Value("SELECT pid FROM pg_stat_activity WHERE application_name = 'pglockorder'")
	used := func() (sum time.Duration) {
		for text := range strings.SplitSeq(own, ",") {
			pid, err := strconv.Atoi(text)
			testbed.Must(b, err)
			sum += route{pid: pid}.cpu(b)
		}
		return sum
	}
	before := used()
	time.Sleep(idle)
	b.ReportMetric(100*float64(used()-before)/float64(idle), "%core-when-idle")

	for name, round := range map[string][]string{
		"schema": {"CREATE SCHEMA x", "CREATE TABLE x.t (id int PRIMARY KEY)", "INSERT INTO x.t VALUES (1)", "DROP SCHEMA x CASCADE"},
		"temp":   {"BEGIN", "DROP TABLE IF EXISTS tmp", "CREATE TEMP TABLE tmp (id int)", "CREATE INDEX ON tmp (id)", "COMMIT"},
	} {
		conns := []*testbed.Conn{db.Connect(b), p.Connect(b)}
		table := alternate(2, func(i int) sample {
			const repeats = 60
			began := time.Now()
			for range repeats {
				for _, sql := range round {
					conns[i].Must(sql)
				}
			}
			return sample{p99: float64(time.Since(began).Microseconds()) / repeats}
		})
		b.ReportMetric(median(table, func(r []sample) float64 { return (r[1].p99 - r[0].p99) / 1000 }), "ms-more/"+name+"-round")
	}
	b.ReportMetric(residentKilobytes(b, p.Process.Process.Pid, "VmHWM")/1024, "MB")
}
