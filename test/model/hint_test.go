package model

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
)

// A remedy is two transactions that deadlock, and the same after doing as the hint says.
type remedy struct {
	rule string // empty if no rule sees it, and the hint is that of the 40P01
	// broken takes turns, one statement each, starting with the first. The hint must match finds,
	// whose group, with dots put in for "..." or $2, takes the place of HINT in fixed.
	broken, fixed [2]string
	finds, dots   string
}

var remedies = map[string]remedy{
	"rows": {rule: "row_order",
		broken: [2]string{"seats#1 ; seats#2", "seats#2 ; seats#1"},
		finds:  `run (SELECT .*)$`, dots: "2, 1",
		fixed: [2]string{"seats#1 ; seats#2", "HINT ; seats#2 ; seats#1"}},
	"rows of a composite, descending key": {rule: "row_order",
		broken: [2]string{cartItem(2) + " ; " + cartItem(1), cartItem(1) + " ; " + cartItem(2)},
		finds:  `run (SELECT .*)$`, dots: "(1, 1), (1, 2)",
		fixed: [2]string{cartItem(2) + " ; " + cartItem(1), "HINT ; " + cartItem(1) + " ; " + cartItem(2)}},
	"rows whose collation is not their order": {rule: "row_order",
		broken: [2]string{"keyed_words#'B' ; keyed_words#'a'", "keyed_words#'a' ; keyed_words#'B'"},
		finds:  `run (SELECT .*)$`, dots: "'a', 'B'",
		fixed: [2]string{"keyed_words#'B' ; keyed_words#'a'", "HINT ; keyed_words#'a' ; keyed_words#'B'"}},
	"rows that are deleted": {rule: "row_order",
		broken: [2]string{`"Post"#1 ; "Post"#2`, `DELETE FROM "Post" WHERE id = 2 ; "Post"#1`},
		finds:  `run (SELECT .*)$`, dots: "2, 1",
		fixed: [2]string{`"Post"#1 ; "Post"#2`, `HINT ; DELETE FROM "Post" WHERE id = 2 ; "Post"#1`}},
	"upserts": {rule: "row_order",
		broken: [2]string{upsert("VALUES (1)") + " ; " + upsert("VALUES (2)"), upsert("VALUES (2), (1)")},
		finds:  `(sort them by id)`,
		fixed:  [2]string{upsert("VALUES (1)") + " ; " + upsert("VALUES (2)"), upsert("VALUES (1), (2)")}},
	"tables": {rule: "table_order",
		broken: [2]string{"billing.invoices#1 ; k_bigint#9", "k_bigint#9 ; billing.invoices#1"},
		finds:  `run (SELECT .*)$`, dots: "1",
		fixed: [2]string{"billing.invoices#1 ; k_bigint#9", "HINT ; k_bigint#9 ; billing.invoices#1"}},
	"tables of a join": {rule: "table_order",
		broken: [2]string{"users#1 ; seats#1", joined},
		finds:  `FOR UPDATE (OF u, s)\.$`,
		fixed:  [2]string{"users#1 ; seats#1", joined + " HINT"}},
	"tables of a statement's parts": {rule: "table_order",
		broken: [2]string{"users#1 ; seats#1", "WITH u AS (UPDATE users SET n = 1 WHERE id = 1) UPDATE seats SET n = 1 WHERE id = 1"},
		finds:  `run (SELECT .*)$`, dots: "1",
		fixed: [2]string{"users#1 ; seats#1", "HINT ; WITH u AS (UPDATE users SET n = 1 WHERE id = 1) UPDATE seats SET n = 1 WHERE id = 1"}},
	"whole tables": {rule: "table_order",
		broken: [2]string{"LOCK users ; LOCK seats", "LOCK seats ; LOCK users"},
		finds:  `before LOCK seats\s+move (LOCK users)$`,
		fixed:  [2]string{"LOCK users ; LOCK seats", "LOCK users ; LOCK seats"}},
	"an advisory lock and a table": {rule: "table_order",
		broken: [2]string{advisory("(1)") + " ; seats#1", "seats#1 ; " + advisory("(1)")},
		finds:  `move (SELECT pg_advisory_xact_lock)`,
		fixed:  both(advisory("(1)") + " ; seats#1")},
	"advisory locks": {rule: "advisory_order",
		broken: [2]string{advisory("(1)") + " ; " + advisory("(2)"), advisory("(2)") + " ; " + advisory("(1)")},
		finds:  `(sort the keys)`,
		fixed:  both(advisory("(1)") + " ; " + advisory("(2)"))},
	"a shared advisory lock": {rule: "lock_upgrade",
		broken: both(advisory("_shared(1)") + " ; " + advisory("(1)")),
		finds:  `first: (SELECT pg_advisory_xact_lock\(\$1\))`,
		fixed:  both(advisory("(1)") + " ; " + advisory("(1)"))},
	"a shared row": {rule: "lock_upgrade",
		broken: both("SELECT FROM seats WHERE id = 1 FOR SHARE ; seats#1"),
		finds:  `WHERE id = \$1 (FOR [A-Z ]*)\.$`,
		fixed:  both("SELECT FROM seats WHERE id = 1 HINT ; seats#1")},
	"a shared table": {rule: "lock_upgrade",
		broken: both("LOCK seats IN SHARE MODE ; seats#1"),
		finds:  `first: (LOCK .* MODE)\.$`,
		fixed:  both("HINT ; seats#1")},
	"a row and then its table": {rule: "lock_upgrade",
		broken: [2]string{"seats#1 ; LOCK seats IN SHARE MODE", "seats#2 ; LOCK seats IN SHARE MODE"},
		finds:  `run (LOCK .* MODE)$`,
		fixed:  [2]string{"HINT ; seats#1 ; LOCK seats IN SHARE MODE", "HINT ; seats#2 ; LOCK seats IN SHARE MODE"}},
	"a parent locked after its child": {rule: "lock_upgrade",
		broken: both(childOf("1") + " ; SELECT FROM users WHERE id = 1 FOR UPDATE"),
		finds:  `^Write (FOR .*?) instead`,
		fixed:  both(childOf("1") + " ; SELECT FROM users WHERE id = 1 HINT")},
	"a parent's key changed after its child": {rule: "lock_upgrade",
		broken: both(childOf("1") + " ; " + rekey),
		finds:  `run (SELECT .*)$`, dots: "1",
		fixed: both("HINT ; " + childOf("1") + " ; " + rekey)},
	"parents": {rule: "foreign_key_order",
		broken: [2]string{childOf("11") + " ; " + forUpdate("12"), childOf("12") + " ; " + forUpdate("11")},
		finds:  `^Write (FOR .*?) instead`,
		fixed:  [2]string{childOf("11") + " ; SELECT FROM users WHERE id = 12 HINT", childOf("12") + " ; SELECT FROM users WHERE id = 11 HINT"}},
	"a cascade": {rule: "foreign_key_order",
		broken: [2]string{"order_items#1 ; counters#1", "SELECT FROM orders WHERE id = 1 FOR UPDATE; " + inlined("counters#1") + " ; DELETE FROM orders WHERE id = 1"},
		finds:  `run (SELECT .*)$`, dots: "1",
		fixed: [2]string{"order_items#1 ; counters#1", "SELECT FROM orders WHERE id = 1 FOR UPDATE; HINT ; counters#1 ; DELETE FROM orders WHERE id = 1"}},
	"inserts": {
		broken: [2]string{newSeat("91") + " ; " + newSeat("92"), newSeat("92") + " ; " + newSeat("91")},
		finds:  `(sort them by id)`,
		fixed:  both(newSeat("91") + " ; " + newSeat("92"))},
	"a function": {
		broken: [2]string{"SELECT touch(1) ; SELECT touch(2)", "SELECT touch(2) ; SELECT touch(1)"},
		finds:  `function touch, line 1\): .* ORDER BY id (FOR [A-Z ]*)\.`,
		fixed:  [2]string{lockBoth + " ; SELECT touch(1) ; SELECT touch(2)", lockBoth + " ; SELECT touch(2) ; SELECT touch(1)"}},
	"a migration of two tables": {
		broken: [2]string{"TABLE words ; TABLE counters", "ALTER TABLE counters ADD x int ; ALTER TABLE words ADD x int"},
		finds:  `(a transaction of its own)`,
		fixed:  [2]string{"TABLE words ; TABLE counters", "ALTER TABLE counters ADD x int ; ROLLBACK AND CHAIN ; ALTER TABLE words ADD x int"}},
	"a migration after a write": {
		broken: [2]string{"counters#1 ; TRUNCATE counters", "counters#2 ; TRUNCATE counters"},
		finds:  `(a transaction of its own)`,
		fixed:  both("TRUNCATE counters ; ROLLBACK AND CHAIN ; counters#1")},
	// The rows of seats are stored in falling order.
	"a bulk update": {rule: "unordered_bulk",
		broken: [2]string{"seats#1 ; seats#2", "UPDATE seats SET n = 1 WHERE hall = 0"},
		finds:  `SET n = \$1 (WHERE .*)\.$`, dots: "0",
		fixed: [2]string{"seats#1 ; seats#2", "UPDATE seats SET n = 1 HINT"}},
	"a bulk select": {rule: "unordered_bulk",
		broken: [2]string{"seats#1 ; seats#2", "SELECT FROM seats WHERE hall = 0 FOR UPDATE"},
		finds:  `\$1 (ORDER BY id) FOR UPDATE\.$`,
		fixed:  [2]string{"seats#1 ; seats#2", "SELECT FROM seats WHERE hall = 0 HINT FOR UPDATE"}},
	"a bulk upsert": {rule: "unordered_bulk",
		broken: [2]string{"seats#1 ; seats#2", upsert("SELECT id FROM staging")},
		finds:  `staging (ORDER BY 1) ON CONFLICT`,
		fixed:  [2]string{"seats#1 ; seats#2", upsert("SELECT id FROM staging HINT")}},
}

