package test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
)

const (
	migrated = seats + `
		CREATE TABLE notes (id int);
		CREATE INDEX by_holder ON seats (holder);
		CREATE INDEX schema ON seats (id, holder);
		CREATE MATERIALIZED VIEW totals AS SELECT 1;
		CREATE VIEW free AS SELECT id FROM seats;
		CREATE TABLE parts (id int) PARTITION BY LIST (id);
		CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';`
	addPrice     = "ALTER TABLE seats ADD COLUMN price int"
	hasPrice     = "SELECT count(*) FROM pg_attribute WHERE attrelid = 'seats'::regclass AND attname = 'price'"
	briefTimeout = "mode: guard\nddl: {lock_timeout: 40ms}"
	retrying     = "mode: guard\nddl: {lock_timeout: 40ms, retry_for: 1m}"
)

// A way is a manner of sending statements. It returns the first error.
type way func(c *testbed.Conn, sqls ...string) error

func oneByOne(send func(c *testbed.Conn, sql string) error) way {
	return func(c *testbed.Conn, sqls ...string) error {
		for _, sql := range sqls {
			if err := send(c, sql); err != nil {
				return err
			}
		}
		return nil
	}
}

var ways = map[string]way{
	"queries": oneByOne(func(c *testbed.Conn, sql string) error { return c.Exec(context.Background(), sql).Close() }),
	"extended": oneByOne(func(c *testbed.Conn, sql string) error {
		return c.ExecParams(context.Background(), sql, nil, nil, nil, nil).Read().Err
	}),
	"prepared": oneByOne(func(c *testbed.Conn, sql string) error {
		name := rand.Text()
		if _, err := c.Prepare(context.Background(), name, sql, nil); err != nil {
			return err
		}
		return c.ExecPrepared(context.Background(), name, nil, nil, nil).Read().Err
	}),
	"one query": func(c *testbed.Conn, sqls ...string) error {
		return c.Exec(context.Background(), strings.Join(sqls, ";\n")).Close()
	},
	"pipeline": func(c *testbed.Conn, sqls ...string) error {
		var batch pgconn.Batch
		for _, sql := range sqls {
			batch.ExecParams(sql, nil, nil, nil, nil)
		}
		return c.ExecBatch(context.Background(), &batch).Close()
	},
}

func expectCode(t *testing.T, err error, code string) pgconn.PgError {
	t.Helper()
	failure, _ := errors.AsType[*pgconn.PgError](err)
	if testbed.Code(failure) != code {
		t.Fatalf("got %v, want %q", err, code)
	}
	return *failure
}

// hold opens a transaction that every kind of DDL has to wait for.
func hold(t *testing.T, at testbed.Endpoint) *testbed.Conn {
	c := at.Connect(t, "application_name=reports")
	c.Must("BEGIN; " + book(7) + "; SELECT FROM totals, free; INSERT INTO parts SELECT 1 WHERE false")
	return c
}

func TestDDLTimesOutHoweverItIsSent(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, briefTimeout)
	hold(t, db.Endpoint)
	lists := [][]string{
		{addPrice}, {"/* a comment */ -- and another\n" + strings.ToLower(addPrice)},
		{"BEGIN", addPrice, "COMMIT"}, {"SELECT 1", addPrice, "SELECT 2"}, {"BEGIN", "COMMIT", addPrice},
		{"SET lock_timeout = 0", addPrice}, {"BEGIN", "SET LOCAL lock_timeout = '1h'", addPrice},
		{"SELECT set_config('lock_timeout', '0', false)", addPrice},
		{"DO $$BEGIN IF true THEN " + addPrice + "; END IF; END$$"},
		{"DO $$BEGIN EXECUTE format('ALTER TABLE %I ADD price int', 'seats'); END$$"},
		{"DO $$BEGIN DO 'BEGIN " + addPrice + "; END'; END$$"},
		{"DO $$BEGIN SET lock_timeout = 0; " + addPrice + "; END$$"},
		{"BEGIN", "LOCK seats IN SHARE MODE"}, {"BEGIN", "REINDEX INDEX schema"},
	}
	kinds := []string{
		"TRUNCATE seats", "VACUUM FULL seats", "VACUUM (ANALYZE, FULL) seats", "CLUSTER seats USING seats_pkey", "REINDEX TABLE seats", "REINDEX INDEX by_holder",
		"REINDEX SCHEMA public", "REFRESH MATERIALIZED VIEW totals", "CREATE TABLE tickets (seat int REFERENCES seats)", "CREATE INDEX ON seats (holder)",
		"DROP INDEX by_holder", "DROP TABLE seats CASCADE", "DROP VIEW free", "CREATE OR REPLACE VIEW free AS SELECT id FROM seats",
		"ALTER TABLE notes ADD FOREIGN KEY (id) REFERENCES seats NOT VALID", "ALTER TABLE seats RENAME holder TO owner",
		"CREATE TRIGGER t BEFORE UPDATE ON seats EXECUTE FUNCTION nothing()", "CREATE POLICY p ON seats", "CREATE RULE r AS ON DELETE TO seats DO NOTHING",
		"CREATE TABLE part1 PARTITION OF parts FOR VALUES IN (1)", "DROP SCHEMA public CASCADE", "DO $$BEGIN COMMIT; " + addPrice + "; END$$",
	}
	if db.Version() >= 18 {
		kinds = append(kinds, "ALTER TABLE seats ADD twice int GENERATED ALWAYS AS (2 * id) VIRTUAL", "ALTER TABLE seats ADD CONSTRAINT n NOT NULL holder NOT VALID")
	}
	// The watchdog turns a statement that escapes the timeout into another error.
	try := func(t *testing.T, send way, sqls ...string) {
		c := p.Connect(t, "statement_timeout=20s")
		defer c.Close()
		if failure, _ := errors.AsType[*pgconn.PgError](send(c, sqls...)); testbed.Code(failure) != "55P03" {
			t.Errorf("%q: got %v", sqls, failure)
		}
	}
	for name, send := range ways {
		t.Run(name, func(t *testing.T) {
			for _, list := range lists {
				try(t, send, list...)
			}
		})
	}
	for i, sql := range kinds {
		try(t, ways[[]string{"queries", "extended"}[i%2]], sql)
	}
	if got, want := p.Metric("pglockorder_ddl_lock_timeouts_total"), len(ways)*len(lists)+len(kinds); got != float64(want) {
		t.Errorf("%v timeouts were counted, want %d", got, want)
	}
}

