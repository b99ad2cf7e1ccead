package audit_test

import (
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
	"pglockorder/internal/ui/report"
)

const fixesSchema = `
CREATE TABLE k (id int PRIMARY KEY, p int, n int); INSERT INTO k VALUES (1, 2), (2, 1);
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE a SET n = n + 1 WHERE id = NEW.p; RETURN NEW; END $$;
CREATE TRIGGER touch AFTER UPDATE ON k FOR EACH ROW EXECUTE FUNCTION touch();
CREATE TABLE bookings (during int4range, EXCLUDE USING gist (during WITH &&));
CREATE MATERIALIZED VIEW totals AS SELECT id FROM b; CREATE UNIQUE INDEX ON totals (id);`

func TestTheWeakestRemedyIsOfferedWhole(t *testing.T) {
	t.Parallel()
	const (
		upsertUser = "INSERT INTO users (id, n) VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET id = 1, n = 2"
		joined     = "SELECT FROM orders JOIN users ON users.id = orders.user_id WHERE orders.n IS NULL FOR UPDATE OF users"
	)
	for name, c := range map[string]struct {
		suite string
		kind  event.FixKind
		sql   []string // of each site
	}{
		"statements that are transactions by themselves": {
			"UPDATE a SET n = 1 WHERE id IN (1, 2);", event.KeyOrder,
			[]string{"UPDATE a SET n = $1 WHERE id IN (SELECT id FROM a WHERE id IN ($2, $3) ORDER BY id FOR NO KEY UPDATE)"}},
		"every unsorted site, by the table's one key": {
			"UPDATE users SET n = 1 WHERE id IN (1, 2); UPDATE users SET n = 1 WHERE email IN ('u1', 'u2'); DELETE FROM users WHERE id > 7; SELECT FROM users WHERE n = 1 FOR UPDATE;",
			event.KeyOrder, slices.Repeat([]string{" ORDER BY id FOR "}, 4)},
		"a join":              {joined + ";", event.KeyOrder, []string{"ORDER BY users.id FOR UPDATE OF users"}},
		"a trigger's rows":    {script("k1; k2", "a1; a2"), event.KeyOrder, []string{"\nSELECT 1 FROM a WHERE id IN (...) ORDER BY id"}},
		"an exclusion":        {"INSERT INTO bookings VALUES ('[1,2)');", event.SkipConflict, []string{"VALUES ($1) ON CONFLICT DO NOTHING"}},
		"a gate on one path":  {script("@1; a1; b1", "b1; a1"), event.SameGate, []string{"SELECT pg_advisory_xact_lock($1)"}},
		"a key in an upsert":  {script(upsertUser+"; a1", "a1; "+newOrder), event.LeaveKeyOut, []string{"DO UPDATE SET n = $4"}},
		"a materialised view": {script("a1; REFRESH MATERIALIZED VIEW totals", "TABLE totals; a1"), event.Concurrently, []string{"VIEW CONCURRENTLY totals"}},
		"a queue and its deleter": {
			script("SELECT order_id FROM items ORDER BY order_id, sku LIMIT 1 FOR UPDATE SKIP LOCKED; orders1", "DELETE FROM orders WHERE id = 1"), event.TableOrder,
			[]string{"SELECT 1 FROM items WHERE order_id IN (...)"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testbed.NewDatabase(t, shop+fixesSchema)
			p := db.Proxy(t, "")
			p.Run(t, "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", testbed.WriteFile(t, "suite.sql", c.suite))
			findings := ofKind(p.Report(), store.PotentialDeadlock)
			isRight := func(f predict.Finding) bool {
				return f.FixKind == c.kind && slices.EqualFunc(f.Changes, c.sql, func(change event.Change, sql string) bool { return strings.Contains(change.SQL, sql) })
			}
			if len(findings) == 0 || !isRight(findings[0]) {
				t.Errorf("want %s with %q", c.kind, c.sql)
				for _, f := range findings {
					t.Log(report.Finding(f))
				}
			}
		})
	}
}
