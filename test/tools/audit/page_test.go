//go:build tools

package audit_test

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func createTables(names ...string) (sql string) {
	for _, name := range names {
		sql += fmt.Sprintf("CREATE TABLE %s (id int PRIMARY KEY, status text); INSERT INTO %[1]s VALUES (10), (11);", name)
	}
	return sql
}

func update(table string, id int, comment string) string {
	return strings.TrimSpace(fmt.Sprintf("UPDATE %s SET status = 'new' WHERE id = %d %s", table, id, comment))
}

// cross makes a deadlock, and then leaves the second client waiting for the first.
func cross(db *testbed.Database, first, second *testbed.Conn, here, there [2]string) {
	first.Must("SET deadlock_timeout = '1min'; BEGIN; " + here[0])
	second.Must("BEGIN; " + there[0])
	waiting := first.Start(here[1])
	db.AwaitBlocked(first)
	second.Fails("40P01", there[1])
	waiting.Must()
	first.Must("COMMIT; BEGIN; " + here[0])
	second.Must("ROLLBACK")
	second.Start(there[1])
	db.AwaitBlocked(second)
}

func TestPageInAnIncident(t *testing.T) {
	b := newBrowser(t)
	db := testbed.NewDatabase(t, createTables("users", "carts", "orders", "seats", "payments", "invoices", "stock"))
	p := db.Proxy(t, "")
	home := "http://" + p.Admin + "/"
	b.open(home, 1100)
	testbed.Contains(t, b.shown(), "No traffic yet", "postgres://USER@"+p.Addr)
	b.inspect("welcome")

	checkout, refunds := p.Connect(t, "application_name=checkout"), p.Connect(t, "application_name=refunds")
	here := [2]string{update("orders", 10, "/* checkout.rb:41 */"), update("payments", 11, "/* checkout.rb:58 */")}
	there := [2]string{update("payments", 11, "/* refund.go:17 */"), update("orders", 10, "/* refund.go:33 */")}
	for range 40 {
		checkout.Must(update("users", 10, ";") + update("carts", 10, ";") + update("stock", 10, ""))
		checkout.Must(update("carts", 10, ";") + update("orders", 10, ";") + update("seats", 10, ""))
		checkout.Must(here[0] + ";" + here[1])
		refunds.Must(update("payments", 10, ";") + update("invoices", 10, ""))
	}
	cross(db, checkout, refunds, here, there)
	for _, sql := range append([]string{"ALTER TABLE orders ADD note text"}, slices.Repeat([]string{"SELECT * FROM orders"}, 28)...) {
		c := p.Connect(t, "application_name=web")
		c.Start(sql)
		db.AwaitBlocked(c)
	}
	waiting := db.Admin.Value("SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE NOT granted AND datname = current_database()")
	b.awaitShown(waiting + " waiting behind it") // without a reload
	b.awaitShown("(checkout) kept " + waiting + " sessions waiting")
	b.expect("#roots .root", 1)
	testbed.Contains(t, b.shown(), "idle in transaction for", "holds orders(id=10)", "checkout.rb:41", "1 deadlock")
	testbed.Lacks(t, b.shown(), "No traffic yet", "ALTER TABLE orders")
	b.inspect("now")

	b.press("#roots summary")
	b.await("(window.first ??= document.querySelector('#roots')) != document.querySelector('#roots')")
	testbed.Contains(t, b.shown(), "has waited", "ALTER TABLE orders", "refund.go:33")
	testbed.Lacks(t, b.text("#roots .waiter"), "holds")
	b.await("document.activeElement.tagName == 'SUMMARY'")

	b.open(home, 390)
	dark := emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: "dark"}}}
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, dark)
	testbed.Must(t, err)
	b.await("getComputedStyle(document.body).backgroundColor == 'rgb(20, 24, 30)'")
	b.inspect("phone")
	b.press("#roots .ending button")
	b.awaitShown("Copied")
	db.Admin.Must(b.text("#roots .ending code"))
	b.awaitShown("No session is keeping another waiting")
	b.press("#incidents a")
	b.awaitShown("waiting at its peak")

	_, err = chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{})
	testbed.Must(t, err)
	b.open(home+"#deadlocks", 1100)
	b.press("[data-view=deadlocks] li a")
	b.awaitShown("found by PostgreSQL")
	testbed.Contains(t, b.shown(), "the victim", "holds payments(id=11)", "refund.go:17", db.Name)
	testbed.Contains(t, b.text("[data-view^='deadlock/'] .change"), "refund.go:33")
	b.inspect("deadlock")
	b.open(home+"#findings", 1100)
	b.awaitShown("match.")
	b.expect("#graph path.offending", 2)
	b.inspect("findings")
	b.press("#findings a")
	b.awaitShown("Change this")
	testbed.Contains(t, b.text("[data-view=finding] .change"), "refund.go:33")
	testbed.Contains(t, b.text("[data-view=finding] .copy"), "SELECT 1 FROM orders WHERE", `{"statement":"update orders`)
	b.inspect("finding")

	p.Stop()
	b.awaitShown("This page is stale")
}

