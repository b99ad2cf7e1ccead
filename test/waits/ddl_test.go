package waits

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

// pastDefault is longer than the default of ddl.lock_timeout, and than the monitor's pause after that.
const pastDefault = "2.7s"

func TestTheDefaultTimeoutFailsNothingThatQueuesNobody(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	role := db.Name + "_migrator"
	db.Admin.Must(fmt.Sprintf("CREATE ROLE %s SUPERUSER LOGIN PASSWORD 'x'; ALTER ROLE %[1]s SET lock_timeout = 0", role))
	p := db.Proxy(t, "mode: guard")
	cases := []struct {
		held, sql string
		login     []string
		queues    bool // a client that has set its own timeout is not touched even then
	}{
		{held: "LOCK NAME IN EXCLUSIVE MODE", sql: "BEGIN; LOCK NAME IN EXCLUSIVE MODE; COMMIT"},
		{held: "REFRESH MATERIALIZED VIEW NAME_view", sql: "REFRESH MATERIALIZED VIEW NAME_view"},
		{held: "TABLE NAME", sql: "TRUNCATE NAME"},
		{held: "TABLE NAME", sql: "DO 'BEGIN TRUNCATE NAME; END'"},
		{held: "TABLE NAME", sql: "SET lock_timeout = '1min'; ALTER TABLE NAME ADD w int", queues: true},
		{held: "TABLE NAME", sql: "SET lock_timeout = 0; ALTER TABLE NAME ADD w int", queues: true},
		{held: "TABLE NAME", sql: "DO 'BEGIN SET LOCAL lock_timeout = 0; ALTER TABLE NAME ADD w int; END'", queues: true},
		{held: "TABLE NAME", sql: "ALTER TABLE NAME ADD w int", login: []string{"options=-clock_timeout%3D0"}, queues: true},
		{held: "TABLE NAME", sql: "ALTER TABLE NAME ADD w int", login: []string{"user=" + role, "password=x"}, queues: true},
	}
	holder := db.Connect(t)
	holder.Must("BEGIN")
	var pending []*testbed.Pending
	var last *testbed.Conn
	for i, c := range cases {
		named := strings.NewReplacer("NAME", fmt.Sprint("t", i)).Replace
		db.Admin.Must(named("CREATE TABLE NAME (); CREATE MATERIALIZED VIEW NAME_view AS SELECT 1"))
		holder.Must(named(c.held))
		last = p.Connect(t, c.login...)
		pending = append(pending, waiting(db, last, named(c.sql)))
		if c.queues {
			last = db.Connect(t)
			pending = append(pending, waiting(db, last, named("TABLE NAME")))
		}
	}
	awaitWaited(db, last, pastDefault)
	holder.Must("COMMIT")
	for _, statement := range pending {
		statement.Must()
	}
}

func TestTheDefaultTimeoutProtectsTraffic(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables+"CREATE TABLE w ();")
	p := db.Proxy(t, "mode: guard")
	db.Connect(t).Must("BEGIN; TABLE t; TABLE u; TABLE w")
	alter := waiting(db, p.Connect(t), "ALTER TABLE w ADD n int")
	// Neither would free the reader by itself.
	truncate, lock := waiting(db, p.Connect(t), "TRUNCATE t"), waiting(db, p.Connect(t), "BEGIN; LOCK t")
	db.Connect(t).Must("TABLE t")
	for _, statement := range []*testbed.Pending{alter, truncate, lock} {
		statement.Fails("55P03")
	}
}

func TestAnExplicitTimeoutEndsEverydayStatementsToo(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	c := db.Proxy(t, "mode: guard\nddl: {lock_timeout: 50ms}").Connect(t)
	db.Connect(t).Must("BEGIN; TABLE t")
	c.Fails("55P03", "TRUNCATE t")
	c.Fails("55P03", "SET lock_timeout = 0; ALTER TABLE t ADD w int")
}

func TestNothingIsCancelledThatWouldFreeNobody(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables+"CREATE FUNCTION exclusively() RETURNS void LANGUAGE plpgsql AS 'BEGIN LOCK t IN EXCLUSIVE MODE; END'")
	p := db.Proxy(t, "ddl: {lock_timeout: 50ms}")
	holder, writer := db.Connect(t), db.Connect(t)
	holder.Must("BEGIN; SELECT exclusively()")
	function := waiting(db, p.Connect(t), "SELECT exclusively()")
	write := waiting(db, writer, bump("t", 1))
	awaitWaited(db, writer, "200ms")
	awaitPolls(t, p)
	holder.Must("COMMIT")
	function.Must()
	write.Must()
}

func TestPgRestoreIsExemptUnlessAnOverrideNamesIt(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables+"ALTER TABLE u ADD FOREIGN KEY (id) REFERENCES t")
	dump := filepath.Join(t.TempDir(), "dump")
	db.Run(t, "pg_dump", "-Fc", "-f", dump)
	reader := db.Connect(t)
	const strict = "mode: guard\nddl: {lock_timeout: 50ms}\n"

	reader.Must("BEGIN; TABLE t")
	restore := db.Proxy(t, strict).Program(t, "pg_restore", "--clean", "-j2", "-d", db.Name, dump)
	testbed.Must(t, restore.Start())
	testbed.Eventually(t, "it has waited well past the timeout", func() bool {
		return db.Admin.Value(`SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
			WHERE datname = current_database() AND waitstart < clock_timestamp() - interval '500ms'`) == "1"
	})
	reader.Must("COMMIT")
	testbed.Must(t, restore.Wait())
	db.Admin.Expect("SELECT count(*), (SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND conrelid = 'u'::regclass) FROM t", "9|1")

	reader.Must("BEGIN; TABLE t")
	named := db.Proxy(t, strict+"overrides: [{match: {application: pg_restore}}]")
	output, _ := named.Program(t, "pg_restore", "--clean", "--exit-on-error", "-d", db.Name, dump).CombinedOutput()
	testbed.Contains(t, string(output), "lock timeout")
}
