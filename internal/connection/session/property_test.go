package session

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/jackc/pgx/v5/pgproto3"
	"pgregory.net/rapid"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
)

// TestMain seeds the properties. -rapid.seed and -rapid.checks try others.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// An answered is a statement with what the server will say to it.
type answered struct {
	sql   string
	rows  []int // of one column
	tag   string
	fails bool
}

func (a answered) GoString() string { return fmt.Sprintf("%s -> %v %s", a.sql, a.rows, a.tag) }

// anyLock draws a statement on tables that have the rows 1 to 4.
var anyLock = rapid.Custom(func(t *rapid.T) answered {
	table := rapid.SampledFrom([]string{"t", "u", "parents", "children"}).Draw(t, "table")
	a := rapid.IntRange(1, 5).Draw(t, "a")
	b := rapid.IntRange(1, 4).Draw(t, "b")
	var found []int
	if a <= 4 {
		found = []int{a}
	}
	both := slices.Compact(slices.Sorted(slices.Values(append([]int{b}, found...))))
	say := func(tag string, count int, rows []int, format string, args ...any) answered {
		return answered{sql: fmt.Sprintf(format, args...), rows: rows, tag: fmt.Sprint(tag, " ", count)}
	}
	return rapid.SampledFrom([]answered{
		say("UPDATE", len(found), nil, "UPDATE %s SET n = n WHERE id = %d", table, a),
		say("DELETE", len(found), nil, "DELETE FROM %s WHERE id = %d", table, a),
		say("SELECT", len(found), found, "SELECT id FROM %s WHERE id = %d FOR SHARE", table, a),
		say("SELECT", len(both), both, "SELECT id FROM %s WHERE id IN (%d, %d) ORDER BY id FOR UPDATE", table, a, b),
		say("SELECT", len(both), both, "SELECT id FROM %s WHERE n = %d ORDER BY id FOR UPDATE", table, 10*a+b),
		say("SELECT", len(found), found, "SELECT id FROM parents WHERE code = %d FOR UPDATE", a),
		say("SELECT", 0, nil, "SELECT 1 FROM %s WHERE false", table),
		say("INSERT 0", 1, nil, "INSERT INTO children VALUES (%d, %d, %d, %d)", 10+a, a, b, a),
		say("INSERT 0", 1, nil, "INSERT INTO notes VALUES (%d, 0, %d)", 10+a, b),
		say("INSERT 0", 2, nil, "INSERT INTO t VALUES (%d), (%d) ON CONFLICT (id) DO UPDATE SET n = 0", a, b),
		say("SELECT", 1, nil, "SELECT pg_advisory_xact_lock(%d)", a),
		say("SELECT", 1, nil, "SELECT pg_advisory_lock(%d)", a),
		{sql: fmt.Sprintf("SET LOCAL lock_timeout = %d", a), tag: "SET"},
		{sql: fmt.Sprintf("LOCK %s IN SHARE MODE", table), tag: "LOCK TABLE"},
	}).Draw(t, "statement")
})

// anyScript draws statements that end inside a transaction block. Each error is followed by a rollback.
var anyScript = rapid.Custom(func(t *rapid.T) []answered {
	script := []answered{{sql: "BEGIN", tag: "BEGIN"}}
	depth := 0
	add := func(tag, format string, args ...any) {
		script = append(script, answered{sql: fmt.Sprintf(format, args...), tag: tag})
	}
	for _, move := range rapid.SliceOfN(rapid.IntRange(0, 15), 1, 25).Draw(t, "moves") {
		switch {
		case move == 15:
			depth = 0
			add("COMMIT", "COMMIT")
			add("BEGIN", "BEGIN")
		case move >= 13:
			depth++
			add("SAVEPOINT", "SAVEPOINT s%d", depth)
		case move == 12 && depth > 0:
			depth = rapid.IntRange(0, depth-1).Draw(t, "left")
			add("RELEASE", "RELEASE s%d", depth+1)
		case move >= 10 && depth > 0:
			if move == 11 {
				script = append(script, answered{sql: "UPDATE t SET n = 1 / 0 WHERE id = 1", fails: true})
			}
			depth = rapid.IntRange(1, depth).Draw(t, "target")
			add("ROLLBACK", "ROLLBACK TO s%d", depth)
		default:
			script = append(script, anyLock.Draw(t, "lock"))
		}
	}
	return script
})

