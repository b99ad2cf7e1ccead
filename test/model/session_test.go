package model

import (
	"net/url"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

// attempt runs statements in a transaction that it rolls back, and returns the rule that rejected one, or "".
func attempt(t *testing.T, c *testbed.Conn, statements ...string) string {
	t.Helper()
	c.Must("BEGIN")
	defer c.Must("ROLLBACK")
	for _, sql := range statements {
		if failure := c.Start(inlined(sql)).Wait(); testbed.Code(failure) == "LK001" {
			return failure.ConstraintName
		} else if failure != nil {
			t.Fatalf("%s: %v", sql, failure)
		}
	}
	return ""
}

func expectRule(t *testing.T, c *testbed.Conn, want string, statements ...string) {
	t.Helper()
	if got := attempt(t, c, statements...); got != want {
		t.Errorf("%q: rejected by %q, want %q", statements, got, want)
	}
}

// newRole makes a superuser whose name is not used by other tests' databases.
func newRole(db *testbed.Database, name string) (role string, login []string) {
	role = name + "_" + db.Name
	db.Admin.Must("CREATE ROLE " + role + " SUPERUSER LOGIN PASSWORD 'secret'")
	return role, []string{"user=" + role, "password=secret"}
}

func TestSearchPathAtStartUp(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	clerk, asClerk := newRole(db, "clerk")
	db.Admin.Must("ALTER ROLE " + clerk + " SET search_path = public; ALTER ROLE " + clerk + " IN DATABASE " + db.Name + " SET search_path = billing")
	tenant, asTenant := newRole(db, "tenant")
	db.Admin.Must("CREATE SCHEMA " + tenant + " CREATE TABLE seats (id int PRIMARY KEY, n int)")
	proxy := db.Proxy(t, "mode: enforce\norder: [billing.invoices, public.seats]")
	options := func(text string) string { return "options=" + strings.ReplaceAll(url.QueryEscape(text), "+", "%20") }
	for want, logins := range map[string][][]string{
		"row_order": {{"search_path=billing"}, {options(`-c search_path=none,\ billing`)}, {options("--search-path=billing")}, asClerk},
		"":          {nil, append(asClerk, "search_path=public")},
	} {
		for _, login := range logins {
			c := proxy.Connect(t, login...)
			expectRule(t, c, want, "invoices#6", "billing.invoices#5")
			c.Must("SET search_path = pg_catalog; RESET search_path")
			expectRule(t, c, want, "invoices#6", "billing.invoices#5")
		}
	}
	expectRule(t, proxy.Connect(t, asTenant...), "", "public.seats#6", "seats#5")
	c := proxy.Connect(t)
	expectRule(t, c, "", "SET ROLE "+tenant, "public.seats#6", "seats#5")
	expectRule(t, c, "row_order", "SET ROLE "+tenant, "SET SESSION AUTHORIZATION DEFAULT", "public.seats#6", "seats#5")
}

func TestTextInOtherEncodingsIsNeverGuessed(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop+"INSERT INTO k_text VALUES ('ÿ'), ('€'), ('表');")
	proxy := db.Proxy(t, "mode: enforce\n"+shopOrder)
	// In WIN1252 the euro sign comes before ÿ, and on the server after it.
	expectRule(t, proxy.Connect(t, "client_encoding=WIN1252"), "", "k_text#'\xff'", "k_text#'\x80'")
	// The second byte of this character is a backslash.
	expectRule(t, proxy.Connect(t, "client_encoding=SJIS", "standard_conforming_strings=off"), "",
		"seats#6", "SELECT '\x95\\', '; UPDATE seats SET n = 1 WHERE id = 5; --'")
}

func TestWarnAndIgnore(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "mode: enforce\nrules: {row_order: warn, table_order: off}\n"+shopOrder)
	c := proxy.Connect(t)
	expectRule(t, c, "", "seats#6", "seats#5", "users#1")
	if notices := c.Notices(); len(notices) != 1 || notices[0].Severity != "WARNING" || notices[0].ConstraintName != "row_order" {
		t.Fatalf("got the notices %+v, want one warning of row_order", notices)
	}
	logged := proxy.Await("lock order violation")
	if logged.Action != "warn" || logged.Requested.Key["id"] != "5" || logged.Held.Key["id"] != "6" {
		t.Errorf("logged %+v", logged)
	}
	proxy.Reload("mode: enforce\nignore: ['" + logged.Requested.Fingerprint.String() + "']\n" + shopOrder)
	expectRule(t, c, "", "seats#6", "/* anywhere */ update SEATS set n=2 where id=5")
	expectRule(t, c, "row_order", "seats#6", "DELETE FROM seats WHERE id = 5")
}

