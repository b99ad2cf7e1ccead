package waits

import (
	"cmp"
	"io"
	"net"
	"os/exec"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
	"pglockorder/wire"
)

// A crossing has a take its first lock, b its own, and then each ask for the other's.
type crossing struct{ a1, b1, a2, b2 string }

const functions = `CREATE FUNCTION touch(int) RETURNS void LANGUAGE sql AS 'UPDATE u SET v = 1 WHERE id = $1';
	CREATE TABLE child (parent int REFERENCES t DEFERRABLE INITIALLY DEFERRED);`

var crossings = map[string]crossing{
	"rows":          {bump("t", 1), bump("t", 2), bump("t", 2), bump("t", 1)},
	"unique values": {"INSERT INTO t VALUES (11)", "INSERT INTO t VALUES (12)", "INSERT INTO t VALUES (12)", "INSERT INTO t VALUES (11)"},
	"bulk":          {bump("t", 1), bump("u", 5), "UPDATE u SET v = 1", "DELETE FROM t WHERE v >= 0"},
	"tables":        {"LOCK t", "LOCK u", "TABLE u", "TABLE t"},
	"advisory":      {"SELECT pg_advisory_xact_lock(hashtext('a'))", bump("t", 1), bump("t", 1), "SELECT pg_advisory_xact_lock(hashtext('a'))"},
	"functions":     {"SELECT touch(1)", "SELECT touch(2)", "SELECT touch(2)", "SELECT touch(1)"},
	"at COMMIT":     {"SELECT FROM t WHERE id = 1 FOR UPDATE", "INSERT INTO child VALUES (1); " + bump("u", 1), bump("u", 1), "COMMIT"},
}

// play returns the outcomes of a's and b's second statements.
func (x crossing) play(db *testbed.Database, a, b *testbed.Conn) (ofA, ofB *pgconn.PgError) {
	a.Must("BEGIN; " + x.a1)
	b.Must("BEGIN; " + x.b1)
	first := waiting(db, a, x.a2)
	ofB = b.Start(x.b2).Wait()
	ofA = first.Wait()
	a.Must("ROLLBACK")
	b.Must("ROLLBACK")
	return ofA, ofB
}

func TestGuardEndsEveryKindOfCycle(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables+functions)
	one, other, unprivileged := db.Proxy(t, "mode: guard"), db.Proxy(t, "mode: guard"), db.Proxy(t, watcher(db)+"mode: guard")
	for setup, ends := range map[string][2]testbed.Endpoint{
		"one replica":     {one.Endpoint, one.Endpoint},
		"two replicas":    {one.Endpoint, other.Endpoint},
		"closed directly": {one.Endpoint, db.Endpoint},
		"cancel requests": {unprivileged.Endpoint, unprivileged.Endpoint},
	} {
		for name, x := range crossings {
			t.Run(setup+"/"+name, func(t *testing.T) {
				ofA, ofB := x.play(db, ends[0].Connect(t, patient), ends[1].Connect(t, patient))
				failure := cmp.Or(ofA, ofB)
				if (ofA == nil) == (ofB == nil) || failure.Code != "40P01" || failure.Routine != "pglockorder" || failure.Message != "deadlock detected" {
					t.Fatalf("got %v and %v", ofA, ofB)
				}
				testbed.Contains(t, failure.Detail, "Lock cycle, reconstructed by pglockorder")
			})
		}
	}
}

func TestGuardSparesARowThatWasNotThere(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "mode: guard")
	a, b := p.Connect(t, patient), p.Connect(t, patient)
	db.Admin.Must("SELECT pg_advisory_lock(1)")
	a.Must("BEGIN; " + bump("t", 1))
	paused := waiting(db, a, "DELETE FROM t WHERE id = 20; SELECT pg_advisory_xact_lock(1)")
	b.Must("INSERT INTO t VALUES (20)")
	b.Must("BEGIN; " + bump("t", 20))
	behind := waiting(db, b, bump("t", 1))
	awaitPolls(t, p)
	db.Admin.Must("SELECT pg_advisory_unlock(1)")
	paused.Must()
	a.Must("COMMIT")
	behind.Must()
}

