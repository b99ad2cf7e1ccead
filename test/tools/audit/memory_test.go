//go:build tools

package audit_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

func TestPageRemembersIncidentsThroughARestart(t *testing.T) {
	b := newBrowser(t)
	db := testbed.NewDatabase(t, createTables("orders", "payments"))
	config := "state: " + filepath.Join(t.TempDir(), "state")
	p := db.Proxy(t, config)
	// Web and nightly cross more often, but never meet.
	web, nightly := p.Connect(t, "application_name=web"), p.Connect(t, "application_name=nightly")
	for range 8 {
		web.Must(update("orders", 10, "/* web.rb:1 */;") + update("payments", 10, "/* web.rb:2 */"))
		nightly.Must(update("payments", 10, "/* nightly.rb:1 */;") + update("orders", 10, "/* nightly.rb:2 */"))
	}
	backoffice, importer := p.Connect(t, "application_name=backoffice"), p.Connect(t, "application_name=importer")
	here := [2]string{update("orders", 10, "/* office.rb:1 */"), update("payments", 11, "/* office.rb:2 */")}
	there := [2]string{update("payments", 11, "/* import.go:1 */"), update("orders", 10, "/* import.go:2 */")}
	cross(db, backoffice, importer, here, there)
	web.Start(here[0])
	b.open("http://"+p.Admin+"/", 1100)
	b.awaitShown("(backoffice) kept 2 sessions waiting")
	backoffice.Must("ROLLBACK")
	b.awaitShown("No session is keeping")
	links := strings.Fields(evaluate[string](b, `[...document.querySelectorAll('#incidents a, [data-view=deadlocks] li a')].map(a => a.hash).join(' ')`))
	p.Stop()

	home := "http://" + db.Proxy(t, config).Admin + "/"
	b.open(home, 1100)
	testbed.Contains(t, b.shown(), "kept 2 sessions waiting", "1 deadlock", "the grey time is unknown")
	testbed.Lacks(t, b.shown(), "No traffic yet")
	for i, says := range []string{"2 sessions waiting at its peak", "import.go:1"} {
		b.open(home+links[i], 1100)
		b.awaitShown(says)
		testbed.Lacks(t, b.shown(), "id=1")
	}
	b.open(home+"#findings", 1100)
	b.press("#findings a")
	b.awaitShown("Deadlocks so far: 1")
	testbed.Contains(t, b.text("[data-view=finding] .parties"), "office.rb:1", "import.go:2")
	testbed.Lacks(t, b.text("[data-view=finding] .parties"), "nightly")
	testbed.Contains(t, b.shown(), "Its statements ran")
}

func TestPageOfAPileUpWithTwoRoots(t *testing.T) {
	b := newBrowser(t)
	db := testbed.NewDatabase(t, createTables("orders", "payments"))
	p := db.Proxy(t, "")
	first, second := p.Connect(t, "application_name=first"), p.Connect(t, "application_name=second")
	first.Must("BEGIN;" + update("orders", 10, ";") + update("payments", 10, ""))
	first.Start("SELECT pg_sleep(600)")
	second.Must("BEGIN")
	second.Start(update("orders", 10, ""))
	db.AwaitBlocked(second)
	var migration *testbed.Conn
	for i, sql := range []string{update("orders", 10, ""), update("payments", 10, ""), "ALTER TABLE payments ADD x int", "TABLE payments", "TABLE payments"} {
		c := p.Connect(t)
		c.Start(sql)
		db.AwaitBlocked(c)
		if i == 2 {
			migration = c
		}
	}
	b.open("http://"+p.Admin+"/", 1100)
	b.awaitShown("(first) kept 6 sessions waiting")
	testbed.Contains(t, b.shown(), "orders(id=10)", "payments(id=10)", "pg_sleep", "rolls back its work", "Now (6 waiting)",
		"with 2 sessions queued behind it", "pg_cancel_backend("+migration.Process()+")")
	b.await("document.title == 'Now - pglockorder' && document.querySelector('nav [aria-current]').hash == '#now'")

	// Selected text stays, and the rest goes on.
	b.await("getSelection().selectAllChildren(document.querySelector('#roots .step code')), window.chart = document.querySelector('#chart')")
	b.await("document.querySelector('#chart') != chart && getSelection().toString().startsWith('UPDATE')")
	b.await("getSelection().removeAllRanges(), true")

	db.Admin.Must("SELECT pg_terminate_backend($1)", first.Process())
	b.awaitShown("(first), and then Process " + second.Process() + " (second) kept 6 sessions waiting")
	b.expect("#incidents li", 1)
}

