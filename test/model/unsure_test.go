package model

import (
	"fmt"
	"testing"

	"pglockorder/internal/testbed"
)

const twoTables = `CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 3);
	CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t;`

const (
	lockOne = "UPDATE t SET n = 1 WHERE id = 1"
	lockTwo = "UPDATE t SET n = 1 WHERE id = 2"
)

// Each transaction ends by locking row 2 and then row 1, which is in order only because of something that the proxy cannot see.
func TestEnforceRejectsOnlyWhatIsSurelyOutOfOrder(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		schema, before string
		since          int
		sqls           []string
	}{
		"a cursor":     {sqls: []string{"DECLARE c CURSOR FOR SELECT FROM t ORDER BY id FOR UPDATE", "FETCH ALL c", lockTwo, lockOne}},
		"computed SQL": {sqls: []string{"DO $$ BEGIN EXECUTE format('SELECT FROM %I ORDER BY id FOR UPDATE', 't'); END $$", lockTwo, lockOne}},
		"JSON_TABLE": {since: 17, sqls: []string{
			"SELECT FROM t JOIN JSON_TABLE('[1, 2]', '$[*]' COLUMNS (id int PATH '$')) j USING (id) ORDER BY t.id FOR UPDATE OF t", lockTwo, lockOne,
		}},
		"a function's temporary table": {
			schema: "CREATE FUNCTION shadow() RETURNS void LANGUAGE plpgsql AS 'BEGIN CREATE TEMP TABLE t AS TABLE public.t; END'",
			before: "SELECT shadow()",
			sqls:   []string{lockTwo, lockOne},
		},
		"a locked partition": {
			schema: `DROP TABLE t; CREATE TABLE t (LIKE u INCLUDING ALL) PARTITION BY RANGE (id);
				CREATE TABLE t_all PARTITION OF t DEFAULT; INSERT INTO t TABLE u`,
			sqls: []string{"LOCK t_all IN EXCLUSIVE MODE", lockTwo, lockOne},
		},
		"a time zone in the same Query": {
			schema: "DROP TABLE t; CREATE TABLE t (id timestamptz PRIMARY KEY, n int); INSERT INTO t VALUES ('2026-01-01 03:00Z'), ('2026-01-01 05:00Z')",
			before: "SET TimeZone = 'UTC'",
			sqls: []string{
				"SET TimeZone = 'Asia/Tokyo'; UPDATE t SET n = 1 WHERE id = '2026-01-01 12:00'; UPDATE t SET n = 1 WHERE id = '2026-01-01 05:00Z'",
			},
		},
		"a schema without USAGE": {
			schema: `CREATE SCHEMA open; CREATE TABLE open.t (LIKE t INCLUDING ALL); INSERT INTO open.t TABLE t;
				REVOKE ALL ON SCHEMA public FROM PUBLIC; GRANT USAGE ON SCHEMA open TO pg_monitor; GRANT ALL ON open.t TO pg_monitor`,
			before: "SET ROLE pg_monitor; SET search_path = public, open",
			sqls:   []string{lockTwo, lockOne},
		},
		"a rename in the same transaction": {sqls: []string{"ALTER TABLE t RENAME TO old", "ALTER TABLE u RENAME TO t", "DELETE FROM t WHERE id = 2", lockOne}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testbed.NewDatabase(t, twoTables+c.schema)
			if db.Version() < c.since {
				t.Skip("the server lacks this syntax")
			}
			client := db.Proxy(t, "mode: enforce\norder: [public.t]").Connect(t)
			client.Must(c.before)
			client.Must("BEGIN")
			for _, sql := range c.sqls {
				client.Must(sql)
			}
		})
	}
}

func TestDefinitionsAreReadAgainBeforeARejection(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, twoTables)
	client := db.Proxy(t, "mode: enforce\norder: [t]").Connect(t)
	client.Must("BEGIN; " + lockTwo)
	client.Fails("LK001", lockOne)
	client.Must("ROLLBACK")

	db.Admin.Must("ALTER TABLE t RENAME TO old; CREATE VIEW t AS TABLE u")
	client.Must("BEGIN; " + lockTwo)
	client.Must(lockOne)
}

func TestNewerSyntaxIsJudgedAsAPlainUpdate(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, twoTables)
	client := db.Proxy(t, "mode: enforce\norder: [t]").Connect(t)
	const merge = "MERGE INTO t USING (VALUES (1)) s (id) ON t.id = s.id WHEN MATCHED THEN UPDATE SET n = 1"
	for sql, since := range map[string]int{
		merge + " RETURNING merge_action(), t.*":                                17,
		merge + " WHEN NOT MATCHED BY TARGET THEN DO NOTHING":                   17,
		`UPDATE t SET n = JSON_VALUE('[1]', '$[0]' RETURNING int) WHERE id = 1`: 17,
		"UPDATE t SET n = 1 WHERE id = 1 AND now() AT LOCAL IS NOT NULL":        17,
		lockOne + " RETURNING WITH (OLD AS o) o.n":                              18,
	} {
		if db.Version() >= since {
			client.Must("BEGIN; " + lockTwo)
			client.Fails("LK001", sql)
			client.Must("ROLLBACK")
		}
	}
}

func TestAServerThatIsNewerThanThoseTestedIsNamedAtStart(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	const msg = "the server is newer than those tested"
	if events := db.Proxy(t, "").Events(msg); len(events) > 0 {
		t.Error("this server is one of those tested")
	}
	const parameter = "server_version\x00"
	newer := *db
	newer.Addr = testbed.Rewriting(t, db.Addr, fmt.Sprint(parameter, db.Version()), parameter+"99")
	if events := newer.Proxy(t, "").Events(msg); len(events) != 1 {
		t.Errorf("got %d warnings before it listened", len(events))
	}
}
