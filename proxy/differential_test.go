package proxy_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
)

const shop = `
	CREATE TABLE seats (id int PRIMARY KEY, n int DEFAULT 0);
	INSERT INTO seats SELECT generate_series(1, 9);
	CREATE TABLE notes (id int, body text);
	CREATE TABLE tickets (seat int REFERENCES seats DEFERRABLE INITIALLY DEFERRED);
	CREATE VIEW seat_count AS SELECT count(*) FROM seats;
	CREATE TABLE refusing (id int);
	CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE EXCEPTION ''refused''; END';
	CREATE TRIGGER refuse BEFORE INSERT ON refusing EXECUTE FUNCTION refuse();
	CREATE FUNCTION seen() RETURNS text LANGUAGE sql AS 'SELECT set_config(''lock_timeout'', ''77s'', false)';
	CREATE TABLE parts (id int) PARTITION BY RANGE (id);
	CREATE TABLE part1 PARTITION OF parts FOR VALUES FROM (0) TO (10);
	CREATE INDEX ON parts (id);
	CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM seats;
	CREATE PROCEDURE commits() LANGUAGE plpgsql AS 'BEGIN COMMIT; END';
	CREATE TYPE mood AS ENUM ('calm')`

// outcome shows everything that a script may have left behind.
var outcome = join(sync, query("SHOW lock_timeout", "SHOW statement_timeout"), bind("", ""), sync, query("COMMIT",
	`SELECT current_setting('lock_timeout'), current_setting('statement_timeout'), (SELECT sum(n) FROM seats), (SELECT count(*) FROM notes),
		(SELECT column_default FROM information_schema.columns WHERE table_name = 'notes' AND column_name = 'id')`))

const (
	bump       = "UPDATE seats SET n = n + 1 WHERE id = 1"
	copyNotes  = "COPY notes FROM STDIN"
	governsDDL = "mode: enforce\nddl: {lock_timeout: 30s, statement_timeout: 50s, retry_for: 1m}"
)

