package model

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// A script is a list of "a: SQL", where the letter names a connection. "a… SQL" is left waiting for a lock.
// The last step closes the cycle, and its connection is the victim.
type script []string

// A cast is the connections of a script. Those that it lacks are opened through the proxy.
type cast map[byte]*testbed.Conn

// play returns the victim's error, once every transaction has ended.
func (s script) play(t *testing.T, db *testbed.Database, proxy *testbed.Proxy, conns cast) *pgconn.PgError {
	t.Helper()
	victim, begun := s[len(s)-1][0], map[byte]bool{}
	var waiting []*testbed.Pending
	var failure *pgconn.PgError
	for i, step := range s {
		name := step[0]
		if conns[name] == nil {
			conns[name] = proxy.Connect(t, "application_name="+step[:1])
		}
		c := conns[name]
		if !begun[name] {
			begun[name] = true
			c.Must("SET deadlock_timeout = " + map[bool]string{true: "'1ms'", false: "'1h'"}[name == victim] + "; BEGIN")
		}
		switch _, sql, _ := strings.Cut(step, " "); {
		case i == len(s)-1:
			failure = c.Fails("40P01", inlined(sql))
			c.Must("ROLLBACK")
		case step[1] == ':':
			c.Must(inlined(sql))
		default:
			// A survivor ends its transaction as soon as it gets its lock.
			waiting = append(waiting, c.Start(inlined(sql)+"; COMMIT"))
			db.AwaitBlocked(c)
		}
	}
	for _, survivor := range waiting {
		survivor.Must()
	}
	return failure
}

// sketch sums up a cycle as "application holds>wants". A question mark follows a guess.
func sketch(cycle []event.Party) string {
	var parties []string
	for _, p := range cycle {
		name := func(l event.ShownLock) string {
			keys := slices.Sorted(maps.Values(l.Key))
			return fmt.Sprintf("%d:%s", l.Number, strings.Join(append([]string{l.Table}, keys...), "#"))
		}
		parties = append(parties, p.Application+" "+name(p.Holds)+map[bool]string{false: "?"}[p.Certain]+">"+name(p.Wants))
	}
	return strings.Join(parties, " ")
}

func ring(parties int) (s script, want string) {
	for i := range parties {
		s = append(s, fmt.Sprintf("%c: seats#%d", 'a'+i, i+1))
	}
	for i := range parties {
		s = append(s, fmt.Sprintf("%c… seats#%d", 'a'+i, (i+1)%parties+1))
		at := (i + parties - 1) % parties
		want += fmt.Sprintf(" %c 1:seats#%d>2:seats#%d", 'a'+at, at+1, (at+1)%parties+1)
	}
	return s, want[1:]
}

const triggered = `
	CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE counters SET n = 1 WHERE id = NEW.id; RETURN NEW; END';
	CREATE TRIGGER count_it BEFORE UPDATE ON unlisted FOR EACH ROW EXECUTE FUNCTION count_it();`

// The survivor's result names its row by a second key, which must not pass for a lock that it had before.
func TestRowThatWasWaitedForIsNotHeldByAnotherKey(t *testing.T) {
	t.Parallel()
	const child, parent = " INSERT INTO orders (user_id) VALUES (1)", " SELECT * FROM users WHERE email = 'u1' FOR UPDATE"
	db := testbed.NewDatabase(t, shop)
	for range 10 {
		proxy := db.Proxy(t, shopOrder)
		failure := script{"a:" + child, "b:" + child, "a…" + parent, "b:" + parent}.play(t, db, proxy, cast{})
		for _, party := range proxy.Await("deadlock").Cycle {
			if party.Holds.Number != 1 {
				t.Fatal(failure.Detail)
			}
		}
	}
}

