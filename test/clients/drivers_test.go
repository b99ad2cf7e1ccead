package clients

import (
	"fmt"
	"maps"
	"net/url"
	"strings"
	"sync"
	"testing"

	"pglockorder/internal/testbed"
)

type driver struct {
	name    string
	connect connector
	ways    string
	tls     string // what its URL needs when TLS ends at the proxy and starts again
}

const unbound = "sslmode=require&channel_binding=disable"

var drivers = []driver{
	{"pgx", connectPgx, "plain prepared simple nested batch upsert unnest typed", unbound},
	{"pq", connectPq, "plain prepared nested upsert unnest typed", "sslmode=require"},
	{"gorm", connectGorm, "plain prepared save locking nested upsert typed", unbound},
	{"jdbc", program(java), "plain prepared nested autosave batch upsert unnest typed", "sslmode=require"},
	{"psycopg", program(python("psycopg_client.py")), "plain prepared simple nested pipeline batch upsert unnest typed", unbound},
	{"asyncpg", program(python("asyncpg_client.py")), "plain prepared nested batch upsert unnest typed", "sslmode=require"},
	{"node-postgres", program(node), "plain prepared simple nested upsert unnest typed", "sslmode=no-verify"},
	{"activerecord", program(ruby), "plain locking simple nested upsert typed", unbound},
}

func java(t *testing.T) []string {
	return []string{"java", "-XX:TieredStopAtLevel=1", "-cp", installed(t, "JDBC_JAR"), "programs/JdbcClient.java"}
}

func python(file string) func(*testing.T) []string {
	return func(t *testing.T) []string { return []string{installed(t, "PYTHON"), "programs/" + file} }
}

func node(*testing.T) []string { return []string{"node", "programs/pg_client.js"} }

func ruby(t *testing.T) []string {
	return []string{installed(t, "RUBY"), "programs/activerecord_client.rb"}
}

const (
	// The way "typed" books tickets, and sends each part of their key as the language's own type.
	show   = "6f1c2a9e-0b7d-4c55-9a31-5d2e8f40b7c3"
	schema = `
		CREATE FUNCTION be_patient() RETURNS text SECURITY DEFINER LANGUAGE sql AS $$SELECT set_config('deadlock_timeout', '1h', false)$$;
		CREATE TABLE users (id bigserial PRIMARY KEY, name text NOT NULL UNIQUE, credit int NOT NULL DEFAULT 0);
		CREATE TABLE seats (id int PRIMARY KEY, holder text);
		CREATE TABLE tickets (show uuid, starts timestamptz, section text, price numeric, id bigint, holder text,
			PRIMARY KEY (show, starts, section, price, id));
		CREATE TABLE notes (id bigserial PRIMARY KEY, user_id bigint NOT NULL REFERENCES users, body text);
		INSERT INTO seats SELECT generate_series(1, 20);
		INSERT INTO tickets SELECT '` + show + `', '2030-05-17 19:30Z', 'Grün', 12.5, generate_series(1, 20);
		GRANT ALL ON ALL TABLES IN SCHEMA public TO app;
		GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO app;`
	createRole = "CREATE ROLE app LOGIN PASSWORD 'app-password'"
	// The rival is the other party of a deadlock. The proxy watches it and lets it do as it likes.
	policy = "order: [users, seats, tickets, notes]\noverrides: [{match: {application: rival}, mode: shadow}]\n"
)

var role sync.Once

// appURL logs in with SCRAM.
func appURL(at testbed.Endpoint, query string) string {
	return (&url.URL{Scheme: "postgres", User: url.UserPassword("app", "app-password"), Host: at.Addr, Path: at.Name, RawQuery: query}).String()
}

// A bench is a driver, connected through a proxy in enforce.
type bench struct {
	db     *testbed.Database
	proxy  *testbed.Proxy
	client client
}

func TestDrivers(t *testing.T) {
	t.Parallel()
	for _, d := range drivers {
		t.Run(d.name, func(t *testing.T) {
			t.Parallel()
			role.Do(func() { testbed.NewDatabase(t, createRole) })
			b := bench{db: testbed.NewDatabase(t, schema)}
			b.proxy = b.db.Proxy(t, "mode: enforce\n"+policy)
			b.client = d.connect(t, b.proxy.Endpoint, appURL(b.proxy.Endpoint, "sslmode=disable"))
			ways := strings.Fields(d.ways)

			if !t.Run("ordinary work", func(t *testing.T) { b.ordinaryWork(t, ways) }) {
				return
			}
			for _, way := range ways {
				t.Run("violation/"+way, func(t *testing.T) { b.violation(t, way) })
			}
			for _, mode := range []string{"enforce", "shadow"} {
				b.proxy.Reload("mode: " + mode + "\n" + policy)
				for _, way := range ways {
					t.Run("deadlock/"+mode+"/"+way, func(t *testing.T) { b.deadlock(t, way, mode) })
				}
			}
		})
	}
}

func tableOf(way string) string {
	if way == "typed" {
		return "tickets"
	}
	return "seats"
}

func keyOf(way string, seat int) map[string]string {
	key := map[string]string{"id": fmt.Sprint(seat)}
	if way == "typed" {
		maps.Copy(key, map[string]string{"show": show, "starts": "2030-05-17 19:30:00+00", "section": "Grün", "price": "12.5"})
	}
	return key
}

func (b bench) expectSeats(t *testing.T, o order, want string) {
	t.Helper()
	if got := b.db.Admin.Value("SELECT id FROM "+tableOf(o.Way)+" WHERE holder = $1 ORDER BY id", o.Holder); got != want {
		t.Errorf("%v: the holder has seats %q, want %q", o, got, want)
	}
}