func TestProtocolDifferential(t *testing.T) {
	t.Parallel()
	large := strings.Repeat("x", 200_000)
	// Each script names a reply that shows that it does what it is meant to.
	scripts := map[string]struct {
		script
		shows string
	}{
		"several statements":   {query("SELECT 1; "+bump+"; SELECT 1/0; SELECT 2", "", ";;", "-- nothing", "SELEC"), "22012"},
		"transactions":         {query("BEGIN", bump, "SAVEPOINT s", "SELECT 1/0", bump, "ROLLBACK TO s", "COMMIT AND CHAIN", bump, "END"), "25P02"},
		"pipeline":             {join(run(bump, "SELECT 1/0", bump), query(bump), sync, run(bump), sync, sync), "22012"},
		"flush":                {join(run(bump), flush, until("CommandComplete"), run("SELECT 1/0"), until("Error"), run(bump), sync), "22012"},
		"named statements":     {join(parse("a", "SELECT $1::int"), describe('S', "a"), sync, parse("a", bump), sync, bind("p", "a", "7"), execute("p", 0), closeIt('S', "a"), bind("", "a"), sync), "42P05"},
		"suspended portal":     {join(query("BEGIN"), parse("", "SELECT id FROM seats ORDER BY id FOR UPDATE"), bind("p", ""), execute("p", 2), sync, run(bump), execute("p", 3), execute("p", 0), execute("p", 0), sync), "PortalSuspended"},
		"missing portal":       {join(execute("none", 0), sync, describe('P', "none"), sync), "34000"},
		"empty statement":      {synced("", "/* */"), "EmptyQueryResponse"},
		"error at commit":      {join(synced("INSERT INTO tickets VALUES (99)"), query("INSERT INTO tickets VALUES (99)")), "23503"},
		"copy in":              {join(query(copyNotes), until("CopyIn"), copyData("1\ta\n2"), sync, flush, copyData("\tb\n"), copyDone), "COPY 2"},
		"copy in, unawaited":   {join(query(copyNotes+"; "+copyNotes+"; "+bump), copyData("1\ta\n"), copyDone, copyData("1\t"+large+"\n"), copyDone), "UPDATE 1"},
		"copy in, extended":    {join(synced(copyNotes), until("CopyIn"), copyData("1\ta\n"), copyDone, sync, synced(bump)), "COPY 1"},
		"copy of bad data":     {join(synced(copyNotes), copyData("x\ta\n"), copyData("2\tb\n"), copyDone, sync, synced(bump)), "22P02"},
		"copy that fails":      {join(synced(copyNotes), copyFail, sync, query(copyNotes), copyFail), "57014"},
		"copy into nothing":    {join(synced("COPY missing FROM STDIN"), copyData("1\n"), copyDone, sync, synced(bump)), "42P01"},
		"copy that is barred":  {join(synced("COPY refusing FROM STDIN"), copyData("1\n"), copyDone, sync, query("ALTER TABLE notes ALTER id SET DEFAULT 0")), "P0001"},
		"copy after DDL":       {join(query("TRUNCATE notes; COPY refusing FROM STDIN"), copyData("1\n"), sync, copyDone), "P0001"},
		"copy out":             {join(query("COPY seats TO STDOUT"), synced("COPY (SELECT repeat('x', 200000)) TO STDOUT (FORMAT binary)")), "COPY 9"},
		"notices":              {query("DO 'BEGIN RAISE NOTICE ''hello''; END'", "COMMIT"), "hello"},
		"notifications":        {join(query("LISTEN news", "NOTIFY news, 'extra'"), until("Notification")), "extra"},
		"reported settings":    {query("SET TimeZone = 'Asia/Tokyo'", "SET client_encoding = SJIS", "SELECT '\x95\x5c'; "+bump, "DISCARD ALL"), "Tokyo"},
		"function call":        {script{&pgproto3.FunctionCall{Function: 1397, Arguments: [][]byte{[]byte("-4")}}, &pgproto3.FunctionCall{Function: 1}}, "FunctionCallResponse"},
		"large messages":       {join(parse("", "SELECT length($1::text), $1"), bind("", "", large), execute("", 0), sync, query("SELECT '"+large+"'::int")), "22P02"},
		"too deep to parse":    {query("SELECT " + strings.Repeat("1+", 2000) + "1"), "2001"},
		"cursor":               {query("BEGIN; DECLARE c CURSOR FOR SELECT id FROM seats ORDER BY id FOR UPDATE", "FETCH 2 c", "UPDATE seats SET n = n + 1 WHERE CURRENT OF c"), "FETCH 2"},
		"refused Parse":        {join(parse("a", "SELECT 1"), sync, parse("a", alter(21)), sync, bind("", "a"), execute("", 0), sync), "42P05"},
		"skipped Parse":        {join(parse("", "SELECT 1"), sync, bind("", "none"), parse("", alter(22)), sync, bind("", ""), execute("", 0), sync), "26000"},
		"refused Bind":         {join(parse("", alter(23)), bind("", "", "1"), sync, execute("", 0), sync), "34000"},
		"ended portal":         {join(parse("", alter(24)), bind("", ""), sync, execute("", 0), sync), "34000"},
		"closed portal":        {join(parse("", alter(25)), bind("", ""), closeIt('P', ""), execute("", 0), sync), "34000"},
		"Close before Sync":    {join(run("REINDEX TABLE parts"), closeIt('P', ""), sync, run("DO $$BEGIN CALL commits(); "+alter(26)+"; END$$"), closeIt('P', ""), sync), "CommandComplete DO"},
		"DDL's words as names": {join(parse("", "CREATE TEMP TABLE z AS SELECT $1::int AS references"), bind("", "", "1"), execute("", 0), sync), "SELECT 1"},
		"CASE and END as names": {query(`SELECT 1 AS case; SELECT 2 end; CREATE TEMP TABLE v AS SELECT begin atomic, 1 AS end FROM (SELECT 1 AS begin) b;
			CREATE OR REPLACE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1 end; SELECT n.end FROM (SELECT 1 AS end) n; SELECT 1 case; SELECT CASE WHEN true THEN 1 END end; END;
			CREATE OR REPLACE PROCEDURE g() BEGIN ATOMIC END; TRUNCATE notes; SELECT 55`), "55"},
		"two-phase commit": {query("BEGIN", bump, "PREPARE TRANSACTION 'differential'", "COMMIT PREPARED 'differential'"), "COMMIT PREPARED"},
	}
	for _, config := range []string{"mode: shadow", governsDDL} {
		tw := newTwins(t, shop, config)
		for name, c := range scripts {
			t.Run(name, func(t *testing.T) {
				testbed.Contains(t, strings.Join(tw.compare(t, join(c.script, outcome)), "\n"), c.shows)
			})
		}
	}
}