func TestCyclesAreExplained(t *testing.T) {
	t.Parallel()
	type cycle struct {
		script     script
		want, hint string
	}
	cycles := map[string]cycle{
		"unique index": {script{
			"a: INSERT INTO users (id, email) VALUES (91, 'x')", "b: INSERT INTO users (id, email) VALUES (92, 'y')",
			"a… INSERT INTO users (id, email) VALUES (93, 'y')", "b: INSERT INTO users (id, email) VALUES (94, 'x')",
		}, "b 1:users#y>2:users#x a 1:users#x>2:users#y", "sort them by email"},
		"advisory": {script{
			"a: SELECT pg_advisory_xact_lock(1, 1)", "b: SELECT pg_advisory_xact_lock(2, 2)",
			"a… SELECT pg_advisory_xact_lock(2, 2)", "b: SELECT pg_advisory_xact_lock(1, 1)",
		}, "b 1:pg_advisory#2#2>2:pg_advisory#1#1 a 1:pg_advisory#1#1>2:pg_advisory#2#2", "rising key order"},
		"a migration and a reader": {script{
			"a: SELECT * FROM words", "b: ALTER TABLE counters ADD x int", "a… SELECT * FROM counters", "b: ALTER TABLE words ADD x int",
		}, "b 1:counters>2:words a 1:words>2:counters", "a transaction of its own"},
		"a reader as the victim": {script{
			"a: SELECT * FROM chairs", "b: TRUNCATE k_float", "b… ALTER TABLE seats ALTER n SET DEFAULT 0", "a: SELECT * FROM k_float",
		}, "a 1:seats>2:k_float b 1:k_float>2:seats", "a transaction of its own"},
		"at COMMIT": {script{
			"a: SELECT FROM users WHERE id = 1 FOR UPDATE", "b: INSERT INTO reviews VALUES (1, 1)", "b: seats#1", "a… seats#1", "b: COMMIT",
		}, "b 2:seats#1>3:users#1 a 1:users#1>2:seats#1", "users"},
		// The survivor's slowest statement is not the one that waited.
		"in a trigger": {script{
			"a: SELECT pg_sleep(0.2) FROM seats WHERE id = 1 FOR UPDATE", "b: unlisted#1", "a… counters#1", "b: seats#1",
		}, "b 1:counters#1>2:seats#1 a 1:seats#1>2:counters#1", "trigger"},
		"second in a row's queue": {script{
			"a: seats#1", "b: seats#2", "c… seats#1", "b… seats#1", "a: seats#2",
		}, "a 1:seats#1>2:seats#2 b 1:seats#2>2:seats#1 c 1:seats#1>1:seats#1", "key order"},
		"a lock taken long before": {script{
			"a: seats#9", "a: seats#1", "a: seats#1", "a: users#1", "b: SELECT * FROM seats WHERE owner = 2 FOR UPDATE", "b: users#2", "a… seats#2", "b: seats#1",
		}, "b 1:seats#2>3:seats#1 a 2:seats#1>5:seats#2", "ORDER BY id FOR UPDATE"},
		"a child, then the parent's unique column": {script{
			"a: INSERT INTO orders (user_id) VALUES (1)", "b: INSERT INTO orders (user_id) VALUES (1)",
			"a… UPDATE users SET email = 'a' WHERE id = 1", "b: UPDATE users SET email = 'b' WHERE id = 1",
		}, "b 1:users#1?>2:users#1 a 1:users#1?>2:users#1", "strongest lock first"},
		"a list with a filter, and then the row that it missed": {script{
			"a: UPDATE seats SET n = 1 WHERE id IN (2, 3) AND id + 0 = 3", "a: seats#2", "b: seats#1", "a… seats#1", "b: seats#2",
		}, "b 1:seats#1>2:seats#2 a 1:seats#2?>3:seats#1", "key order"},
		"an exclusion constraint": {script{
			"a: INSERT INTO stays VALUES (1, '[1,2]')", "b: INSERT INTO stays VALUES (2, '[5,6]')",
			"a… INSERT INTO stays VALUES (3, '[6,7]')", "b: INSERT INTO stays VALUES (4, '[2,3]')",
		}, "b 1:stays#2>2:stays#4 a 1:stays#1>2:stays#3", "ON CONFLICT DO NOTHING"},
		"rows that were never named": {script{
			"a: UPDATE seats SET n = 1 WHERE owner = 1", "b: seats#2", "a… seats#2", "b: seats#1",
		}, "b 1:seats#2>2:seats#1 a 1:seats>2:seats#2", "key order"},
	}
	for parties := 2; parties <= 5; parties++ {
		s, want := ring(parties)
		cycles[fmt.Sprint("ring of ", parties)] = cycle{s, want, "ORDER BY id FOR NO KEY UPDATE"}
	}
	db := testbed.NewDatabase(t, shop+triggered+"CREATE TABLE stays (id int PRIMARY KEY, days int4range, EXCLUDE USING gist (days WITH &&));")
	for name, c := range cycles {
		t.Run(name, func(t *testing.T) {
			proxy := db.Proxy(t, shopOrder)
			failure := c.script.play(t, db, proxy, cast{})
			if got := sketch(proxy.Await("deadlock").Cycle); got != c.want {
				t.Errorf("got  %s\nwant %s\n%s", got, c.want, failure.Detail)
			}
			if guesses := strings.Contains(failure.Detail, "(a guess)"); guesses != strings.Contains(c.want, "?") {
				t.Errorf("guesses are not marked as in the log:\n%s", failure.Detail)
			}
			testbed.Contains(t, failure.Hint, c.hint)
		})
	}
}

