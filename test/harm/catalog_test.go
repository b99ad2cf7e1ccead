package harm

import (
	"fmt"
	"strings"
	"testing"

	"pglockorder/config"
	"pglockorder/internal/testbed"
)

// manyTables makes a database too large to be read ahead.
const manyTables = `DO $$ BEGIN FOR i IN 1..600 LOOP EXECUTE format('CREATE TABLE filler%s (id int)', i); END LOOP; END $$;`

func TestTablesInSystemSchemas(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats+`CREATE TABLE information_schema.x (id int PRIMARY KEY);
		CREATE TABLE refers (id int PRIMARY KEY REFERENCES information_schema.x)`)
	c := db.Proxy(t, enforce).Connect(t)
	c.Must("INSERT INTO information_schema.x VALUES (1); INSERT INTO refers VALUES (1); UPDATE information_schema.x SET id = 1")
	c.Fails("LK001", crossed)
}

// catalogQueries counts the proxy's own queries, but for the monitor's, of which a slow machine has many.
func catalogQueries(p *testbed.Proxy, gate *testbed.Gate) int {
	polls := int(p.Metric("pglockorder_monitor_looks_total"))
	return int(gate.Writes.Load()) - polls
}

func TestTemporaryTablesCauseNoRead(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats+manyTables)
	var gate testbed.Gate
	p := db.Proxy(t, enforce, gate.Hook)
	c := p.Connect(t)
	round := func() {
		for _, sql := range []string{
			"BEGIN", "DROP TABLE IF EXISTS tmp", "CREATE TEMP TABLE tmp (id int) ON COMMIT DROP", "CREATE INDEX ON tmp (id)",
			"INSERT INTO tmp VALUES (1)", "ALTER TABLE tmp ADD n int", "UPDATE seats SET n = 1 WHERE id = 1", "COMMIT",
		} {
			c.Must(sql)
		}
	}
	round()
	before := catalogQueries(p, &gate)
	const rounds = 200
	for range rounds {
		round()
	}
	// The periodic check may fall into the test.
	if queries := catalogQueries(p, &gate) - before; queries > rounds/4 {
		t.Errorf("%d rounds caused %d queries", rounds, queries)
	}
}

func TestDDLCostsOnlyWhatItChanged(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats+manyTables)
	var gate testbed.Gate
	p := db.Proxy(t, "mode: enforce\norder: [seats, chairs]", gate.Hook)
	c := p.Connect(t)
	c.Fails("LK001", crossed)
	before := catalogQueries(p, &gate)
	const rounds = 40
	for range rounds {
		c.Must("CREATE SCHEMA s")
		c.Must("CREATE TABLE s.chairs (id int PRIMARY KEY, n int)")
		c.Fails("LK001", strings.ReplaceAll(crossed, "seats", "s.chairs"))
		c.Must("DROP SCHEMA s CASCADE")
	}
	if queries := catalogQueries(p, &gate) - before; queries > 8*rounds {
		t.Errorf("%d rounds caused %d queries", rounds, queries)
	}
	parses := p.Metric("pglockorder_parses_total")
	c.Fails("LK001", crossed)
	if p.Metric("pglockorder_parses_total") != parses || unanalysed(p) != 0 {
		t.Errorf("a plan on another table was dropped, or %v statements went unanalysed", unanalysed(p))
	}
}

func TestEveryKindOfDDLIsFollowed(t *testing.T) {
	t.Parallel()
	// Afterwards seats is ordered by n, so that ids may fall.
	const rekey = "ALTER TABLE seats DROP CONSTRAINT seats_pkey, ADD PRIMARY KEY (n)"
	const other = "CREATE TABLE other (id int, n int PRIMARY KEY);"
	for name, ddl := range map[string]string{
		"alter":      rekey,
		"in a block": "DO $$ BEGIN " + rekey + "; END $$",
		"replace":    "DROP TABLE seats; CREATE TABLE seats (id int, n int PRIMARY KEY)",
		"rename":     other + "ALTER TABLE seats RENAME TO old; ALTER TABLE other RENAME TO seats",
		"shadow":     "CREATE SCHEMA postgres; CREATE TABLE postgres.seats (id int, n int PRIMARY KEY)",
		"schema":     "DROP SCHEMA public CASCADE; CREATE SCHEMA public CREATE TABLE seats (id int, n int PRIMARY KEY)",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := testbed.NewDatabase(t, "CREATE TABLE seats (id int PRIMARY KEY, n int)").Proxy(t, enforce)
			c := p.Connect(t)
			falling := func(column string) string {
				return fmt.Sprintf("DELETE FROM seats WHERE %s = 2; DELETE FROM seats WHERE %[1]s = 1", column)
			}
			c.Fails("LK001", falling("id"))
			c.Must(falling("n"))
			p.Connect(t).Must(ddl)
			c.Must(falling("id"))
			c.Fails("LK001", falling("n"))
		})
	}
}

func TestAStatementIsRelayedWhileTheCatalogHangs(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	var gate testbed.Gate
	p := db.Proxy(t, "order: [seats]", gate.Hook, func(cfg *config.Config) { cfg.Checking = false })
	open := gate.Close()
	db.Admin.Must(seats)
	c := p.Connect(t)
	c.Must(crossed)
	if unanalysed(p) != 2 {
		t.Errorf("%v statements were counted as unanalysed", unanalysed(p))
	}
	open()
	testbed.Eventually(t, "analysis resumes", func() bool {
		c.Must(crossed)
		return len(p.Events("lock order violation")) > 0
	})
}

func TestOneTypeThatIsNotUTF8(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	db.Admin.Must("CREATE DATABASE " + db.Name + "_ascii ENCODING 'SQL_ASCII' TEMPLATE template0")
	db.Name += "_ascii"
	db.Connect(t, "client_encoding=SQL_ASCII").Must("CREATE TYPE mood AS ENUM ('caf\xe9');" + seats + "ALTER TABLE seats ADD mood mood")
	db.Proxy(t, enforce).Connect(t).Fails("LK001", crossed)
}
