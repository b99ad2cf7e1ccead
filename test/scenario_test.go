package test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"go.yaml.in/yaml/v3"

	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
)

// A scenario is a file of testdata/scenarios, whose README has the format.
type scenario struct {
	About, Needs, Schema string
	Order                yaml.Node
	Deadlocks            bool
	Predicted            string
	SimpleOnly           bool `yaml:"simple_only"`
	Tolerates            []string
	Steps                []scenarioStep
}

type scenarioStep struct {
	A, B, C         string
	Args            []string
	Violates, Fails string
	Late, Culprit   bool
}

func marker(step int) string { return fmt.Sprintf("/* step %d */", step+1) }

// A style is the way in which a family of drivers sends values.
type style string

const (
	inlined style = "simple"
	asText  style = "text"
	binary  style = "binary"
)

// TestScenarios plays each scenario once per mode, and once with no overlap. The styles rotate, so that each scenario meets all three.
func TestScenarios(t *testing.T) {
	for n, path := range scenarioPaths(t) {
		t.Run(scenarioName(path), func(t *testing.T) {
			t.Parallel()
			s := loadScenario(t, path)
			s.skipUnlessMet(t)
			for i, mode := range []string{"shadow", "guard", "enforce"} {
				how := s.style(n + i)
				t.Run(mode+"-"+string(how), func(t *testing.T) { s.run(t, mode, how) })
			}
			t.Run("predict", func(t *testing.T) { s.expectPrediction(t, s.style(n)) })
		})
	}
}

func scenarioPaths(t *testing.T) []string {
	paths, err := filepath.Glob("testdata/scenarios/*/*.yaml")
	if err != nil || len(paths) == 0 {
		t.Fatal("no scenarios", err)
	}
	return paths
}

func scenarioName(path string) string { return strings.TrimSuffix(filepath.Base(path), ".yaml") }

func loadScenario(t *testing.T, path string) (s *scenario) {
	text, err := os.ReadFile(path)
	testbed.Must(t, err)
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	testbed.Must(t, decoder.Decode(&s))
	return s
}

func (s *scenario) skipUnlessMet(t *testing.T) {
	if s.Needs != "" && testbed.NewDatabase(t, "").Admin.Value("SELECT "+s.Needs) != "t" {
		t.Skip("this server does not meet " + s.Needs)
	}
}

// style takes the three styles in turn.
func (s *scenario) style(turn int) style {
	if s.SimpleOnly {
		return inlined
	}
	return []style{inlined, asText, binary}[turn%3]
}

func (s *scenario) moves(t *testing.T, db *testbed.Database, how style) []move {
	moves := make([]move, len(s.Steps))
	for i, step := range s.Steps {
		sqls := []string{step.A, step.B, step.C}
		client := slices.IndexFunc(sqls, func(sql string) bool { return sql != "" })
		moves[i] = move{client, how.sender(t, db, marker(i)+" "+sqls[client], step.Args)}
	}
	return moves
}

func (s *scenario) config(t *testing.T, mode string) string {
	settings := struct {
		Mode  string
		Order *yaml.Node `yaml:",omitempty"`
		Rules map[string]string
		DDL   map[string]string
	}{Mode: mode, Rules: map[string]string{}, DDL: map[string]string{}}
	if mode == "guard" {
		settings.DDL["lock_timeout"] = "1m" // above deadlock_timeout, as by default
	}
	if !s.Order.IsZero() {
		settings.Order = &s.Order
	}
	for _, step := range s.Steps {
		if step.Violates != "" && !step.Late && mode == "enforce" {
			settings.Rules[step.Violates] = "reject"
		}
	}
	text, err := yaml.Marshal(settings)
	testbed.Must(t, err)
	return string(text)
}