func TestDDLInAPortalThatIsGoneDoesNotRun(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop+"; INSERT INTO notes VALUES (1)")
	p := db.Proxy(t, governsDDL)
	for _, s := range []script{
		join(query("BEGIN", "SAVEPOINT s"), parse("a", "TRUNCATE notes"), bind("p", "a"), sync, query("ROLLBACK TO s"), execute("p", 0)),
		join(query("BEGIN"), parse("a", "TRUNCATE notes"), bind("p", "a"), sync, query("CLOSE p"), execute("p", 0)),
		join(parse("a", "TRUNCATE notes"), bind("", "a"), sync, parse("b", ""), execute("", 0)),
	} {
		replies := strings.Join(join(s, run("SELECT 'skipped'"), sync, query("COMMIT")).play(p.Raw(t)), "\n")
		testbed.Contains(t, replies, "Error 34000")
		testbed.Lacks(t, replies, "TRUNCATE", "skipped", "25P02")
		db.Admin.Expect("SELECT count(*) FROM notes", "1")
	}
}

func alter(n int) string { return fmt.Sprintf("ALTER TABLE notes ALTER id SET DEFAULT %d", n) }

// TestDDLDifferential sends each list of statements in every way, under each setting of the client's.
func TestDDLDifferential(t *testing.T) {
	t.Parallel()
	const show = "SHOW lock_timeout"
	lists := [][]string{
		{alter(1)},
		{"/* é */ ALTER TABLE notes ALTER id SET DEFAULT 'ü' || nonsense -- trailing"},
		{"SELECT 'ééé'", alter(2), "SELECT 'üü', nonsense"},
		{alter(3), "ALTER TABLE notes ALTER"},
		{bump, alter(4), "SELECT 1/0"},
		{"SELECT 1", alter(5), show, "INSERT INTO tickets VALUES (99)"},
		{"SELECT 1", alter(6), "COMMIT", alter(7), show},
		{"SELECT 1", alter(8), "BEGIN", alter(9), "ROLLBACK"},
		{"BEGIN", alter(10), show, "SET lock_timeout = '41s'", alter(11), show, "COMMIT", show},
		{"BEGIN", "SET LOCAL lock_timeout = 0", "SAVEPOINT s", alter(12), "ROLLBACK TO s", show, alter(13)},
		{"BEGIN", "SELECT 1/0", alter(14), "ROLLBACK", alter(15)},
		{"BEGIN", "ALTER TABLE missing ADD x int", show},
		{"RESET lock_timeout", alter(16), show},
		{"BEGIN", "LOCK seats", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", show},
		{"LOCK seats"},
		{"BEGIN", "TRUNCATE notes", "SELECT pg_advisory_xact_lock(1)", show, "COMMIT"},
		{"VACUUM FULL notes", "VACUUM notes", "CLUSTER seats USING seats_pkey", "REINDEX TABLE seats", "REINDEX SCHEMA public", show},
		{"BEGIN", "VACUUM FULL notes"},
		{"REINDEX TABLE parts"},
		{"CREATE INDEX CONCURRENTLY brief ON notes (id)", "REINDEX INDEX CONCURRENTLY brief", "DROP INDEX CONCURRENTLY brief"},
		{"REFRESH MATERIALIZED VIEW totals", "CREATE TABLE brief (seat int REFERENCES seats)", "DROP TABLE brief", "DROP TABLE IF EXISTS brief"},
		{"DROP TABLE IF EXISTS " + strings.Repeat("long", 20)},
		{"DO $$BEGIN " + alter(17) + "; COMMIT; RAISE NOTICE 'done'; END$$", show},
		{"DO $$BEGIN SET lock_timeout = '42s'; " + alter(18) + "; END$$", show},
		{"BEGIN", "DO $$BEGIN SET LOCAL lock_timeout = '43s'; " + alter(19) + "; END$$", show, "COMMIT", show},
		{"ALTER TABLE notes ALTER body SET STATISTICS DEFAULT", "ALTER TABLE notes ADD v int GENERATED ALWAYS AS (id) VIRTUAL", "ALTER TABLE notes DROP v"},
	}
	ways := map[string]func(...string) script{
		"queries":   query,
		"one query": func(sqls ...string) script { return query(strings.Join(sqls, ";\n")) },
		"extended":  synced,
		"pipeline":  func(sqls ...string) script { return join(run(sqls...), sync) },
		"prepared earlier": func(sqls ...string) (s script) {
			for i, sql := range sqls {
				s = join(parse(strconv.Itoa(i), sql), sync, s, bind("p"+strconv.Itoa(i), strconv.Itoa(i)), execute("p"+strconv.Itoa(i), 0), sync)
			}
			return join(parse("", "SELECT 'the unnamed statement'"), s, bind("", ""), execute("", 0))
		},
	}
	for way, send := range ways {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			tw := newTwins(t, shop, governsDDL)
			for _, before := range []string{"", "SET lock_timeout = '9s'; SET statement_timeout = '1h'", "SELECT seen()"} {
				for _, list := range lists {
					tw.compare(t, join(query(before), send(list...), outcome))
				}
			}
		})
	}
}

