package audit_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
	"pglockorder/internal/ui/report"
)

const (
	lockUser   = "SELECT 1 FROM users WHERE id = 1 FOR UPDATE"
	lockOrder  = "SELECT 1 FROM orders WHERE id = 1 FOR UPDATE"
	newOrder   = "INSERT INTO orders (user_id) VALUES (1)"
	newNote    = "INSERT INTO notes (user_id) VALUES (1)"
	item1      = "UPDATE items SET n = 1 WHERE order_id = 1 AND sku = 1"
	item2      = "UPDATE items SET n = 1 WHERE order_id = 1 AND sku = 2"
	upsertItem = "INSERT INTO items VALUES (1, 7) ON CONFLICT (order_id, sku) DO UPDATE SET n = 1"
	claimJob   = "SELECT id FROM e ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED"
	dropOrder  = "orders1; DELETE FROM items WHERE order_id = 1 AND sku = 1; DELETE FROM orders WHERE id = 1"
	alter      = "ALTER TABLE %s ADD COLUMN extra int"
)

func lockRow(table string, id int) string {
	return fmt.Sprintf("SELECT 1 FROM %s WHERE id = %d FOR UPDATE", table, id)
}

func byEmail(id int) string {
	return fmt.Sprintf("SELECT * FROM users WHERE email = 'u%d' FOR UPDATE", id)
}

// learn runs transactions one at a time, each statement marked with its place, and returns the report.
func learn(t *testing.T, db *testbed.Database, transactions []string) predict.Report {
	p := db.Proxy(t, "")
	c := p.Connect(t)
	for i, transaction := range transactions {
		c.Must("BEGIN")
		for j, sql := range expand(transaction) {
			c.Must(fmt.Sprintf("/* %d %d */ %s", i, j, sql))
		}
		c.Must("ROLLBACK")
	}
	r := p.Report()
	// A busy machine can leave this client idle between two statements.
	r.Findings = slices.DeleteFunc(r.Findings, func(f predict.Finding) bool { return f.Kind == store.IdleHoldingLocks })
	return r
}

// expectAllSeen keeps a test that wants no finding from passing because the audit had nothing to judge.
func expectAllSeen(t *testing.T, r predict.Report, transactions []string) {
	t.Helper()
	if r.Coverage.None > 0 || len(r.Applications) != 1 || r.Applications[0].Transactions != int64(len(transactions)) {
		t.Errorf("not all of it was seen: %+v", r)
	}
}

// replay plays an interleaving directly on the server, where it must deadlock.
func replay(t *testing.T, db *testbed.Database, transactions []string, columns []store.Participant) {
	type party struct {
		*testbed.Conn
		rest string
	}
	var parties []party
	for _, column := range columns {
		var which, takes, waits int
		_, err := fmt.Sscanf(column.Takes.Statement, "/* %d %d", &which, &takes)
		testbed.Must(t, err)
		_, err = fmt.Sscanf(column.WaitsFor.Statement, "/* %d %d", &which, &waits)
		testbed.Must(t, err)
		statements, at := expand(transactions[which]), len(parties)
		if takes == waits {
			at = 0 // it takes its lock only once it is started
		} else if takes > waits {
			waits = takes + 1 // a deferred check
		}
		c := db.Connect(t)
		c.Must("SET lock_timeout = '20s'; BEGIN; " + strings.Join(statements[:waits], "; "))
		parties = slices.Insert(parties, at, party{c, strings.Join(statements[waits:], "; ") + "; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK"})
	}
	var pending []*testbed.Pending
	for i, p := range parties {
		if pending = append(pending, p.Start(p.rest)); i < len(parties)-1 {
			db.AwaitBlocked(p.Conn)
		}
	}
	var codes string
	for _, p := range pending {
		codes += testbed.Code(p.Wait())
	}
	if codes != "40P01" {
		t.Errorf("the server answered %q, want one deadlock", codes)
	}
}

