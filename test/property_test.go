package test

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"pgregory.net/rapid"

	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
	"pglockorder/policy/lock"
)

const (
	worldRows  = 3
	worldOrder = "order: [pg_advisory, a, b]\n"
	world      = `CREATE TABLE a (id int PRIMARY KEY, n int DEFAULT 0); CREATE TABLE b (LIKE a INCLUDING ALL);`
	resetWorld = `DELETE FROM a; DELETE FROM b; INSERT INTO a SELECT generate_series(1, 3); INSERT INTO b TABLE a`
)

// A spelling is a way to lock a row, given the table and the id.
type spelling struct {
	format    string
	exclusive bool
}

// The promise of enforce covers the first spellings. The others may miss their row, create it or remove it.
var (
	promised = []spelling{
		{"UPDATE %s SET n = n + 1 WHERE id = %d", true},
		{"SELECT id FROM %s WHERE id = %d FOR UPDATE", true},
		{"SELECT 1 FROM %s WHERE id IN (%d) FOR NO KEY UPDATE", true},
		{"INSERT INTO %s VALUES (%d) ON CONFLICT (id) DO UPDATE SET n = 1", true},
		{"WITH w AS (UPDATE %s t SET n = 0 WHERE t.id = %d RETURNING n) SELECT * FROM w", true},
		{"SELECT 1 FROM %s WHERE id = %d FOR SHARE", false},
	}
	anySpelling = append(slices.Clone(promised),
		spelling{"UPDATE %s SET n = n + 1 WHERE id = %d AND n = 1", true},
		spelling{"DELETE FROM %s WHERE id = %d", true},
		spelling{"INSERT INTO %s VALUES (%d) ON CONFLICT DO NOTHING", true},
		spelling{"SELECT id FROM %s WHERE id <= %d ORDER BY id FOR UPDATE SKIP LOCKED", true},
		spelling{"SELECT 1 FROM %s WHERE id = %d FOR KEY SHARE", false},
		spelling{"UPDATE %s SET n = 2 WHERE id IN (%d, 9)", true},
	)
)

// A target is a row, or with the table pg_advisory a lock.
type target struct {
	table string
	id    int
}

func (tg target) rank() int {
	return worldRows*slices.Index([]string{lock.AdvisoryName, "a", "b"}, tg.table) + tg.id
}

func (tg target) sql(s spelling) string {
	switch {
	case tg.table != lock.AdvisoryName:
		return fmt.Sprintf(s.format, tg.table, tg.id)
	case s.exclusive:
		return fmt.Sprintf("SELECT pg_advisory_xact_lock(%d)", tg.id)
	}
	return fmt.Sprintf("SELECT pg_advisory_xact_lock_shared(%d)", tg.id)
}

// anyTarget favours one table, so that transactions meet.
var anyTarget = rapid.Custom(func(t *rapid.T) target {
	return target{rapid.SampledFrom([]string{"a", "a", "a", "b", lock.AdvisoryName}).Draw(t, "table"), rapid.IntRange(1, worldRows).Draw(t, "id")}
})

// anyTransaction locks in any order, with savepoints.
func anyTransaction(spellings []spelling) *rapid.Generator[[]string] {
	return rapid.Custom(func(t *rapid.T) []string {
		sqls, saved := []string{"BEGIN"}, false
		for _, tg := range rapid.SliceOfN(anyTarget, 2, 4).Draw(t, "targets") {
			sqls = append(sqls, tg.sql(rapid.SampledFrom(spellings).Draw(t, "spelling")))
			switch choice := rapid.IntRange(0, 9).Draw(t, "control"); {
			case choice == 9 && saved:
				sqls = append(sqls, "ROLLBACK TO s")
			case choice >= 7:
				sqls, saved = append(sqls, "SAVEPOINT s"), true
			}
		}
		return append(sqls, "COMMIT")
	})
}

// orderedTransaction keeps the order, and then returns to rows that it holds strongly enough.
var orderedTransaction = rapid.Custom(func(t *rapid.T) []string {
	targets := rapid.SliceOfNDistinct(anyTarget, 1, 5, target.rank).Draw(t, "targets")
	slices.SortFunc(targets, func(a, b target) int { return cmp.Compare(a.rank(), b.rank()) })
	sqls := []string{"BEGIN"}
	var again []string
	for _, tg := range targets {
		s := rapid.SampledFrom(promised).Draw(t, "spelling")
		if sqls = append(sqls, tg.sql(s)); s.exclusive {
			again = append(again, tg.sql(promised[0]), tg.sql(promised[len(promised)-1]))
		}
		if len(again) > 0 && rapid.Bool().Draw(t, "returns") {
			sqls = append(sqls, rapid.SampledFrom(again).Draw(t, "again"))
		}
	}
	return append(sqls, "COMMIT")
})

type turn struct {
	client int
	sql    string
}

// A schedule is transactions, interleaved.
type schedule []turn

func schedules(transaction *rapid.Generator[[]string]) *rapid.Generator[schedule] {
	return rapid.Custom(func(t *rapid.T) (s schedule) {
		transactions := rapid.SliceOfN(transaction, 2, 3).Draw(t, "transactions")
		// Each client moves once per round, which keeps the transactions overlapping.
		for round := 0; slices.ContainsFunc(transactions, func(sqls []string) bool { return round < len(sqls) }); round++ {
			for _, client := range rapid.Permutation([]int{0, 1, 2}[:len(transactions)]).Draw(t, "order") {
				if round < len(transactions[client]) {
					s = append(s, turn{client, transactions[client][round]})
				}
			}
		}
		return s
	})
}

