package judge

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/testbed"
	"pglockorder/policy/lock"
)

// grammar makes statements on the schema of testdata/dml.sql. Each <name> is replaced by one of that name's choices.
var grammar = map[string][]string{
	"table":  {"owners", "items", "parts", "notes", "badges", "trees", "counters", "watched", "stamped", "split", "visible"},
	"id":     {"1", "2", "3", "4", "4", "9"},
	"new id": {"1", "3", "7", "8", "9"},
	"ref":    {"1", "2", "3", "NULL", "DEFAULT"},
	"mode":   {"UPDATE", "NO KEY UPDATE", "SHARE", "KEY SHARE"},
	"where": {
		"t.id = <id>", "t.id = <id>", "t.id IN (<id>, <id>)", "t.id = ANY ('{<id>,<id>}')", "t.code = 10<id>", "t.ref = <id>", "t.n = 1",
		"t.id = <id> AND t.n = 1", "t.id IN (<id>, <id>) AND t.n > 0", "t.id = <id> OR t.id = <id>", "t.id = NULL", "false", "t.id > <id>",
		"t.id = <id> AND 1 = 0", "t.id IN (SELECT id FROM <table> WHERE n = 1)", "t.id IN (SELECT id FROM <table> ORDER BY id LIMIT 2 FOR <mode>)",
	},
	"set": {"n = 1", "n = t.n + 1", "ref = <ref>", "ref = t.ref", "id = <new id>", "id = t.id + 10", "code = 10<new id>", "code = t.code", "n = 2, ref = <ref>"},
	"rows": {
		"(id) VALUES (<new id>)", "(id, ref) VALUES (<new id>, <ref>)", "(id, n, ref) VALUES (<new id>, 1, <ref>), (10, 0, <ref>)",
		"VALUES (<new id>, 10<new id>, 1, <ref>)", "VALUES (<new id>)", "(id, ref) SELECT id + 20, ref FROM <table> WHERE id = <id>",
		"(id, ref) SELECT * FROM unnest('{<new id>,11}'::int[], '{1,2}'::int[])",
	},
	"conflict": {
		"", "", "ON CONFLICT DO NOTHING", "ON CONFLICT (id) DO NOTHING", "ON CONFLICT (id) DO UPDATE SET <set>", "ON CONFLICT (id) DO UPDATE SET <set>",
		"ON CONFLICT (id) DO UPDATE SET ref = excluded.ref", "ON CONFLICT (id) DO UPDATE SET id = excluded.id", "ON CONFLICT (id) DO UPDATE SET n = 1 WHERE t.n = 1",
	},
	"write": {
		"UPDATE <table> t SET <set> WHERE <where>", "UPDATE <table> t SET <set> WHERE <where>", "DELETE FROM <table> t WHERE <where>",
		"INSERT INTO <table> AS t <rows> <conflict>", "INSERT INTO <table> AS t <rows> <conflict>",
		"UPDATE <table> t SET <set> FROM (VALUES (<id>), (<id>)) v (id) WHERE t.id = v.id",
	},
	"select": {
		"SELECT 1 FROM <table> t WHERE <where> FOR <mode>", "SELECT 1 FROM <table> t WHERE <where> ORDER BY id LIMIT 1 FOR <mode>",
		"SELECT 1 FROM <table> t JOIN <table> u ON u.id = t.ref WHERE <where> FOR <mode> OF u", "SELECT 1 FROM <table> t JOIN <table> u USING (id) WHERE <where> FOR <mode>",
		"SELECT count(*) FROM (SELECT FROM <table> t WHERE <where> FOR <mode> SKIP LOCKED) s",
	},
	"statement": {
		"<write>", "<write>", "<write>", "<write>", "<write>", "<write>", "<select>", "<select>",
		"WITH w AS (<write> RETURNING 1) SELECT count(*) FROM w", "EXPLAIN ANALYZE <write>", "DO $$ BEGIN <write>; END $$", "<merge>", "<newer>",
		"DECLARE c CURSOR FOR <select>", "SELECT <function>(<id>)",
	},
	"function": {"fetches", "opens", "loops"},
	"action":   {"UPDATE SET <set>", "DELETE"},
	"merge": {
		"MERGE INTO <table> t USING (VALUES (<id>), (8)) s (id) ON t.id = s.id WHEN MATCHED THEN <action> WHEN NOT MATCHED THEN INSERT (id, ref) VALUES (s.id, <ref>)",
		"MERGE INTO <table> t USING (VALUES (<id>)) s (id) ON t.id = s.id WHEN MATCHED AND t.n = 1 THEN <action> WHEN MATCHED THEN <action>",
	},
	"newer": {
		"<merge> RETURNING merge_action(), t.id",
		"MERGE INTO <table> t USING (VALUES (<id>)) s (id) ON t.id = s.id WHEN NOT MATCHED BY SOURCE AND t.n = 1 THEN <action> WHEN NOT MATCHED BY TARGET THEN DO NOTHING",
		"UPDATE <table> t SET n = JSON_VALUE('{\"n\": 1}', '$.n' RETURNING int) WHERE <where> RETURNING WITH (OLD AS o) o.n",
		"DELETE FROM <table> t USING JSON_TABLE('[<id>]', '$[*]' COLUMNS (id int PATH '$')) j WHERE t.id = j.id AND now() AT LOCAL IS NOT NULL",
	},
}