func TestPredictedCyclesDeadlockOnTheServer(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	for _, c := range []struct {
		name, tables, fix string
		transactions      []string
	}{
		{"two tables", "a b", "Lock a before b", []string{"a1; b1", "a1; b1", "b1; a1"}},
		{"three tables", "a b c", "Lock b before a", []string{"a1; b1", "b1; c1", "b1; c1", "c1; a1", "c1; a1"}},
		{"five tables", "a b c d e", "before", []string{"a1; b1", "b1; c1", "c1; d1", "d1; e1", "e1; a1"}},
		{"one cause, not every ring through it", "a c", "Lock a before c", []string{"a1; b1", "b1; c1", "a1; c1", "a1; c1", "c1; a1"}},
		{"one cause, not every way round", "a b d", "Lock a before d", []string{"a1; b1", "a1; b1", "b1; d1", "b1; d1", "a1; c1", "c1; e1", "e1; d1", "d1; a1"}},
		{"one table", "a", "ORDER BY id", []string{"a1; a2", "a2; a1"}},
		{"second key column", "items", "ORDER BY order_id, sku", []string{item1 + "; " + item2, item2 + "; " + item1}},
		{"ordered statement against falling rows", "a", "ORDER BY id", []string{"SELECT 1 FROM a WHERE id IN (1, 2) ORDER BY id FOR UPDATE", "a2; a1"}},
		{"second key, with the first in the result", "users", "ORDER BY email", []string{byEmail(1) + "; " + byEmail(2), byEmail(2) + "; " + byEmail(1)}},
		{"deferred check on another's row", "users", "FOR NO KEY UPDATE", []string{lockRow("users", 2) + "; " + newNote, lockUser + "; INSERT INTO notes (user_id) VALUES (2)"}},
		{"counter cache against a delete", "orders", "strongest lock first", []string{"orders3; DELETE FROM orders WHERE id = 3", "INSERT INTO items VALUES (3, 1); orders3"}},
		{"upgrade", "a", "strongest lock first", []string{"SELECT 1 FROM a WHERE id = 1 FOR SHARE; a1"}},
		{"foreign key", "a users", "FOR NO KEY UPDATE", []string{"a1; " + newOrder, lockUser + "; a1"}},
		{"foreign key, then FOR UPDATE", "users", "FOR NO KEY UPDATE", []string{newOrder + "; " + lockUser}},
		{"foreign key of INSERT SELECT", "a users", "FOR NO KEY UPDATE", []string{"a1; INSERT INTO orders (user_id) SELECT id FROM b WHERE id = 1", lockUser + "; a1"}},
		{"deferred foreign key", "a users", "FOR NO KEY UPDATE", []string{newNote + "; a1", lockUser + "; a1"}},
		{"cascade", "items orders", "before", []string{item1 + "; orders1", "DELETE FROM orders WHERE id = 1"}},
		{"upserts of one new child", "items orders", "FOR NO KEY UPDATE", []string{upsertItem, lockOrder + "; " + upsertItem}},
		{"advisory keys", "pg_advisory", "rising key order", []string{"@1; @2", "@2; @1"}},
		{"advisory keys among others", "pg_advisory", "rising key order", []string{"@3; @4", "@1; @2", "@2; @1"}},
		{"computed advisory keys", "pg_advisory", "sort the keys", []string{"@hashtext('x'); @hashtext('y')", "@hashtext('y'); @hashtext('x')"}},
		{"advisory lock and row", "a pg_advisory", "advisory lock before", []string{"@1; a1", "@1; a1", "a1; @1"}},
		{"LOCK TABLE", "a b", "before", []string{"LOCK a IN SHARE MODE; b1", "b1; a1"}},
		{"migration and reader", "a b", "a transaction of its own", []string{fmt.Sprintf(alter+"; "+alter, "a", "b"), "TABLE b; TABLE a"}},
		{"TRUNCATE after a write", "a b", "a transaction of its own", []string{"a1; TRUNCATE b", "TABLE b; a1"}},
		{"lock got without waiting", "a b", "before", []string{"SELECT 1 FROM a WHERE id = 1 FOR UPDATE NOWAIT; b1", "b1; a1"}},
		{"gate on one side only", "a b", "the lock that the other path takes", []string{"@1; a1; b1", "b1; a1"}},
		{"different gates", "a b", "before", []string{"@1; a1; b1", "@2; b1; a1"}},
		{"a queue's claim is no gate", "a b", "before", []string{claimJob + "; a1; b1", claimJob + "; b1; a1"}},
		{"a cart is no gate to products", "products", "ORDER BY id", []string{
			lockRow("carts", 1) + "; products1; products2", lockRow("carts", 2) + "; products2; products1", lockRow("carts", 3) + "; products1; products2",
		}},
		{"stronger lock against a foreign key's", "items orders", "before", []string{dropOrder, "INSERT INTO items VALUES (1, 8); " + item1}},
		{"shared gate", "a b", "before", []string{"SELECT pg_advisory_xact_lock_shared(1); a1; b1", "SELECT pg_advisory_xact_lock_shared(1); b1; a1"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := only(t, learn(t, db, c.transactions), store.PotentialDeadlock)
			if tables := strings.Join(f.Tables, " "); tables != c.tables || f.Severity != store.Error || !strings.Contains(f.Fix, c.fix) {
				t.Errorf("want tables %q and a fix with %q, got %q in\n%s", c.tables, c.fix, tables, report.Finding(f))
			}
			replay(t, db, c.transactions, f.Interleaving)
		})
	}
}