func (s schedule) play(t *testing.T, db *testbed.Database, through testbed.Endpoint) []*pgconn.PgError {
	db.Admin.Must(resetWorld)
	moves := make([]move, len(s))
	for i, turn := range s {
		moves[i] = says(turn.client, turn.sql)
	}
	return interleave(t, db, through, moves)
}

func firstWith(code string, failures []*pgconn.PgError) int {
	return slices.IndexFunc(failures, func(f *pgconn.PgError) bool { return testbed.Code(f) == code })
}

// examples draws from fixed seeds. EXAMPLES sets how many.
func examples[T any](from *rapid.Generator[T]) (drawn []T) {
	count, err := strconv.Atoi(os.Getenv("EXAMPLES"))
	if err != nil {
		count = 60
	}
	for seed := range count {
		drawn = append(drawn, from.Example(seed))
	}
	return drawn
}

func TestWhatEnforceAcceptsNeverDeadlocks(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, world)
	p := db.Proxy(t, worldOrder+"mode: enforce")
	prevented := 0
	for _, s := range examples(schedules(anyTransaction(promised))) {
		failures := s.play(t, db, p.Endpoint)
		if firstWith("40P01", failures) >= 0 {
			t.Fatalf("%v deadlocked: %v", s, failures)
		}
		if firstWith("LK001", failures) >= 0 && prevented < 3 && firstWith("40P01", s.play(t, db, db.Endpoint)) >= 0 {
			prevented++
		}
	}
	if prevented == 0 {
		t.Error("no schedule would have deadlocked anyway")
	}
}

func TestOrderedTransactionsAreNeverFlagged(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, world)
	p := db.Proxy(t, worldOrder+"mode: enforce")
	for _, s := range examples(schedules(orderedTransaction)) {
		if failures := s.play(t, db, p.Endpoint); slices.ContainsFunc(failures, func(f *pgconn.PgError) bool { return f != nil }) {
			t.Fatalf("%v failed: %v", s, failures)
		}
	}
	r := p.Report()
	if len(r.Errors()) > 0 || p.Metric("pglockorder_violations_total") > 0 || r.Coverage.Full != r.Coverage.Total() {
		t.Errorf("report: %+v", r)
	}
}

func TestWhatGuardBreaksDoesDeadlock(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, world)
	p := db.Proxy(t, "mode: guard")
	broken := 0
	for _, s := range examples(rapid.OneOf(schedules(anyTransaction(promised[:3])), schedules(anyTransaction(anySpelling)))) {
		// On a busy machine, the server's short timeout would end each cycle before guard has looked.
		db.Admin.Must("ALTER DATABASE " + db.Name + " SET deadlock_timeout = '5s'")
		failures := s.play(t, db, p.Endpoint)
		db.Admin.Must("ALTER DATABASE " + db.Name + " RESET deadlock_timeout")
		if at := firstWith("40P01", failures); at >= 0 && failures[at].Routine == "pglockorder" {
			if broken++; firstWith("40P01", s.play(t, db, db.Endpoint)) < 0 {
				t.Fatalf("%v was broken at turn %d, but runs through directly:\n%s", s, at+1, failures[at].Detail)
			}
		}
	}
	if broken == 0 {
		t.Error("guard broke nothing")
	}
}

func TestRowsThatTheLedgerHoldsAreLocked(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, world)
	p := db.Proxy(t, "")
	c, probed := p.Connect(t), 0
	db.Admin.Must("SET lock_timeout = '10ms'") // SKIP LOCKED still waits for a later version of a row
	for _, sqls := range examples(anyTransaction(anySpelling)) {
		c.Must(resetWorld)
		for n, sql := range sqls {
			c.Must(sql)
			for _, held := range locksOf(t, p, c) {
				if probe := probeFor(held); probe != "" {
					probed++
					if rows, err := db.Admin.Send(probe); len(rows) > 0 || err != nil && !strings.Contains(err.Error(), "55P03") {
						t.Fatalf("after %s, %s (%s) is not locked: %v", strings.Join(sqls[:n+1], "; "), held.Subject(), held.Mode, err)
					}
				}
			}
		}
	}
	if probed == 0 {
		t.Error("the ledger named no row")
	}
}

// probeFor asks for the weakest lock that conflicts with one, and gives a row if that is to be had.
func probeFor(held event.ShownLock) string {
	weakest := map[lock.Mode]lock.Mode{
		lock.ForKeyShare: lock.ForUpdate, lock.ForShare: lock.ForNoKeyUpdate, lock.ForNoKeyUpdate: lock.ForShare, lock.ForUpdate: lock.ForKeyShare,
	}
	switch {
	case held.Mode == lock.AdvisoryShared:
		return "SELECT 1 WHERE pg_try_advisory_xact_lock(" + held.Key["key"] + ")"
	case held.Mode == lock.AdvisoryExclusive:
		return "SELECT 1 WHERE pg_try_advisory_xact_lock_shared(" + held.Key["key"] + ")"
	case len(held.Key) == 0 || strings.HasSuffix(held.Text, "DO NOTHING"):
		return "" // the row of a DO NOTHING is claimed only in case it is new
	}
	return fmt.Sprintf("SELECT 1 FROM %s WHERE id = %s %s SKIP LOCKED", held.Table, held.Key["id"], weakest[held.Mode])
}
