package waits

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// patientServer ends no deadlock by itself within a test's time.
func patientServer(t *testing.T, schema string) *testbed.Database {
	return testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"deadlock_timeout = 10min"}}), schema)
}

// victimOf says who has failed, of a crossing's first waiter a and of b, who closes the cycle.
func victimOf(ofA, ofB *pgconn.PgError) string {
	switch {
	case testbed.Code(ofA) == "40P01" && ofB == nil:
		return "a"
	case testbed.Code(ofB) == "40P01" && ofA == nil:
		return "b"
	}
	return fmt.Sprint(ofA, " and ", ofB)
}

func TestTheVictimIsPostgreSQLs(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	guard := db.Proxy(t, "mode: guard")
	for _, c := range []struct{ a, b, victim string }{
		{"deadlock_timeout=2s", "deadlock_timeout=2s", "a"}, // so a long job, which asks late, survives
		{"deadlock_timeout=1h", "deadlock_timeout=1s", "b"},
		{"deadlock_timeout=1s", "deadlock_timeout=1h", "a"},
	} {
		for name, through := range map[string]testbed.Endpoint{"directly": db.Endpoint, "under guard": guard.Endpoint} {
			if got := victimOf(crossings["rows"].play(db, through.Connect(t, c.a), through.Connect(t, c.b))); got != c.victim {
				t.Errorf("%+v %s: the victim is %s", c, name, got)
			}
		}
	}
	// A waiter looks for a deadlock only once, so one that has done that is passed over.
	for _, through := range []testbed.Endpoint{db.Endpoint, guard.Endpoint} {
		a, b := through.Connect(t), through.Connect(t)
		a.Must("BEGIN; " + bump("t", 1))
		b.Must("BEGIN; " + bump("t", 2))
		first := waiting(db, a, bump("t", 2))
		awaitWaited(db, a, "1s")
		b.Fails("40P01", bump("t", 1))
		first.Must()
		a.Close()
	}
}

func awaitWaited(db *testbed.Database, c *testbed.Conn, length string) {
	db.Admin.Must(fmt.Sprintf("SELECT pg_sleep_until(waitstart + '%s') FROM pg_locks WHERE pid = %d AND NOT granted", length, c.PID()))
}

func TestALongerDeadlockTimeoutProtectsASession(t *testing.T) {
	t.Parallel()
	db := patientServer(t, tables+`CREATE FUNCTION careful() RETURNS void LANGUAGE plpgsql AS
		'BEGIN UPDATE t SET v = 1 WHERE id = 1; EXCEPTION WHEN query_canceled THEN NULL; END'`)
	one, other := db.Proxy(t, "mode: guard"), db.Proxy(t, "mode: guard")
	protected := crossing{"SET LOCAL deadlock_timeout = '1h'; " + bump("t", 1), bump("t", 2), bump("t", 2), bump("t", 1)}
	for name, ofB := range map[string]*testbed.Proxy{"one replica": one, "two replicas": other} {
		if got := victimOf(protected.play(db, one.Connect(t), ofB.Connect(t))); got != "b" {
			t.Errorf("%s: the victim is %s", name, got)
		}
	}
	// Guard cannot cancel b, and does not take a instead.
	protected.b2 = "SELECT careful()"
	if ofA, ofB := protected.play(db, one.Connect(t), one.Connect(t, "deadlock_timeout=1s")); victimOf(ofA, ofB) != "b" || ofB.Routine != "DeadLockReport" {
		t.Errorf("got %v and %v", ofA, ofB)
	}
}

func TestDistantReplicasHaveOneVictim(t *testing.T) {
	t.Parallel()
	id := testbed.NewIdentity(t, "database")
	options := throwaway.Options{Settings: []string{"deadlock_timeout = 10min", "ssl = on"}, Files: id.ServerFiles()}
	db := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, options), tables)
	config := strings.Replace(watcher(db.Away(t, 50*time.Millisecond)), "sslmode=disable", "sslmode=require", 1) + "mode: guard"
	a, b := db.Proxy(t, config).Connect(t), db.Proxy(t, config).Connect(t)
	for range 8 {
		if got := victimOf(crossings["rows"].play(db, a, b)); got != "a" && got != "b" {
			t.Fatalf("got %s", got)
		}
	}
	testbed.Eventually(t, "the claims are released", func() bool { return db.Admin.Value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == "0" })
}

// The closer waits for two holders, and is in a cycle with each. Its own replica may not cancel it, and one of the holders bypasses the proxy.
func TestOverlappingCyclesAreAllBroken(t *testing.T) {
	t.Parallel()
	db := patientServer(t, tables)
	closer, direct := db.Proxy(t, "").Connect(t), db.Connect(t)
	second, third := db.Proxy(t, "mode: guard").Connect(t), db.Proxy(t, "mode: guard").Connect(t)
	closer.Must("BEGIN; " + bump("t", 1) + ";" + bump("t", 2))
	direct.Must("BEGIN; " + bump("t", 3))
	second.Must("BEGIN; SELECT pg_advisory_xact_lock_shared(1)")
	third.Must("BEGIN; SELECT pg_advisory_xact_lock_shared(1)")
	survivor := waiting(db, direct, bump("t", 2))
	inRingOfTwo := waiting(db, second, bump("t", 1))
	inRingOfThree := waiting(db, third, bump("t", 3))
	closer.Must("SELECT pg_advisory_xact_lock(1); COMMIT")
	inRingOfTwo.Fails("40P01")
	inRingOfThree.Fails("40P01")
	survivor.Must()
}

func TestPredicateLocksDoNotBlindGuard(t *testing.T) {
	t.Parallel()
	db := patientServer(t, tables)
	db.Connect(t).Must("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1")
	db.Admin.Must("CREATE TABLE many AS SELECT generate_series(1, 3000) id; ALTER TABLE many ADD PRIMARY KEY (id); SET enable_seqscan = off")
	db.Admin.Must(strings.Repeat("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT FROM many WHERE id IN (1, 2, 300, 301, 600, 601); COMMIT;", 900))
	if db.Admin.Value("SELECT count(*) > 5000 FROM pg_locks WHERE mode = 'SIReadLock' AND locktype = 'tuple'") != "t" {
		t.Fatal("there are too few predicate locks")
	}
	p := db.Proxy(t, "mode: guard")
	if got := victimOf(crossings["rows"].play(db, p.Connect(t), p.Connect(t))); got != "a" {
		t.Errorf("the victim is %s", got)
	}
}
