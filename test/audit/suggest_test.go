package audit_test

import (
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

func TestSuggestedConfigEnforcesTheCommonOrder(t *testing.T) {
	t.Parallel()
	const odd = `CREATE SCHEMA billing; CREATE TABLE billing.a (LIKE a INCLUDING ALL); INSERT INTO billing.a TABLE a;
		CREATE TABLE "No: #1" ("Row Id" int PRIMARY KEY, n int); INSERT INTO "No: #1" TABLE a;
		CREATE TABLE "null" (LIKE a INCLUDING ALL); INSERT INTO "null" TABLE a;`
	row := func(id string) string { return `UPDATE "No: #1" SET n = 1 WHERE "Row Id" = ` + id }
	db := testbed.NewDatabase(t, shop+odd)
	for _, c := range []struct {
		name, says   string
		common       []string
		rare, unseen string // both are rejected
	}{
		{"ring", "locks c after a", []string{"c1; b1", "b1; a1"}, "a1; c1", "a1; b1"},
		{"falling key", "key: [id desc]", []string{"a2; a1"}, "a1; a2", "a3; a4"},
		{"second column falls", "key: [order_id, sku desc]", []string{item2 + "; " + item1}, item1 + "; " + item2, ""},
		{"guarded rows", "guarded_by: orders", []string{"orders1; " + item1 + "; " + item2, "orders1; " + item2 + "; " + item1}, "", item2 + "; " + item1},
		{"advisory locks", "- pg_advisory", []string{"@1; @2; a1"}, "a1; @1", "@2; @1"},
		{"upgrade", "upgrades a lock in a", []string{"a1; b1"}, "SELECT 1 FROM a WHERE id = 1 FOR SHARE; a1", ""},
		{"foreign key's upgrade", "upgrades a lock in users", []string{"a1; b1"}, newOrder + "; " + lockUser, ""},
		{"one name in two schemas", "- billing.a", []string{"a1; b1; billing.a1"}, "billing.a1; b1", "b1; a1"},
		{"names that YAML would misread", "desc", []string{row("2") + "; " + row("1") + `; "null"1`}, "\"null\"1; " + row("1") + " /* one\nmode: [ */", row("1") + "; " + row("2")},
	} {
		t.Run(c.name, func(t *testing.T) {
			shadow := db.Proxy(t, "")
			client := shadow.Connect(t)
			if client.Must(strings.Repeat(script(c.common...), 10)); c.rare != "" {
				client.Must(script(c.rare))
			}
			suggested := run(t, 0, "suggest", "http://"+shadow.Admin)
			testbed.Contains(t, suggested, c.says)
			if strings.Contains(suggested, "CHANGE") != (c.rare != "") {
				t.Errorf("only the rare transaction has to change:\n%s", suggested)
			}
			enforcing := db.Proxy(t, suggested+"mode: enforce\n")
			client = enforcing.Connect(t)
			client.Must(script(c.common...))
			for _, transaction := range []string{c.rare, c.unseen} {
				if transaction != "" {
					client.Fails("LK001", script(transaction))
					client.Must("ROLLBACK")
				}
			}
			testbed.Lacks(t, enforcing.Log.String(), "does not fit")
		})
	}
	t.Run("no traffic", func(t *testing.T) {
		db.Proxy(t, run(t, 0, "suggest", "http://"+db.Proxy(t, "").Admin)).Connect(t).Must(ring)
	})
}

func TestASuggestionKeepsWhatIsConfigured(t *testing.T) {
	t.Parallel()
	const order = `  - users
  - orders
  - table: items
    guarded_by: orders
  - table: a
    key: none
  - table: b
    key: [id desc]
  - products
`
	db := testbed.NewDatabase(t, shop)
	shadow := db.Proxy(t, "order:\n"+order)
	traffic := script("orders1; "+item1+"; "+item2, "orders1; "+item2+"; "+item1, "a1; a2; b2; b1", "a2; a1")
	shadow.Connect(t).Must(traffic + script("b1; c1"))
	suggested := run(t, 0, "suggest", "http://"+shadow.Admin)
	testbed.Contains(t, suggested, "  - c\n", "Everything seen so far keeps it")
	testbed.Contains(t, strings.Replace(suggested, "  - c\n", "", 1), order)
	db.Proxy(t, suggested+"mode: enforce\n").Connect(t).Must(traffic)
}

func TestASuggestionKeepsQuotesAndTellsSchemasApart(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop+`CREATE SCHEMA s CREATE TABLE a (id int PRIMARY KEY, n int); ALTER TABLE b ADD "Row Id" int`)
	shadow := db.Proxy(t, `order: [a, {table: b, key: ['"Row Id" desc']}]`)
	traffic := script("s.a1; c1; a1; b1")
	shadow.Connect(t).Must(traffic)
	suggested := run(t, 0, "suggest", "http://"+shadow.Admin)
	testbed.Contains(t, suggested, `key: ['"Row Id" desc']`)
	db.Proxy(t, suggested+"mode: enforce\n").Connect(t).Must(traffic)
	run(t, 2, "suggest", "--since=-1h", "http://"+shadow.Admin)
}

func TestWhatEnforceWouldRejectIsForgottenToo(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, "order: [a, b]\nforget_after: 720h")
	p.Connect(t).Must(script("b1; a1"))
	testbed.Contains(t, run(t, 0, "report", "--since=1h", "http://"+p.Admin), "would reject", "by kind")
	testbed.Lacks(t, run(t, 0, "report", "--since=2999-01-01", "http://"+p.Admin), "would reject", "by kind")
	testbed.Contains(t, run(t, 1, "report", "--fail-on=likely", "http://"+p.Admin), "new error")
}

func TestAStepCanBePastedAtTheEndOfABaseline(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, "order: [a, b]")
	source, path := "http://"+p.Admin, filepath.Join(t.TempDir(), "baseline.json")
	run(t, 0, "report", "--baseline", path, "--update-baseline", "--no-fail-on-incomplete", source)
	p.Connect(t).Must(script("b1; a1"))
	run(t, 1, "report", "--baseline", path, source)
	_, line, _ := strings.Cut(run(t, 0, "report", "--finding", p.Report().Findings[0].ID, source), "baseline's steps:")
	pasted := strings.Replace(read(t, path), `"steps": [`, `"steps": [`+line, 1)
	run(t, 0, "report", "--baseline", testbed.WriteFile(t, "pasted.json", pasted), source)
}
