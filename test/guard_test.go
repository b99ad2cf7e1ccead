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
