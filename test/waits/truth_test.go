package waits

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/policy/lock"
)

// The tables x, y and z have one row each, which can be locked openly, or out of sight.
const hideouts = `CREATE TABLE x (id int PRIMARY KEY, v int); INSERT INTO x VALUES (1, 0);
	CREATE TABLE y (LIKE x INCLUDING ALL); INSERT INTO y TABLE x; CREATE TABLE z (LIKE x INCLUDING ALL); INSERT INTO z TABLE x;
	CREATE FUNCTION computed(text) RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE format('UPDATE %I SET v = 1', $1); RETURN 1; END $$;
	CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM computed(NEW.target); RETURN NEW; END $$;
	CREATE TABLE decoy (id int PRIMARY KEY, target text); INSERT INTO decoy SELECT generate_series(1, 99);
	CREATE TRIGGER relay AFTER UPDATE ON decoy FOR EACH ROW EXECUTE FUNCTION relay();
	CREATE FUNCTION take_x() RETURNS void LANGUAGE sql AS 'UPDATE x SET v = 1 WHERE id = 1';
	CREATE FUNCTION take_y() RETURNS void LANGUAGE plpgsql AS 'BEGIN IF random() < 2 THEN UPDATE y SET v = 1 WHERE id = 1; ELSE UPDATE x SET v = 1 WHERE id = 1; END IF; END';
	CREATE FUNCTION take_z() RETURNS void LANGUAGE plpgsql AS 'BEGIN UPDATE z SET v = 1; END';`

// ways lock the row of a table. They are given the table, and a decoy that nobody else uses.
var ways = []string{
	"UPDATE %s SET v = 1 WHERE id = 1 AND %d > 0",
	"SELECT %[2]d FROM %[1]s WHERE id = 1 FOR UPDATE",
	"DELETE FROM %s WHERE v < %d",
	"SELECT computed('%s'), %d",
	"UPDATE decoy SET target = '%s' WHERE id = %d",
	"SELECT take_%s(), %d",
	"LOCK %s /* %d */",
}

// TestNothingCertainIsFalse builds rings, and compares each explanation with what pg_locks showed after each statement.
func TestNothingCertainIsFalse(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, hideouts)
	proxies := []*testbed.Proxy{db.Proxy(t, ""), db.Proxy(t, "mode: guard\nddl: {lock_timeout: 0}")}
	modesOn := func(c *testbed.Conn, table string) []string {
		modes := db.Admin.Value("SELECT mode FROM pg_locks WHERE pid = $1 AND granted AND relation = $2::regclass", c.Process(), table)
		return strings.FieldsFunc(modes, func(r rune) bool { return r == ',' })
	}
	certain, guessed := 0, 0
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		p, names := proxies[seed%2], []string{"x", "y", "z"}[:2+random.IntN(2)]
		decoy := 0
		take := func(table string) string {
			decoy++
			return fmt.Sprintf(ways[random.IntN(len(ways))], table, decoy)
		}
		type truth struct {
			holds, wants string
			since        map[string]int // the statement after which pg_locks first showed each mode on its table, and under "" any
		}
		truths := map[uint32]*truth{}
		var ring []*testbed.Conn
		for i, name := range names {
			c := p.Connect(t, map[bool]string{true: "deadlock_timeout=50", false: patient}[i == len(names)-1])
			c.Must("BEGIN")
			truths[c.PID()] = &truth{holds: name, wants: names[(i+1)%len(names)], since: map[string]int{}}
			for n := 1; n <= 3; n++ {
				if n == 2 || random.IntN(3) == 0 {
					c.Must(take(name))
				} else {
					c.Must("SELECT 1")
				}
				for _, mode := range modesOn(c, name) {
					since := truths[c.PID()].since
					since[mode] = cmp.Or(since[mode], n)
					since[""] = cmp.Or(since[""], n)
				}
			}
			ring = append(ring, c)
		}
		before := len(p.Events("deadlock"))
		var pending []*testbed.Pending
		for i, c := range ring {
			pending = append(pending, c.Start(take(truths[c.PID()].wants)+"; ROLLBACK"))
			if i < len(ring)-1 {
				db.AwaitBlocked(c)
			}
		}
		var detail string
		for _, statement := range pending {
			if failure := statement.Wait(); failure != nil {
				detail = failure.Detail
			}
		}
		testbed.Eventually(t, "the deadlock is logged", func() bool { return len(p.Events("deadlock")) > before })
		for _, party := range p.Events("deadlock")[before].Cycle {
			known := truths[party.PID]
			if party.Wants.Number != 4 || !party.WantsGuess && party.Wants.Table != "" && party.Wants.Table != known.wants {
				t.Errorf("seed %d: process %d wants %s:\n%s", seed, party.PID, known.wants, detail)
			}
			if !party.Certain {
				guessed++
				continue
			}
			certain++
			since := known.since[""]
			if party.Holds.Mode == lock.AccessExclusive {
				since = known.since["AccessExclusiveLock"]
			}
			// A row cannot be told from pg_locks, but a statement that follows a LOCK is the first to take it.
			followsLock := since == known.since["AccessExclusiveLock"] && party.Holds.Number > since
			if party.Holds.Table != known.holds || party.Holds.Number != since && !followsLock {
				t.Errorf("seed %d: process %d holds %s since statement %d:\n%s", seed, party.PID, known.holds, since, detail)
			}
		}
		for _, c := range ring {
			c.Close()
		}
	}
	if certain < 20 || guessed < 20 {
		t.Errorf("%d parties were certain and %d guessed", certain, guessed)
	}
}
