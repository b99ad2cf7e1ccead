package test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
)

const booked = "SELECT count(holder) FROM seats"

func TestRejectionFailsTheServersTransaction(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, enforceSeats)
	for name, send := range ways {
		c := p.Connect(t)
		failure := expectCode(t, send(c, book(20), "BEGIN", "COMMIT", "BEGIN", book(11), book(10), book(12), "COMMIT"), "LK001")
		if failure.ConstraintName != "row_order" || failure.SchemaName != "public" || failure.TableName != "seats" || failure.Position != 0 || c.TxStatus() != 'E' {
			t.Errorf("%s: %+v, with status %c", name, failure, c.TxStatus())
		}
		testbed.Contains(t, failure.Detail, "holds  seats(id=11)", "wants  seats(id=10)")
		db.Admin.Expect("SELECT count(*) FROM (SELECT FROM seats FOR UPDATE NOWAIT) free", "20")
		c.Fails("25P02", "SELECT 1")
		c.Must("COMMIT")
		db.Admin.Expect(booked, "1")

		expectCode(t, send(c, "BEGIN", book(11), "SAVEPOINT s", book(10)), "LK001")
		c.Must("ROLLBACK TO s; " + book(12) + "; COMMIT")
		db.Admin.Expect(booked, "3")
		db.Admin.Must("UPDATE seats SET holder = NULL")
	}
	if counted := p.Metric(`pglockorder_violations_total{action="reject",rule="row_order",table="seats"}`); counted != float64(2*len(ways)) {
		t.Errorf("%v rejections were counted", counted)
	}
}

func TestHintLocksRowsInTheStrongestModeThatIsNeeded(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, seats).Proxy(t, enforceSeats)
	testbed.Contains(t, p.Connect(t).Fails("LK001", book(1)+";"+book(2)+"; DELETE FROM seats WHERE id = 1").Hint, "ORDER BY id FOR UPDATE")
	testbed.Contains(t, p.Connect(t).Fails("LK001", book(2)+";"+book(1)).Hint, "ORDER BY id FOR NO KEY UPDATE")
}

func TestRejectionKeepsThePipelineInStep(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	c := db.Proxy(t, enforceSeats).Raw(t)
	var pipeline []pgproto3.FrontendMessage
	for _, batch := range [][]int{{1}, {11, 10, 12}, {2, 3}} {
		for _, seat := range batch {
			pipeline = append(pipeline, &pgproto3.Parse{Query: book(seat)}, &pgproto3.Bind{}, &pgproto3.Execute{})
		}
		pipeline = append(pipeline, &pgproto3.Sync{})
	}
	c.Send(append(pipeline, &pgproto3.Terminate{})...)
	var got string
	for _, reply := range c.Until("") {
		got += reply[:1]
	}
	if want := "PBCR" + "PBCPBER" + "PBCPBCR"; got != want {
		t.Errorf("the replies' initials are %s, want %s", got, want)
	}
	db.Admin.Expect("SELECT id FROM seats WHERE holder IS NOT NULL ORDER BY id", "1,2,3")
}

func TestWarnAndShadowLetTheStatementRun(t *testing.T) {
	t.Parallel()
	for config, warnings := range map[string]int{"order: [seats]": 0, "order: [seats]\nrules: {row_order: warn}": 3} {
		db := testbed.NewDatabase(t, seats)
		p := db.Proxy(t, config)
		c := p.Connect(t, "application_name=checkout")
		for range 3 {
			c.Must(book(11) + ";" + book(10))
		}
		db.Admin.Expect(booked, "2")
		if notices := c.Notices(); len(notices) != warnings || warnings > 0 && (notices[0].Severity != "WARNING" || notices[0].ConstraintName != "row_order") {
			t.Errorf("%s: notices %v", config, notices)
		}
		if counted := p.Metric("pglockorder_violations_total"); counted != 3 {
			t.Errorf("%v violations were counted", counted)
		}
		p.Stop()
		logged := p.Events("lock order violation")
		if len(logged) != 1 || logged[0].Application != "checkout" || logged[0].PID != c.PID() || logged[0].Held.Key["id"] != "11" || logged[0].Requested.Key["id"] != "10" {
			t.Errorf("logged %+v", logged)
		}
		testbed.Lacks(t, p.Log.String(), "someone")
	}
}

func TestPostgresOwnProgramsWorkThroughEnforce(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	const order, reversed = "mode: enforce\norder: [pgbench_accounts, pgbench_tellers, pgbench_branches]",
		"mode: enforce\norder: [pgbench_branches, pgbench_tellers, pgbench_accounts]"
	const balances = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers), (SELECT count(*) FROM pgbench_history)"
	p := db.Proxy(t, order)
	p.Run(t, "pgbench", "-i")
	protocols := []string{"simple", "extended", "prepared"}
	for _, protocol := range protocols {
		testbed.Contains(t, p.Run(t, "pgbench", "-M", protocol, "-c", "4", "-t", "50"), "processed: 200/200")
	}

	dump, copied := filepath.Join(t.TempDir(), "dump"), testbed.NewDatabase(t, "")
	p.Run(t, "pg_dump", "-Fd", "-j", "2", "-f", dump)
	p.Run(t, "pg_restore", "-j", "2", "--exit-on-error", "-d", copied.Name, dump)
	before := db.Admin.Value(balances)
	copied.Admin.Expect(balances, before)
	testbed.Contains(t, p.Run(t, "psql", "-X", "-c", `\d pgbench_accounts`), "pgbench_accounts_pkey")
	if r := p.Report(); len(r.Errors()) > 0 || p.Metric("pglockorder_violations_total") > 0 {
		t.Errorf("findings: %+v", r.Findings)
	}

	p.Reload(reversed)
	for _, protocol := range protocols {
		output, err := p.Program(t, "pgbench", "-n", "-M", protocol, "-t", "5").CombinedOutput()
		if testbed.Contains(t, string(output), "lock order violation (table_order)"); err == nil {
			t.Error("pgbench succeeded")
		}
	}
	db.Admin.Expect(balances, before)
}

func TestReplicationConnections(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, enforceSeats)
	p.Run(t, "pg_recvlogical", "-d", db.Name, "-S", db.Name, "--create-slot", "-P", "pgoutput")
	db.Admin.Must("CREATE PUBLICATION everything FOR ALL TABLES")
	db.Admin.Must(book(1))
	changes := filepath.Join(t.TempDir(), "changes")
	p.Run(t, "pg_recvlogical", "-d", db.Name, "-S", db.Name, "--start", "--no-loop", "-o", "proto_version=1", "-o", "publication_names=everything",
		"-f", changes, "-E", db.Admin.Value("SELECT pg_current_wal_lsn()"))
	streamed, err := os.ReadFile(changes)
	testbed.Must(t, err)
	testbed.Contains(t, string(streamed), "someone")

	physical := p.Raw(t, "replication=true")
	physical.Send(&pgproto3.Query{String: "IDENTIFY_SYSTEM"})
	if replies := physical.Until("ReadyForQuery"); !slices.ContainsFunc(replies, func(r string) bool { return strings.HasPrefix(r, "DataRow") }) {
		t.Errorf("replies: %v", replies)
	}
}

func TestDemo(t *testing.T) {
	t.Parallel()
	output := testbed.NewDatabase(t, "").Run(t, testbed.Binary(t), "demo")
	testbed.Contains(t, output, "Lock cycle, reconstructed", "LK001", "Both committed", "through guard mode", "55P03", "potential_deadlock", "That is all")
}
