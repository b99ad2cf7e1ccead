package harm

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

// owned returns a database that belongs to a role which is no superuser, and a proxy whose own database it is.
func owned(t *testing.T) (p *testbed.Proxy, owner string, maintenance testbed.Endpoint) {
	db := testbed.NewDatabase(t, "")
	owner = db.Name + "_owner"
	db.Admin.Must(fmt.Sprintf("CREATE ROLE %s LOGIN CREATEDB PASSWORD '%[1]s'; ALTER DATABASE %s OWNER TO %[1]s; GRANT ALL ON SCHEMA public TO %[1]s", owner, db.Name))
	db.Admin.Close()
	p = db.Proxy(t, enforce)
	maintenance = p.Endpoint
	maintenance.Name = "postgres"
	return p, owner, maintenance
}

func TestOwnConnectionsMakeWayForDatabaseCommands(t *testing.T) {
	t.Parallel()
	for _, sql := range []string{"DROP DATABASE %s WITH (FORCE)", "ALTER DATABASE %s RENAME TO %[1]s_renamed", "CREATE DATABASE %s_copy TEMPLATE %[1]s"} {
		t.Run(sql, func(t *testing.T) {
			t.Parallel()
			p, owner, maintenance := owned(t)
			c, err := as(t, p.Endpoint, owner)
			testbed.Must(t, err)
			c.Must(seats)
			c.Fails("LK001", crossed)
			p.Metric("pglockorder_upstream_up") // the monitor connects too
			if !strings.Contains(sql, "FORCE") {
				c.Close()
			}
			other, err := as(t, maintenance, owner)
			testbed.Must(t, err)
			other.Must(fmt.Sprintf(sql, p.Name))
		})
	}
}

func TestNoOwnConnectionOutlivesTheLastClient(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	c := db.Proxy(t, enforce).Connect(t)
	c.Must("CREATE TABLE other (id int PRIMARY KEY)")
	c.Must("DELETE FROM other")
	own := func() string {
		return db.Admin.Value("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pglockorder'")
	}
	if own() == "0" {
		t.Error("the catalog was not read")
	}
	c.Close()
	testbed.Eventually(t, "the proxy leaves", func() bool { return own() == "0" })
}

func TestClientsGetAllOfAConnectionLimit(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	role := db.Name + "_app"
	db.Admin.Must(fmt.Sprintf("CREATE ROLE %s LOGIN PASSWORD '%[1]s'; GRANT ALL ON seats TO %[1]s; ALTER DATABASE %s CONNECTION LIMIT 2", role, db.Name))
	db.Admin.Close()
	p := db.Proxy(t, enforce)
	watcher := testbed.Endpoint{Server: db.Server, Addr: db.Addr, Name: "postgres"}.Connect(t)
	for round := range 10 {
		testbed.Eventually(t, "the database is empty", func() bool {
			return watcher.Value("SELECT count(*) FROM pg_stat_activity WHERE datname = $1", db.Name) == "0"
		})
		first, err := as(t, p.Endpoint, role)
		testbed.Must(t, err)
		if round%2 == 0 {
			first.Fails("LK001", crossed)
		}
		second, err := as(t, p.Endpoint, role)
		testbed.Must(t, err)
		second.Fails("LK001", crossed)
		first.Close()
		second.Close()
	}
}

func TestManyDatabasesShareFourConnections(t *testing.T) {
	t.Parallel()
	template := testbed.NewDatabase(t, seats)
	template.Admin.Close()
	maintenance := testbed.Endpoint{Server: template.Server, Addr: template.Addr, Name: "postgres"}.Connect(t)
	const databases = 12
	for i := range databases {
		maintenance.Must(fmt.Sprintf("CREATE DATABASE %s_%d TEMPLATE %[1]s", template.Name, i))
	}
	var gate testbed.Gate
	p := template.Proxy(t, "order: [seats]", gate.Hook)
	var pending []*testbed.Pending
	for i := range databases {
		e := p.Endpoint
		e.Name = fmt.Sprint(template.Name, "_", i)
		pending = append(pending, e.Connect(t).Start(crossed))
	}
	for _, statement := range pending {
		statement.Must()
	}
	const monitor = 1
	if most := gate.Most(); most > 4+monitor {
		t.Errorf("the proxy had %d connections of its own", most)
	}
	if found := p.Metric("pglockorder_violations_total"); found != databases {
		t.Errorf("%v violations were found", found)
	}
}

func TestARefusedLoginBacksOff(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	role := db.Name + "_watcher"
	db.Admin.Must(fmt.Sprintf("CREATE ROLE %s LOGIN PASSWORD '%[1]s'; REVOKE CONNECT ON DATABASE %s FROM public", role, db.Name))
	var gate testbed.Gate
	p := db.Proxy(t, fmt.Sprintf("upstream: postgres://%s:%[1]s@%s/%s?sslmode=disable", role, db.Addr, db.Name), gate.Hook)
	began := time.Now()
	const failures = 10
	testbed.Eventually(t, "logins have failed", func() bool {
		c := p.Connect(t)
		defer c.Close()
		c.Must(crossed)
		return len(gate.Dials()) >= failures
	})
	// The catalog and the monitor each pause for 0.1, 0.2, 0.4 and 0.8 s, give or take a fifth, however many clients come.
	if took := time.Since(began); took < time.Second {
		t.Errorf("%d logins came within %s", failures, took)
	}
	if logged := len(p.Events("cannot read the catalog")); logged != 1 {
		t.Errorf("the failure was logged %d times", logged)
	}
}
