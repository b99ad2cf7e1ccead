package audit

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

const ledgerSchema = `
	CREATE TABLE parts (id int PRIMARY KEY, code int UNIQUE, kind int, n int);
	INSERT INTO parts SELECT i, 100 + i, i % 2, 0 FROM generate_series(1, 4) i;
	CREATE TABLE invoices (id serial PRIMARY KEY, code int UNIQUE, kind int, n int, part int REFERENCES parts);
	INSERT INTO invoices (code, kind, n) SELECT code, kind, n FROM parts ORDER BY id;
	CREATE FUNCTION touch_parts(int) RETURNS void LANGUAGE sql AS 'UPDATE parts SET n = 1 WHERE id = $1';
	CREATE FUNCTION touch_invoices(int) RETURNS void LANGUAGE sql AS 'UPDATE invoices SET n = 1 WHERE id = $1';
	CREATE FUNCTION computed(text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE ''SELECT FROM '' || $1 || '' FOR UPDATE''; END';`

// moves are given a table and two ids.
var moves = []string{
	"UPDATE %[1]s SET n = 1 WHERE id = %[2]d",
	"UPDATE %[1]s SET n = 1 WHERE id = %[2]d",
	"UPDATE %[1]s SET n = 1 WHERE id = %[2]d",
	"UPDATE %[1]s SET n = 1 WHERE code = 10%[2]d",
	"UPDATE %[1]s SET n = 1 WHERE code = 10%[2]d RETURNING id",
	"UPDATE %[1]s SET n = 1 WHERE kind = %[2]d",
	"UPDATE %[1]s SET n = 1 WHERE id = %[2]d AND n = 7",
	"UPDATE %[1]s SET n = 1 WHERE id IN (%[2]d, %[3]d)",
	"SELECT 1 FROM %[1]s WHERE id = %[2]d FOR UPDATE",
	"SELECT 1 FROM %[1]s WHERE id = %[2]d FOR SHARE",
	"SELECT 1 FROM %[1]s WHERE id = %[2]d FOR UPDATE NOWAIT",
	"SELECT id FROM %[1]s WHERE kind = 1 ORDER BY id FOR UPDATE",
	"SELECT 1 FROM %[1]s WHERE id IN (%[2]d, %[3]d) ORDER BY id FOR NO KEY UPDATE",
	"INSERT INTO %[1]s (id) VALUES (%[2]d), (%[3]d) ON CONFLICT (id) DO UPDATE SET n = 1",
	"INSERT INTO invoices (part) VALUES (%[2]d)",
	"INSERT INTO invoices (n) VALUES (%[2]d)",
	"UPDATE invoices SET part = %[3]d WHERE id = %[2]d",
	"SELECT touch_%[1]s(%[2]d)",
	"SELECT computed('%[1]s')",
	"SELECT pg_advisory_xact_lock(%[2]d)",
	"LOCK %[1]s IN SHARE MODE",
}

// generateTraffic returns three transactions, and tags each statement with its transaction's number.
func generateTraffic(seed uint64) (transactions [3][]string) {
	random := rand.New(rand.NewPCG(seed, 0))
	for i := range transactions {
		for range 2 + random.IntN(3) {
			ids := random.Perm(4)
			sql := fmt.Sprintf(moves[random.IntN(len(moves))], []string{"parts", "invoices"}[random.IntN(2)], ids[0]+1, ids[1]+1)
			transactions[i] = append(transactions[i], sql+tagOf(i))
		}
	}
	return transactions
}

// toCheck matches what suggest says of statements that were spared only because they matched no row.
var toCheck = regexp.MustCompile(`# CHECK.*\n.*\n.*`)

func tagOf(transaction int) string { return fmt.Sprintf(" /* transaction %d */", transaction) }

// rejects plays a transaction and undoes it, and reports whether the proxy refused one of its statements.
func rejects(t *testing.T, p *testbed.Proxy, number int, sqls []string) bool {
	c := p.Connect(t, fmt.Sprint("application_name=a", number))
	defer c.Close()
	c.Must("BEGIN")
	defer c.Must("ROLLBACK")
	return slices.ContainsFunc(sqls, func(sql string) bool { return testbed.Code(c.Start(sql).Wait()) == "LK001" })
}

// TestSuggestForetellsWhatEnforceRejects runs both on the same traffic, from fixed seeds. EXAMPLES sets how many.
func TestSuggestForetellsWhatEnforceRejects(t *testing.T) {
	t.Parallel()
	examples, err := strconv.Atoi(os.Getenv("EXAMPLES"))
	if err != nil {
		examples = 60
	}
	db := testbed.NewDatabase(t, ledgerSchema)
	counts := map[bool]int{}
	for seed := range uint64(examples) {
		traffic := generateTraffic(seed)
		shadow := db.Proxy(t, "")
		for i, sqls := range traffic {
			rejects(t, shadow, i, sqls)
		}
		_, saved := shadow.Get("/api/state")
		shadow.Stop()
		state, err := store.Read(strings.NewReader(saved))
		testbed.Must(t, err)
		suggestion := predict.Suggest(state)

		enforcing := db.Proxy(t, "mode: enforce\n"+suggestion)
		for i, sqls := range traffic {
			rejected := rejects(t, enforcing, i, sqls)
			counts[rejected]++
			if foretold := strings.Contains(toCheck.ReplaceAllString(suggestion, ""), tagOf(i)); foretold != rejected {
				t.Errorf("seed %d: rejected: %t, foretold: %t\n%s\n%s", seed, rejected, foretold, strings.Join(sqls, "\n"), suggestion)
			}
		}
		enforcing.Stop()
	}
	if counts[true] < examples/4 || counts[false] < examples/4 {
		t.Errorf("%d transactions were rejected, and %d were not", counts[true], counts[false])
	}
}
