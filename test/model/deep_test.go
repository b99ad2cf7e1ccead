package model

import (
	"fmt"
	"slices"
	"sort"
	"strings"
	"testing"

	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/testbed"
)

// In these templates the parts in «» are repeated, with # as a counter. Those of deep make the parse tree deep.
var deep = []string{
	"SELECT 1«+1»", "SELECT 'a'«||'a'»", "SELECT «(»1«)»", "SELECT «- »1", "SELECT «+»1", "SELECT «~ »1", "SELECT «NOT »true",
	"SELECT 1«::int»", "SELECT «CAST(»1« AS int)»", "SELECT «(»ARRAY[1]«)[1:1]»", "SELECT (ARRAY[1])«[1]»", "SELECT «(ARRAY[1])[»1«]»",
	"SELECT ARRAY«[»1«]»", "SELECT «ROW(»1«)»", "SELECT «abs(»1«)»", "SELECT «coalesce(1, »1«)»", "SELECT 1« OPERATOR(pg_catalog.+) 1»",
	"SELECT «CASE WHEN true THEN »1« END»", "SELECT «CASE WHEN false THEN 1 ELSE »1« END»", "SELECT «CASE »1« WHEN 1 THEN 1 END»",
	"SELECT 1« + CASE WHEN true OR true THEN 1 END»", `SELECT 'a'« COLLATE "C"»`, "SELECT 1« IS NULL»", "SELECT 1« NOTNULL»",
	"SELECT now()« AT TIME ZONE 'UTC'»", "SELECT true« IN (true)»", "SELECT true« = ANY(ARRAY[true]) IS TRUE»",
	"SELECT true« BETWEEN true AND true IS TRUE»", "SELECT true« NOT BETWEEN SYMMETRIC true AND true ISNULL»",
	"SELECT «true AND (true OR »true«)»", "SELECT «(»true« AND true OR false)»",
	"SELECT 1« + s.or + s.and + s.when» FROM seats s", "SELECT 1« + join(1)»",
	"SELECT «(SELECT »1«)»", "SELECT «EXISTS (SELECT »1«)»", "«SELECT * FROM (»SELECT 1«) t»", "«WITH c AS (»SELECT 1«) TABLE c»",
	"SELECT 1« UNION SELECT 1»", "SELECT 1, 2« INTERSECT SELECT 1, 2 EXCEPT VALUES (1, 2)»", "«SELECT 1 UNION (»SELECT 1«)»",
	"SELECT 1« case" + strings.Repeat(" UNION SELECT 1", 250) + " end UNION SELECT 1»",
	"SELECT FROM seats« CROSS JOIN seats»", "SELECT FROM seats« JOIN seats ON true OR true»", "SELECT FROM seats« JOIN seats»« ON true»",
	"SELECT FROM «(»seats« NATURAL JOIN seats)»", "SELECT 1 GROUP BY «GROUPING SETS (»1«)»", "«EXPLAIN (COSTS) »SELECT 1",
	"SELECT «pg_advisory_xact_lock(»1«)»", "SELECT «set_config('a.b', »'c'«, true)»", "«SELECT *, * FROM (»TABLE seats«) t»",
	"UPDATE seats SET n = 1 WHERE «id IN (SELECT id FROM seats WHERE »true« FOR UPDATE)»",
}

// Those of wide make it large.
var wide = []string{
	"SELECT true« AND NOT true OR true»", "SELECT *«, *» FROM seats«, seats» FOR UPDATE",
	"SELECT FROM seats s0«, seats s#» WHERE true« AND s0.hall = s#.hall AND s#.owner = s0.id» FOR UPDATE",
	"UPDATE seats SET n = 1 WHERE id IN (1)« AND id IN (1)»« OR id = 1»", "WITH c AS (TABLE seats)«, c# AS (DELETE FROM orders)» SELECT 1",
}

func repeat(template string, times int) string {
	var sql strings.Builder
	for part := range strings.SplitSeq(template, "»") {
		once, repeated, _ := strings.Cut(part, "«")
		sql.WriteString(once)
		for i := 1; i <= times && repeated != ""; i++ {
			sql.WriteString(strings.ReplaceAll(repeated, "#", fmt.Sprint(i)))
		}
	}
	return sql.String()
}

func flawOf(sql string) lexer.Flaw {
	var st lexer.Statement
	st.Scan([]byte(sql), 0, lexer.Dialect{})
	return st.Flaw
}

// The server is spared each statement by a stray bracket before it, which the proxy reads as a statement of its own.
func TestNoConstructCrashesTheProxy(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "mode: enforce\n"+shopOrder)
	c := proxy.Connect(t)
	const unanalysed = `pglockorder_statements_total{analysis="none"}`
	for i, template := range slices.Concat(deep, wide) {
		size := len(repeat(template, 2)) - len(repeat(template, 1))
		far, admitted, want := 3*lexer.MaxShape/size/2, lexer.MaxShape/size/32, lexer.TooLarge
		if i < len(deep) {
			far, want = 70_000/size, lexer.TooDeep
			admitted = sort.Search(min(far, lexer.MaxDepth), func(n int) bool { return flawOf(repeat(template, n+1)) != "" })
		}
		before := proxy.Metric(unanalysed)
		for times, flaw := range map[int]lexer.Flaw{admitted: "", far: want} {
			sql := repeat(template, times)
			if _, err := c.Send("); " + sql); flawOf(sql) != flaw || !strings.Contains(fmt.Sprint(err), "42601") {
				t.Fatalf("%.80s, %d times: flaw %q, error %v", template, times, flawOf(sql), err)
			}
		}
		if counted := proxy.Metric(unanalysed) - before; counted < 3 {
			t.Errorf("%.80s: besides two brackets, %v statements were counted as unanalysed", template, counted-2)
		}
	}
	expectRule(t, c, "row_order", "seats#6", "seats#5")
}

func TestWhatCannotBeAnalysedIsRelayedAndCounted(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "mode: enforce\n"+shopOrder)
	c := proxy.Connect(t)
	for i, sql := range []string{
		repeat("SELECT 1«+1»", 1000),
		repeat("SELECT 1«+1»", 100_000),
		repeat("SELECT «(»1«)»", 100_000),
		"SELECT * FROM GRAPH_TABLE (shop MATCH (s IS seats) COLUMNS (s.id))",
	} {
		wantRows, wantErr := db.Admin.Send(sql)
		if rows, err := c.Send(sql); fmt.Sprint(rows, err) != fmt.Sprint(wantRows, wantErr) {
			t.Errorf("%.80s: got %s and %v, want %s and %v", sql, rows, err, wantRows, wantErr)
		}
		if got := proxy.Metric(`pglockorder_statements_total{analysis="none"}`); got != float64(i+1) {
			t.Errorf("%.80s: %v statements are counted as unanalysed, want %d", sql, got, i+1)
		}
	}
}
