package audit_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
)

const (
	lockA = "UPDATE a SET n = 1 WHERE id = 1;"
	lockB = "UPDATE b SET n = 1 WHERE id = 1;"
)

func function(signature, body string) string {
	return fmt.Sprintf("CREATE FUNCTION %s LANGUAGE plpgsql AS $$BEGIN %s END$$;", signature, body)
}

// onB makes a trigger function, and a trigger that runs it after an UPDATE of b.
func onB(when, body string) string {
	return function("fire() RETURNS trigger", body+" RETURN NEW;") + "CREATE TRIGGER fire AFTER UPDATE ON b FOR EACH ROW " + when + " EXECUTE FUNCTION fire('x', 'y');"
}

// A bodyCase is some functions, and traffic for which the audit should have a potential deadlock of one severity, or none.
type bodyCase struct {
	setup   string
	traffic []string
	want    store.Severity
}

func changeCases() map[string]bodyCase {
	const columns = "ALTER TABLE b ADD note varchar(9), ADD twice int GENERATED ALWAYS AS (2 * n) STORED;"
	traffic := []string{"b1", "a1; b1"} // these set n
	when := func(condition string) string { return columns + onB("WHEN ("+condition+")", lockA) }
	inIf := func(condition string) string { return columns + onB("", "IF "+condition+" THEN "+lockA+" END IF;") }
	before := func(body string) string {
		return function("fill() RETURNS trigger", body+" RETURN NEW;") + "CREATE TRIGGER fill BEFORE UPDATE ON b FOR EACH ROW EXECUTE FUNCTION fill();"
	}
	return map[string]bodyCase{
		"WHEN another column changes":      {when("OLD.note IS DISTINCT FROM NEW.note"), traffic, ""},
		"WHEN this column changes":         {when("OLD.note <> NEW.note OR OLD.n <> NEW.n"), traffic, store.Advice},
		"WHEN a generated column changes":  {when("OLD.twice <> NEW.twice"), traffic, store.Advice},
		"WHEN anything changes":            {when("OLD.* IS DISTINCT FROM NEW.*"), traffic, store.Advice},
		"IF other columns change":          {inIf("(NEW.id, NEW.note) IS DISTINCT FROM (OLD.id, OLD.note) AND NEW.n > 0"), traffic, ""},
		"IF this column changes":           {inIf("NEW.n != OLD.n"), traffic, store.Advice},
		"early RETURN for the same value":  {columns + onB("", "IF NEW.id = OLD.id THEN RETURN NEW; END IF; "+lockA), traffic, ""},
		"a trigger changes the column":     {inIf("NEW.note <> OLD.note") + before("NEW.note := 'x';"), traffic, store.Advice},
		"a trigger changes another column": {inIf("NEW.id <> OLD.id") + before("NEW.note := 'x';"), traffic, ""},
		"a trigger returns another row":    {when("NEW.note <> OLD.note") + before("RETURN jsonb_populate_record(NEW, '{\"note\": \"x\"}');"), traffic, store.Advice},
		"the same with defaults":           {inIf("coalesce(NEW.note, 'x') <> coalesce(OLD.note, 'x')"), traffic, ""},
		"different defaults":               {inIf("coalesce(NEW.note, 'x') <> coalesce(OLD.note, 'y')"), traffic, store.Advice},
		"another argument":                 {inIf("TG_ARGV[0] = 'y'"), traffic, ""},
		"this argument":                    {inIf("TG_ARGV[1] = 'y'"), traffic, store.Error},
		"other operations":                 {inIf("TG_OP = ANY (ARRAY['INSERT', 'DELETE'])"), traffic, ""},
	}
}