const (
	joined   = "SELECT FROM seats s JOIN users u ON u.id = s.owner WHERE s.id = 1 FOR UPDATE"
	lockBoth = "SELECT FROM seats WHERE id IN (1, 2) ORDER BY id HINT"
	rekey    = "INSERT INTO users (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET email = 'new'"
)

func both(transaction string) [2]string { return [2]string{transaction, transaction} }
func advisory(call string) string       { return "SELECT pg_advisory_xact_lock" + call }
func newSeat(id string) string          { return "INSERT INTO seats (id) VALUES (" + id + ")" }
func childOf(user string) string        { return "INSERT INTO orders (user_id) VALUES (" + user + ")" }
func forUpdate(user string) string      { return "SELECT FROM users WHERE id = " + user + " FOR UPDATE" }
func upsert(rows string) string {
	return "INSERT INTO seats (id) " + rows + " ON CONFLICT (id) DO UPDATE SET n = 1"
}

func cartItem(sku int) string {
	return "UPDATE cart_items SET n = 1 WHERE cart_id = 1 AND sku = " + strconv.Itoa(sku)
}

// interleave lets two transactions take turns, passing over one that waits, and returns their errors. Both roll back.
func interleave(t *testing.T, db *testbed.Database, through testbed.Endpoint, transactions [2]string) (failures []*pgconn.PgError) {
	var conns [2]*testbed.Conn
	var rest [2][]string
	var running [2]*testbed.Pending
	for i := range conns {
		conns[i], rest[i] = through.Connect(t), append(strings.Split(transactions[i], " ; "), "ROLLBACK")
		defer conns[i].Close()
		conns[i].Must("BEGIN")
	}
	ready := func(i int) bool { return running[i] == nil || running[i].Done() }
	testbed.Eventually(t, "both transactions end", func() bool {
		for i, c := range conns {
			if !ready(i) || len(rest[i]) == 0 {
				continue
			}
			if running[i] != nil && running[i].Wait() != nil {
				failures, rest[i] = append(failures, running[i].Wait()), []string{"ROLLBACK"}
			}
			running[i], rest[i] = c.Start(inlined(rest[i][0])), rest[i][1:]
			testbed.Eventually(t, "a statement ends or waits", func() bool {
				return ready(i) || db.Admin.Value("SELECT pg_blocking_pids($1)", c.Process()) != "{}"
			})
		}
		return len(rest[0])+len(rest[1]) == 0 && ready(0) && ready(1)
	})
	return failures
}

