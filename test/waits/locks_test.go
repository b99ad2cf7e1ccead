package waits

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/pool"
	"pglockorder/internal/testbed"
	"pglockorder/internal/waits/monitor"
)

// poll reads pg_locks as a role with no privilege.
func poll(t *testing.T, db *testbed.Database) func() *monitor.Poll {
	dsn, err := pgconn.ParseConfig(strings.TrimSpace(strings.TrimPrefix(watcher(db), "upstream:")))
	testbed.Must(t, err)
	conn, err := pool.Connect(t.Context(), dsn, "")
	testbed.Must(t, err)
	t.Cleanup(conn.Close)
	return func() (l *monitor.Poll) {
		testbed.Eventually(t, "every wait has its start", func() bool {
			l, err = monitor.Read(t.Context(), conn)
			testbed.Must(t, err)
			return !slices.ContainsFunc(slices.Collect(maps.Values(l.Waits)), func(w *monitor.Wait) bool { return w.Start == 0 })
		})
		return l
	}
}

func cyclesOf(l *monitor.Poll, c *testbed.Conn) (cycles []monitor.Cycle) {
	return slices.DeleteFunc(slices.Collect(l.Cycles(func(*monitor.Wait) bool { return false })), func(cycle monitor.Cycle) bool {
		return !slices.Contains(cycle, l.Waits[c.PID()])
	})
}

func TestEdgesAgreeWithBlockingPIDs(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	read := poll(t, db)
	reader, migration, late := db.Connect(t), db.Connect(t), db.Connect(t)
	reader.Must("BEGIN; TABLE t") // by the fast path, until the migration comes
	waiting(db, migration, "ALTER TABLE t ADD w int")
	waiting(db, late, "TABLE t")
	l := read()
	for c, hard := range map[*testbed.Conn]int{migration: 1, late: 0} {
		w := l.Waits[c.PID()]
		db.Admin.Expect("SELECT pg_blocking_pids("+c.Process()+")", fmt.Sprintf("{%d}", w.Blockers()[0].PID))
		db.Admin.Expect("SELECT 't'::regclass::oid", fmt.Sprint(w.Table))
		if len(w.Holders) != hard || len(w.Blockers()) != 1 {
			t.Errorf("the wait is read as %+v", w)
		}
	}
	isBehindMigration := func(q monitor.QueuedQuery) bool {
		return q.PID == late.PID() && slices.Equal(q.Queue, []uint32{migration.PID()})
	}
	if !slices.ContainsFunc(l.QueuedTraffic(), isBehindMigration) {
		t.Error("the read is not seen to queue")
	}
}

func TestACycleThroughAQueueIsNone(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	read := poll(t, db)
	a, b, migration := db.Connect(t, patient), db.Connect(t, patient), db.Connect(t, patient)
	a.Must("BEGIN; TABLE t")
	b.Must("BEGIN; " + bump("u", 1))
	waiting(db, migration, "ALTER TABLE t ADD w int")
	waiting(db, b, "TABLE t")
	waiting(db, a, bump("u", 1))
	if cycles := cyclesOf(read(), a); len(cycles) > 0 {
		t.Errorf("found %v", cycles)
	}
}

func TestWhoeverHoldsOnlyATupleLockIsNoVictim(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, tables)
	read := poll(t, db)
	a, b, bystander := db.Connect(t, patient), db.Connect(t, patient), db.Connect(t, patient)
	a.Must("BEGIN; " + bump("t", 1))
	b.Must("BEGIN; " + bump("u", 1))
	waiting(db, a, bump("u", 1))
	waiting(db, bystander, bump("t", 1))
	waiting(db, b, bump("t", 1))
	l := read()
	cycles := cyclesOf(l, a)
	if len(cycles) != 1 || len(cycles[0]) != 3 || !slices.Equal(cycles[0].Victims(time.Hour), []*monitor.Wait{l.Waits[a.PID()], l.Waits[b.PID()]}) {
		t.Fatalf("found %v", cycles)
	}
	// The Detail of a wait for a row names only a transaction, but the waiter's tuple lock shows the table.
	db.Admin.Expect("SELECT 'u'::regclass::oid", fmt.Sprint(l.Waits[a.PID()].Table))
}
