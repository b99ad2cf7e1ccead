package audit_test

import (
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

// accept returns the path of a baseline that was made from some SQL.
func accept(t *testing.T, db *testbed.Database, sql string, flags ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "baseline")
	run(t, 0, checkArgs(t, db, sql, append(flags, "--baseline", path, "--update-baseline")...)...)
	return path
}

func TestABaselineAcceptsSteps(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	const gate = "SELECT pg_advisory_xact_lock(1); "
	crossing := []string{"a1; b1", "a1; b1", "b1; a1"}
	for name, c := range map[string]struct {
		accepted, then []string
		status         int
	}{
		"a new statement against the order": {crossing, append(crossing, "b1; DELETE FROM a WHERE id = 9"), 1},
		"the same, without the other side":  {crossing, []string{"b1; DELETE FROM a WHERE id = 9"}, 1},
		"a new statement in order":          {crossing, append(crossing, "a1; DELETE FROM b WHERE id = 9"), 0},
		"another SET list":                  {crossing, []string{"a1; b1", "b1; UPDATE a SET n = 5 WHERE id = 1"}, 0},
		"a part of the run":                 {[]string{"a1; b1", "b1; c1", "c1; a1", "b1; a1", "a1; c1"}, []string{"a1; b1", "b1; c1", "c1; a1"}, 0},
		"the statement under another lock":  {crossing, []string{"a1; c1", "a1; c1", "c1; a1"}, 1},
		"a lost gate":                       {[]string{gate + "a1; b1", gate + "a1; b1", gate + "b1; a1"}, crossing, 1},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, c.status, checkArgs(t, db, script(c.then...), "--baseline", accept(t, db, script(c.accepted...)))...)
		})
	}
}

func TestShardsMakeOneBaseline(t *testing.T) {
	t.Parallel()
	db, folder := testbed.NewDatabase(t, shop), t.TempDir()
	path := filepath.Join(folder, "baseline")
	var shards []string
	for i, transaction := range []string{"a1; b1", "b1; a1"} {
		shards = append(shards, filepath.Join(folder, fmt.Sprint(i)))
		run(t, 0, checkArgs(t, db, script(transaction), "--state", shards[i])...)
	}
	run(t, 0, append([]string{"report", "--baseline", path, "--update-baseline"}, shards...)...)
	testbed.Contains(t, run(t, 0, checkArgs(t, db, script("a1; b1", "b1; a1"), "--baseline", path)...), "accepts 1 error")
}

func TestEnforceSparesTheBaselineAndReloadsIt(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	const order = "order: [a, b, c]\n"
	configured := "--config=" + testbed.WriteFile(t, "config", order)
	path := accept(t, db, script("b1; a1"), configured)
	config := order + "mode: enforce\nbaseline: " + path
	p := db.Proxy(t, config)
	c := p.Connect(t)
	c.Must(script("b2; a2"))
	same(t, "action", p.Await("lock order violation").Action, "log")
	for _, transaction := range []string{"c1; a1", "b1; c1; a1", "b1; DELETE FROM a WHERE id = 9"} {
		c.Fails("LK001", script(transaction))
		c.Must("ROLLBACK")
	}

	testbed.Must(t, os.Rename(accept(t, db, script("c1; a1"), configured), path))
	p.Reload(config)
	c.Must(script("c1; a1"))
	c.Fails("LK001", script("b1; a1"))
}

func TestVersionOneBaselineIsUpgraded(t *testing.T) {
	t.Parallel()
	db, path := testbed.NewDatabase(t, shop), testbed.WriteFile(t, "baseline", read(t, "testdata/baseline-v1.json"))
	novel := script("INSERT INTO a VALUES (20); INSERT INTO a VALUES (21); ROLLBACK WORK", "INSERT INTO a VALUES (21); INSERT INTO a VALUES (20); ROLLBACK WORK")
	run(t, 1, checkArgs(t, db, novel)...)
	testbed.Contains(t, run(t, 1, checkArgs(t, db, novel, "--baseline", path)...), "1 new error", "--update-baseline upgrades")
	testbed.Contains(t, run(t, 2, "serve", "--upstream", db.DSN(), "--listen=127.0.0.1:0", "--admin=off", "--baseline", path), "--update-baseline")
	run(t, 0, checkArgs(t, db, novel, "--baseline", path, "--update-baseline")...)
	testbed.Contains(t, run(t, 0, checkArgs(t, db, novel, "--baseline", path)...), "accepts 1 error")
}