func TestTimeoutsInForce(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated+`
		CREATE FUNCTION tell() RETURNS event_trigger LANGUAGE plpgsql AS
			$$BEGIN RAISE NOTICE '% %', current_setting('lock_timeout'), current_setting('statement_timeout'); END$$;
		CREATE EVENT TRIGGER tell ON ddl_command_start EXECUTE FUNCTION tell()`)
	const both = "mode: guard\nddl: {lock_timeout: 3s, statement_timeout: 40s}"
	for _, c := range []struct{ config, client, sql, want string }{
		{"mode: shadow", "", "", "0 0"},
		{"mode: guard", "", "", "2s 0"},
		{"mode: enforce\nddl: {lock_timeout: 0}", "", "", "0 0"},
		{"ddl: {lock_timeout: 7s}", "", "", "7s 0"},
		{both, "", "", "3s 40s"},
		{both, "SET lock_timeout = '1500ms'; SET statement_timeout = '1h'", "", "1500ms 40s"},
		{both, "SET lock_timeout = '1min'; SET statement_timeout = '30s'", "", "3s 30s"},
		{both, "", "COMMENT ON TABLE seats IS 'no traffic waits for this'", "0 0"},
		{both, "", "DROP INDEX CONCURRENTLY IF EXISTS missing", "0 0"},
	} {
		p := db.Proxy(t, c.config)
		if c.sql == "" {
			c.sql = "ALTER TABLE seats ALTER holder DROP DEFAULT"
		}
		for name, send := range ways {
			conn := p.Connect(t)
			conn.Must(c.client)
			testbed.Must(t, send(conn, c.sql))
			if got := conn.Notices()[0].Message; got != c.want {
				t.Errorf("%+v by %s: got %q", c, name, got)
			}
		}
	}
}

func TestOnlyDDLRunsUnderTheTimeout(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, briefTimeout)
	holder, c := hold(t, db.Endpoint), p.Connect(t)
	holder.Must("SELECT pg_advisory_xact_lock(1)")
	other := p.Connect(t)
	waits := []*testbed.Pending{
		c.Start("ALTER TABLE notes ADD x int; SELECT pg_advisory_lock(1)"), other.Start("CREATE INDEX CONCURRENTLY ON seats (holder)"),
	}
	testbed.Eventually(t, "both have waited for far longer than the timeout", func() bool {
		return db.Admin.Value("SELECT count(*) FROM pg_locks WHERE pid IN ($1, $2) AND waitstart < now() - '400ms'::interval", c.Process(), other.Process()) == "2" ||
			waits[0].Done() || waits[1].Done()
	})
	holder.Must("COMMIT")
	waits[0].Must()
	waits[1].Must()
}

func TestStatementTimeout(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, "ddl: {statement_timeout: 300ms}")
	for _, send := range ways {
		c := p.Connect(t)
		expectCode(t, send(c, "ALTER TABLE seats ADD slow text DEFAULT pg_sleep(100)::text"), "57014")
		c.Expect("SHOW statement_timeout", "0")
	}
}