var secrets = script{
	"a: UPDATE users SET name = 'alpha', n = true::int WHERE id = 11 /* from a */", "b: UPDATE users SET name = 'beta' WHERE id = 12", "c: users#13",
	"a… UPDATE users SET name = 'alpha' WHERE id = 12", "b… UPDATE users SET name = 'beta' WHERE id = 13", "c: UPDATE users SET name = 'gamma' WHERE id = 11",
}

func TestWhatTheVictimAndTheLogShow(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	_, otherRole := newRole(db, "other")
	for _, c := range []struct {
		name, config            string
		a                       func(*testbed.Proxy) *testbed.Conn
		sees, hidden, logs, not []string
	}{
		{name: "keys", sees: []string{"users(id=11)", "users(id=13)", "/* from a */"}, hidden: []string{"id=12", "gamma"},
			logs: []string{`"id":"12"`}, not: []string{"alpha", "gamma"}},
		{name: "none", config: "values: none", sees: []string{"rows of users"}, hidden: []string{"id=1", "gamma"}, not: []string{`"key"`, "alpha", "gamma"}},
		{name: "all", config: "values: all", sees: []string{"'gamma'"}, hidden: []string{"id=12", "id = 12"}, logs: []string{"'alpha'", "'beta'"}},
		{name: "another role", config: "values: all", a: func(p *testbed.Proxy) *testbed.Conn { return p.Connect(t, otherRole...) },
			sees: []string{"withheld"}, hidden: []string{"from a"}, logs: []string{"from a"}},
		{name: "bypassing", config: "values: all", a: func(*testbed.Proxy) *testbed.Conn { return db.Connect(t) },
			sees: []string{"not seen by this proxy"}, hidden: []string{"id = 12"}, logs: []string{`"bypassed":true`}},
		{name: "not annotated", config: "annotate: false", hidden: []string{"pglockorder", "ORDER BY"}, logs: []string{"from a"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			proxy, conns := db.Proxy(t, c.config), cast{}
			if c.a != nil {
				conns['a'] = c.a(proxy)
			}
			failure := secrets.play(t, db, proxy, conns)
			proxy.Await("deadlock")
			testbed.Contains(t, failure.Detail, c.sees...)
			testbed.Lacks(t, failure.Detail+failure.Hint, append(c.hidden, "alpha", "beta", "true")...)
			testbed.Contains(t, proxy.Log.String(), c.logs...)
			testbed.Lacks(t, proxy.Log.String(), c.not...)
		})
	}
}

// The party that bypassed the proxy is still in its statement when the server is asked about it.
func TestBypassingPartyIsDescribedByTheServer(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "")
	s, _ := ring(2)
	// The proxy gives the server only so long to answer, which a busy machine can miss.
	testbed.Eventually(t, "the party is named", func() bool {
		direct := db.Connect(t, "application_name=cron")
		defer direct.Close()
		failure := s.play(t, db, proxy, cast{'a': direct})
		testbed.Contains(t, failure.Detail, "not seen by this proxy", "holds  (a guess) seats(id=2)")
		return strings.Contains(failure.Detail, "(cron)") && strings.Contains(failure.Detail, "in its latest statement: UPDATE seats SET n = $1 WHERE id = $2")
	})
}

func TestOriginalFieldsAreKept(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "")
	for _, s := range []script{
		{"a: seats#1", "b: SELECT FROM users WHERE id = 1 FOR UPDATE", "a… INSERT INTO orders (user_id) VALUES (1)", "b: SELECT touch(1)"},
		{"a: LOCK seats", "b: LOCK users", "a… LOCK users", "b: SELECT 'é', * FROM seats"},
	} {
		digits := regexp.MustCompile(`\d+`)
		direct, relayed := s.play(t, db, proxy, cast{'a': db.Connect(t), 'b': db.Connect(t)}), s.play(t, db, proxy, cast{})
		for _, e := range []*pgconn.PgError{direct, relayed} {
			e.Detail, e.Where = digits.ReplaceAllString(e.Detail, "N"), digits.ReplaceAllString(e.Where, "N")
		}
		testbed.Contains(t, relayed.Detail, direct.Detail+"\n\nLock cycle")
		testbed.Contains(t, relayed.Hint, direct.Hint+" ")
		if relayed.Detail, relayed.Hint = direct.Detail, direct.Hint; *relayed != *direct {
			t.Errorf("got %+v, want %+v", *relayed, *direct)
		}
	}
}