func (a answered) replies() (replies []pgproto3.Message) {
	if a.fails {
		return []pgproto3.Message{&pgproto3.ErrorResponse{Severity: "ERROR", Code: "22012"}}
	}
	for _, id := range a.rows {
		replies = append(replies, &pgproto3.DataRow{Values: [][]byte{[]byte(strconv.Itoa(id))}})
	}
	return append(replies, &pgproto3.CommandComplete{CommandTag: []byte(a.tag)})
}

func readyAfter(last answered) *pgproto3.ReadyForQuery {
	switch {
	case last.fails:
		return &pgproto3.ReadyForQuery{TxStatus: 'E'}
	case last.tag == "COMMIT":
		return &pgproto3.ReadyForQuery{TxStatus: 'I'}
	}
	return &pgproto3.ReadyForQuery{TxStatus: 'T'}
}

// batches splits a script after each error, since the server would skip the rest.
func batches(script []answered) (split [][]answered) {
	for len(script) > 0 {
		length := slices.IndexFunc(script, func(a answered) bool { return a.fails }) + 1
		if length == 0 {
			length = len(script)
		}
		split = append(split, script[:length])
		script = script[length:]
	}
	return split
}

func asOneQuery(batch []answered) exchange {
	var sqls []string
	var replies []pgproto3.Message
	for _, a := range batch {
		sqls = append(sqls, a.sql)
		replies = append(replies, a.replies()...)
	}
	return exchange{encode(&pgproto3.Query{String: strings.Join(sqls, "; ")}), encode(append(replies, readyAfter(batch[len(batch)-1]))...)}
}

func asPipeline(batch []answered) exchange {
	var requests, replies []pgproto3.Message
	for _, a := range batch {
		requests = append(requests, &pgproto3.Parse{Query: a.sql}, &pgproto3.Bind{}, &pgproto3.Execute{})
		replies = append(append(replies, &pgproto3.ParseComplete{}, &pgproto3.BindComplete{}), a.replies()...)
	}
	return exchange{encode(append(requests, &pgproto3.Sync{})...), encode(append(replies, readyAfter(batch[len(batch)-1]))...)}
}

func ledgerAfter(h *offlineHost, groups [][]answered, send func([]answered) exchange) string {
	d := drive(h, "shadowed")
	defer d.Close()
	for _, group := range groups {
		d.play([]exchange{send(group)})
	}
	return d.tracker.String()
}

func TestLedgerIsTheSameHoweverAScriptIsSent(t *testing.T) {
	h := offlineServer(t)
	rapid.Check(t, func(t *rapid.T) {
		script := anyScript.Draw(t, "script")
		want := ledgerAfter(h, slices.Collect(slices.Chunk(script, 1)), asOneQuery)
		if difference := cmp.Diff(want, ledgerAfter(h, batches(script), asOneQuery)); difference != "" {
			t.Errorf("-one by one +as one Query:\n%s", difference)
		}
		if difference := cmp.Diff(want, ledgerAfter(h, batches(script), asPipeline)); difference != "" {
			t.Errorf("-one by one +pipelined:\n%s", difference)
		}
	})
}

func TestEveryStateThatTrafficMakesReadsBack(t *testing.T) {
	h := offlineServer(t)
	edges := 0
	rapid.Check(t, func(t *rapid.T) {
		h.shared.Auditor = record.New(store.NewState(), panics.None, func() {})
		for _, script := range rapid.SliceOfN(anyScript, 1, 3).Draw(t, "scripts") {
			ledgerAfter(h, batches(script), asPipeline)
		}
		h.shared.Auditor.With(func(state *store.State, _ uint64) {
			var file bytes.Buffer
			if err := state.Write(&file); err != nil {
				t.Fatal(err)
			}
			again, err := store.Read(&file)
			if err != nil {
				t.Fatal(err)
			}
			if len(again.Edges) != len(state.Edges) {
				t.Errorf("%d of %d edges were read back", len(again.Edges), len(state.Edges))
			}
			if difference := cmp.Diff(predict.Analyse(state), predict.Analyse(again), cmpopts.IgnoreFields(predict.Report{}, "Order", "State", "Original", "byStatement"), cmpopts.IgnoreFields(event.Change{}, "Recipe"), cmpopts.EquateComparable(predict.Arrow{}), cmpopts.EquateEmpty()); difference != "" {
				t.Error(difference)
			}
			edges += len(state.Edges)
		})
	})
	if edges == 0 {
		t.Error("the traffic made no edge")
	}
}
