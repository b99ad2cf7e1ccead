package audit_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// checkWith runs check with some variables, on a suite that is a line of shell.
func checkWith(t *testing.T, status int, db *testbed.Database, variables []string, suite string, flags ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), testbed.Binary(t), slices.Concat([]string{"check"}, flags, []string{"--", "sh", "-ec", suite})...)
	command.Env = slices.Concat(os.Environ(), variables, []string{"PATH=" + db.Server.Bin + ":" + os.Getenv("PATH"), "DIRECT=" + db.DSN()})
	return finish(t, status, command)
}

func TestCheckRunsOnlyAgainstTheServerThatWasMeant(t *testing.T) {
	t.Parallel()
	tests := testbed.NewDatabase(t, shop)
	production := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{}), shop)
	config := "--config=" + testbed.WriteFile(t, "production.yaml", "upstream: "+production.DSN())
	const suite = "psql -Xc 'TRUNCATE e'"
	url := "DATABASE_URL=" + tests.DSN()
	libpq := []string{"PGHOST=localhost", fmt.Sprint("PGPORT=", tests.Server.Port), "PGUSER=postgres", "PGDATABASE=" + tests.Name}
	exported := "PGLOCKORDER_UPSTREAM=" + production.DSN()

	testbed.Contains(t, checkWith(t, 0, tests, []string{url}, suite, config), "runs against "+tests.Addr+", named by DATABASE_URL")
	testbed.Contains(t, checkWith(t, 0, tests, libpq, suite, config), "named by PGHOST and PGPORT")
	testbed.Contains(t, checkWith(t, 2, tests, nil, suite, config), "--upstream", "config file")
	testbed.Contains(t, checkWith(t, 2, tests, []string{url, exported}, suite), "PGLOCKORDER_UPSTREAM", "DATABASE_URL", "--upstream")
	testbed.Contains(t, checkWith(t, 2, tests, append(libpq, exported), suite), "PGLOCKORDER_UPSTREAM", "PGHOST")
	testbed.Contains(t, checkWith(t, 2, tests, append(libpq, "DATABASE_URL="+production.DSN()), suite), "DATABASE_URL", "PGHOST")
	testbed.Contains(t, checkWith(t, 0, tests, []string{exported}, suite, "--upstream", tests.DSN()), "named by --upstream")
	production.Admin.Expect("SELECT count(*) FROM e", "9")

	neighbour := testbed.NewDatabase(t, shop)
	checkWith(t, 0, tests, []string{url, "PGLOCKORDER_UPSTREAM=" + neighbour.DSN()}, suite)
	neighbour.Admin.Expect("SELECT count(*) FROM e", "9")
}

func TestCheckFailsWhenTrafficGoesRoundIt(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"deadlock_timeout = 10ms"}}), shop)
	variables := []string{"DATABASE_URL=" + db.DSN()}
	writes := func(count int, to string) string {
		return fmt.Sprintf("yes 'UPDATE a SET n = 1 WHERE id = 1;' | head -%d | psql -Xq %s; ", count, to)
	}
	// Each takes its key, waits until the other has, and asks for that one.
	const party = `psql -Xq "$DIRECT" -c 'SELECT pg_advisory_lock(%d)' -c "DO 'BEGIN WHILE (SELECT count(*) FROM pg_locks WHERE locktype = ''advisory'') < 2 LOOP END LOOP; END'" -c 'SELECT pg_advisory_lock(%d)'`
	deadlock := fmt.Sprintf(party, 1, 2) + " & " + fmt.Sprintf(party, 2, 1) + " || true; wait; "
	state := filepath.Join(t.TempDir(), "shard.json")

	testbed.Contains(t, checkWith(t, 1, db, variables, deadlock+"psql -Xc 'SELECT 1'", "--state", state), "counted 1 deadlock", "--no-fail-on-incomplete")
	testbed.Contains(t, run(t, 1, "report", "--fail-on=likely", state), state+": the server counted deadlocks")
	testbed.Contains(t, checkWith(t, 1, db, variables, writes(50, `"$DIRECT"`)+writes(5, "")), "most of the writes")
	checkWith(t, 0, db, variables, writes(50, `"$DIRECT"`)+writes(5, ""), "--no-fail-on-incomplete")

	// None of these hides the suite: a little seeding, a reader, and rows that no reply counts.
	checkWith(t, 0, db, variables, writes(5, `"$DIRECT"`)+writes(50, ""))
	checkWith(t, 0, db, variables, `psql -X "$DIRECT" -c 'TABLE a'; psql -Xc "DO 'BEGIN CREATE TABLE many AS SELECT generate_series(1, 9999); END'"`)
}