func TestPageShowsACycleThatStands(t *testing.T) {
	b := newBrowser(t)
	db := testbed.NewDatabase(t, createTables("orders"))
	p := db.Proxy(t, "")
	var conns []*testbed.Conn
	for n := range 4 {
		conns = append(conns, p.Connect(t))
		conns[n].Must("SET deadlock_timeout = '10min'; BEGIN")
	}
	conns[0].Must(update("orders", 10, ""))
	conns[1].Must(update("orders", 11, ""))
	for n, c := range conns {
		c.Start(update("orders", 11-n%2, ""))
		db.AwaitBlocked(c)
	}
	b.open("http://"+p.Admin+"/", 1100)
	b.awaitShown("4 sessions in or behind a cycle")
	testbed.Lacks(t, b.shown(), "No session is keeping")
	db.Admin.Must("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
}

func TestPageSaysWhatItKnowsOfTraffic(t *testing.T) {
	b := newBrowser(t)
	db := testbed.NewDatabase(t, createTables("orders", "payments")+`CREATE FUNCTION hidden(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'`)
	p := db.Proxy(t, "order: [orders, payments]")
	home := "http://" + p.Admin + "/"
	b.open(home, 1100)
	b.awaitShown("pglockorder suggest http://" + p.Admin)
	p.Connect(t, "application_name=alpha").Must("SELECT hidden($1)", "SELECT 1")
	b.press("nav a[href='#findings']")
	b.awaitShown("some locks were not seen")

	p.Connect(t).Must(update("payments", 10, "/*action='refund'*/;") + update("orders", 10, strings.Repeat(" AND id = id", 100)))
	b.press("nav a[href='#traffic']")
	b.awaitShown("of those: refund")
	b.await("document.querySelector('tr.soft').previousElementSibling.textContent.startsWith('(unnamed)')")
	b.open(home+"#findings?table=gone", 1100)
	b.await("document.querySelector('select[name=table]').selectedOptions[0].text == 'gone (not in this report)'")
	b.open(home+"#findings?application=(unnamed)", 390)
	b.awaitShown("1 of 1 match")

	id := p.Report().Findings[0].ID
	saved, err := exec.Command(testbed.Binary(t), "report", "--format", "html", "--finding", id, home).Output()
	testbed.Must(t, err)
	b.open("file://"+testbed.WriteFile(t, "report.html", string(saved)), 390)
	b.awaitShown("Id " + id)
	b.await("document.querySelector('[data-view=finding] details.sql:not([open])') || document.querySelector('[data-view=finding] .copy code').clientHeight < 200")
}

func TestPageKeepsTheReadersPlace(t *testing.T) {
	b := newBrowser(t)
	var names []string
	for n := range 150 {
		names = append(names, fmt.Sprintf("t%03d", n))
	}
	p := testbed.NewDatabase(t, createTables(names...)).Proxy(t, "")
	c := p.Connect(t)
	for n, name := range names[1:] {
		c.Must(update(names[n], 10, ";") + update(name, 11, ";") + update(name, 10, ""))
	}
	b.open("http://"+p.Admin+"/#findings", 1100)
	b.press("#findings li:nth-child(40) a")
	b.awaitShown("Fix:")
	b.await("history.back(), true")
	b.await("location.hash == '#findings' && scrollY > 1000")
	b.await("location.hash = '#findings?table=t120'")
	b.await("(r => r && r.top > 0 && r.bottom < innerHeight)(document.querySelector('#graph .chosen rect')?.getBoundingClientRect())")
}