func TestBlockersAreNamed(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated+"CREATE ROLE auditor LOGIN PASSWORD 'secret' IN ROLE pg_read_all_data")
	p := db.Proxy(t, "mode: guard\nddl: {lock_timeout: 1s}")
	proxied, direct := p.Connect(t, "application_name=reports"), db.Connect(t, "application_name=backup")
	stranger := p.Connect(t, "user=auditor", "password=secret", "application_name=audit")
	proxied.Must("BEGIN; SELECT FROM notes; /* report.go:7 */ UPDATE seats SET holder = 'private' WHERE id = 17; SELECT 1")
	direct.Must("BEGIN; SELECT FROM seats")
	stranger.Must("BEGIN; /* audit.go:3 */ SELECT FROM seats")

	failure := p.Connect(t).Fails("55P03", addPrice)
	testbed.Contains(t, failure.Detail, "Process "+proxied.Process()+" (reports), idle in transaction, transaction open for ", "/* report.go:7 */ UPDATE seats",
		"Process "+direct.Process()+" (backup), idle in transaction", "Process "+stranger.Process()+" (audit)", "another role's statement")
	testbed.Lacks(t, failure.Detail, "private", "id=17", "audit.go")
	if failure.Message != "canceling statement due to lock timeout" || failure.Routine != "ProcessInterrupts" {
		t.Errorf("the server's fields were not kept: %+v", failure)
	}
	logged := p.Await("ddl lock timeout")
	if logged.Statement != addPrice || logged.Attempt != 1 || len(logged.Blockers) != 3 {
		t.Fatalf("logged %+v", logged)
	}
	for _, b := range logged.Blockers {
		if b.State != "idle in transaction" || b.TransactionAge <= 0 || (b.Holds == nil) != (b.Application == "backup") {
			t.Errorf("blocker %+v", b)
		}
	}
	testbed.Contains(t, p.Log.String(), "audit.go:3")
}

func TestServerThatChecksForItsClientSeesItLeave(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	c := db.Proxy(t, "mode: guard").Raw(t, "client_connection_check_interval=50") // a driver would send a cancel request
	c.Send(&pgproto3.Query{String: addPrice + " DEFAULT length(pg_sleep(1000)::text)"})
	testbed.Eventually(t, "the table is being rewritten", func() bool {
		return db.Admin.Value("SELECT wait_event FROM pg_stat_activity WHERE pid = $1", fmt.Sprint(c.PID)) == "PgSleep"
	})
	testbed.Must(t, c.Close())
	db.Admin.Must("SELECT FROM seats")
	db.Admin.Expect(hasPrice, "0")
}

func TestShadowLeavesDDLAlone(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, "")
	c := p.Connect(t)
	c.Must("BEGIN; SET LOCAL lock_timeout = '1s'; ALTER TABLE notes ADD x int; COMMIT")
	c.Must(addPrice)
	if findings := p.Report().Findings; len(findings) != 1 || findings[0].Kind != "ddl_without_timeout" || findings[0].Statements[0] != addPrice {
		t.Errorf("findings: %+v", findings)
	}
}

func TestLargeIndexSuggestsConcurrently(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	early := db.Proxy(t, "mode: guard").Connect(t)
	db.Admin.Must("INSERT INTO notes SELECT generate_series(1, 100000); CREATE TABLE unheard_of AS TABLE notes")
	if early.Must("CREATE INDEX ON unheard_of (id)"); len(early.Notices()) != 1 {
		t.Errorf("for a table made behind the proxy's back: %v", early.Notices())
	}
	early.Must("ANALYZE notes")
	early.Must("BEGIN; LOCK notes")
	if early.Must("CREATE INDEX ON notes (id); COMMIT"); len(early.Notices()) != 2 {
		t.Errorf("for a table that the migration has locked: %v", early.Notices())
	}
	for _, c := range []struct {
		mode, sql string
		notices   int
	}{
		{"guard", "CREATE INDEX ON notes (id)", 1}, {"guard", "BEGIN; CREATE INDEX ON notes (id); COMMIT", 1},
		{"guard", "CREATE INDEX CONCURRENTLY ON notes (id)", 0}, {"guard", "CREATE INDEX ON seats (id)", 0}, {"shadow", "CREATE INDEX ON notes (id)", 0},
	} {
		conn := db.Proxy(t, "ddl: {lock_timeout: 9s}\nmode: "+c.mode).Connect(t)
		if conn.Must(c.sql); len(conn.Notices()) != c.notices {
			t.Errorf("%+v: got %v", c, conn.Notices())
		} else if c.notices > 0 {
			testbed.Contains(t, conn.Notices()[0].Message, "notes", "CONCURRENTLY")
		}
	}
}

func TestLockTakesNoSnapshot(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, "mode: guard\nddl: {lock_timeout: 50s, retry_for: 1m}")
	for name, send := range ways {
		writer, c := db.Connect(t), p.Connect(t)
		writer.Must("BEGIN; INSERT INTO notes VALUES (1)")
		done := make(chan error, 1)
		go func() { done <- send(c, "BEGIN ISOLATION LEVEL REPEATABLE READ", "LOCK notes") }()
		db.AwaitBlocked(c)
		writer.Must("COMMIT")
		testbed.Must(t, <-done)
		if got := c.Value("DELETE FROM notes RETURNING id"); got != "1" {
			t.Errorf("%s: the transaction sees %q after its LOCK", name, got)
		}
		c.Must("COMMIT")
	}
}