// Neither statement names a key or reports a row before the deadlock, so only that shows the fault.
func TestBulkStatementsOfACycleAreFindings(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	s := script{"a: seats#1", "b: seats#2", "a… UPDATE seats SET n = 1 WHERE owner = 2", "b: DELETE FROM seats WHERE owner = 1"}
	for config, want := range map[string]float64{"order: [seats]": 2, "order: [{table: seats, key: none}]": 0, "rules: {unordered_bulk: off}": 0} {
		proxy := db.Proxy(t, config)
		_ = s.play(t, db, proxy, cast{})
		if got := proxy.Metric(`pglockorder_violations_total{action="log",rule="unordered_bulk"`); got != want {
			t.Errorf("%s: %v findings, want %v", config, got, want)
		}
	}
}

func TestTwoListsAreSaidToShareOneOfTheirRows(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	proxy := db.Proxy(t, "")
	// The first takes row 3 and waits for the pacer's 1. The second takes 2, and waits for 3.
	const inOrder = "SELECT 1 FROM seats WHERE id IN (%s) ORDER BY array_position('{%[1]s}', id::int) FOR UPDATE"
	pacer, first, second := db.Connect(t), proxy.Connect(t, "deadlock_timeout=200"), proxy.Connect(t, "deadlock_timeout=1h")
	pacer.Must("BEGIN; " + inlined("seats#1"))
	victim := first.Start(fmt.Sprintf(inOrder, "3, 1, 2"))
	db.AwaitBlocked(first)
	survivor := second.Start(fmt.Sprintf(inOrder, "2, 3"))
	db.AwaitBlocked(second)
	pacer.Must("COMMIT")
	detail := victim.Fails("40P01").Detail
	survivor.Must()
	if count := strings.Count(detail, "one of the rows of seats"); count != 4 || strings.Contains(detail, "a guess") {
		t.Error(detail)
	}
}

func TestAWaitForTheLockOfNotifyIsNamed(t *testing.T) {
	t.Parallel()
	options := throwaway.Options{Settings: []string{"synchronous_standby_names = 'absent'", "synchronous_commit = local"}}
	db := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, options), shop)
	proxy := db.Proxy(t, "")
	// A commit that notifies keeps the lock while it waits for a standby.
	holder, waiter := proxy.Connect(t, "synchronous_commit=on"), proxy.Connect(t)
	holder.Must("BEGIN; NOTIFY news; " + inlined("seats#1"))
	holder.Start("COMMIT")
	testbed.Eventually(t, "the commit waits", func() bool {
		return db.Admin.Value("SELECT wait_event FROM pg_stat_activity WHERE pid = $1", holder.Process()) == "SyncRep"
	})
	waiter.Must("BEGIN; NOTIFY news; " + inlined("seats#2"))
	waiter.Start("COMMIT")
	wait := proxy.Await("lock wait")
	if holds := wait.Root.Holds; wait.Wants.Cause != event.Notify || holds == nil || holds.Cause != event.Notify || holds.Text != "COMMIT" {
		t.Errorf("got %+v, which holds %+v", wait, holds)
	}
}

func TestAdviceThatComesTrueIsObserved(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop+"INSERT INTO orders (id, user_id) VALUES (71, 2), (72, 2);")
	proxy := db.Proxy(t, "")
	const upgrade = "SELECT FROM users WHERE id = 1 FOR UPDATE"
	s := script{"a: UPDATE orders SET user_id = 1 WHERE id = 71", "b: UPDATE orders SET user_id = 1 WHERE id = 72", "a… " + upgrade, "b: " + upgrade}
	_ = s.play(t, db, proxy, cast{})
	proxy.Await("deadlock")
	if findings := proxy.Report().Findings; len(findings) != 1 || findings[0].Evidence != predict.Observed {
		t.Errorf("got %+v", findings)
	}
}
