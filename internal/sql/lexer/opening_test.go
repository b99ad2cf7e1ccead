package lexer

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func FuzzAnOpeningChangesNothing(f *testing.F) {
	f.Add(`SELECT `, `"t"."a" AS "b", `, "c FROM t WHERE id = 7 /* c */; SELECT 2")
	f.Add("INSERT INTO t VALUES ", "($1, NULL, f($2)), ", "($3, 'x', f($4))")
	f.Add("SELECT 1 FROM t WHERE id IN (", "$1, ", "-2) ORDER BY 1, 2")
	f.Add("SELECT ", "CASE WHEN a THEN b END, (((", "1")
	f.Fuzz(func(t *testing.T, start, item, rest string) {
		sql := []byte(start + strings.Repeat(item, 300) + rest)
		var whole, skipping Statement
		whole.reset(sql, 0)
		want := whole.read(afterOther, Dialect{})
		whole.finish()
		for i := range openings {
			openings[i].Store(nil)
		}
		for range 2 {
			got := skipping.Scan(sql, 0, Dialect{})
			if diff := cmp.Diff(whole, skipping, cmp.AllowUnexported(whole, Value{}, Slot{}, frame{}), cmpopts.EquateEmpty()); got != want || diff != "" {
				t.Fatalf("%q ends at %d, want %d: %s", sql, got, want, diff)
			}
		}
	})
}