// book has the client take seats 9, 10 and 11, whose order as text differs from their order as numbers.
func (b bench) book(t *testing.T, way, holder string) reply {
	t.Helper()
	o := order{way, holder, []int{9, 10, 11}}
	r := b.client.must(t, o, "")
	b.expectSeats(t, o, "9,10,11")
	return r
}

func (b bench) ordinaryWork(t *testing.T, ways []string) {
	b.client.must(t, order{Way: "tour", Seats: []int{}}, "")
	const outcome = `SELECT (SELECT string_agg(name || '=' || credit, ' ') FROM users),
		(SELECT string_agg(id || '=' || holder, ' ') FROM seats), (SELECT count(DISTINCT body) FROM notes)`
	if got, want := b.db.Admin.Value(outcome), "ann=70|3=ann|500"; got != want {
		t.Errorf("the tour left %q, want %q", got, want)
	}
	// Some drivers change to named statements and binary values only after five runs.
	for round := range 3 {
		for _, way := range ways {
			b.book(t, way, fmt.Sprint(way, round))
		}
	}

	report := b.proxy.Report()
	if len(report.Findings) > 0 || b.proxy.Metric("pglockorder_violations_total") > 0 {
		t.Errorf("findings: %+v", report.Findings)
	}
	testbed.Lacks(t, b.proxy.Log.String(), "lock order violation", `"level":"warn"`, `"level":"error"`)
	all, full := b.proxy.Metric("pglockorder_statements_total"), b.proxy.Metric(`pglockorder_statements_total{analysis="full"}`)
	if full != all || full < float64(3*len(ways)) {
		t.Errorf("%v of %v statements were analysed in full; gaps: %+v", full, all, report.Gaps)
	}
}

func (b bench) violation(t *testing.T, way string) {
	rejections := func() float64 { return b.proxy.Metric(`pglockorder_violations_total{action="reject",rule="row_order"`) }
	before, counted := b.book(t, way, "before"), rejections()
	o := order{way, "rejected", []int{8, 10, 9, 11}}
	r := b.client.must(t, o, "LK001")
	b.expectSeats(t, o, "")
	if r.Constraint != "row_order" {
		t.Errorf("the constraint is %q", r.Constraint)
	}
	testbed.Contains(t, r.Message, "lock order violation (row_order)")
	testbed.Contains(t, r.Detail, "holds  "+subject(way, 10), "wants  "+subject(way, 9))
	testbed.Contains(t, r.Hint, "order")
	if got := rejections() - counted; got != 1 {
		t.Errorf("%v rejections were counted", got)
	}
	testbed.Eventually(t, "the log has both keys", func() bool {
		for _, e := range b.proxy.Events("lock order violation") {
			if e.Action == "reject" && maps.Equal(e.Held.Key, keyOf(way, 10)) && maps.Equal(e.Requested.Key, keyOf(way, 9)) {
				return true
			}
		}
		return false
	})
	if after := b.book(t, way, "after"); after.PID != before.PID || after.PID == 0 {
		t.Errorf("the connection was process %d, and is now %d", before.PID, after.PID)
	}
}

func subject(way string, seat int) string {
	var parts []string
	key := keyOf(way, seat)
	for _, column := range []string{"show", "starts", "section", "price", "id"} {
		if value, ok := key[column]; ok {
			parts = append(parts, column+"="+value)
		}
	}
	return tableOf(way) + "(" + strings.Join(parts, ", ") + ")"
}

// deadlock makes the client the victim: a gate keeps it at seat 10 until the rival holds 11 and waits for 9.
func (b bench) deadlock(t *testing.T, way, mode string) {
	take := func(seat int) string {
		where := fmt.Sprint("id = ", seat)
		if way == "typed" {
			where += " AND show = '" + show + "' AND starts = '2030-05-17 19:30Z' AND section = 'Grün' AND price = 12.5"
		}
		return "UPDATE " + tableOf(way) + " SET holder = 'rival' WHERE " + where
	}
	gate := b.db.Connect(t)
	// An error shows the other party's statements only if both have the same role.
	rival := b.proxy.Connect(t, "user=app", "password=app-password", "application_name=rival")
	rival.Must("SELECT be_patient()")
	gate.Must("BEGIN; " + take(10))
	rival.Must("BEGIN; " + take(11))

	o := order{way, "victim", []int{9, 10, 11}}
	var r reply
	done := make(chan error, 1)
	go func() {
		var err error
		r, err = b.client(o)
		done <- err
	}()
	testbed.Eventually(t, "the client waits at the gate", func() bool {
		return len(done) > 0 || b.db.Admin.Value("SELECT 1 FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))", gate.Process()) != ""
	})
	waiting := rival.Start(take(9))
	b.db.AwaitBlocked(rival)
	gate.Must("ROLLBACK")
	waiting.Must()
	rival.Must("ROLLBACK")
	testbed.Must(t, <-done)

	if r.Code != "40P01" {
		t.Fatalf("got %+v, want 40P01", r)
	}
	b.expectSeats(t, o, "")
	_, cycle, _ := strings.Cut(r.Detail, "Lock cycle, reconstructed by pglockorder:")
	own, other, _ := strings.Cut(cycle, "Process "+rival.Process()+" (rival)")
	testbed.Contains(t, own, "this transaction", "holds  "+subject(way, 9), "wants  "+subject(way, 11))
	testbed.Contains(t, other, "holds  "+tableOf(way), "wants  "+tableOf(way))
	testbed.Contains(t, r.Hint, "key order")
	if mode == "shadow" {
		testbed.Contains(t, r.Detail, "waits for ShareLock on transaction")
	}
	b.book(t, way, "retried")
}