var choice = regexp.MustCompile(`<[a-z ]+>`)

func generate(random *rand.Rand, text string) string {
	return choice.ReplaceAllStringFunc(text, func(name string) string {
		choices := grammar[strings.Trim(name, "<>")]
		return generate(random, choices[random.IntN(len(choices))])
	})
}

// TestDMLTakesThePlannedLocks tries statements from fixed seeds. EXAMPLES sets how many.
func TestDMLTakesThePlannedLocks(t *testing.T) {
	t.Parallel()
	examples, err := strconv.Atoi(os.Getenv("EXAMPLES"))
	if err != nil {
		examples = 600
	}
	c := newCourt(t, "testdata/dml.sql")
	var ran, lockedRows, hiding int
	for seed := range uint64(examples) {
		sql := generate(rand.New(rand.NewPCG(seed, 0)), "<statement>")
		b := c.plan(sql)
		if !b.Plan.Analysed {
			t.Errorf("%s: %s", sql, b.Plan.Gap)
		}
		c.client.Must("BEGIN")
		// Many break a constraint, or are too new for the server.
		if results, err := c.client.Exec(t.Context(), sql).ReadAll(); err == nil {
			locked := c.lockedRows()
			faults := slices.Concat(c.judgeTableLocks(b, c.tableLocks()), c.judgeRowLocks(b, results[0].CommandTag.RowsAffected(), locked))
			for _, fault := range faults {
				t.Errorf("%s: %s", sql, fault)
			}
			ran++
			lockedRows += len(locked)
			if b.Plan.Hidden {
				hiding++
			}
		}
		c.client.Must("ROLLBACK")
	}
	t.Logf("%d statements ran and locked %d rows; %d said that they may hide locks", ran, lockedRows, hiding)
	if ran < examples/2 || lockedRows < ran/2 || hiding > ran/5 {
		t.Error("too little was compared")
	}
}

// A row is one of the four that each table starts with.
type row struct {
	table uint32
	id    int
}

// lockedRows probes every row from another connection.
func (c *court) lockedRows() map[row]lock.Mode {
	locked := map[row]lock.Mode{}
	for _, found := range rowsOf(c.db.Admin, "SELECT * FROM locked_rows()") {
		var mode lock.Mode
		testbed.Must(c.t, mode.UnmarshalText([]byte(found[2])))
		locked[row{number(found[0]), int(number(found[1]))}] = mode
	}
	return locked
}

// rowOf converts the key of a lock, which is an id or a code.
func rowOf(claim *lock.Claim, key lock.RowKey) row {
	id := int(number(keys.Format(key)[0]))
	if claim.Key.Columns[0].Name == "code" {
		id -= 100
	}
	return row{claim.Table.ID, id}
}

func (c *court) judgeRowLocks(b *planner.Bound, reported int64, locked map[row]lock.Mode) (faults []string) {
	for held, mode := range locked {
		plans := func(r lock.Request) bool {
			names := func(key lock.RowKey) bool { return rowOf(&r.Claim, key) == held }
			strongEnough := r.Mode.Covers(mode) || r.MayRekey
			return r.Table.ID == held.table && r.Origin != lock.Insert && strongEnough && (!r.Named || slices.ContainsFunc(r.Rows, names))
		}
		if !b.Plan.Hidden && !slices.ContainsFunc(b.Requests, plans) {
			faults = append(faults, fmt.Sprintf("%s(%d) is held %s, and not planned", c.relations[held.table].name, held.id, mode))
		}
	}

	var ledger lock.Ledger
	statement := ledger.Open(lock.LedgerStatement{})
	for i := range b.Requests {
		ledger.Add(&b.Requests[i])
	}
	ledger.Settle(statement, lock.Outcome{Rows: reported})
	for i := range ledger.Len() {
		l := ledger.At(i)
		// A trigger's lock is sure only if its row matched, which the count of an outer statement does not show.
		sureInBody := l.Via.InBody() && !l.Via.May && l.State == lock.Likely && (l.Via.Trigger == "" || l.Proof != lock.Unknown)
		if l.State != lock.Held && !sureInBody || l.Value == nil || l.Origin == lock.Insert {
			continue
		}
		mode := l.Mode
		if l.MayRekey {
			mode = lock.ForNoKeyUpdate
		}
		if sure := rowOf(l.Claim, l.Value); sure.id >= 1 && sure.id <= 4 && !locked[sure].Covers(mode) {
			faults = append(faults, fmt.Sprintf("%s(%d) %s is called sure, and is held %q", l.Table, sure.id, mode, locked[sure]))
		}
	}
	return faults
}