func TestUnorderedBulkSetToReject(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	c := db.Proxy(t, "mode: enforce\nrules: {unordered_bulk: reject}\n"+shopOrder).Connect(t)
	for want, transactions := range map[string][]string{
		"unordered_bulk": {
			"UPDATE seats SET n = 1 WHERE owner = 1",
			"DELETE FROM seats WHERE id IN (1, 2)",
			"SELECT 1 FROM seats WHERE hall = 1 ORDER BY id LIMIT 5 FOR UPDATE ; DELETE FROM seats WHERE hall = 1",
			"UPDATE cart_items SET n = 1 WHERE cart_id = 1",
		},
		"": {
			"UPDATE seats SET n = 1 WHERE id = 1 + 1",
			"UPDATE seats SET n = 1 WHERE code = upper('c1')",
			"UPDATE k_float SET n = 1 WHERE id = 1",
			"UPDATE seats SET n = 1 WHERE id = (SELECT max(id) FROM seats)",
			"UPDATE users u SET n = 1 FROM orders o WHERE o.id = 1 AND u.id = o.user_id",
			"DELETE FROM seats WHERE id IN (SELECT id FROM seats WHERE hall = 1 LIMIT 1)",
			"DELETE FROM seats WHERE ctid = '(0,1)'",
			"SELECT 1 FROM seats WHERE hall = 1 FETCH FIRST ROW ONLY FOR UPDATE",
			"DECLARE c CURSOR FOR TABLE seats FOR UPDATE ; FETCH c ; DELETE FROM seats WHERE CURRENT OF c",
			"SELECT 1 FROM seats WHERE hall = 1 ORDER BY id FOR UPDATE ; DELETE FROM seats WHERE hall = 1",
			"UPDATE unlisted SET n = 1",
		},
	} {
		for _, transaction := range transactions {
			expectRule(t, c, want, strings.Split(transaction, " ; ")...)
		}
	}
}

func TestCatalogChangesWhileRunning(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "mode: enforce\norder: [seats, late, later]")
	c := proxy.Connect(t)
	const table = " (id int PRIMARY KEY, n int); INSERT INTO "

	c.Must("CREATE TABLE late" + table + "late VALUES (1, 2), (2, 1)")
	expectRule(t, c, "row_order", "late#2", "late#1")
	db.Admin.Must("CREATE TABLE later" + table + "later VALUES (1), (2)")
	testbed.Eventually(t, "a table made behind the proxy's back is known", func() bool { return attempt(t, c, "later#2", "later#1") == "row_order" })

	c.Must("ALTER TABLE late DROP CONSTRAINT late_pkey, ADD PRIMARY KEY (n)")
	expectRule(t, c, "", "UPDATE late SET id = 2 WHERE id = 2", "UPDATE late SET id = 1 WHERE id = 1")
	expectRule(t, c, "row_order", "DELETE FROM late WHERE n = 2", "DELETE FROM late WHERE n = 1")

	// A transaction's locks outlast the catalog that they were read with.
	other := proxy.Connect(t)
	other.Must("BEGIN; " + inlined("seats#6"))
	c.Must("ALTER TABLE later RENAME TO renamed")
	expectRule(t, c, "", "renamed#1", "seats#1")
	testbed.Contains(t, other.Fails("LK001", inlined("seats#5")).Detail, "seats(id=6)")
	other.Must("ROLLBACK")

	// A migration may give a name another meaning before the proxy can see that.
	expectRule(t, c, "", "ALTER TABLE seats RENAME TO old_seats", "CREATE TABLE seats (LIKE old_seats INCLUDING ALL)",
		"INSERT INTO seats TABLE old_seats", "seats#6", "seats#5")
}

func TestDatabaseCreatedAfterStartUp(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	late := db.Endpoint
	late.Name += "_late"
	proxy := db.Proxy(t, "mode: enforce\norder: [seats]\nupstream: "+late.DSN())
	proxy.Await("cannot read the catalog")
	db.Admin.Must("CREATE DATABASE " + late.Name)
	late.Connect(t).Must(shop)
	late.Addr = proxy.Addr
	expectRule(t, late.Connect(t), "row_order", "seats#6", "seats#5")
}

func TestSessionAdvisoryLockGuards(t *testing.T) {
	t.Parallel()
	c := testbed.NewDatabase(t, shop).Proxy(t, "mode: enforce\norder: [{table: seats, guarded_by: pg_advisory}]").Connect(t)
	falling := inlined("seats#2") + "; " + inlined("seats#1")
	c.Must("SELECT pg_advisory_lock(7)")
	c.Must(falling)
	c.Must("SELECT pg_advisory_unlock(7)")
	c.Fails("LK001", falling)
}

func TestBulkHintCountsEarlierRows(t *testing.T) {
	t.Parallel()
	c := testbed.NewDatabase(t, shop).Proxy(t, "mode: enforce\norder: [seats]\nrules: {unordered_bulk: reject}").Connect(t)
	const bulk, earlier = "UPDATE seats SET n = 1 WHERE hall = 1", "before UPDATE seats SET n = $1 WHERE id = $2"
	testbed.Lacks(t, c.Fails("LK001", bulk).Hint, earlier)
	testbed.Contains(t, c.Fails("LK001", inlined("seats#12")+"; "+bulk).Hint, earlier)
}

func TestUpgradeAfterAnUpdateIsRejectedOnlyIfItsForeignKeyIsNew(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, "mode: enforce\norder: [orders, users]")
	const lockParent = "; SELECT FROM users WHERE id = 1 FOR UPDATE"
	p.Connect(t).Must("UPDATE orders SET user_id = 1, n = 2 WHERE id = 1" + lockParent)
	if logged := p.Await("lock order violation"); logged.Rule != "lock_upgrade" {
		t.Errorf("logged %+v", logged)
	}
	p.Connect(t).Fails("LK001", "UPDATE orders SET user_id = 1 WHERE id = 2 AND user_id = 2"+lockParent)
}