func TestCyclesThatCannotHappenAreDropped(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	share := func(table string) string { return "SELECT 1 FROM " + table + " WHERE id = 1 FOR SHARE" }
	for name, transactions := range map[string][]string{
		"shared locks":                {share("a") + "; " + share("b"), share("b") + "; " + share("a")},
		"ring with a shared link":     {share("a") + "; b1", "b1; c1", "c1; " + share("a")},
		"NOWAIT":                      {"a1; b1", "b1; SELECT 1 FROM a WHERE id = 1 FOR UPDATE NOWAIT"},
		"SKIP LOCKED":                 {"a1; a2", "a2; SELECT 1 FROM a WHERE id = 1 FOR UPDATE SKIP LOCKED"},
		"try lock":                    {"@1; a1", "a1; SELECT pg_try_advisory_xact_lock(1)"},
		"advisory gate":               {"@1; a1; b1", "@1; b1; a1"},
		"gate on a ring":              {"@1; a1; b1", "@1; b1; c1", "c1; a1"},
		"readers' and writers gate":   {"SELECT pg_advisory_xact_lock_shared(1); a1; b1", "@1; b1; a1"},
		"row gate":                    {lockUser + "; a1; b1", lockUser + "; b1; a1"},
		"stronger lock on a held row": {dropOrder, "orders1; " + item1},
		"parent gate":                 {"orders1; " + item1 + "; " + item2, "orders1; " + item2 + "; " + item1},
		"table gate":                  {"LOCK e IN EXCLUSIVE MODE; a1; a2", "e1; a2; a1"},
		"always falling":              {"a3; a2; a1", "a9; a4"},
		"unrelated advisory keys":     {"@1; a1", "@3; a1", "a1; @2", "@5; @6", "@8; @7", "@3; @4"},
		"released advisory lock":      {"SELECT pg_advisory_lock(1); SELECT pg_advisory_unlock(1); a1", "a1; @1"},
		"rolled back to savepoint":    {"SAVEPOINT s; b1; ROLLBACK TO s; a1", "a1; b1"},
		"a suite's clean-up":          {"TRUNCATE a, b", "DROP TABLE a, b", "b1; a1"},
	} {
		t.Run(name, func(t *testing.T) {
			r := learn(t, db, transactions)
			expectAllSeen(t, r, transactions)
			for _, f := range ofKind(r, store.PotentialDeadlock) {
				t.Error(report.Finding(f))
			}
		})
	}
}

