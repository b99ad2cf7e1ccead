package audit_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// proveSuite runs a psql script under check --prove, and returns its output and its first finding.
func proveSuite(t *testing.T, schema, sql string, status int, flags ...string) (string, predict.Finding) {
	t.Helper()
	db, state := testbed.NewDatabase(t, shop+schema), filepath.Join(t.TempDir(), "state")
	db.Admin.Close() // PostgreSQL copies only a database that nobody is connected to
	out := run(t, status, checkArgs(t, db, sql, append(flags, "--prove", "--state", state)...)...)
	findings := ofKind(reportOf(t, state), store.PotentialDeadlock)
	if len(findings) == 0 || findings[0].Proof == nil {
		t.Fatalf("nothing was tried:\n%s", out)
	}
	return out, findings[0]
}

func TestEachWayOfMeeting(t *testing.T) {
	t.Parallel()
	const (
		tokens   = "CREATE TABLE tokens (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), n int);"
		newToken = "INSERT INTO tokens DEFAULT VALUES RETURNING id \\gset\n"
		token    = "UPDATE tokens SET n = 1 WHERE id = :'id'"
		noRow    = "UPDATE b SET n = 1 WHERE id = 77"
	)
	wrapped := func(id int, transaction string) string {
		return fmt.Sprintf("BEGIN; INSERT INTO a VALUES (%[1]d); INSERT INTO b VALUES (%[1]d); SAVEPOINT s; %s; RELEASE s; ROLLBACK;\n",
			id, strings.ReplaceAll(strings.Join(expand(transaction), "; "), "id = 1", fmt.Sprint("id = ", id)))
	}
	for name, c := range map[string]struct {
		schema, sql string
		flags       []string
		meeting     store.Meeting
	}{
		"the same rows":             {sql: script("a1; b1", "b1; a1"), meeting: store.AsRecorded},
		"other rows":                {sql: script("a1; b2", "b3; a4"), meeting: store.Aligned},
		"a ring on other rows":      {sql: script("a1; b2", "b3; c4", "c5; a6"), meeting: store.Aligned},
		"other advisory keys":       {sql: script("@1; a1", "a2; @1"), meeting: store.Aligned},
		"no rows":                   {sql: script("a1; "+noRow, noRow+"; a1"), meeting: store.Planted},
		"keys that the server made": {schema: tokens, sql: newToken + script("a1; "+token, token+"; a1"), meeting: store.AsRecorded},
		"tests in transactions":     {sql: wrapped(20, "a1; b1") + wrapped(30, "b1; a1"), flags: []string{"--savepoints-as-transactions"}, meeting: store.Aligned},
		"rows that came by COPY": {
			sql:     "COPY b FROM stdin;\n77\t0\n\\.\n" + script("a1; "+noRow, noRow+"; a1"),
			meeting: store.AsRecorded,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			out, f := proveSuite(t, c.schema, c.sql, 1, append(c.flags, "--fail-on", "proved")...)
			if f.Evidence != predict.Proved || f.Proof.Meeting != c.meeting || !f.Proof.FixVerified {
				t.Errorf("got %+v, want it proved %s, with its fix:\n%s", f.Proof, c.meeting, out)
			}
			testbed.Contains(t, out, "<- waits", "ERROR:  deadlock detected", "Its fix held")
		})
	}
}

func TestALockThatIsNeverTakenRefutesItsCycle(t *testing.T) {
	t.Parallel()
	const withoutParent = "INSERT INTO orders (user_id) VALUES (nullif(1, 1))"
	out, f := proveSuite(t, "", script("a1; "+withoutParent, lockUser+"; a1"), 0)
	if f.Proof.Result != store.Refuted || f.Severity != store.Advice {
		t.Errorf("got %+v:\n%s", f.Proof, out)
	}
}

func TestPartiesThatQueueAreNotReproduced(t *testing.T) {
	t.Parallel()
	const hiddenGate = `CREATE FUNCTION gate() RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE lower('UPDATE e SET n = 1 WHERE id = 1'); END $$;`
	out, f := proveSuite(t, hiddenGate, script("SELECT gate(); a1; b1", "SELECT gate(); b1; a1"), 0, "--fail-on", "proved")
	if f.Proof.Result != store.NotReproduced || f.Proof.QueuedOn != "a row of e" {
		t.Errorf("got %+v:\n%s", f.Proof, out)
	}
}

func TestValuesReachOnlyTheTerminalAndTheScripts(t *testing.T) {
	t.Parallel()
	db, dir := testbed.NewDatabase(t, shop), t.TempDir()
	db.Admin.Close()
	file := func(name string) string { return filepath.Join(dir, name) }
	suite := script("UPDATE users SET email = 'hunter2' WHERE id = 1; a1", "a1; users1")
	flags := []string{"--prove", "--proofs", file("proofs"), "--state", file("state"), "--sarif", file("sarif"), "--junit", file("junit"), "--baseline", file("baseline")}
	testbed.Contains(t, run(t, 0, checkArgs(t, db, suite, append(flags, "--update-baseline")...)...), "hunter2")
	id := only(t, reportOf(t, file("state")), store.PotentialDeadlock).ID
	testbed.Contains(t, read(t, file("proofs/"+id+".sql")), "hunter2")
	testbed.Contains(t, read(t, file("proofs/"+id+".fixed.sql")), "ORDER BY id")
	testbed.Lacks(t, read(t, file("state"))+read(t, file("baseline")), "hunter2")
	for _, text := range []string{read(t, file("sarif")), read(t, file("junit")), run(t, 0, "report", "--format", "html", file("state"))} {
		testbed.Contains(t, text, "Proved: PostgreSQL found a deadlock")
		testbed.Lacks(t, text, "hunter2")
	}
	// The baseline now accepts the finding, so it is not tried again.
	testbed.Lacks(t, run(t, 0, checkArgs(t, db, suite, append(flags, "--advice")...)...), "Proved", "proving")
	db.Connect(t).Expect("SELECT n FROM a WHERE id = 1", "4")
}