func flowCases() map[string]bodyCase {
	f := func(body string) string { return function("f(k int) RETURNS void", body) }
	againstOrder := []string{"SELECT f(1)", "a1; b1"}
	gated := []string{"SELECT f(1); a1; b1", "SELECT f(1); b1; a1"}
	const gate = "PERFORM pg_advisory_xact_lock(k);"
	const tenant = "CREATE SCHEMA s CREATE TABLE a (id int PRIMARY KEY, n int);"
	const lockParent = "PERFORM FROM users WHERE id = NEW.user_id FOR UPDATE; RETURN NEW;"
	onOrders := func(name string) string {
		return function("fire() RETURNS trigger", lockParent) + "CREATE TRIGGER " + name + " AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION fire()"
	}
	beforeDelete := func(result string) string {
		return function("fire() RETURNS trigger", "RETURN "+result+";") + "CREATE TRIGGER fire BEFORE DELETE ON orders FOR EACH ROW EXECUTE FUNCTION fire()"
	}
	transfer := function("g(k int, l int) RETURNS void", "UPDATE a SET n = 1 WHERE id = k; UPDATE a SET n = 1 WHERE id = l; EXCEPTION WHEN others THEN RAISE;")
	deletes := []string{"DELETE FROM orders WHERE id = 1; a1", "a1; " + item1}
	return map[string]bodyCase{
		"an arm that raises":               {f("IF k < 0 THEN " + lockB + " RAISE 'no'; END IF; " + lockA), againstOrder, ""},
		"the statement after such an arm":  {f("IF k < 0 THEN " + lockB + " RAISE 'no'; END IF;"), []string{"SELECT f(1); a1", "a1; b1"}, ""},
		"an EXIT past a RETURN":            {f(lockB + " <<l>> BEGIN EXIT l WHEN k > 0; RETURN; END; " + lockA), againstOrder, store.Advice},
		"a callee's search_path":           {tenant + function("g() RETURNS void", "SET LOCAL search_path = s;") + f(lockB+" PERFORM g(); "+lockA), againstOrder, ""},
		"search_path under a condition":    {tenant + f("IF k > 0 THEN SET LOCAL search_path = s; END IF;"), []string{"b1; SELECT f(1); a1", "a1; b1"}, ""},
		"an arm that only says so":         {f("IF k < 0 THEN " + lockB + " RAISE NOTICE 'no'; END IF; " + lockA), againstOrder, store.Advice},
		"a block that is rolled back":      {f("BEGIN " + lockB + " RAISE 'undo'; EXCEPTION WHEN others THEN NULL; END; " + lockA), againstOrder, ""},
		"a gate whose handler raises":      {f(gate + " EXCEPTION WHEN lock_not_available THEN RAISE 'busy';"), gated, ""},
		"a gate after an early RETURN":     {f("IF k IS NULL THEN RETURN; END IF; " + gate), gated, store.Advice},
		"a gate in a STRICT function":      {function("f(k int) RETURNS void STRICT", gate), gated, store.Advice},
		"such a gate on one side":          {function("f(k int) RETURNS void STRICT", gate), []string{"SELECT f(1); a1; b1", "b1; a1"}, store.Error},
		"rows under a handler that raises": {transfer, []string{"SELECT g(1, 2)", "SELECT g(2, 1)"}, store.Error},
		"an advisory lock given up again":  {f("PERFORM pg_advisory_lock(k); PERFORM pg_advisory_unlock(k); " + lockA), []string{"SELECT f(1)", "a1; @1"}, ""},
		"an advisory lock given up later":  {f("PERFORM pg_advisory_lock(k); " + lockA + " PERFORM pg_advisory_unlock(k);"), []string{"SELECT f(1)", "a1; @1"}, store.Error},
		"SET search_path":                  {tenant + f(lockB+" SET LOCAL search_path = s; "+lockA), againstOrder, ""},
		"set_config, and back":             {tenant + f(lockB+" PERFORM set_config('search_path', 's', true); SET LOCAL search_path = public; "+lockA), againstOrder, store.Error},
		"a computed search_path":           {tenant + f(lockB+" PERFORM set_config('search_path', lower('S'), true); "+lockA), againstOrder, ""},
		"search_path after the function":   {tenant + f("SET LOCAL search_path = s, public;"), []string{"SELECT f(1); b1; a1", "a1; b1"}, ""},
		"search_path under a SET clause":   {tenant + function("f(k int) RETURNS void SET search_path = public", "SET LOCAL search_path = s;"), []string{"SELECT f(1); b1; a1", "a1; b1"}, store.Error},
		"a trigger before the key's check": {onOrders(`"LockUser"`), []string{newOrder}, ""},
		"a trigger after the key's check":  {onOrders("lock_user"), []string{newOrder}, store.Error},
		"a soft delete":                    {beforeDelete("NULL"), deletes, ""},
		"a real delete":                    {beforeDelete("OLD"), deletes, store.Error},
		"a CHECK constraint":               {function("f(k int) RETURNS bool", lockA+" RETURN true;") + "ALTER TABLE b ADD CHECK (f(n)) NOT VALID", []string{"b1", "a1; b1"}, store.Error},
	}
}

func severityOf(r predict.Report) (worst store.Severity) {
	for _, f := range ofKind(r, store.PotentialDeadlock) {
		if worst != store.Error {
			worst = f.Severity
		}
	}
	return worst
}

func TestBodiesAreFollowedOnlyWhereTheyCanGo(t *testing.T) {
	t.Parallel()
	for _, cases := range []map[string]bodyCase{changeCases(), flowCases()} {
		for name, c := range cases {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				r := learn(t, testbed.NewDatabase(t, shop+c.setup), c.traffic)
				if got := severityOf(r); got != c.want || len(r.Bodies) > 0 {
					t.Errorf("got %q, want %q: %+v; unread: %q", got, c.want, r.Findings, r.Bodies)
				}
			})
		}
	}
}

func TestTriggersAreFollowedThroughChanges(t *testing.T) {
	t.Parallel()
	const toggle = "ALTER TABLE b %s TRIGGER fire;"
	helpers := function("off() RETURNS void", fmt.Sprintf(toggle, "DISABLE")) + function("on_again() RETURNS void", fmt.Sprintf(toggle, "ENABLE"))
	for changes, want := range map[string]store.Severity{
		"ALTER FUNCTION fire RENAME TO burn": store.Error,
		"SELECT off()":                       "",
		"SELECT off(); SELECT on_again()":    store.Error,
	} {
		p := testbed.NewDatabase(t, shop+onB("", lockA)+helpers).Proxy(t, "")
		c := p.Connect(t)
		for change := range strings.SplitSeq(changes, "; ") {
			c.Must("TABLE b")
			c.Must(change)
		}
		c.Must(script("b1", "a1; b1"))
		if got := severityOf(p.Report()); got != want {
			t.Errorf("after %s: got %q, want %q", changes, got, want)
		}
	}
}

func TestBodiesPastReadingAreListed(t *testing.T) {
	t.Parallel()
	long := function("long() RETURNS int", strings.Repeat("IF false THEN NULL; END IF; ", 2000)+"RETURN 1;")
	p := testbed.NewDatabase(t, long).Proxy(t, "mode: enforce\norder: [a]")
	c := p.Connect(t)
	c.Must(function("pg_temp.own() RETURNS void", "NULL;"))
	c.Must("SELECT pg_temp.own()")
	c.Must("SELECT 1" + strings.Repeat(", long()", 100))
	testbed.Contains(t, strings.Join(slices.Sorted(slices.Values(p.Report().Bodies)), "; "), "own: it is temporary", "long: too many statements")
}
