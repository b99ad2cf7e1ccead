package audit_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// checkArgs checks a suite that is one psql script.
func checkArgs(t *testing.T, db *testbed.Database, sql string, flags ...string) []string {
	psql := []string{"--", filepath.Join(db.Server.Bin, "psql"), "-Xq", "-v", "ON_ERROR_STOP=1", "-f", testbed.WriteFile(t, "suite.sql", sql)}
	return slices.Concat([]string{"check", "--upstream", db.DSN()}, flags, psql)
}

func TestRingFailsAndTheSuggestedOrderIsEnforced(t *testing.T) {
	t.Parallel()
	db, state := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "state")
	testbed.Contains(t, run(t, 1, checkArgs(t, db, ring)...), "a -> b -> c -> a", "1 new error")
	testbed.Contains(t, run(t, 0, checkArgs(t, db, inOrder, "--state", state)...), "0 errors")
	config := testbed.WriteFile(t, "suggested.yaml", run(t, 0, "suggest", state))
	run(t, 0, checkArgs(t, db, inOrder, "--config", config, "--mode", "enforce")...)
	testbed.Contains(t, run(t, 1, checkArgs(t, db, ring, "--config", config, "--mode", "enforce")...), "ERROR:  lock order violation (table_order)")

	// The state gathers runs, but each is judged alone.
	run(t, 0, checkArgs(t, db, script("c1; a1"), "--state", state)...)
	only(t, reportOf(t, state), store.PotentialDeadlock)
}

func TestBaseline(t *testing.T) {
	t.Parallel()
	db, path := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "baseline")
	check := func(status int, sql string, flags ...string) string {
		t.Helper()
		return run(t, status, checkArgs(t, db, sql, append(flags, "--baseline", path)...)...)
	}
	testbed.Contains(t, check(2, ring), path, "--update-baseline")
	check(0, ring, "--update-baseline")
	accepted := read(t, path)
	check(0, ring+ring, "--update-baseline")
	check(1, "SELECT 1/0", "--update-baseline")
	same(t, "baseline after a longer run and a failed one", read(t, path), accepted)

	testbed.Must(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(accepted, "\n", "\r\n")), 0o600))
	testbed.Contains(t, check(0, ring), "accepts 1 error")
	testbed.Contains(t, check(1, ring+script("d1; e1", "e1; d1")), "1 new error", "d -> e -> d")
	testbed.Contains(t, check(0, inOrder), "lists 1 step that this run did not show")

	for content, says := range map[string]string{
		accepted[:len(accepted)/2]: "not JSON", "{}": "not a pglockorder baseline", strings.Replace(accepted, `"version": 2`, `"version": 99`, 1): "newer",
	} {
		testbed.Must(t, os.WriteFile(path, []byte(content), 0o600))
		testbed.Contains(t, check(2, ring, "--update-baseline"), path, says)
		same(t, "refused baseline", read(t, path), content)
	}
}

func TestCheckExitStatus(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	upstream, psql := "--upstream="+db.DSN(), filepath.Join(db.Server.Bin, "psql")
	port, err := throwaway.FreePort()
	testbed.Must(t, err)
	for _, c := range []struct {
		status int
		says   string
		args   []string
	}{
		{1, "no SQL came through", []string{upstream, "--", "true"}},
		{1, "no SQL came through", []string{upstream, "--", psql, db.DSN(), "-c", "SELECT 1"}},
		{1, "exit status 7", []string{upstream, "--", "sh", "-c", psql + " -c 'SELECT 1'; exit 7"}},
		{1, "no-such-suite", []string{upstream, "--", "no-such-suite"}},
		{0, "1 advisory finding", []string{upstream, "--", psql, "-c", script("a2; a1")}},
		{0, "of 1 statement", []string{upstream, "--", "sh", "-c", `unset PGHOST PGPORT PGUSER PGDATABASE; ` + psql + ` "$DATABASE_URL" -c 'TABLE a'`}},
		{0, "of 1 statement", []string{upstream, fmt.Sprint("--listen=127.0.0.1:", port), "--", psql, "-p", fmt.Sprint(port), "-c", "TABLE a"}},
		{2, "the proxy's own address", []string{upstream, "--listen", db.Addr, "--", "true"}},
		{1, "--listen", []string{"--upstream=postgres://127.0.0.1:" + fmt.Sprint(port), "--listen", db.Addr, "--", "true"}},
		{2, "--baseline", []string{upstream, "--update-baseline", "--", "true"}},
		{2, "--baseline", []string{upstream, "--update-baseline", "--baseline", filepath.Join(t.TempDir(), "no", "file"), "--", "true"}},
		{2, "command", []string{upstream}},
		{2, "--upstream", []string{"--", "true"}},
	} {
		testbed.Contains(t, run(t, c.status, append([]string{"check"}, c.args...)...), c.says)
	}
	withURL := exec.Command(testbed.Binary(t), "check", "--", psql, "-c", ring)
	withURL.Env = append(os.Environ(), "DATABASE_URL="+db.DSN(), "PGHOSTADDR=127.0.0.1", "PGPORT="+fmt.Sprint(db.Server.Port))
	testbed.Contains(t, finish(t, 1, withURL), "potential_deadlock")
}