func TestHintsFixTheirDeadlocks(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "mode: enforce\nddl: {lock_timeout: 0}\nrules: {unordered_bulk: reject, foreign_key_order: reject}\n"+shopOrder)
	found := tally{proxy: proxy}
	for name, r := range remedies {
		t.Run(name, func(t *testing.T) {
			if failures := interleave(t, db, db.Endpoint, r.broken); len(failures) != 1 || failures[0].Code != "40P01" {
				t.Fatalf("without the proxy: got %v, want a deadlock", failures)
			}
			failures := interleave(t, db, proxy.Endpoint, r.broken)
			if len(failures) == 0 || slices.ContainsFunc(failures, func(e *pgconn.PgError) bool { return e.ConstraintName != r.rule }) {
				t.Fatalf("got %v, want a rejection by %s", failures, r.rule)
			}
			advised := regexp.MustCompile(r.finds).FindStringSubmatch(failures[0].Hint)
			if advised == nil {
				t.Fatalf("the hint lacks %s: %s", r.finds, failures[0].Hint)
			}
			for i, transaction := range r.fixed {
				r.fixed[i] = strings.ReplaceAll(transaction, "HINT", strings.NewReplacer("...", r.dots, "$2", r.dots).Replace(advised[1]))
			}
			found.news(t, 1)
			for range 2 {
				if failures, news := interleave(t, db, proxy.Endpoint, r.fixed), found.news(t, 1); failures != nil || news != "quiet" {
					t.Errorf("%q: got %v and %s", r.fixed, failures, news)
				}
				slices.Reverse(r.fixed[:])
			}
		})
	}
}
