package harm

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

// Each template makes something odd in a schema. In it, @ is a new name and # an older one, which may not exist
// or may be of the wrong kind: then the statement fails, or the planner meets what it did not expect.
var oddDDL = []string{
	"CREATE TABLE @ ()",
	"CREATE TABLE @ (id int PRIMARY KEY, n int)",
	"CREATE TABLE @ (id int PRIMARY KEY, n int REFERENCES # ON DELETE CASCADE ON UPDATE CASCADE)",
	"CREATE TABLE @ (id int PRIMARY KEY, n int REFERENCES @ ON DELETE SET NULL DEFERRABLE INITIALLY DEFERRED)",
	"CREATE TABLE @ (id int, n int, PRIMARY KEY (n, id) DEFERRABLE, EXCLUDE USING btree (id WITH =))",
	"CREATE TABLE @ (id int PRIMARY KEY, n int) PARTITION BY HASH (id)",
	"CREATE TABLE @ PARTITION OF # FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
	"CREATE TABLE @ PARTITION OF # FOR VALUES WITH (MODULUS 2, REMAINDER 0) PARTITION BY HASH (id)",
	"CREATE TABLE @ (n int, gone int, id int NOT NULL); ALTER TABLE @ DROP gone; ALTER TABLE # ATTACH PARTITION @ FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
	"CREATE TABLE @ (extra int) INHERITS (#)",
	"CREATE TABLE @ (LIKE # INCLUDING ALL)",
	"CREATE UNLOGGED TABLE @ (id int GENERATED ALWAYS AS IDENTITY UNIQUE, n int GENERATED ALWAYS AS (id + 1) STORED UNIQUE)",
	"CREATE TYPE @_type AS ENUM (); CREATE TABLE @ (id @_type PRIMARY KEY, n @_type[] UNIQUE)",
	"CREATE DOMAIN @_type AS int[]; CREATE TABLE @ (id @_type[] PRIMARY KEY, n # UNIQUE)",
	"CREATE TYPE @_type AS (id int, n int); CREATE TABLE @ OF @_type (PRIMARY KEY (id))",
	"CREATE TABLE information_schema.@ (id int PRIMARY KEY); CREATE TABLE @ (id int PRIMARY KEY REFERENCES information_schema.@, n int)",
	"CREATE TEMP TABLE @ (id int PRIMARY KEY, n int)",
	"CREATE VIEW @ AS SELECT * FROM #",
	"CREATE VIEW @ AS SELECT",
	"CREATE VIEW @ AS SELECT n AS id, id AS n FROM # WHERE n > 0",
	"CREATE RECURSIVE VIEW @ (id, n) AS SELECT 1, 1 UNION SELECT id, n FROM @",
	"CREATE MATERIALIZED VIEW @ AS SELECT * FROM #; CREATE UNIQUE INDEX ON @ (id)",
	"CREATE SEQUENCE @",
	"CREATE UNIQUE INDEX @ ON # ((id + n), id)",
	"CREATE UNIQUE INDEX @ ON # (id DESC, id) INCLUDE (n) WHERE n > 0",
	"CREATE INDEX @ ON # USING hash (n)",
	"CREATE RULE @ AS ON UPDATE TO # DO INSTEAD NOTHING",
	"CREATE FUNCTION @() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM # WHERE id = -1; RETURN NEW; END'; CREATE TRIGGER @ BEFORE INSERT ON # FOR EACH ROW EXECUTE FUNCTION @()",
	"ALTER TABLE # ADD FOREIGN KEY (id) REFERENCES # NOT VALID",
	"ALTER TABLE # ENABLE ROW LEVEL SECURITY",
	"ALTER TABLE # DROP COLUMN id CASCADE",
	"ALTER TABLE # RENAME n TO @",
	"ALTER TABLE # RENAME TO @",
	"ALTER TABLE # DETACH PARTITION #",
	"DROP TABLE # CASCADE",
}

var oddTraffic = []string{
	"INSERT INTO # DEFAULT VALUES",
	"INSERT INTO # (id, n) VALUES (1, 1), (2, NULL) ON CONFLICT (id) DO UPDATE SET n = 1 RETURNING *",
	"INSERT INTO # SELECT * FROM # ON CONFLICT DO NOTHING",
	"UPDATE # SET id = 3, n = 2 WHERE id = 1 RETURNING *",
	"DELETE FROM ONLY # WHERE (id, n) IN ((1, 1), (2, 2))",
	"SELECT * FROM # a NATURAL JOIN # b ORDER BY 1 FOR UPDATE",
	"LOCK #",
	"TRUNCATE # CASCADE",
}

// TestOddSchemas makes odd objects, through the proxy and behind its back while it reads, and runs traffic on them.
// The proxy must not panic or fail to read, and must give each statement the server's own outcome.
func TestOddSchemas(t *testing.T) {
	t.Parallel()
	for seed := range uint64(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 0))
			db := testbed.NewDatabase(t, "")
			p := db.Proxy(t, "order: [o0, o1, {table: o2, key: [n], guarded_by: o3}]")
			c, made := p.Connect(t), 0
			fill := func(templates []string) string {
				sql := strings.ReplaceAll(templates[random.IntN(len(templates))], "@", fmt.Sprint("o", made))
				for strings.Contains(sql, "#") {
					sql = strings.Replace(sql, "#", fmt.Sprint("o", max(0, made-random.IntN(8))), 1)
				}
				return sql
			}
			succeeded := 0
			for ; made < 120; made++ {
				ddl := c
				if random.IntN(2) == 1 {
					ddl = db.Connect(t)
				}
				behind := ddl.Start(fill(oddDDL))
				if ddl == c {
					_ = behind.Wait() // odd DDL often fails
				}
				for range 6 {
					failure := c.Start("BEGIN; " + fill(oddTraffic)).Wait()
					if failure == nil {
						succeeded++
					} else if failure.Routine == "pglockorder" {
						t.Fatal(failure)
					}
					c.Must("ROLLBACK")
				}
				_ = behind.Wait() // odd DDL often fails
				if ddl != c {
					ddl.Close()
				}
			}
			analysed := p.Metric("pglockorder_statements_total") - unanalysed(p)
			if failures := p.Metric("pglockorder_catalog_load_failures_total"); failures > 0 || succeeded < 50 || unanalysed(p) > analysed/10 {
				t.Errorf("%v reads failed, %d statements succeeded, %v were not analysed", failures, succeeded, unanalysed(p))
			}
		})
	}
}