func TestReportFailsOnABlindShard(t *testing.T) {
	t.Parallel()
	db, dir := testbed.NewDatabase(t, shop), t.TempDir()
	good, empty, unread, baseline := filepath.Join(dir, "good"), filepath.Join(dir, "empty"), filepath.Join(dir, "unread"), "--baseline="+filepath.Join(dir, "baseline")
	run(t, 0, checkArgs(t, db, inOrder, "--state", good, baseline, "--update-baseline")...)
	run(t, 1, "check", "--upstream", db.DSN(), "--state", empty, "--", "true")
	args := checkArgs(t, db, ring, "--state", unread)
	args[2] = fmt.Sprintf("postgres://nobody:wrong@%s/%s?sslmode=disable", db.Addr, db.Name)
	run(t, 1, append(args, "-U", "postgres")...)

	run(t, 0, "report", baseline, good)
	for shard, says := range map[string]string{empty: "no SQL came through", unread: "the catalog could not be read"} {
		testbed.Contains(t, run(t, 1, "report", baseline, good, shard), shard+": "+says)
		run(t, 1, "report", baseline, "--update-baseline", "--prune", good, shard)
		run(t, 0, "report", baseline, "--no-fail-on-incomplete", good, shard)
		run(t, 0, "report", good, shard)
	}
	// A later run into the same file does not make up for it.
	run(t, 0, checkArgs(t, db, inOrder, "--state", empty)...)
	run(t, 1, "report", baseline, empty)
}

func TestOneStateFileForSeveralProcesses(t *testing.T) {
	t.Parallel()
	db, state := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "state")
	p := db.Serve(t, "", "--state", state)
	testbed.Contains(t, run(t, 2, "serve", "--upstream", db.DSN(), "--listen=127.0.0.1:0", "--admin=off", "--state", state), "another pglockorder is using it")
	testbed.Contains(t, run(t, 2, checkArgs(t, db, inOrder, "--state", state)...), "another pglockorder is using it")
	p.Stop()

	// No suite ends before all have begun.
	started := t.TempDir()
	var shards sync.WaitGroup
	for i, transaction := range []string{"a1; b1", "b2; c2", "c3; d3", "d4; a4"} {
		suite := fmt.Sprintf(`touch %s/%d; until [ $(ls %[1]s | wc -l) = 4 ]; do sleep 0.01; done; %[3]s/psql -Xc "%s"`, started, i, db.Server.Bin, script(transaction))
		shard := exec.CommandContext(t.Context(), testbed.Binary(t), "check", "--upstream", db.DSN(), "--state", state, "--", "sh", "-c", suite)
		shards.Go(func() {
			if output, err := shard.CombinedOutput(); err != nil {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
	shards.Wait()
	same(t, "tables", only(t, reportOf(t, state), store.PotentialDeadlock).Tables, []string{"a", "b", "c", "d"})
}

func TestUpdateBaselineOnlyAddsUnlessPruned(t *testing.T) {
	t.Parallel()
	db, path := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "baseline")
	check := func(status int, sql string, flags ...string) string {
		t.Helper()
		return run(t, status, checkArgs(t, db, sql, append(flags, "--baseline", path)...)...)
	}
	whole := script("a1; b1", "a1; b1", "b1; a1", "c1; d1", "c1; d1", "d1; c1")
	check(0, whole, "--update-baseline")
	accepted := read(t, path)

	// By themselves, these runs would give the opposite order, and none.
	check(0, script("b1; a1", "b1; a1"), "--update-baseline")
	check(0, "SELECT 1", "--update-baseline")
	same(t, "baseline after partial runs", read(t, path), accepted)
	check(0, script("e1; a1", "a1; e1"), "--update-baseline")
	check(0, whole+script("e1; a1", "a1; e1"))

	testbed.Contains(t, check(2, whole, "--prune"), "--update-baseline")
	pruned := check(0, script("a1; b1", "a1; b1", "b1; a1"), "--update-baseline", "--prune")
	testbed.Contains(t, pruned, "has dropped 4", "c (FOR NO KEY UPDATE) while holding d")
	check(1, whole)
}

func TestSuggestWritesOnlyTheOrder(t *testing.T) {
	t.Parallel()
	db, state := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "state")
	run(t, 0, checkArgs(t, db, inOrder, "--state", state)...)
	rest := "# production\n" + testbed.NewIdentity(t, "proxy").Config(false) + "mode: enforce  # since May\n\nvalues: none\n"
	p := db.Serve(t, rest)
	run(t, 0, "suggest", "--write", p.ConfigFile, state)
	same(t, "config", read(t, p.ConfigFile), rest+"order:\n  - a\n  - b\n  - c\n")
	p.Reload(read(t, p.ConfigFile))
	p.Connect(t).Fails("LK001", script("b1; a1"))

	fresh := filepath.Join(t.TempDir(), "new.yaml")
	run(t, 0, "suggest", "--write", fresh, state)
	same(t, "new file", read(t, fresh), "order:\n  - a\n  - b\n  - c\n")
}