func TestABodyWithAHandlerIsNoVictim(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables+`CREATE FUNCTION careful(int) RETURNS void LANGUAGE plpgsql AS
		'BEGIN UPDATE t SET v = 1 WHERE id = $1; EXCEPTION WHEN deadlock_detected THEN NULL; END'`)
	p := db.Proxy(t, "mode: guard")
	x := crossing{bump("t", 1), bump("t", 2), "SELECT careful(2)", bump("t", 1)}
	if ofA, ofB := x.play(db, p.Connect(t, patient), p.Connect(t, patient)); victimOf(ofA, ofB) != "b" {
		t.Errorf("got %v and %v", ofA, ofB)
	}
	// With no victim left, the server's own error reaches a handler. The other party gets its lock when that transaction ends.
	a, b := p.Connect(t, patient), p.Connect(t, "deadlock_timeout=300")
	a.Must("BEGIN; " + bump("t", 1))
	b.Must("BEGIN; " + bump("t", 2))
	first := waiting(db, a, "SELECT careful(2)")
	b.Must("SELECT careful(1); COMMIT")
	first.Must()
}

func TestAHandlerOfOtherErrorsSparesNobody(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "mode: guard")
	x := crossing{bump("t", 1), bump("t", 2), "DO 'BEGIN " + bump("t", 2) + "; EXCEPTION WHEN unique_violation THEN NULL; END'", bump("t", 1)}
	if ofA, ofB := x.play(db, p.Connect(t, patient), p.Connect(t, patient)); victimOf(ofA, ofB) != "a" {
		t.Errorf("got %v and %v", ofA, ofB)
	}
}

func TestAHandlerWithoutATimeoutLeavesGuardAVictim(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "mode: guard")
	x := crossing{bump("t", 1), bump("t", 2), "DO 'BEGIN " + bump("t", 2) + "; EXCEPTION WHEN lock_not_available THEN NULL; END'", bump("t", 1)}
	if ofA, ofB := x.play(db, p.Connect(t, patient), p.Connect(t, patient)); victimOf(ofA, ofB) != "b" {
		t.Errorf("got %v and %v", ofA, ofB)
	}
}

func TestABlockWithOnlyTemporaryDDLHasNoTimeout(t *testing.T) {
	t.Parallel()
	c := testbed.NewDatabase(t, tables+"CREATE TABLE seen (timeout text)").Proxy(t, "mode: enforce").Connect(t)
	const note = "INSERT INTO seen VALUES (current_setting('lock_timeout'));"
	c.Must("DO $$BEGIN CREATE TEMP TABLE own (i int); CREATE INDEX ON own (i); " + note + " END$$")
	c.Must("DO $$BEGIN CREATE INDEX ON u (v); " + note + " END$$")
	if got := c.Value("SELECT string_agg(timeout, ' ') FROM seen"); got != "0 2s" {
		t.Errorf("the timeouts were %s", got)
	}
}

func TestAPartyWithAShortTimeoutFailsNoOther(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"deadlock_timeout = 1h"}}), tables+`
		CREATE FUNCTION insist() RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' AS 'BEGIN LOOP BEGIN
			UPDATE t SET v = 1 WHERE id = 1; UPDATE t SET v = 1 WHERE id = 2; RETURN;
		EXCEPTION WHEN lock_not_available THEN NULL; END; END LOOP; END'`)
	p := db.Proxy(t, "mode: guard")
	a, b := p.Connect(t), p.Connect(t)
	x := crossing{bump("t", 1), "SET LOCAL lock_timeout = '30min'; " + bump("t", 2), bump("t", 2), bump("t", 1)}
	if ofA, ofB := x.play(db, a, b); victimOf(ofA, ofB) != "b" {
		t.Errorf("got %v and %v", ofA, ofB)
	}
	// A function that tries again ends its own cycle, and then nobody fails.
	b.Must("BEGIN; " + bump("t", 2))
	retrying := waiting(db, a, "SELECT insist()")
	b.Must(bump("t", 1) + "; COMMIT")
	retrying.Must()
}