func TestOrdinaryCodeHasNoFinding(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	const order = "INSERT INTO orders (id, user_id) VALUES (50, 1)"
	for name, transactions := range map[string][]string{
		"one order":              {"a1; b1; c1", "a2; c1", "b1; b2; c3"},
		"reads in any order":     {"TABLE b; a1; TABLE c; b1", "TABLE c; TABLE b; TABLE a"},
		"inserts in any order":   {"INSERT INTO a VALUES (30); INSERT INTO b VALUES (30); INSERT INTO a VALUES (20)", "INSERT INTO b VALUES (31); a1; b1"},
		"row touched again":      {"a1; b1; a1", "SELECT 1 FROM a WHERE id = 1 FOR UPDATE; b1; DELETE FROM a WHERE id = 1"},
		"sorted, then any order": {"SELECT 1 FROM a WHERE id IN (2, 1) ORDER BY id FOR UPDATE; a2; b1; a1", "a1; a2; b1"},
		"searched, then by key":  {"SELECT id FROM orders WHERE user_id = 1 ORDER BY id FOR UPDATE; orders2; a1; orders1", "orders1; orders2; a1"},
		"by email, then by id":   {"SELECT n FROM users WHERE email = 'u1' FOR UPDATE; a1; users1", "users1; a1"},
		"deferred, both held":    {lockUser + "; " + lockRow("users", 2) + "; INSERT INTO notes (user_id) VALUES (2), (1)"},
		"child, then the total":  {newOrder + "; users1", "users1; " + newOrder, "a1; " + newOrder, "users1; a1"},
		"own row":                {order + "; users1; UPDATE orders SET n = 1 WHERE id = 50; a1", "users1; a1; orders1"},
		"own row of unseen key":  {newOrder + "; UPDATE orders SET n = 1 WHERE id = lastval(); users1", "users1; orders1"},
		"children of a new row":  {"a1; " + newOrder + "; INSERT INTO items VALUES (lastval(), 1)", lockOrder + "; a1"},
		"update under a new row": {"a1; " + order + "; INSERT INTO items VALUES (50, 1), (50, 2); UPDATE items SET n = 1 WHERE order_id = 50", item1 + "; a1"},
		"children of a held row": {lockOrder + "; a1; INSERT INTO items SELECT id, 9 FROM orders WHERE n IS NULL AND id < 2"},
		"ORM writes all columns": {"UPDATE orders SET user_id = 1, n = 2 WHERE id = 1", lockUser + "; orders1"},
		"deferred, parent held":  {newNote + "; users1; a1", lockUser + "; a1"},
		"upsert and cascade":     {upsertItem, "DELETE FROM orders WHERE id = 1"},
		"parents before cascade": {"orders1; " + item1, "DELETE FROM orders WHERE id = 1", lockOrder + "; DELETE FROM items WHERE order_id = 1 AND sku = 1; DELETE FROM orders WHERE id = 1"},
		"job queue":              {"SELECT id FROM b ORDER BY n LIMIT 1 FOR UPDATE SKIP LOCKED; a1; b1", "a1; INSERT INTO b VALUES (40)"},
		"pg_dump":                {"LOCK b IN ACCESS SHARE MODE; LOCK a IN ACCESS SHARE MODE", "a1; b1"},
	} {
		t.Run(name, func(t *testing.T) {
			r := learn(t, db, transactions)
			for _, f := range r.Findings {
				t.Error(report.Finding(f))
			}
			expectAllSeen(t, r, transactions)
		})
	}
}

func TestManyAdvisoryKeysCountAsAnyKey(t *testing.T) {
	t.Parallel()
	var transactions []string
	for key := range 30 {
		transactions = append(transactions, fmt.Sprintf("@%d; a1", key))
	}
	only(t, learn(t, testbed.NewDatabase(t, shop), append(transactions, "a1; @29")), store.PotentialDeadlock)
}

func TestDatabasesAreKeptApart(t *testing.T) {
	t.Parallel()
	one, other := testbed.NewDatabase(t, shop), testbed.NewDatabase(t, shop)
	p := one.Proxy(t, "")
	first, second := p.Connect(t), testbed.Endpoint{Server: p.Server, Addr: p.Addr, Name: other.Name}.Connect(t)
	first.Must(script("a1; b1"))
	second.Must(script("b1; a1"))
	if r := p.Report(); len(r.Findings) > 0 {
		t.Fatalf("tables of two databases cannot cross: %+v", r.Findings)
	}
	first.Must(script("b1; a1"))
	second.Must(script("a1; b1"))
	if f := only(t, p.Report(), store.PotentialDeadlock); f.Count != 2 {
		t.Errorf("one cause in two databases is seen %d times", f.Count)
	}
}
