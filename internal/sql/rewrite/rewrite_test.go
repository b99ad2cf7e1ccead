package rewrite

import (
	"fmt"
	"strings"
	"testing"

	"pglockorder/policy/lock"
)

var literalCases = map[string]string{
	`UPDATE s.t SET n = 1 WHERE "t"."id" = '7' AND lft >= 3`:                  "t.n::1 t.id:=:7 t.lft:>=:3",
	`DELETE FROM t WHERE a IN (1, 2) AND b NOT IN (3) AND c = ANY (ARRAY[4])`: "t.a:=:1 t.a:=:2 t.#1::3 t.c:=:4",
	`INSERT INTO t (a, b) VALUES (1, 'x'::text), (2, DEFAULT)`:                "t.a::1 t.b::x t.a::2",
	`SELECT pg_advisory_xact_lock(1, hashtext('k'))`:                          ".#1::1 .#1::k",
	`SELECT 1 FROM t LIMIT 5`:                                                 "",
}

func TestLiterals(t *testing.T) {
	for sql, want := range literalCases {
		var got []string
		for _, l := range Literals(sql) {
			got = append(got, fmt.Sprintf("%s.%s:%s:%s", l.Table, l.Column, l.Operator, l.Value))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: got %q, want %q", sql, got, want)
		}
	}
}

// FuzzRewrite requires that nothing panics, and that a value which is written into a statement stays one value.
func FuzzRewrite(f *testing.F) {
	for sql := range literalCases {
		f.Add(sql, `it's \ "quoted"; --`)
	}
	f.Add("INSERT INTO t (id) SELECT id FROM u ON CONFLICT (id) DO UPDATE SET id = $1, n = 2", "\n")
	f.Add("SELECT FROM t JOIN u ON true FOR UPDATE OF u, t NOWAIT", "")
	by := Sorting{Table: "t", Primary: []string{"id"}, Mode: lock.ForUpdate, Terms: []SortTerm{{Column: "id", Spelled: "id"}}}
	f.Fuzz(func(t *testing.T, sql, value string) {
		Sorted(sql, by)
		WithRowMode(sql, lock.ForUpdate, lock.ForNoKeyUpdate)
		WithTableMode(sql, lock.Exclusive)
		WithExclusiveAdvisory(sql)
		Concurrently(sql)
		SkippingConflicts(sql)
		WithoutConflictKey(sql, []string{"id"})
		ConflictTarget(sql)
		WithRowsIn(sql, []int{1, 0})
		WithRow(sql, 0)
		WithTableFirst(sql, "t")
		WithParameters(sql, []string{"1"})
		WithValues(sql, Literals(sql))
		Terminated(sql)
		if got := Literals("DELETE FROM t WHERE a = " + Quote(value)); !strings.Contains(value, "\x00") && (len(got) != 1 || got[0].Value != value) {
			t.Errorf("%q came back as %+v", value, got)
		}
	})
}