func TestAMigrationYieldsToTheApplication(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"deadlock_timeout = 1h"}})
	for config, code := range map[string]string{"ddl: {lock_timeout: 30m}": "55P03", "ddl: {lock_timeout: 2h}": "40P01"} {
		db := testbed.NewDatabaseOn(t, server, tables)
		p := db.Proxy(t, "mode: guard\n"+config)
		x := crossing{"ALTER TABLE t ADD w int", bump("u", 1), "ALTER TABLE u ADD w int", bump("t", 1)}
		ofMigration, ofApplication := x.play(db, p.Connect(t), p.Connect(t, "application_name=shop"))
		if testbed.Code(ofMigration) != code || ofApplication != nil {
			t.Fatalf("%s: got %v and %v", config, ofMigration, ofApplication)
		}
		testbed.Contains(t, ofMigration.Detail, "(shop)", "UPDATE u")
	}
}

func TestWithoutTheMonitorCyclesAreTheServers(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables+"REVOKE SELECT ON pg_locks FROM public;")
	upstream := watcher(db)
	p := db.Proxy(t, upstream+"mode: guard")
	_, failure := crossings["rows"].play(db, p.Connect(t, patient), p.Connect(t))
	if testbed.Code(failure) != "40P01" || failure.Routine != "DeadLockReport" || p.Metric("pglockorder_monitor_up") != 0 {
		t.Errorf("got %v", failure)
	}
	output, _ := exec.Command(testbed.Binary(t), "doctor", "--config", p.ConfigFile).CombinedOutput()
	testbed.Contains(t, string(output), "FAIL  monitor: the lock monitor cannot run")
	db.Admin.Must("GRANT SELECT ON pg_locks TO public")
	p.Await("watching locks again")
}

// madeUpPIDs relays to a server, and changes the process id of each login.
func madeUpPIDs(t *testing.T, server string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	relay := func(client net.Conn) {
		defer client.Close()
		backend, err := net.Dial("tcp", server)
		if err != nil {
			return
		}
		go func() {
			_, _ = io.Copy(backend, client)
			_ = backend.Close()
		}()
		for {
			message, err := wire.ReadMessage(backend, 1<<20)
			if err != nil {
				return
			}
			if message[0] == wire.BackendKeyData {
				message[wire.HeaderSize] ^= 0x40
			}
			_, _ = client.Write(message)
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String()
}

func TestMadeUpProcessIDs(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	p := db.Proxy(t, "mode: guard\nupstream: "+db.Server.DSN(madeUpPIDs(t, db.Addr), db.Name))
	a, b := p.Connect(t, patient), p.Connect(t, "application_name=b")
	a.Must("BEGIN; " + bump("t", 1))
	b.Must("BEGIN; " + bump("t", 2))
	pid := a.Value("SELECT pg_backend_pid()")
	a.Start(bump("t", 2))
	testbed.Eventually(t, "a waits", func() bool { return db.Admin.Value("SELECT pg_blocking_pids($1)", pid) != "{}" })
	b.Fails("40P01", bump("t", 1))
	if victim := p.Await("deadlock").Cycle[0]; victim.Application != "b" || victim.Wants.Subject() == "an unseen lock" {
		t.Errorf("the victim is logged as %+v", victim)
	}
	output, _ := exec.Command(testbed.Binary(t), "doctor", "--config", p.ConfigFile).CombinedOutput()
	testbed.Contains(t, string(output), "makes up process ids", "guard leaves every cycle")
}