func TestEvidence(t *testing.T) {
	t.Parallel()
	var reads, tables strings.Builder
	for n := range 70 {
		fmt.Fprintf(&tables, "CREATE TABLE r%d ();", n)
		fmt.Fprintf(&reads, "SELECT FROM r%d; ", n)
	}
	db := testbed.NewDatabase(t, shop+tables.String()+`CREATE TABLE k (id int, kind text, n int); INSERT INTO k VALUES (1, 'A'), (2, 'B');
		CREATE SCHEMA t1; CREATE TABLE t1.x (LIKE a INCLUDING ALL); CREATE TABLE t1.y (LIKE a INCLUDING ALL); INSERT INTO t1.x TABLE a; INSERT INTO t1.y TABLE a;
		CREATE SCHEMA t2; CREATE TABLE t2.x (LIKE a INCLUDING ALL); CREATE TABLE t2.y (LIKE a INCLUDING ALL); INSERT INTO t2.x TABLE a; INSERT INTO t2.y TABLE a`)
	insert := func(ids ...int) (sql string) {
		for _, id := range ids {
			sql += fmt.Sprintf("INSERT INTO a VALUES (%d); ", id)
		}
		return sql + "ROLLBACK WORK"
	}
	for name, c := range map[string]struct {
		transactions []string
		want         string
	}{
		"after many reads":        {[]string{reads.String() + "a1; b1", "b1; a1"}, "likely"},
		"in two tenants":          {[]string{"t1.x1; t1.y1", "t2.y1; t2.x1"}, "likely"},
		"in each of two tenants":  {[]string{"t1.x1; t1.y1", "t1.y1; t1.x1", "t2.x1; t2.y1", "t2.y1; t2.x1"}, "likely"},
		"two values both ways":    {[]string{insert(20, 21), insert(21, 20)}, "likely"},
		"other values":            {[]string{insert(20, 21), insert(23, 22)}, ""},
		"a loop":                  {[]string{"a1; b1; c1; a2; b2; c2"}, "possible"},
		"disjoint conditions":     {[]string{"a1; UPDATE k SET n = 1 WHERE kind = 'A'", "UPDATE k SET n = 1 WHERE kind = 'B'; a1"}, "possible"},
		"the planner's order":     {[]string{"UPDATE a SET n = 1 WHERE n >= 0"}, "possible"},
		"the same, behind a gate": {[]string{"@1; UPDATE a SET n = 1 WHERE n >= 0"}, ""},
		"fixtures' triggers":      {[]string{"ALTER TABLE b DISABLE TRIGGER ALL; ALTER TABLE a DISABLE TRIGGER ALL; ALTER TABLE b ENABLE TRIGGER ALL; ALTER TABLE a ENABLE TRIGGER ALL", "a1; b1"}, "possible"},
		"fixtures' deletes":       {[]string{"@1; DELETE FROM b; DELETE FROM a; ROLLBACK WORK", "a1; b1"}, "possible"},
	} {
		t.Run(name, func(t *testing.T) {
			p := db.Proxy(t, "")
			p.Connect(t).Must(script(c.transactions...))
			var got []string
			for _, f := range ofKind(p.Report(), store.PotentialDeadlock) {
				got = append(got, string(f.Evidence))
			}
			same(t, "evidence", strings.Join(got, " "), c.want)
		})
	}
	loop := script("a1; b1; a2; b2")
	testbed.Lacks(t, run(t, 0, checkArgs(t, db, loop)...), `"msg":`)
	run(t, 1, checkArgs(t, db, loop, "--fail-on", "possible")...)
	run(t, 0, checkArgs(t, db, ring, "--fail-on", "observed")...)
}

