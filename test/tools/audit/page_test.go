//go:build tools

package audit_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"

	"pglockorder/internal/testbed"
)

var screenshots = flag.String("screenshots", "", "a folder to put pictures of the pages in")

type browser struct {
	t   *testing.T
	ctx context.Context

	mu       sync.Mutex
	requests []string
}

func newBrowser(t *testing.T) *browser {
	path, err := exec.LookPath("chromium")
	testbed.Must(t, err)
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(path), chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun, chromedp.WSURLReadTimeout(2 * testbed.Patience),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
	}
	for _, name := range []string{"disable-quic", "disable-background-networking", "disable-component-update", "disable-sync"} {
		options = append(options, chromedp.Flag(name, true))
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*testbed.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	b := &browser{t: t}
	b.ctx, cancel = chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		if sent, ok := event.(*network.EventRequestWillBeSent); ok && !strings.HasPrefix(sent.Request.URL, "data:") {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.requests = append(b.requests, sent.Request.URL)
		}
	}))
	t.Cleanup(cancel)
	return b
}

func evaluate[T any](b *browser, expression string) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](expression))
	testbed.Must(b.t, err)
	return value
}

func (b *browser) text(selector string) string {
	return evaluate[string](b, fmt.Sprintf("[...document.querySelectorAll(%q)].map(e => e.textContent).join('\\n')", selector))
}

func (b *browser) expect(selector string, want int) {
	b.t.Helper()
	if got := evaluate[int](b, fmt.Sprintf("document.querySelectorAll(%q).length", selector)); got != want {
		b.t.Errorf("%d of %s, want %d", got, selector, want)
	}
}

// open loads a page, which must ask for nothing else, hold nothing that runs, and fit the window.
func (b *browser) open(name, url string, width int64) {
	b.t.Helper()
	testbed.Must(b.t, chromedp.Do(b.ctx, chromedp.EmulateViewport(width, 900), chromedp.Navigate(url)))
	b.expect("script, img, iframe", 0)
	if !evaluate[bool](b, "document.title == 'pglockorder' && document.documentElement.scrollWidth <= innerWidth") {
		b.t.Errorf("%s has lost its title, or is wider than the window", name)
	}
	if *screenshots != "" {
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		testbed.Must(b.t, err)
		testbed.Must(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), picture, 0o600))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.Equal(b.requests, []string{url}) {
		b.t.Errorf("%s asked for %q", name, b.requests)
	}
	b.requests = nil
}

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

func TestPage(t *testing.T) {
	b := newBrowser(t)
	t.Run("a shop", func(t *testing.T) {
		b.t = t
		db := testbed.NewDatabase(t, createTables("users", "carts", "orders", "seats", "payments", "invoices", "stock"))
		p := db.Proxy(t, "")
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
		b.open("shop", "http://"+p.Admin+"/", 1400)
		testbed.Contains(t, b.text("#waits .wait"), "(refunds)", "refund.go:33", "(checkout)", "holds orders(id=10)", "checkout.rb:41")
		testbed.Contains(t, b.text("#deadlocks .party"), "victim", "holds payments(id=11)", "refund.go:17", "checkout.rb:58")
		testbed.Contains(t, b.text("#findings .interleaving"), "checkout.rb:41", "refund.go:33")
		testbed.Contains(t, b.text("#order path.offending"), "orders, then payments", "payments, then orders")
		b.expect("#order path.offending", 2)
		b.expect("#deadlocks .ring path", 2)
		b.expect("#deadlocks .timeline", 2)
		b.open("phone", "http://"+p.Admin+"/", 400)
	})
	t.Run("markup in names", func(t *testing.T) {
		b.t = t
		const script, image = "<script>document.title=1</script>", "/* </code><img src=/image> */"
		table := `"` + script + `"`
		db := testbed.NewDatabase(t, createTables(table, "plain"))
		p := db.Proxy(t, "")
		statements := [2]string{update(table, 10, image), update("plain", 10, image)}
		cross(db, p.Connect(t, "application_name=%3Cscript%3Eapp"), p.Connect(t), statements, [2]string{statements[1], statements[0]})
		b.open("markup", "http://"+p.Admin+"/", 1200)
		for _, section := range []string{"#waits", "#findings", "#deadlocks"} {
			testbed.Contains(t, b.text(section), script, image, "<script>app")
		}
		testbed.Contains(t, b.text("#order"), script)

		page, err := exec.Command(testbed.Binary(t), "report", "--format=html", "http://"+p.Admin).Output()
		testbed.Must(t, err)
		b.open("file", "file://"+testbed.WriteFile(t, "report.html", string(page)), 1200)
		testbed.Contains(t, b.text("#findings"), script, image, "<script>app")
	})
	t.Run("200 tables", func(t *testing.T) {
		b.t = t
		var tables []string
		for n := range 200 {
			tables = append(tables, fmt.Sprintf("%s_%d", []string{"orders", "subscription_billing_period_adjustments", "ledger_entries"}[n%3], n))
		}
		db := testbed.NewDatabase(t, createTables(tables...))
		p := db.Proxy(t, "")
		c := p.Connect(t, "application_name=web")
		lock := func(first, then int) { c.Must(update(tables[first], 10, ";") + update(tables[then], 10, "")) }
		for n := range 199 {
			lock(n/2, n+1)
			lock(n/2, n+1)
			lock(n, min(199, n+1+n%7))
		}
		lock(41, 20)
		lock(190, 47)
		c.Must(update(tables[7], 10, ";") + update(tables[7], 11, ""))
		c.Must(update(tables[7], 11, ";") + update(tables[7], 10, ""))
		b.open("large", "http://"+p.Admin+"/", 1200)
		b.expect("#whole .table", 200)
		b.expect("#findings .error", 3)
		testbed.Contains(t, b.text("#offenders .table"), tables[41], tables[190], tables[7])
		const readable = `[...document.querySelectorAll('#whole .table text')].map(e => [e.getBoundingClientRect(), e.previousSibling.getBoundingClientRect()])
			.every(([text, box], i, all) => text.height >= 11 && text.width <= box.width && (i == 0 || box.top >= all[i-1][1].bottom))`
		if !evaluate[bool](b, readable) {
			t.Error("names overlap, overflow their boxes or are too small")
		}
	})
}
