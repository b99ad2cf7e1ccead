package planner

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"pglockorder/config"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// smallSchema has a parent p, its child c with a partition d, and a view v. All have the columns a and b.
func smallSchema() *Schema {
	columns := []catalog.Column{{Name: "a", Type: pgtype.Int4OID}, {Name: "b", Type: pgtype.TextOID}}
	relation := func(oid, root uint32, name string, kind catalog.RelationKind) *catalog.Relation {
		return &catalog.Relation{Summary: catalog.Summary{OID: oid, Root: root, Schema: "public", Name: name, Kind: kind}, Columns: columns}
	}
	p, c := relation(1, 1, "p", catalog.PlainTable), relation(2, 2, "c", catalog.PartitionedTable)
	p.Keys = []catalog.UniqueKey{{Name: "pk", Primary: true, Columns: []string{"a"}}, {Name: "u", Columns: []string{"b"}}}
	c.Keys = []catalog.UniqueKey{{Name: "ck", Primary: true, Columns: []string{"a", "b"}}}
	c.ForeignKeys = []catalog.ForeignKey{{Child: 2, Parent: 1, Columns: []string{"a"}, ParentColumns: []string{"a"}, OnDelete: catalog.Cascade, OnUpdate: catalog.SetNull}}
	p.Referrers = c.ForeignKeys
	relations := []*catalog.Relation{p, c, relation(3, 2, "d", catalog.PlainTable), relation(4, 4, "v", catalog.View)}
	fixed := catalog.Fixed(relations, map[uint32]string{4: "SELECT a, lower(b) FROM public.p WHERE a > 0"})
	return NewSchema(fixed, []config.OrderEntry{{Table: "p"}, {Table: "c", Key: []lock.KeyColumn{{Name: "b", Descending: true}}}}, 1, &KnownTypes{})
}

// A walker takes statements the way that a session does.
type walker struct {
	cache       *Cache
	schema      *Schema
	path        *Path
	rules       policy.Policy
	st          lexer.Statement
	args        Args
	binder      Binder
	tx, session lock.Ledger
	verdict     policy.Verdict
}

func newWalker(t testing.TB) *walker {
	w := &walker{cache: NewCache(), schema: smallSchema(), path: NewPath("public", "", nil), rules: policy.Default()}
	w.args = Args{Statement: &w.st, Parameters: []Parameter{{}}, WantFilter: true}
	t.Cleanup(w.cache.Close)
	return w
}

func (w *walker) run(sql, value []byte) {
	w.tx.Reset()
	w.verdict.Violations, w.args.Parameters[0].Datum = w.verdict.Violations[:0], keys.Datum{Data: value}
	for at := 0; at < len(sql); {
		at = w.st.Scan(sql, at, lexer.Dialect{})
		plan := w.cache.Make(&w.st, w.schema, w.path)
		bound := w.binder.Bind(plan, &w.args)
		ref := w.tx.Open(lock.LedgerStatement{Text: w.st.Text})
		for i := range bound.Requests {
			w.rules.Check(policy.Held{Transaction: &w.tx, Session: &w.session}, &bound.Requests[i], &w.verdict)
			w.tx.Add(&bound.Requests[i])
		}
		w.binder.Forward(nil, plan, &w.args)
		if plan.Learns {
			learned, _ := w.binder.Learn(plan, slices.Repeat([][]byte{value}, plan.columns), ResultFormats{}, w.args.Settings)
			for _, l := range learned {
				if l.Key != nil {
					w.tx.Learn(ref, l.Part, l.Key, l.Row)
				}
			}
		}
		w.tx.Settle(ref, lock.Outcome{Rows: 1, Learned: plan.Learns})
	}
}

var seeds = []string{
	"UPDATE p SET (a, b) = (a + 1, $1) WHERE a IN (2, 1) OR b = ANY($1) RETURNING *; DELETE FROM v WHERE a = $1::int",
	"WITH l AS (SELECT * FROM p JOIN c USING (a) ORDER BY 1, (b, a) DESC LIMIT $1 FOR UPDATE OF p) DELETE FROM p USING l, l m WHERE p.a = l.a",
	"INSERT INTO d SELECT x, y FROM unnest($1, ARRAY['a']) WITH ORDINALITY u(x, y, n) ORDER BY n ON CONFLICT (a, b) DO UPDATE SET b = excluded.b",
	"INSERT INTO v (b, a) VALUES ($1, 1), (DEFAULT, 2) ON CONFLICT (b) DO NOTHING RETURNING a; UPDATE c SET a = 1 WHERE CURRENT OF k",
	"MERGE INTO c USING (VALUES (1)) s(a) ON c.a = s.a WHEN MATCHED THEN UPDATE SET a = 2 WHEN NOT MATCHED THEN INSERT VALUES (s.a)",
	"SELECT pg_try_advisory_lock(hashtext($1) + 1), pg_advisory_unlock(1, 2), set_config('a', $1, true) FROM t UNION TABLE v",
	"EXPLAIN (ANALYZE) EXECUTE x(1, $1); COPY p FROM STDIN; LOCK v, d IN SHARE MODE; TRUNCATE p CASCADE; DROP TRIGGER t ON p",
	"ALTER TABLE c DETACH PARTITION d; CREATE TEMP TABLE t (a int REFERENCES p) ON COMMIT DROP; REINDEX SCHEMA s; CREATE VIEW w AS TABLE p",
}

// FuzzPlan checks that nothing panics, and that a cached plan gives the same locks and violations as a new one.
func FuzzPlan(f *testing.F) {
	for _, sql := range seeds {
		f.Add(sql, []byte("{1}"))
	}
	cached := newWalker(f)
	f.Fuzz(func(t *testing.T, sql string, value []byte) {
		// The long-lived cache may answer with the plan of an earlier input of the same shape.
		fresh := newWalker(t)
		fresh.run([]byte(sql), value)
		for range 2 {
			cached.run([]byte(sql), value)
			if got, want := cached.outcome(), fresh.outcome(); got != want {
				t.Fatalf("from the cache:\n%s\nfrom a new plan:\n%s", got, want)
			}
		}
	})
}

// outcome prints each lock and each violation of the last run.
func (w *walker) outcome() string {
	var out strings.Builder
	for i := range w.tx.Len() {
		l := w.tx.At(i)
		fmt.Fprintln(&out, l.Table.Name, l.Mode, keys.Format(l.Value), l.State, l.Statement, l.Origin, l.Sequence, l.Proof, l.Reach, l.Timing, l.Doubts)
		if l.Key != nil {
			fmt.Fprintln(&out, "  by", l.Key.Columns)
		}
	}
	for _, v := range w.verdict.Violations {
		fmt.Fprintln(&out, v.Rule, v.Action)
	}
	return out.String()
}

func TestKnownStatementsAllocateNothing(t *testing.T) {
	w := newWalker(t)
	sql, value := []byte(`INSERT INTO p VALUES (9, 'z'); UPDATE p SET b = 'x' WHERE a = 9; SELECT 1 FROM p WHERE b = $1 FOR UPDATE;
		DELETE FROM p WHERE a IN (3, 4); INSERT INTO c VALUES (1, 'b'), (1, 'a') ON CONFLICT DO NOTHING; SELECT pg_advisory_xact_lock($1)`), []byte("7")
	if allocations := testing.AllocsPerRun(10, func() { w.run(sql, value) }); allocations != 0 || w.tx.Len() == 0 {
		t.Errorf("%v allocations for %d locks", allocations, w.tx.Len())
	}
}