func scratchDatabases(admin *testbed.Conn) string {
	return admin.Value("SELECT count(*) FROM pg_database WHERE starts_with(datname, $1)", scratch.Prefix)
}

func TestProvingNeedsOnlyCreateDBAndLeavesNothing(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{})
	db := testbed.NewDatabaseOn(t, server, "CREATE ROLE tester LOGIN PASSWORD 'tester'")
	db.Admin.Must("ALTER DATABASE " + db.Name + " OWNER TO tester; GRANT ALL ON SCHEMA public TO tester; SET ROLE tester;" + shop)
	db.Admin.Close()
	admin := testbed.Endpoint{Server: server, Addr: server.Addr(), Name: "postgres"}.Connect(t)
	asTester := func(sql string) []string {
		args := checkArgs(t, db, sql, "--prove")
		args[2] += "&user=tester&password=tester"
		return args
	}
	crossed := script("a1; b1", "b1; a1")
	testbed.Contains(t, run(t, 2, asTester(crossed)...), "CREATEDB")
	admin.Must("ALTER ROLE tester CREATEDB")

	stop := func(signal syscall.Signal) {
		command := exec.Command(testbed.Binary(t), asTester(crossed+"SELECT pg_sleep(60);")...)
		command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		testbed.Must(t, command.Start())
		const sleeper = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
		testbed.Eventually(t, "the suite sleeps", func() bool { return admin.Value("SELECT count(*) "+sleeper) == "1" })
		testbed.Must(t, syscall.Kill(-command.Process.Pid, signal))
		_ = command.Wait() // it has been stopped
		admin.Must("SELECT pg_terminate_backend(pid, 5000) " + sleeper)
	}
	stop(syscall.SIGINT)
	same(t, "scratch databases after Ctrl-C", scratchDatabases(admin), "0")
	stop(syscall.SIGKILL)
	same(t, "scratch databases after kill -9", scratchDatabases(admin), "2")
	testbed.Contains(t, run(t, 1, asTester(crossed)...), "Proved", "Its fix held")
	same(t, "scratch databases after the next run", scratchDatabases(admin), "0")
}

func TestNothingThatReachesOutsideIsReplayed(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{})
	db := testbed.NewDatabaseOn(t, server, shop+`CREATE ROLE reader;
		CREATE FUNCTION limit_reader(n int) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'ALTER ROLE reader CONNECTION LIMIT ' || n; END $$`)
	db.Admin.Close()
	calls := filepath.Join(server.Dir, "calls")
	before := fmt.Sprintf(`CREATE ROLE gone; DO $$ BEGIN CREATE ROLE gone_too; END $$; CREATE DATABASE gone; SELECT limit_reader(1);
		ALTER SYSTEM SET work_mem = '5MB'; COPY (SELECT 1) TO PROGRAM 'cat >> %s';`, calls)
	after := "DROP ROLE gone, gone_too; DROP DATABASE gone; SELECT limit_reader(2); ALTER SYSTEM RESET work_mem;"
	testbed.Contains(t, run(t, 1, checkArgs(t, db, before+script("a1; b1", "b1; a1")+after, "--prove")...), "Proved")
	admin := db.Connect(t)
	admin.Expect("SELECT count(*) FROM pg_roles WHERE rolname LIKE 'gone%'", "0")
	admin.Expect("SELECT count(*) FROM pg_database WHERE datname = 'gone'", "0")
	admin.Expect("SELECT count(*) FROM pg_file_settings WHERE name = 'work_mem'", "0")
	admin.Expect("SELECT rolconnlimit FROM pg_roles WHERE rolname = 'reader'", "2")
	same(t, "what the program was sent", read(t, calls), "1\n")
}

func TestABusyDatabaseIsNotProved(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	testbed.Contains(t, run(t, 1, checkArgs(t, db, ring, "--prove")...), "other sessions were connected", "likely potential_deadlock")
	testbed.Contains(t, run(t, 2, checkArgs(t, db, ring, "--fail-on", "proved")...), "--prove")
}

// BenchmarkProve reports what --prove adds to a suite, as a multiple of the suite's own time, and how that grows with the suite.
func BenchmarkProve(b *testing.B) {
	elapsed := func(rounds int, flags ...string) time.Duration {
		db := testbed.NewDatabase(b, shop)
		db.Admin.Close()
		suite := testbed.WriteFile(b, "suite.sql", strings.Repeat(inOrder, rounds)+script("c1; a1", "d1; e2", "e3; d4"))
		args := slices.Concat([]string{"check", "--upstream", db.DSN()}, flags, []string{"--", filepath.Join(db.Server.Bin, "psql"), "-Xqf", suite})
		began := time.Now()
		out, _ := exec.Command(testbed.Binary(b), args...).CombinedOutput() // it fails on the findings
		if len(flags) > 0 && strings.Count(string(out), "Its fix held") != 2 {
			b.Fatalf("want two proofs:\n%s", out)
		}
		return time.Since(began)
	}
	small, large := elapsed(1000, "--prove"), elapsed(10_000, "--prove")
	plain := elapsed(10_000)
	b.ReportMetric(float64(large)/float64(small), "x-for-ten-times-the-suite")
	b.ReportMetric(float64(large-plain)/float64(plain), "x-added")
}
