package model

import (
	"testing"

	"pglockorder/internal/testbed"
)

const (
	enforceSeats  = "mode: enforce\norder: [users, seats]"
	insertChild   = "INSERT INTO orders (user_id) VALUES (1)"
	lockItsParent = "SELECT FROM users WHERE id = 1 FOR UPDATE"
)

func TestRowsNamedByAResultOutliveARollbackToALaterSavepoint(t *testing.T) {
	t.Parallel()
	c := testbed.NewDatabase(t, shop).Proxy(t, enforceSeats).Connect(t)
	for _, search := range []string{
		"SELECT id FROM seats WHERE n = 0 ORDER BY id FOR UPDATE",
		"SELECT id FROM seats WHERE code IN ('c1', 'c3') ORDER BY code FOR UPDATE",
	} {
		for _, behind := range []string{"", "; " + inlined("seats#20")} {
			c.Must("BEGIN; " + search + "; SAVEPOINT s" + behind)
			c.Must("ROLLBACK TO s")
			c.Must("ROLLBACK TO s")
			c.Must(inlined("seats#3"))
			c.Must(inlined("seats#1"))
			c.Must("ROLLBACK")
		}
	}
	// What the rollback does free is still forgotten.
	c.Must("BEGIN; SAVEPOINT s; SELECT id FROM seats WHERE n = 0 ORDER BY id FOR UPDATE")
	c.Must("ROLLBACK TO s; " + inlined("seats#3"))
	c.Fails("LK001", inlined("seats#1"))
}

func TestReplicaRoleChecksNoForeignKey(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, enforceSeats)
	for _, set := range []string{
		"SET session_replication_role = 'REPLICA'",
		`SET "SESSION_REPLICATION_ROLE" = "Replica"`,
		"SELECT set_config('session_replication_role', 'rePlica', true)",
	} {
		expectRule(t, p.Connect(t), "", set, insertChild, lockItsParent)
	}
	expectRule(t, p.Connect(t, "session_replication_role=REPLICA"), "", insertChild, lockItsParent)
	expectRule(t, p.Connect(t), "lock_upgrade", "SET session_replication_role = 'LOCAL'", insertChild, lockItsParent)
}

func TestForeignKeyThatIsNotEnforcedLocksNothing(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	if db.Version() < 18 {
		t.Skip("NOT ENFORCED is new in PostgreSQL 18")
	}
	db.Admin.Must(`CREATE TABLE loose (id int, user_id int REFERENCES users NOT ENFORCED) PARTITION BY LIST (id);
		CREATE TABLE loose1 PARTITION OF loose DEFAULT;
		CREATE TABLE tight (id int, user_id int REFERENCES users) PARTITION BY LIST (id);
		CREATE TABLE tight1 PARTITION OF tight DEFAULT`)
	c := db.Proxy(t, enforceSeats).Connect(t)
	expectRule(t, c, "", "INSERT INTO loose VALUES (1, 1)", lockItsParent)
	expectRule(t, c, "lock_upgrade", "INSERT INTO tight VALUES (1, 1)", lockItsParent)
}

func TestEverySpellingOfNoReplicationIsAnalysed(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, enforceSeats)
	for _, no := range []string{"f", "FAL", "false", "n", "No", "of", "off", "0"} {
		expectRule(t, p.Connect(t, "replication="+no), "row_order", "seats#3", "seats#1")
	}
}

func TestSettingsOfTheProxysRoleAreNotTheClients(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	watcher, _ := newRole(db, "watcher")
	db.Admin.Must("ALTER ROLE " + watcher + " SET search_path = pg_catalog; ALTER ROLE " + watcher + " SET lock_timeout = '5s'")
	p := db.Proxy(t, enforceSeats+"\nddl: {lock_timeout: 0}\nupstream: "+db.DSN()+"&user="+watcher+"&password=secret")
	c := p.Connect(t)
	expectRule(t, c, "row_order", "seats#3", "seats#1")
	c.Must("TRUNCATE counters")
	p.Await("ddl without timeout")
}

func TestSessionStartsWithTheRolesLatestPath(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	clerk, asClerk := newRole(db, "clerk")
	p := db.Proxy(t, "mode: enforce\norder: [billing.invoices]")
	earlier := p.Connect(t, asClerk...)
	expectRule(t, earlier, "", "invoices#6", "invoices#5")
	db.Admin.Must("ALTER ROLE " + clerk + " SET search_path = billing")
	expectRule(t, p.Connect(t, asClerk...), "row_order", "invoices#6", "invoices#5")
	expectRule(t, earlier, "", "invoices#6", "invoices#5")
}

func TestSetFromCurrentKeepsTheValue(t *testing.T) {
	t.Parallel()
	c := testbed.NewDatabase(t, shop).Proxy(t, "mode: enforce\norder: [billing.invoices]").Connect(t)
	c.Must("BEGIN; SET LOCAL search_path = billing; SET search_path FROM CURRENT; COMMIT")
	c.Expect("SHOW search_path", "billing")
	expectRule(t, c, "row_order", "invoices#6", "invoices#5")
}

// The server says which lock each storage parameter takes, and the proxy must put a timeout on just those that block traffic.
func TestStorageParametersTakeTheServersLock(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	p := db.Proxy(t, "")
	c := p.Connect(t)
	for _, alter := range []string{
		"ALTER TABLE seats SET (fillfactor = 70)",
		"ALTER TABLE seats SET (autovacuum_enabled = false, toast.autovacuum_enabled = false, parallel_workers = 2)",
		"ALTER TABLE seats RESET (fillfactor, toast_tuple_target, log_autovacuum_min_duration, vacuum_index_cleanup)",
		"ALTER TABLE seats SET (vacuum_truncate = false)",
		"ALTER TABLE seats SET (fillfactor = 70, user_catalog_table = false)",
		"ALTER VIEW chairs SET (security_barrier = true)",
	} {
		before := unboundedDDL(p)
		c.Must("BEGIN")
		c.Must(alter)
		blocks := c.Value("SELECT count(*) > 0 FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock'") == "t"
		c.Must("ROLLBACK")
		if noted := unboundedDDL(p) > before; noted != blocks {
			t.Errorf("%s: blocks traffic: %t, but noted as such: %t", alter, blocks, noted)
		}
	}
}

func unboundedDDL(p *testbed.Proxy) (count int64) {
	for _, f := range p.Report().Findings {
		if f.Kind == "ddl_without_timeout" {
			count += f.Count
		}
	}
	return count
}