// TestRandomScripts compares scripts made of random fragments. SCRIPTS sets how many.
func TestRandomScripts(t *testing.T) {
	t.Parallel()
	sqls := []string{
		bump, "SELECT id FROM seats ORDER BY id FOR UPDATE", "INSERT INTO notes VALUES (1) RETURNING body", "INSERT INTO tickets VALUES (99)",
		"SELECT 1/0", "SELEC", "", "BEGIN", "BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s", "RELEASE s", "COMMIT AND CHAIN",
		"SHOW lock_timeout", "SET lock_timeout = '9s'", "SET LOCAL lock_timeout = '99s'", "RESET ALL", "DEALLOCATE ALL", "EXECUTE a",
		alter(1), alter(2), "TRUNCATE notes", "LOCK seats", "ALTER TABLE missing ADD x int", "VACUUM FULL notes",
	}
	count, err := strconv.Atoi(os.Getenv("SCRIPTS"))
	if err != nil {
		count = 150
	}
	tw := newTwins(t, shop, governsDDL)
	for seed := range uint64(count) {
		random := rand.New(rand.NewPCG(seed, 0))
		sql := func() string { return sqls[random.IntN(len(sqls))] }
		name := func() string { return []string{"", "a", "b"}[random.IntN(3)] }
		// A Query comes only after a Sync: PostgreSQL 18 itself goes wrong otherwise.
		fragments := []func() script{
			func() script { return join(sync, query(sql())) },
			func() script { return join(sync, query(sql()+";"+sql()+";"+sql())) },
			func() script { return run(sql()) },
			func() script { return run(sql()) },
			func() script { return synced(sql()) },
			func() script { return parse(name(), sql()) },
			func() script {
				portal := name()
				return join(bind(portal, name()), execute(portal, uint32(random.IntN(3))), closeIt('P', portal))
			},
			func() script { return bind(name(), name()) },
			func() script { return describe('S', name()) },
			func() script { return closeIt('S', name()) },
			func() script { return flush },
			func() script {
				return join(synced([]string{copyNotes, "COPY refusing FROM STDIN"}[random.IntN(2)]), copyData([]string{"1\ta\n", "x\n"}[random.IntN(2)]), copyDone, sync)
			},
			func() script { return join(sync, query(sql()+";"+copyNotes+";"+sql()), copyData("1\ta\n"), copyDone) },
		}
		var s script
		for range 2 + random.IntN(12) {
			s = join(s, fragments[random.IntN(len(fragments))]())
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) { tw.compare(t, join(s, outcome)) })
		if t.Failed() {
			return // the twins may have parted
		}
	}
}
