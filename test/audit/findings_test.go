package audit_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestFindingsAreGroupedAndRanked(t *testing.T) {
	began := time.Now().Add(-2 * time.Second)
	p := testbed.NewDatabase(t, shop).Proxy(t, "order: [d, e]")
	web, jobs := p.Connect(t, "application_name=web"), p.Connect(t, "application_name=jobs")
	web.Must(strings.Repeat(script("a1; b1", "b1; c1", "UPDATE users SET n = 1 WHERE id IN (1, 2)"), 5))
	jobs.Must(script("b1; a1", "c1; b1", "c2; b2", "c3; DELETE FROM b WHERE id = 9 /* jobs.go:12 */", "e1; d1"))
	jobs.Must(strings.Repeat(script("e2; d2"), 5))
	r := p.Report()
	var ranked []string
	for _, f := range r.Findings {
		ranked = append(ranked, string(f.Severity)+" "+string(f.Kind)+" "+strings.Join(f.Tables, ","))
		if f.First.Before(began) || f.Last.Before(f.First) || f.Last.After(time.Now()) || f.Fix == "" {
			t.Errorf("times or fix: %+v", f)
		}
	}
	same(t, "ranking", ranked, []string{"error potential_deadlock b,c", "error potential_deadlock a,b", "error table_order e,d", "advice potential_deadlock users"})
	same(t, "what is folded into the advice", r.Findings[3].Also[0].Kind, "unordered_bulk")
	same(t, "counts", []int64{r.Findings[0].Count, r.Findings[1].Count, r.Findings[2].Count, r.Findings[3].Count}, []int64{3, 1, 6, 5})
	same(t, "applications", r.Findings[0].Applications, []string{"jobs", "web"})
	testbed.Contains(t, strings.Join(r.Findings[0].Statements, "\n"), "jobs.go:12")
	last := r.Applications[0].LastRejectable
	same(t, "the last that enforce would reject is dated", last.IsZero(), false)
	same(t, "traffic", r.Applications, []predict.Application{
		{Name: "jobs", Traffic: store.Traffic{Transactions: 10, Rejectable: 6, LastRejectable: last}}, {Name: "web", Traffic: store.Traffic{Transactions: 15}},
	})
}

func TestIDsDependOnTheCauseAlone(t *testing.T) {
	ids := func(sql string) (ids []string) {
		p := testbed.NewDatabase(t, shop).Proxy(t, "")
		p.Connect(t).Must(sql)
		for _, f := range p.Report().Findings {
			ids = append(ids, f.ID)
		}
		return slices.Sorted(slices.Values(ids))
	}
	const migration = "SET lock_timeout = '1s'; ALTER TABLE e ADD x int; ALTER TABLE d ADD x int"
	first := ids(ring + script("d1; e1", "d1; e1", "e1; d1", "users2; users1", migration))
	same(t, "ids", ids(script("users9; users5", "e4; d3", "e4; d3", "d2; e2", "c2; a2", "c3; a3", "b7; c7", "a4; b5", migration)), first)
	same(t, "distinct ids", len(slices.Compact(first)), 4) // the ring, d and e without and with the migration, and row_order
}

func TestRetryStorm(t *testing.T) {
	db := testbed.NewDatabase(t, shop)
	p := db.Proxy(t, "mode: guard")
	survivor, victim := p.Connect(t, "deadlock_timeout=1min"), p.Connect(t, "application_name=eager")
	for retries := range 3 {
		survivor.Must("BEGIN; " + expand("a1")[0])
		victim.Must("BEGIN; " + expand("b1")[0])
		waiting := survivor.Start(expand("b1")[0])
		db.AwaitBlocked(survivor)
		victim.Fails("40P01", expand("a1")[0])
		waiting.Must()
		survivor.Must("COMMIT")
		victim.Must("ROLLBACK")
		same(t, "metric", p.Metric("pglockorder_deadlock_victim_retries_total"), float64(retries))
		same(t, "findings", len(ofKind(p.Report(), store.RetryStorm)), min(retries, 1))
	}
	f := only(t, p.Report(), store.RetryStorm)
	same(t, "finding", []any{f.Count, f.Severity, f.Applications, f.Tables}, []any{int64(2), store.Advice, []string{"eager"}, []string{"b", "a"}})
}

func TestIdleHoldingLocks(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, shop).Proxy(t, "")
	p.Connect(t, "application_name=reader").Must("BEGIN; TABLE b")
	p.Connect(t, "application_name=done").Must(script("c1"))
	p.Connect(t, "application_name=slow").Must("BEGIN; UPDATE a SET n = 1 WHERE id = 1 /* pay.go:7 */")
	testbed.Eventually(t, "it is noticed", func() bool { return len(p.Report().Findings) > 0 })
	f := only(t, p.Report(), store.IdleHoldingLocks)
	same(t, "finding", []any{f.Applications, f.Tables, f.Severity}, []any{[]string{"slow"}, []string{"a"}, store.Advice})
	testbed.Contains(t, f.Statements[0], "pay.go:7")
}

func TestDDLWithoutTimeoutIsGroupedByTable(t *testing.T) {
	p := testbed.NewDatabase(t, shop).Proxy(t, "")
	c := p.Connect(t)
	for _, sql := range []string{"ALTER TABLE a ADD x int", "CREATE INDEX ON a (x)", "CREATE INDEX CONCURRENTLY ON b (n)", "SET lock_timeout = '5s'", "ALTER TABLE c ADD x int"} {
		c.Must(sql)
	}
	f := only(t, p.Report(), store.DDLWithoutTimeout)
	same(t, "finding", []any{f.Count, f.Tables, f.Statements}, []any{int64(2), []string{"a"}, []string{"ALTER TABLE a ADD x int", "CREATE INDEX ON a (x)"}})
}

func TestCoverage(t *testing.T) {
	p := testbed.NewDatabase(t, shop+"CREATE FUNCTION touch() RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE 'UPDATE a SET n = ' || 1; END$$").Proxy(t, "")
	c := p.Connect(t)
	c.Must("SELECT touch(); SELECT touch(); TABLE a; UPDATE a SET n = 1 WHERE id = 1; UPDATE b SET n = 1 WHERE n = 5")
	c.Fails("42601", "UPDATE nonsense")
	r := p.Report()
	same(t, "coverage", r.Coverage, store.Coverage{Full: 2, Partial: 3, None: 1})
	same(t, "commonest", []any{len(r.Gaps), r.Gaps[0].Count}, []any{3, int64(2)})
	testbed.Contains(t, r.Gaps[0].Statement+r.Gaps[0].Reason, "touch", "computed")
	same(t, "unread bodies", len(r.Bodies), 1)
}