func (s *scenario) run(t *testing.T, mode string, how style) {
	db := testbed.NewDatabase(t, s.Schema)
	if s.Deadlocks && mode == "guard" {
		db.Admin.Must("ALTER DATABASE " + db.Name + " SET deadlock_timeout = '20s'")
	}
	p := db.Proxy(t, s.config(t, mode))
	failures := interleave(t, db, p.Endpoint, s.moves(t, db, how))
	p.Stop()

	victim := slices.IndexFunc(failures, func(f *pgconn.PgError) bool { return testbed.Code(f) == "40P01" })
	if first := slices.IndexFunc(s.Steps, func(st scenarioStep) bool { return st.Violates != "" && !st.Late }); mode == "enforce" && first >= 0 {
		if got := failures[first]; testbed.Code(got) != "LK001" || got.ConstraintName != s.Steps[first].Violates || victim >= 0 {
			t.Errorf("want step %d rejected by %s and no deadlock; got %v", first+1, s.Steps[first].Violates, failures)
		}
		return
	}
	for i, f := range failures {
		if code := testbed.Code(f); code != s.Steps[i].Fails && (!s.Deadlocks || code != "40P01" && code != "25P02") {
			t.Errorf("step %d: got %v, want %q", i+1, f, s.Steps[i].Fails)
		}
	}
	s.expectViolations(t, p.Events("lock order violation"))
	if s.Deadlocks && victim < 0 {
		t.Error("nothing deadlocked")
	} else if s.Deadlocks {
		logged := p.Events("deadlock")
		at := slices.IndexFunc(logged, func(e testbed.Event) bool { return strings.Contains(failures[victim].Detail, string(e.ID)) })
		if at < 0 {
			t.Fatalf("the log lacks the id in:\n%s", failures[victim].Detail)
		}
		s.expectCycle(t, mode, failures[victim], logged[at])
	}
}

func (s *scenario) expectViolations(t *testing.T, logged []testbed.Event) {
	shown := map[string]bool{} // by rule; repeats are not all logged
	for i, step := range s.Steps {
		if step.Violates != "" {
			shown[step.Violates] = shown[step.Violates] || slices.ContainsFunc(logged, func(e testbed.Event) bool {
				return e.Rule == step.Violates && strings.Contains(e.Requested.Text, marker(i))
			})
		}
	}
	for rule, ok := range shown {
		if !ok {
			t.Errorf("%s was not logged", rule)
		}
	}
	for _, e := range logged {
		if !s.Deadlocks && len(shown) == 0 && !slices.Contains(s.Tolerates, e.Rule) {
			t.Errorf("false alarm: %s on %s", e.Rule, e.Requested.Text)
		}
	}
}

func (s *scenario) expectCycle(t *testing.T, mode string, failure *pgconn.PgError, logged testbed.Event) {
	// The server fails the second of two upgrades of a table lock before it has waited at all.
	first, last := logged.Cycle[0].Wants, logged.Cycle[len(logged.Cycle)-1].Wants
	atOnce := first.Table == last.Table && first.Mode.OnTable()
	if byProxy := failure.Routine == "pglockorder"; byProxy && mode == "shadow" || !byProxy && mode == "guard" && !atOnce {
		t.Errorf("the cycle was broken by %s", failure.Routine)
	}
	var holders string
	for _, party := range logged.Cycle {
		holders += party.Holds.Text
	}
	victim := logged.Cycle[0]
	withholds := slices.ContainsFunc(logged.Cycle, func(p event.Party) bool { return p.ChangedRole })
	for i, step := range s.Steps {
		if !step.Culprit {
			continue
		}
		testbed.Contains(t, holders, marker(i))
		if withholds && !strings.Contains(victim.Holds.Text, marker(i)) {
			testbed.Lacks(t, failure.Detail, marker(i))
		} else {
			testbed.Contains(t, failure.Detail, marker(i))
		}
	}
}

var parameter = regexp.MustCompile(`\$\d+`)