func TestALimitIsNamedAndFailsCheck(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	reads := func(count int) string {
		statements := make([]string, count)
		for n := range statements {
			statements[n] = fmt.Sprintf("SELECT 1 AS c%d FROM a WHERE id = 1 FOR KEY SHARE", n)
		}
		return strings.Join(statements, "; ")
	}
	testbed.Contains(t, run(t, 1, checkArgs(t, db, script(reads(3000)+"; b1; c1", "c1; b1"), "--fail-on-incomplete")...), "1 new error")
	var tables, locks []string
	for n := range 300 {
		tables = append(tables, fmt.Sprintf("CREATE TABLE r%d ()", n))
		locks = append(locks, fmt.Sprintf("SELECT FROM r%d", n))
	}
	db.Admin.Must(strings.Join(tables, ";"))
	p := db.Serve(t, "")
	p.Connect(t).Must(script(strings.Join(locks, "; ")))
	same(t, "limits", p.Report().Limits, []store.Limit{store.OnSteps})
	baseline := "--baseline=" + accept(t, db, inOrder)
	run(t, 0, "report", baseline, "--no-fail-on-incomplete", "http://"+p.Admin)
	testbed.Contains(t, run(t, 1, "report", baseline, "http://"+p.Admin), string(store.OnSteps))

	// Under check, the limit is higher.
	tables, locks = nil, nil
	for n := range record.MaxStepsInCheck/2 + 1 {
		tables = append(tables, fmt.Sprintf("CREATE TABLE s%d ()", n))
		locks = append(locks, fmt.Sprintf("SELECT FROM s%d", n))
	}
	db.Admin.Must(strings.Join(tables, ";"))
	testbed.Contains(t, run(t, 1, checkArgs(t, db, script(strings.Join(locks, "; ")))...), string(store.OnSteps), "--no-fail-on-incomplete")
}

func TestARealDeadlockIsKeptAndJoinsItsPrediction(t *testing.T) {
	t.Parallel()
	db, path := testbed.NewDatabase(t, shop), filepath.Join(t.TempDir(), "state")
	p := db.Serve(t, "mode: guard", "--state", path)
	survivor, victim := p.Connect(t, "deadlock_timeout=1min"), p.Connect(t)
	survivor.Must(script("a1; b1") + "BEGIN; " + expand("a1")[0])
	victim.Must("BEGIN; " + expand("b1")[0])
	waiting := survivor.Start(expand("b1")[0])
	db.AwaitBlocked(survivor)
	failure := victim.Fails("40P01", expand("a1")[0])
	waiting.Must()
	p.Stop()

	r := reportOf(t, path)
	f := only(t, r, store.Deadlock)
	same(t, "errors", len(r.Errors()), 1)
	same(t, "evidence", f.Evidence, predict.Observed)
	testbed.Contains(t, failure.Hint, f.Fix)
	only(t, reportOf(t, "--since=1m", path), store.Deadlock)
	same(t, "since a later date", len(reportOf(t, "--since=2999-01-01", path).Findings), 0)
}

func TestFindingsThatAreNoLongerSeenGo(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, "")
	p.Connect(t).Must(ring)
	only(t, p.Report(), store.PotentialDeadlock)
	p.Reload("forget_after: 1s")
	testbed.Eventually(t, "it is forgotten", func() bool { return len(p.Report().Findings) == 0 })
}

func TestFindingsLeadToTheCode(t *testing.T) {
	t.Parallel()
	db, folder := testbed.NewDatabase(t, shop), t.TempDir()
	tagged := func(table, action string, line int) string {
		return fmt.Sprintf("UPDATE %s SET n = 1 WHERE id = 1 /*action='%s',controller='orders',source_location='app%%2Forder.rb%%3A%d',traceparent='00-%[3]d'*/", table, action, line)
	}
	pay := tagged("a", "pay", 1) + "; " + tagged("b", "pay", 2)
	sql := script(pay, pay, tagged("b", "refund", 30)+"; c1; "+tagged("a", "refund", 41))
	sarif, junit, state := filepath.Join(folder, "sarif"), filepath.Join(folder, "junit"), filepath.Join(folder, "state")
	output := run(t, 1, checkArgs(t, db, sql, "--sarif", sarif, "--junit", junit, "--state", state)...)
	testbed.Contains(t, output, "orders#refund", "app/order.rb:41")
	testbed.Lacks(t, read(t, state), "traceparent")
	testbed.Contains(t, strings.Join(strings.Fields(read(t, sarif)), ""), `"version":"2.1.0"`, `"uri":"app/order.rb"`, `"startLine":41`)
	var suites struct {
		Failures []string `xml:"testcase>failure"`
	}
	testbed.Must(t, xml.Unmarshal([]byte(read(t, junit)), &suites))
	same(t, "failures", len(suites.Failures), 1)

	id := only(t, reportOf(t, state), store.PotentialDeadlock).ID
	testbed.Contains(t, run(t, 0, "report", "--finding", id, state), "UPDATE c SET")
}
