package operations

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"pglockorder/internal/testbed"
)

func TestHangupChangesOpenConnections(t *testing.T) {
	p := testbed.NewDatabase(t, seats).Serve(t, "mode: enforce\norder: [seats]")
	c, midway := p.Connect(t), p.Connect(t)
	c.Fails("LK001", backwards)
	midway.Must("BEGIN; UPDATE seats SET holder = 'b' WHERE id = 9")

	p.Reload("mode: shadow\norder: [seats]")
	c.Must(backwards)
	midway.Must("UPDATE seats SET holder = 'b' WHERE id = 8; COMMIT")

	p.Reload("mode: enforce\norder: [{table: seats, key: id desc}]")
	c.Must(backwards)
	c.Fails("LK001", "UPDATE seats SET holder = 'a' WHERE id = 1; UPDATE seats SET holder = 'a' WHERE id = 2")

	p.Reload("mode: enforce\norder: [seats]")
	p.Reload("order: [seats]\nmode: shadwo")
	testbed.Contains(t, p.Await("reload failed, keeping the old config").Error, p.ConfigFile+":2", "shadow, guard, enforce")
	c.Fails("LK001", backwards)
	if n := p.Metric("pglockorder_config_reload_failures_total"); n != 1 {
		t.Errorf("%v failures were counted", n)
	}
}

func TestHangupRenewsTheCertificate(t *testing.T) {
	old, renewed := testbed.NewIdentity(t, "old"), testbed.NewIdentity(t, "renewed")
	p := testbed.NewDatabase(t, seats).Serve(t, old.Config(true))
	c := dial(t, as("postgres", p.Addr, old.Trusted()))

	// Halfway through a renewal, the key does not fit the certificate.
	testbed.Must(t, os.WriteFile(old.KeyFile, renewed.Key, 0o600))
	p.Reload(old.Config(true))
	testbed.Contains(t, p.Await("reload failed, keeping the old config").Error, "matching pair")
	dial(t, as("postgres", p.Addr, old.Trusted()))

	testbed.Must(t, os.WriteFile(old.CertFile, renewed.Cert, 0o600))
	p.Reload(old.Config(true))
	dial(t, as("postgres", p.Addr, renewed.Trusted()))
	c.Expect("SELECT 1", "1")
}

// ended waits for the FATAL error with which a shutdown closes an idle connection.
func ended(t *testing.T, c *testbed.Conn) {
	t.Helper()
	testbed.Contains(t, fmt.Sprint(c.WaitForNotification(t.Context())), "57P01", "pglockorder is shutting down")
}

func exitsCleanly(t *testing.T, p *testbed.Proxy) {
	t.Helper()
	testbed.Must(t, p.Process.Wait())
}

func TestTerminateClosesEachConnectionAsItBecomesIdle(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	state := filepath.Join(t.TempDir(), "audit.json")
	p := db.Serve(t, "limits: {shutdown_timeout: 5m, login_timeout: 5m}", "--state", state)
	mute := socket(t, p.Addr)
	idle, open, running := p.Connect(t), p.Connect(t), p.Connect(t)
	open.Must("BEGIN; UPDATE seats SET holder = 'open' WHERE id IN (1, 2)")
	waiting := running.Start("UPDATE seats SET holder = 'running' WHERE id = 1")
	db.AwaitBlocked(running)

	testbed.Must(t, p.Process.Process.Signal(syscall.SIGTERM))
	ended(t, idle)
	lastWords(t, mute)
	ready, _ := p.Get("/readyz")
	alive, _ := p.Get("/healthz")
	if ready != http.StatusServiceUnavailable || alive != http.StatusOK {
		t.Errorf("/readyz is %d and /healthz %d", ready, alive)
	}
	if conn, err := net.Dial("tcp", p.Addr); err == nil {
		conn.Close()
		t.Error("it still accepts connections")
	}
	open.Must("COMMIT")
	waiting.Must()
	ended(t, open)
	ended(t, running)
	exitsCleanly(t, p)
	db.Admin.Expect("SELECT holder FROM seats WHERE id <= 2 ORDER BY id", "running,open")
	testbed.Contains(t, p.Run(t, testbed.Binary(t), "report", state), "several rows of seats")
}

func TestLateLoginIsToldToTryElsewhere(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	// On a busy machine the packet may miss the second that a shutdown waits for it.
	testbed.Eventually(t, "a late login is answered 57P03", func() bool {
		p := db.Serve(t, "")
		defer p.Stop()
		late, idle := socket(t, p.Addr), p.Connect(t)
		testbed.Must(t, p.Process.Process.Signal(syscall.SIGTERM))
		ended(t, idle)
		send(t, late, startup("postgres"))
		return strings.Contains(lastWords(t, late), "57P03")
	})
}

func TestTerminateEndsByTheDeadline(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p := db.Serve(t, "limits: {shutdown_timeout: 200ms}")
	p.Connect(t).Must("BEGIN; UPDATE seats SET holder = 'never'")
	testbed.Must(t, p.Process.Process.Signal(syscall.SIGTERM))
	p.Await("dropping connections that did not become idle")
	exitsCleanly(t, p)
	db.Admin.Expect("SELECT count(holder) FROM (SELECT * FROM seats FOR UPDATE) s", "0")
}

func TestEndingUnderLoadLosesNoAcknowledgedCommit(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		db := testbed.NewDatabase(t, "CREATE TABLE entries (id int, half int, PRIMARY KEY (id, half))")
		p := db.Serve(t, "mode: enforce\norder: [entries]")
		var next atomic.Int32
		var clients sync.WaitGroup
		acknowledged := make([][]string, 8)
		for i := range acknowledged {
			c := p.Connect(t)
			clients.Go(func() {
				for {
					id := fmt.Sprint(next.Add(1))
					for _, sql := range []string{"BEGIN", "INSERT INTO entries VALUES (" + id + ", 1)", "INSERT INTO entries VALUES (" + id + ", 2)", "COMMIT"} {
						if _, err := c.Send(sql); err != nil {
							if signal == syscall.SIGTERM && sql != "BEGIN" {
								t.Errorf("SIGTERM broke a transaction at %s: %v", sql, err)
							}
							return
						}
					}
					acknowledged[i] = append(acknowledged[i], id)
				}
			})
		}
		testbed.Eventually(t, "the load is under way", func() bool { return next.Load() > 500 })
		testbed.Must(t, p.Process.Process.Signal(signal))
		clients.Wait()
		for _, ids := range acknowledged {
			db.Admin.Expect("SELECT count(*) FROM entries WHERE id = ANY ('{"+strings.Join(ids, ",")+"}')", fmt.Sprint(2*len(ids)))
		}
		db.Admin.Expect("SELECT id FROM entries GROUP BY id HAVING count(*) <> 2", "")
	}
}
