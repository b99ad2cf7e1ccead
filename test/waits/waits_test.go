package waits

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestALongWaitNamesItsRoot(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "")
	holder := p.Connect(t, "application_name=report")
	holder.Must("BEGIN; " + bump("u", 1) + "; /* the culprit */ " + bump("t", 1) + "; SELECT 1")
	waiting(db, p.Connect(t), bump("t", 1))
	waiting(db, db.Connect(t), "ALTER TABLE t ADD w int")
	// This one waits while it is parsed, and has sent no Execute.
	parsing := p.Raw(t)
	parsing.Send(&pgproto3.Parse{Query: "SELECT v FROM t WHERE id = 7"}, &pgproto3.Flush{})

	testbed.Eventually(t, "both waits are logged", func() bool { return len(p.Events("lock wait")) == 2 })
	wants := map[string]string{}
	for _, e := range p.Events("lock wait") {
		wants[e.Wants.Text] = fmt.Sprint(e.Wants.Table, e.Wants.Key, e.Wants.Mode)
		if e.Waited < 1 || e.Root.PID != holder.PID() || e.Root.State != "idle in transaction" || e.Root.SameClient {
			t.Errorf("logged %+v", e)
		}
		testbed.Contains(t, e.Root.Holds.Text, "the culprit")
	}
	if !maps.Equal(wants, map[string]string{"UPDATE t SET v = v + $1 WHERE id = $2": "tmap[id:1] FOR NO KEY UPDATE", "SELECT v FROM t WHERE id = $1": "tmap[] ACCESS SHARE"}) {
		t.Errorf("the waits are for %v", wants)
	}
	found := slices.DeleteFunc(roots(t, p), func(r event.RootBlocker) bool { return r.Database != db.Name })
	if len(found) != 1 || found[0].Application != "report" || found[0].Waiting != 3 || found[0].Holds.Key["id"] != "1" || !found[0].Certain || found[0].TransactionAge < 1 {
		t.Errorf("the roots are %+v", found)
	}
	awaitPolls(t, p)
	if counted := p.Metric("pglockorder_lock_waits_total"); counted != 2 {
		t.Errorf("%v waits were counted", counted)
	}
}

func TestARequestThatWaitsForItself(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, watcher(db))
	p.Connect(t, "application_name=web").Must("BEGIN; /* first connection */ " + bump("t", 1))
	failure := p.Connect(t, "application_name=web", "lock_timeout=2s").Fails("55P03", bump("t", 1))
	testbed.Contains(t, failure.Detail, "idle in transaction", "first connection", "same client host and application")
	waiting(db, p.Connect(t, "application_name=web"), bump("t", 1))
	if root := p.Await("lock wait").Root; !root.SameClient {
		t.Errorf("the root is %+v", root)
	}
}

func TestALockTimeoutNamesTheRootBehindItsBlocker(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "")
	p.Connect(t, "application_name=root").Must("BEGIN; " + bump("t", 1))
	waiting(db, p.Connect(t, "application_name=middle"), "BEGIN; "+bump("u", 1)+"; "+bump("t", 1))
	failure := p.Connect(t).Fails("55P03", "SET lock_timeout = '1s'; "+bump("u", 1))
	testbed.Contains(t, failure.Detail, "(middle), itself waiting", "(root), idle in transaction", "UPDATE t")
}

func TestAWaiterIsNotSaidToHoldItsRow(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "")
	p.Connect(t).Must("BEGIN; " + bump("t", 1))
	waiting(db, p.Connect(t), bump("t", 1))
	detail := p.Connect(t).Fails("55P03", "SET lock_timeout = '1s'; "+bump("t", 1)).Detail
	_, open := p.Get("/api/transactions")
	if strings.Count(detail, "holds") != 1 || strings.Count(detail, "first in the queue") != 1 || strings.Count(open, `"pending":true`) != 1 {
		t.Errorf("%s\n%s", detail, open)
	}
}

func TestHiddenDDLThatQueuesTrafficTimesOut(t *testing.T) {
	t.Parallel()
	const schema = tables + `CREATE TABLE parts (id int REFERENCES t) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parts FOR VALUES IN (1);
		CREATE FUNCTION upkeep(text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE format('ALTER TABLE %I ADD w int', $1); END $$`
	for sql, hint := range map[string]string{"SELECT upkeep('t')": "Try again", "ALTER TABLE parts DETACH PARTITION part CONCURRENTLY": "FINALIZE"} {
		db := testbed.NewDatabase(t, schema)
		p := db.Proxy(t, "ddl: {lock_timeout: 50ms}")
		p.Connect(t, "application_name=writer").Must("BEGIN; " + bump("t", 1))
		migration := waiting(db, p.Connect(t), sql)
		for range 3 {
			awaitPolls(t, p)
		}
		if migration.Done() {
			t.Fatalf("%s ended though nobody was behind it: %v", sql, migration.Wait())
		}
		db.Connect(t).Must(bump("t", 2))
		failure := migration.Fails("55P03")
		testbed.Contains(t, failure.Detail+failure.Hint, "(writer)", hint)
		testbed.Contains(t, p.Await("ddl lock timeout").Statement, sql[:13])
	}
}

