package audit_test

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"pglockorder/internal/testbed"
)

// What suggest marks and the report counts is what enforce rejects.
func TestSuggestTheReportAndEnforceAgree(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	statement := rapid.SampledFrom([]string{
		"a1", "a2", "b1", "b2", "c1", "@1", "@2", "users1", "SELECT 1 FROM a WHERE id = 1 FOR SHARE", "SELECT 1 FROM users WHERE id = 1 FOR UPDATE",
		"INSERT INTO orders (user_id) VALUES (1)", "LOCK TABLE orders", "UPDATE b SET n = 1 WHERE id IN (1, 2)",
		"SELECT 1 FROM c WHERE id = 2 FOR UPDATE NOWAIT", "SELECT 1 FROM a WHERE id IN (2, 1) ORDER BY id FOR NO KEY UPDATE",
	})
	traffic := rapid.SliceOfN(rapid.SliceOfN(statement, 2, 3), 1, 3)
	outcomes := map[bool]int{}
	for seed := range 30 {
		var transactions []string
		for _, statements := range traffic.Example(seed) {
			transactions = append(transactions, strings.Join(statements, "; "))
		}
		learning := db.Proxy(t, "")
		learning.Connect(t).Must(script(transactions...))
		suggested := run(t, 0, "suggest", "http://"+learning.Admin)
		learning.Stop()

		shadow := db.Proxy(t, suggested)
		shadow.Connect(t).Must(script(transactions...))
		foretold := shadow.Report().Applications[0].Rejectable
		shadow.Stop()

		enforcing := db.Proxy(t, suggested+"mode: enforce\n")
		c, rejected := enforcing.Connect(t), int64(0)
		for _, transaction := range transactions {
			if testbed.Code(c.Start(script(transaction)).Wait()) == "LK001" {
				rejected++
				c.Must("ROLLBACK")
			}
		}
		c.Close()
		enforcing.Stop()
		outcomes[rejected > 0]++
		if rejected != foretold || strings.Contains(suggested, "# CHANGE") != (rejected > 0) {
			t.Errorf("%q: enforce rejects %d, the report said %d, and suggest said:\n%s", transactions, rejected, foretold, suggested)
		}
	}
	if len(outcomes) < 2 {
		t.Errorf("all examples ended alike: %v", outcomes)
	}
}
