package bench

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

const enforcePgbench = "mode: enforce\norder: [pgbench_accounts, pgbench_tellers, pgbench_branches]\n"

// A workload measures one route.
type workload struct {
	name    string
	tls     bool
	measure func(*testing.B, route) sample
}

func pgbenchWorkload(script, protocol string, clients int, tls bool) workload {
	name, env := fmt.Sprintf("%s-%s-%d", strings.TrimSuffix(script, "-like"), protocol, clients), []string(nil)
	if tls {
		name, env = name+"-tls", []string{"PGSSLMODE=require"}
	}
	length := seconds * (1 + clients/100) // many backends take a while to start
	return workload{name, tls, func(b *testing.B, r route) sample {
		return r.pgbench(b, env, "-b", script, "-M", protocol, "-c", strconv.Itoa(clients), "-j", strconv.Itoa(min(clients, 2)), "-T", strconv.Itoa(length)).settled(b)
	}}
}

func workloads(b *testing.B) (all []workload) {
	for _, script := range []string{"tpcb-like", "select-only"} {
		for _, protocol := range []string{"prepared", "extended", "simple"} {
			all = append(all, pgbenchWorkload(script, protocol, 16, false))
		}
		all = append(all, pgbenchWorkload(script, "prepared", 1, false), pgbenchWorkload(script, "prepared", 200, false))
	}
	all = append(all, ormWorkloads(b)...)
	large := testbed.WriteFile(b, "large.sql", "SELECT * FROM pgbench_accounts LIMIT 100000")
	rows := strings.Repeat("1\t"+strings.Repeat("x", 100)+"\n", 100_000)
	return append(all, pgbenchWorkload("tpcb-like", "prepared", 16, true),
		workload{"large-result", false, func(b *testing.B, r route) sample {
			return r.pgbench(b, nil, "-f", large, "-T", strconv.Itoa(seconds)).settled(b)
		}},
		workload{"copy-in", false, func(b *testing.B, r route) (s sample) {
			c := r.Connect(b)
			defer c.Close()
			start, before, copies := time.Now(), r.cpu(b), 0.0
			for ; time.Since(start) < time.Duration(seconds)*time.Second; copies++ {
				began := time.Now()
				_, err := c.CopyFrom(b.Context(), strings.NewReader(rows), "COPY loaded FROM STDIN")
				testbed.Must(b, err)
				s.p99 = max(s.p99, float64(time.Since(began).Microseconds())) // there are under a hundred
			}
			s.perSecond, s.cpu = copies/time.Since(start).Seconds(), float64((r.cpu(b)-before).Microseconds())/copies
			return s
		}})
}

// BenchmarkOverhead compares a direct connection, PgBouncer in session mode, and enforce with the audit on.
func BenchmarkOverhead(b *testing.B) {
	identity := testbed.NewIdentity(b, "bench")
	server := testbed.OwnPostgres(b, throwaway.Options{
		Settings: []string{"max_connections = 700", "shared_buffers = 1GB", "max_wal_size = 20GB", "checkpoint_timeout = 1d", "autovacuum = off", "ssl = on"},
		Access:   []string{"host all postgres 127.0.0.0/8 trust"}, Files: identity.ServerFiles(),
	})
	db := testbed.NewDatabaseOn(b, server, "CREATE UNLOGGED TABLE loaded (id int, body text);"+ormSchema)
	db.Run(b, "pgbench", "-i", "-s", "16")
	var lines []string
	for _, w := range workloads(b) {
		b.Run(w.name, func(b *testing.B) {
			// Backends that PgBouncer kept from an earlier round would have warm caches and page tables, which the other routes' lack.
			yaml, pooler := enforcePgbench, "pool_mode = session\nserver_lifetime = 0\nmax_client_conn = 500\ndefault_pool_size = 250\nlog_connections = 0\nlog_disconnections = 0\n"
			if w.tls {
				yaml += identity.Config(true) + "upstream: " + strings.Replace(db.DSN(), "disable", "require", 1)
				pooler += fmt.Sprintf("client_tls_sslmode = require\nserver_tls_sslmode = require\nclient_tls_cert_file = %s/data/server.crt\nclient_tls_key_file = %[1]s/data/server.key\n", server.Dir)
			}
			p := db.Serve(b, yaml)
			bouncer, bouncerPID := db.PgBouncer(b, pooler)
			routes := []route{{db.Endpoint, 0}, {bouncer, bouncerPID}, {p.Endpoint, p.Process.Process.Pid}}
			const direct, pooled, proxied = 0, 1, 2
			table := alternate(len(routes), func(i int) sample {
				db.Admin.Must("TRUNCATE pgbench_history, loaded, changes")
				db.Admin.Must("VACUUM pgbench_tellers, pgbench_branches, customers, invoices")
				return w.measure(b, routes[i])
			})
			analysed := 100 * p.Metric(`pglockorder_statements_total{analysis="full"}`) / p.Metric("pglockorder_statements_total")
			if r := p.Report(); analysed < 100 || len(r.Findings) > 0 {
				b.Errorf("%.4f%% analysed: %+v %+v", analysed, r.Gaps, r.Findings)
			}
			lines = append(lines, fmt.Sprintf("| %s | %.0f | %.2f | %.2f | %.2f | %.2f | %.0f | %.0f%% |", w.name,
				median(table, func(r []sample) float64 { return r[direct].perSecond }),
				median(table, func(r []sample) float64 { return r[proxied].perSecond / r[direct].perSecond }),
				median(table, func(r []sample) float64 { return r[proxied].perSecond / r[pooled].perSecond }),
				median(table, func(r []sample) float64 { return r[proxied].p99 / r[pooled].p99 }),
				median(table, func(r []sample) float64 { return r[proxied].cpu / r[pooled].cpu }),
				median(table, func(r []sample) float64 { return r[proxied].cpu }), analysed))
		})
	}
	fmt.Println("| Workload | Direct, per s | Throughput / direct | Throughput / PgBouncer | p99 / PgBouncer | CPU / PgBouncer | CPU, µs | Analysed |")
	fmt.Println("|---|--:|--:|--:|--:|--:|--:|--:|\n" + strings.Join(lines, "\n"))
}

// BenchmarkIdleMemory gives the growth in resident memory per connection that has run a transaction and then sits idle.
func BenchmarkIdleMemory(b *testing.B) {
	const connections = 2000
	server := testbed.OwnPostgres(b, throwaway.Options{Settings: []string{"max_connections = 2100"}, Access: []string{"host all postgres 127.0.0.0/8 trust"}})
	db := testbed.NewDatabaseOn(b, server, "CREATE TABLE seats (id int PRIMARY KEY, n int); INSERT INTO seats VALUES (1, 0), (2, 0)")
	p := db.Serve(b, "mode: enforce\norder: [seats]")
	residentAfter := func(more int) float64 {
		for range more {
			c := p.Connect(b)
			for _, sql := range []string{"BEGIN", "UPDATE seats SET n = 1 WHERE id = 1", "UPDATE seats SET n = 1 WHERE id = 2", "COMMIT"} {
				c.Must(sql)
			}
		}
		return residentKilobytes(b, p.Process.Process.Pid, "VmRSS")
	}
	before := residentAfter(1)
	halfway := residentAfter(connections / 2)
	after := residentAfter(connections / 2)
	b.ReportMetric((after-before)/connections, "KB/connection")
	// The first half also pays for what the latest connections leave for a moment: garbage, and finished transactions.
	b.ReportMetric((after-halfway)/(connections/2), "KB/further-connection")
}