func TestAPreparedTransactionIsNamed(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "ddl: {lock_timeout: 500ms}")
	db.Admin.Must("BEGIN; " + bump("t", 1) + "; PREPARE TRANSACTION '" + db.Name + "'")
	defer db.Admin.Must("ROLLBACK PREPARED '" + db.Name + "'")
	for _, sql := range []string{"ALTER TABLE t ADD w int", "DO $$ BEGIN SET lock_timeout = 0; ALTER TABLE t ADD w int; END $$"} {
		testbed.Contains(t, p.Connect(t).Fails("55P03", sql).Detail, "Prepared transaction '"+db.Name+"'")
	}
	waiting(db, p.Connect(t), bump("t", 1))
	if !slices.ContainsFunc(roots(t, p), func(r event.RootBlocker) bool { return r.GID == db.Name && r.Waiting == 1 }) {
		t.Errorf("the roots are %+v", roots(t, p))
	}
}

func TestTransactionTimeoutOutlivesRetries(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	if db.Version() < 17 {
		t.Skip("this server has no transaction_timeout")
	}
	p := db.Proxy(t, "ddl: {lock_timeout: 50ms, retry_for: 1m}")
	holder := db.Connect(t)
	for _, args := range [][]string{nil, {}} {
		holder.Must("BEGIN; TABLE t")
		c := p.Raw(t, "transaction_timeout=2s")
		c.Send(&pgproto3.Query{String: "BEGIN"})
		c.Until("ReadyForQuery")
		if args == nil {
			c.Send(&pgproto3.Query{String: "TRUNCATE t"})
		} else {
			c.Send(&pgproto3.Parse{Query: "TRUNCATE t"}, &pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Sync{})
		}
		c.Until("Notice")
		holder.Must("COMMIT")
		testbed.Contains(t, strings.Join(c.Until(""), "\n"), "Error 25P04")
	}
}

func TestALiteralInTheOtherDialectStaysHidden(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "values: none")
	direct := db.Connect(t, "standard_conforming_strings=off", "escape_string_warning=off", patient)
	x := crossing{bump("t", 1), bump("t", 2), `UPDATE t SET v = length('it\'s secret') WHERE id = 2`, bump("t", 1)}
	_, failure := x.play(db, direct, p.Connect(t, "deadlock_timeout=300"))
	p.Await("deadlock")
	_, page := p.Get("/")
	testbed.Contains(t, p.Log.String(), "length(")
	testbed.Lacks(t, failure.Detail+p.Log.String()+page, "secret")
}

func TestReplayIsNamedAsTheRootOnAStandby(t *testing.T) {
	t.Parallel()
	primary := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{}), tables)
	unprivileged := watcher(primary)
	standby := primary.Standby(t)
	primary.Connect(t).Must("BEGIN; LOCK t")
	primary.Admin.Must("CHECKPOINT") // it flushes the record of the lock
	testbed.Eventually(t, "replay holds the lock", func() bool {
		return standby.Admin.Value("SELECT count(*) FROM pg_locks WHERE mode = 'AccessExclusiveLock'") == "1"
	})
	waiting(standby, standby.Connect(t), "TABLE t")
	for _, config := range []string{"", strings.Replace(unprivileged, primary.Addr, standby.Addr, 1)} {
		p := standby.Proxy(t, config)
		if found := roots(t, p); len(found) != 1 || !found[0].Replay {
			t.Errorf("the roots are %+v", found)
		}
		_, page := p.Get("/live")
		testbed.Contains(t, page, "replay of the primary", "find it there")
		testbed.Lacks(t, page, "pg_terminate_backend")
	}
}

func TestAResetFreesTheLocksOfAClientWithAFullPipeline(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	db.Connect(t).Must("BEGIN; " + bump("t", 1))
	for _, driver := range []config.DriverName{config.Auto, config.Epoll, config.Portable} {
		c := db.Proxy(t, "", func(cfg *config.Config) { cfg.Driver = driver }).Raw(t, "client_connection_check_interval=20")
		c.Send(&pgproto3.Query{String: "BEGIN; " + bump("u", 1)})
		c.Until("ReadyForQuery")
		c.Send(&pgproto3.Query{String: bump("t", 1)})
		more := testbed.Encode(t, &pgproto3.Query{String: "SELECT 1 -- " + strings.Repeat("x", 60_000)})
		for err := error(nil); err == nil; _, err = c.Write(more) {
			testbed.Must(t, c.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
		}
		testbed.Must(t, errors.Join(c.Conn.(*net.TCPConn).SetLinger(0), c.Close()))
		db.Admin.Must(bump("u", 1))
	}
}

func TestTheWaitForTheCatalogAllowsForTheRoundTrip(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Away(t, 100*time.Millisecond).Proxy(t, "", func(cfg *config.Config) { cfg.Checking = false })
	c := p.Connect(t)
	c.Must("BEGIN; " + bump("t", 1))
	db.Admin.Must("CREATE TABLE fresh (id int PRIMARY KEY REFERENCES u, v int)")
	c.Must(bump("fresh", 1))
	if n := p.Metric(`pglockorder_statements_total{analysis="none"`); n != 0 {
		t.Errorf("%v statements were not analysed", n)
	}
}
