package test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"pgregory.net/rapid"

	"pglockorder/internal/testbed"
)

func TestGuardHasOneVictimWhenAllCloseAtOnce(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, "mode: guard")
	const rounds = 40
	for size := 2; size <= 4; size++ {
		ring := make([]*testbed.Conn, size)
		for i := range ring {
			ring[i] = p.Connect(t, "deadlock_timeout=1h")
		}
		for range rounds {
			for i, c := range ring {
				c.Must("BEGIN; " + book(i+1))
			}
			closing := make([]*testbed.Pending, size)
			for i, c := range ring {
				closing[i] = c.Start(book((i+1)%size + 1))
			}
			victims := 0
			testbed.Eventually(t, "every party has its answer", func() bool {
				for i, pending := range closing {
					if pending == nil || !pending.Done() {
						continue
					}
					if failure := pending.Wait(); failure != nil && failure.Code == "40P01" && failure.Routine == "pglockorder" && ring[i].TxStatus() == 'E' {
						victims++
					} else if failure != nil {
						t.Fatal(failure)
					}
					ring[i].Must("ROLLBACK")
					closing[i] = nil
				}
				return !slices.ContainsFunc(closing, func(p *testbed.Pending) bool { return p != nil })
			})
			if victims != 1 {
				t.Fatalf("a ring of %d had %d victims", size, victims)
			}
		}
	}
	if counted := p.Metric(`pglockorder_deadlocks_total{source="proxy"}`); counted != 3*rounds {
		t.Errorf("%v deadlocks were counted", counted)
	}
}

// With no deadlock_timeout to fall back on, a cycle that guard misses while a lock changes hands would hang this test.
func TestGuardMissesNoCycleUnderContention(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "CREATE TABLE seats (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO seats SELECT generate_series(1, 4)")
	p := db.Proxy(t, "mode: guard")
	const clients, commits = 6, 150
	t.Run("clients", func(t *testing.T) {
		done := make(chan error, clients)
		for client := range clients {
			c := p.Connect(t, "deadlock_timeout=1h")
			go func() { done <- commitPairs(c, client, commits) }()
		}
		for range clients {
			testbed.Must(t, <-done)
		}
	})
	db.Admin.Expect("SELECT sum(n) FROM seats", fmt.Sprint(2*clients*commits))
	if p.Metric(`pglockorder_deadlocks_total{source="proxy"}`) == 0 {
		t.Error("nothing crossed")
	}
}

func commitPairs(c *testbed.Conn, seed, commits int) error {
	pairs := rapid.Permutation([]string{"1", "2", "3", "4"})
	for n := 0; n < commits; {
		pair := pairs.Example(seed*commits + n)
		_, err := c.Send("BEGIN")
		for _, id := range pair[:2] {
			if err == nil {
				_, err = c.Send("UPDATE seats SET n = n + 1 WHERE id = $1", id)
			}
		}
		if failure, is := err.(*pgconn.PgError); err == nil { //nolint:errorlint // Send does not wrap it
			n++
		} else if !is || failure.Code != "40P01" {
			return err
		}
		if _, err := c.Send("COMMIT"); err != nil {
			return err
		}
	}
	return nil
}

// In each case b waits for a, and a then asks for what only looks like a lock of b's.
func TestGuardLeavesLookalikesAlone(t *testing.T) {
	t.Parallel()
	const (
		family = `CREATE TABLE parents (id int PRIMARY KEY, place int UNIQUE); INSERT INTO parents VALUES (1, 1);
			CREATE TABLE children (id int PRIMARY KEY, parent int REFERENCES parents DEFERRABLE, n int CONSTRAINT once UNIQUE DEFERRABLE);
			CREATE TABLE dropped (parent int REFERENCES parents);
			CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
			CREATE TRIGGER drops BEFORE INSERT ON dropped FOR EACH ROW EXECUTE FUNCTION nothing()`
		tenantLock = "SELECT pg_advisory_xact_lock(hashtext(current_setting('application_name')))"
		newChild   = "INSERT INTO children VALUES (1, 1)"
		lockParent = "SELECT FROM parents WHERE id = 1 FOR UPDATE"
		lockChild  = "SELECT FROM children WHERE id = 5 FOR UPDATE"
	)
	db := testbed.NewDatabase(t, seats+family)
	p := db.Proxy(t, "mode: guard")
	cases := map[string]struct{ b, a, code string }{
		"a real cycle":          {newChild, lockParent, "40P01"},
		"a session's own key":   {tenantLock, tenantLock, ""},
		"a NULL key":            {"SELECT pg_advisory_xact_lock(nullif(1, 1))", "SELECT pg_advisory_xact_lock(nullif(1, 1))", ""},
		"a dropped child":       {"INSERT INTO dropped VALUES (1)", lockParent, ""},
		"a check still put off": {"SET CONSTRAINTS ALL DEFERRED; SET CONSTRAINTS once IMMEDIATE; " + newChild, lockParent, ""},
		"a key moved by 0":      {newChild, "UPDATE parents SET place = place + 0 WHERE id = 1", ""},
	}
	if db.Version() >= 15 {
		cases["a merged row"] = struct{ b, a, code string }{`INSERT INTO parents VALUES (9); MERGE INTO children USING (SELECT) s ON id = 5 AND parent = 9
			WHEN MATCHED THEN UPDATE SET parent = parent WHEN NOT MATCHED THEN INSERT VALUES (5, 9); ` + lockChild, lockChild, ""}
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			a, b := p.Connect(t, "application_name=a"), p.Connect(t, "application_name=b", "deadlock_timeout=1h")
			a.Must("BEGIN; " + book(1))
			b.Must("BEGIN; " + c.b)
			waiting := b.Start(book(1))
			db.AwaitBlocked(b)
			if failure := a.Start(c.a).Wait(); testbed.Code(failure) != c.code {
				t.Errorf("got %v, want %q", failure, c.code)
			}
			a.Must("ROLLBACK")
			waiting.Must()
			b.Must("ROLLBACK")
		})
	}
}

// The ledgers cross, but under REPEATABLE READ a does not see the row that was made after its snapshot, and so does not wait for it.
func TestGuardCancelsNobodyWhenOnlyTheLedgersCross(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	db.Admin.Must("ALTER DATABASE " + db.Name + " SET default_transaction_isolation = 'repeatable read'")
	p := db.Proxy(t, "mode: guard")
	a, b := p.Connect(t), p.Connect(t, "deadlock_timeout=1h")
	a.Must("BEGIN; " + book(1))
	db.Admin.Must("INSERT INTO seats VALUES (99)")
	b.Must("BEGIN; " + book(99))
	waiting := b.Start(book(1))
	db.AwaitBlocked(b)
	a.Must(book(99))
	a.Must("ROLLBACK")
	waiting.Must()
}
