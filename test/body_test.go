package test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
)

const bodyWorld = `CREATE TABLE source (id int, flag bool);
	CREATE TABLE t0 (id int PRIMARY KEY, n int); INSERT INTO t0 SELECT generate_series(1, 3);
	CREATE TABLE t1 (LIKE t0 INCLUDING ALL); INSERT INTO t1 TABLE t0;
	CREATE TABLE t2 (LIKE t0 INCLUDING ALL); INSERT INTO t2 TABLE t0;`

// anyBody makes PL/pgSQL that locks t0, t1 and t2 in that order, and one row of each, whichever way it goes.
// @key and @flag stand for its arguments.
var anyBody = rapid.Custom(func(t *rapid.T) string {
	var body strings.Builder
	for table := range 3 {
		locks := func() string {
			return fmt.Sprintf(rapid.SampledFrom([]string{
				"UPDATE t%d SET n = 1 WHERE id = %s;", "PERFORM FROM t%d WHERE id = %s FOR NO KEY UPDATE;", "SELECT n INTO x FROM t%d WHERE id = %s FOR UPDATE;",
				"EXECUTE 'UPDATE t%d SET n = 1 WHERE id = $1' USING %s;", "x := %[2]s; x := x + 1; UPDATE t%[1]d SET n = 1 WHERE id = x;",
				"UPDATE t%d SET n = 1 WHERE id = %s AND n = 99;",
			}).Draw(t, "lock"), table, rapid.SampledFrom([]string{"@key", "1", "2"}).Draw(t, "key"))
		}
		shape := rapid.SampledFrom([]string{
			"A", "A", "IF @flag THEN A END IF;", "IF @flag THEN A ELSE B END IF;", "CASE WHEN @flag THEN A ELSE B END CASE;", "IF @flag THEN RETURN NULL; END IF; A",
			"FOR i IN 1..@flag::int LOOP A END LOOP;", "LOOP EXIT WHEN @flag; A EXIT; END LOOP;", "<<l>> BEGIN EXIT l WHEN @flag; A END;",
			"BEGIN A x := 1 / @flag::int; EXCEPTION WHEN division_by_zero THEN NULL; END;",
		}).Draw(t, "shape")
		shape = strings.NewReplacer(" A", " "+locks(), " B ", " "+locks()+" ").Replace(" " + shape)
		body.WriteString(shape + "\n")
	}
	return "DECLARE x int; BEGIN\n" + body.String() + "RETURN NULL; END"
})

func TestBodiesHoldWhatIsCalledSureAndOrderedOnesPass(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, bodyWorld)
	db.Admin.Must("SET lock_timeout = '10ms'")
	p := db.Proxy(t, "mode: enforce\norder: [source, t0, t1, t2]")
	c, probed := p.Connect(t), 0
	for n, body := range examples(anyBody) {
		call := fmt.Sprintf("SELECT f%d(2, %%t)", n)
		c.Must(fmt.Sprintf("CREATE FUNCTION f%d(k int, flag bool) RETURNS int LANGUAGE plpgsql AS $$%s$$", n, strings.NewReplacer("@key", "k", "@flag", "flag").Replace(body)))
		if n%2 == 1 {
			call = "INSERT INTO source VALUES (2, %t)"
			c.Must(fmt.Sprintf(`CREATE OR REPLACE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$%s$$;
				CREATE OR REPLACE TRIGGER fire AFTER INSERT ON source FOR EACH ROW EXECUTE FUNCTION fire()`,
				strings.NewReplacer("@key", "NEW.id", "@flag", "NEW.flag").Replace(body)))
		}
		for _, flag := range []bool{false, true} {
			c.Must("BEGIN")
			c.Must(fmt.Sprintf(call, flag))
			for _, held := range locksOf(t, p, c) {
				if probe := probeFor(held); probe != "" && held.Via != nil && !held.Via.May {
					probed++
					if rows, _ := db.Admin.Send(probe); len(rows) > 0 {
						t.Errorf("with %t, %s %v is not locked by:\n%s", flag, held.Table, held.Key, body)
					}
				}
			}
			c.Must("ROLLBACK")
		}
	}
	r := p.Report()
	if probed == 0 || len(r.Errors()) > 0 || len(r.Bodies) > 0 || len(p.Events("lock order violation")) > 0 {
		t.Errorf("%d locks probed; errors: %+v; unread: %q; violations: %+v", probed, r.Errors(), r.Bodies, p.Events("lock order violation"))
	}
}

func locksOf(t *testing.T, p *testbed.Proxy, c *testbed.Conn) []event.ShownLock {
	var open struct{ Transactions []event.OpenTransaction }
	_, body := p.Get("/api/transactions")
	testbed.Must(t, json.Unmarshal([]byte(body), &open))
	for _, tx := range open.Transactions {
		if tx.PID == c.PID() {
			return tx.Locks
		}
	}
	return nil
}