func TestSuiteKeepsItsOwnDatabaseURL(t *testing.T) {
	t.Parallel()
	db, other := testbed.NewDatabase(t, shop), testbed.NewDatabase(t, "")
	psql := filepath.Join(db.Server.Bin, "psql")
	const own = "schema=tenant&options=-csearch_path%3Dtenant%20-cjit%3Doff"
	for _, flags := range [][]string{nil, {"--upstream", other.DSN()}} {
		check := exec.Command(testbed.Binary(t), slices.Concat([]string{"check"}, flags, []string{"--", "sh", "-c", `echo "$DATABASE_URL"; ` + psql + ` -c 'SELECT 1'`})...)
		check.Env = append(os.Environ(), "DATABASE_URL="+strings.Replace(db.DSN(), "postgres://", "postgresql+psycopg://", 1)+"&"+own)
		output := finish(t, 0, check)
		testbed.Contains(t, output, "postgresql+psycopg://", "/"+db.Name+"?"+own+"&sslmode=disable\n")
		testbed.Lacks(t, output, "@"+db.Addr)
	}
}

func TestCheckFailsWithoutTheCatalog(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	args := checkArgs(t, db, ring)
	args[2] = fmt.Sprintf("postgres://nobody:wrong@%s/%s?sslmode=disable", db.Addr, db.Name)
	testbed.Contains(t, run(t, 1, append(args, "-U", "postgres")...), "catalog could not be read")
}

func TestSavepointsAsTransactions(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	wrapped := func(outer string, transactions ...string) string {
		inner := strings.NewReplacer("BEGIN", "SAVEPOINT s", "COMMIT", "RELEASE s").Replace(script(transactions...))
		return "BEGIN;\n" + outer + inner + "ROLLBACK;\n"
	}
	const flag, fixtures = "--savepoints-as-transactions", "UPDATE b SET n = 0 WHERE id = 3; UPDATE a SET n = 0 WHERE id = 3;\n"
	correct := wrapped(fixtures, "a1; b1", "a2; b2")
	testbed.Contains(t, run(t, 1, checkArgs(t, db, correct)...), "Hint", flag)
	testbed.Lacks(t, run(t, 0, checkArgs(t, db, correct, flag, "--config", testbed.WriteFile(t, "config", "order: [a, b]"))...), "Hint")
	run(t, 1, checkArgs(t, db, wrapped("", "a1; b1", "b1; a1"), flag)...)
	run(t, 1, checkArgs(t, db, ring, flag)...) // tests that really commit still count
	run(t, 0, checkArgs(t, db, wrapped("SAVEPOINT test;\n"+fixtures, "a1; b1", "a2; b2"), "--savepoint-depth=2")...)
	run(t, 1, checkArgs(t, db, wrapped("SAVEPOINT test;\n", "a1; b1", "b1; a1"), "--savepoint-depth=2")...)
	testbed.Lacks(t, run(t, 0, checkArgs(t, db, script("SAVEPOINT s; a1; RELEASE s"))...), "Hint")
}

func TestSuiteDropsAndClonesItsDatabase(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	db.Admin.Close()
	suite := strings.ReplaceAll(script("a1; b1")+`\c postgres
		CREATE DATABASE NAME_clone TEMPLATE NAME;
		DROP DATABASE NAME;
		\c NAME_clone
		`+script("b1; c1")+`\c postgres
		DROP DATABASE NAME_clone;
		CREATE DATABASE NAME;
		\c NAME
		`+shop+"\n", "NAME", db.Name)
	output := run(t, 1, checkArgs(t, db, suite+script("d1; e1", "e1; d1"))...)
	testbed.Contains(t, output, "1 new error", "d -> e -> d")
}

func TestSuiteCreatesItsDatabase(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	args := checkArgs(t, db, fmt.Sprintf("CREATE DATABASE %s_new;\n\\c %[1]s_new\n%s\n%s", db.Name, shop, inOrder))
	args[2] = db.Server.DSN(db.Addr, db.Name+"_new")
	run(t, 0, append(args, "-d", "postgres")...)
}

func TestPgbenchComesOutClean(t *testing.T) {
	t.Parallel()
	db, state := testbed.NewDatabase(t, ""), filepath.Join(t.TempDir(), "state")
	const suite = `$0 -iq && for mode in simple extended prepared; do $0 -M $mode -c 4 -t 20 || exit; done`
	testbed.Contains(t, run(t, 0, "check", "--upstream", db.DSN(), "--state", state, "--", "sh", "-c", suite, filepath.Join(db.Server.Bin, "pgbench")), "0 errors")
	testbed.Contains(t, run(t, 0, "suggest", state), "  - pgbench_accounts\n  - pgbench_tellers\n  - pgbench_branches\n")
	output := run(t, 0, "check", "--upstream", db.DSN(), "--", filepath.Join(db.Server.Bin, "pgbench"), "-n", "-c", "2", "-t", "20")
	testbed.Lacks(t, strings.ReplaceAll(output, "ADVICE idle_holding_locks", ""), "ADVICE") // a busy machine can cause that one
}