// sender asks the server for the types of the arguments, and for their binary form.
func (how style) sender(t *testing.T, db *testbed.Database, sql string, args []string) func(context.Context, *testbed.Conn) error {
	values, literals := make([][]byte, len(args)), make([]string, len(args))
	var formats []int16
	if how == binary {
		formats = []int16{1}
	}
	for i, arg := range args {
		described, err := db.Admin.Prepare(t.Context(), "", sql, nil)
		testbed.Must(t, err)
		oid := described.ParamOIDs[i]
		if values[i] = []byte(arg); how == binary {
			echo := db.Admin.ExecParams(t.Context(), "SELECT $1", values[i:i+1], []uint32{oid}, nil, formats).Read()
			testbed.Must(t, echo.Err)
			values[i] = echo.Rows[0][0]
		}
		literals[i] = db.Admin.Value("SELECT CASE WHEN typcategory = 'N' AND $2 !~ '^-' THEN $2 ELSE quote_literal($2) END FROM pg_type WHERE oid = $1", fmt.Sprint(oid), arg)
	}
	return func(ctx context.Context, c *testbed.Conn) error {
		switch how {
		case inlined:
			return c.Exec(ctx, parameter.ReplaceAllStringFunc(sql, func(name string) string {
				if n, _ := strconv.Atoi(name[1:]); n <= len(args) {
					return literals[n-1]
				}
				return name
			})).Close()
		case asText:
			return c.ExecParams(ctx, sql, values, nil, nil, nil).Read().Err
		}
		name := sql[:strings.Index(sql, "*/")]
		if _, err := c.Prepare(ctx, name, sql, nil); err != nil {
			return err
		}
		return c.ExecPrepared(ctx, name, values, formats, formats).Read().Err
	}
}

// A move is something that one of several clients sends.
type move struct {
	client int
	send   func(context.Context, *testbed.Conn) error
}

func says(client int, sql string) move {
	return move{client, func(ctx context.Context, c *testbed.Conn) error { return c.Exec(ctx, sql).Close() }}
}

// interleave makes the moves in order, and returns their errors. A move that waits for a lock is left waiting,
// and its client's later moves queue behind it.
func interleave(t testing.TB, db *testbed.Database, through testbed.Endpoint, moves []move) []*pgconn.PgError {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Timeout)
	failures := make([]*pgconn.PgError, len(moves))
	conns, latest := map[int]*testbed.Conn{}, map[int]chan struct{}{}
	defer func() {
		cancel()
		for client, c := range conns {
			<-latest[client]
			c.Close()
		}
	}()
	busy := func() (pids []string) {
		for client, done := range latest {
			select {
			case <-done:
			default:
				pids = append(pids, conns[client].Process())
			}
		}
		slices.Sort(pids)
		return pids
	}
	for i, m := range moves {
		if conns[m.client] == nil {
			conns[m.client], latest[m.client] = through.Connect(t, "application_name="+string(rune('a'+m.client))), make(chan struct{})
			close(latest[m.client])
		}
		c, previous, done := conns[m.client], latest[m.client], make(chan struct{})
		latest[m.client] = done
		go func() {
			defer close(done)
			<-previous
			err := m.send(ctx, c)
			if failures[i], _ = errors.AsType[*pgconn.PgError](err); err != nil && (failures[i] == nil || c.TxStatus() == 'T') {
				t.Errorf("move %d: %v, with transaction status %c", i+1, err, cmp.Or(c.TxStatus(), '?'))
			}
		}()
		testbed.Eventually(t, fmt.Sprintf("move %d ends or waits", i+1), func() bool {
			pids := busy()
			for range 2 { // the server's answer is not one snapshot
				if len(pids) > 0 && !allWait(db, pids) {
					return false
				}
			}
			return slices.Equal(pids, busy())
		})
	}
	if len(busy()) > 0 {
		t.Fatal("a client is still waiting after the last move")
	}
	return failures
}

// allWait reports whether each process waits for a lock, and none in a cycle that the server is yet to break.
func allWait(db *testbed.Database, pids []string) bool {
	return db.Admin.Value(`WITH RECURSIVE waits AS MATERIALIZED (SELECT pid, pg_blocking_pids(pid) AS blockers FROM unnest($1::int[]) pid),
		behind (pid, blocker) AS (SELECT pid, unnest(blockers) FROM waits
			UNION SELECT b.pid, unnest(w.blockers) FROM behind b JOIN waits w ON w.pid = b.blocker)
		SELECT NOT EXISTS (SELECT FROM waits WHERE blockers = '{}') AND NOT EXISTS (SELECT FROM behind WHERE pid = blocker)`,
		"{"+strings.Join(pids, ",")+"}") == "t"
}