func TestPageWhilePostgresIsDown(t *testing.T) {
	port, err := throwaway.FreePort()
	testbed.Must(t, err)
	p := testbed.NewDatabase(t, "").Proxy(t, fmt.Sprintf("upstream: postgres://nobody@127.0.0.1:%d/none", port))
	_, page := p.Get("/live")
	testbed.Contains(t, page, "Who waits is unknown")
	testbed.Lacks(t, page, "No session is keeping")
}

func TestMarkupStaysText(t *testing.T) {
	b := newBrowser(t)
	const script, image = "<script>document.title=1</script>", "/* </code></template><img><script>alert(1)</script> */"
	table := `"` + script + `"`
	db := testbed.NewDatabase(t, createTables(table, "plain"))
	p := db.Proxy(t, "")
	statements := [2]string{update(table, 10, image), update("plain", 10, image)}
	cross(db, p.Connect(t, "application_name=%3Cscript%3Eapp"), p.Connect(t), statements, [2]string{statements[1], statements[0]})
	b.open("http://"+p.Admin+"/", 390)
	testbed.Contains(t, b.shown(), script, image, "<script>app")
	testbed.Contains(t, b.text(".party"), script, image, "<script>app")
	b.inspect("markup")

	page, err := exec.Command(testbed.Binary(t), "report", "--format=html", "http://user:secret@"+p.Admin).Output()
	testbed.Must(t, err)
	testbed.Lacks(t, string(page), "secret")
	b.open("file://"+testbed.WriteFile(t, "report.html", string(page))+"#findings?evidence=observed", 390)
	testbed.Contains(t, b.shown(), "From http://"+p.Admin, "1 of ")
	b.press("#graph [data-name^='<script'] a")
	b.awaitShown("Locked before: plain")
	b.press("#findings a")
	b.awaitShown("Deadlocks so far: 1")
	testbed.Contains(t, b.shown(), script, image, "<script>app")
	b.inspect("file")
}

func TestPageWithAThousandTablesAndFindings(t *testing.T) {
	b := newBrowser(t)
	db := testbed.NewDatabase(t, "")
	var tables []string
	for n := range 1000 {
		tables = append(tables, fmt.Sprintf("%s_%d", []string{"orders", "subscription_billing_period_adjustments", "ledger_entries"}[n%3], n))
	}
	for some := range slices.Chunk(tables, 100) {
		db.Admin.Must(createTables(some...))
	}
	p := db.Proxy(t, "")
	clients := []*testbed.Conn{p.Connect(t, "application_name=web"), p.Connect(t, "application_name=jobs")}
	for n := 1; n < len(tables); n++ {
		clients[0].Must(update(tables[n/2], 10, ";") + update(tables[n], 10, ""))
		clients[n%2].Must(update(tables[n], 11, ";") + update(tables[n], 10, ""))
	}
	b.open("http://"+p.Admin+"/#findings", 1200)
	b.expect("#graph .table", 1000)
	b.awaitShown("999 of 999 match")
	b.expect("#findings li:not([hidden])", 50)
	b.inspect("large")

	b.open("http://"+p.Admin+"/#findings?application=jobs", 1200)
	b.awaitShown("500 of 999 match")
	b.press("input[name=q]")
	testbed.Must(t, chromedp.Do(b.ctx, chromedp.KeyEvent("ORDERS_999")))
	b.awaitShown("1 of 999 match")
	b.await("location.hash == '#findings?q=ORDERS_999&application=jobs'")
	b.press("#graph [data-name=orders_3] a")
	b.awaitShown("Locked before: ")
	testbed.Contains(t, b.text("#neighbours"), tables[1], tables[6], tables[7])
	b.expect("#findings li:not([hidden])", 1)
}
