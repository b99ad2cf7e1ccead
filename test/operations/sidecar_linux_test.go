package operations

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"pglockorder/internal/testbed"
)

func TestListeningOnAUnixSocket(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "CREATE TABLE seats (id int PRIMARY KEY, n int); INSERT INTO seats VALUES (1), (2)")
	folder, err := os.MkdirTemp("", "socket") // a socket's path has to be short
	testbed.Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	abandoned, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(folder, fmt.Sprint(".s.PGSQL.", db.Server.Port))})
	testbed.Must(t, err)
	abandoned.SetUnlinkOnClose(false)
	testbed.Must(t, abandoned.Close())

	p := db.Serve(t, "mode: enforce\norder: [seats]", "--listen", folder)
	c := dial(t, db.DSN()+"&host="+folder)
	c.Fails("LK001", "UPDATE seats SET n = 1 WHERE id = 2; UPDATE seats SET n = 1 WHERE id = 1")
	cancelsItself(t, db.Admin, c)
	testbed.Contains(t, db.Run(t, "psql", "-XAt", "-h", folder, "-c", "SELECT 6 * 7"), "42")
	_, page := p.Get("/")
	testbed.Lacks(t, page, "@:")

	out, _ := exec.Command(testbed.Binary(t), "serve", "--upstream", db.DSN(), "--listen", folder, "--admin", "off").CombinedOutput()
	testbed.Contains(t, string(out), "address already in use")
}

func TestEachDatabaseHasItsOwnOrder(t *testing.T) {
	t.Parallel()
	const schema = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)"
	shop, billing := testbed.NewDatabase(t, schema), testbed.NewDatabase(t, schema)
	p := shop.Proxy(t, "mode: enforce\norder: [a, b]\noverrides: [{match: {database: "+billing.Name+"}, order: [b, a]}]")
	for database, rejected := range map[string]string{shop.Name: "LOCK b; LOCK a", billing.Name: "LOCK a; LOCK b"} {
		p.Connect(t, "dbname="+database).Fails("LK001", rejected)
	}
	p.Connect(t, "dbname="+billing.Name).Must("LOCK b; LOCK a")
}

func TestADeadlockWithoutDetailIsCounted(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, "").Proxy(t, "")
	p.Connect(t).Fails("40P01", "DO $$ BEGIN RAISE deadlock_detected USING MESSAGE = 'canceling the transaction since it was involved in a distributed deadlock'; END $$")
	if counted := p.Metric(`pglockorder_deadlocks_total{source="postgres"`); counted != 1 {
		t.Errorf("%v were counted", counted)
	}
}
