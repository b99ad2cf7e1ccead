// Package compatibility holds today's program to what users stored with each release. The folders of testdata are named after
// releases, whose programs wrote the states, baselines, findings and fingerprints there, from the SQL there. Never write them again.
package compatibility

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/offline"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// releases gives the number of errors that each one's baseline accepts of its traffic.
var releases = map[string]int{"31804f8": 4, "8a0cbd4": 8}

func eachRelease(t *testing.T, test func(t *testing.T, release string)) {
	for release := range releases {
		t.Run(release, func(t *testing.T) { test(t, release) })
	}
}

func read(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile("testdata/" + name)
	testbed.Must(t, err)
	return string(content)
}

func reportOn(t *testing.T, state string) *predict.Report {
	t.Helper()
	loaded, err := store.Load("testdata/" + state)
	testbed.Must(t, err)
	return predict.Analyse(loaded)
}

func summarise(findings []predict.Finding) (lines []string) {
	for _, f := range findings {
		lines = append(lines, fmt.Sprint(f.ID, " ", f.Kind, " ", f.Tables, " ", f.Count, " ", f.Statements))
	}
	slices.Sort(lines)
	return lines
}

func TestConfigLoads(t *testing.T) {
	cfg, err := config.Load(config.Flags{Config: "testdata/31804f8/config.yaml", Upstream: "dbname=shop"})
	testbed.Must(t, err)
	var order []string
	for _, entry := range cfg.Order {
		order = append(order, entry.Table)
	}
	if got := strings.Join(order, " "); got != "billing.invoices cart_items pg_advisory seats users" {
		t.Errorf("the order is %s", got)
	}
}

func TestStateGivesTheSameFindings(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		var released predict.Report
		testbed.Must(t, json.Unmarshal([]byte(read(t, release+"/findings.json")), &released))
		today := reportOn(t, release+"/state.json")
		got, want := summarise(today.Parts), summarise(released.Findings)
		if len(want) == 0 || !slices.Equal(got, want) {
			t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		if today.Coverage != released.Coverage || len(today.Gaps) != len(released.Gaps) {
			t.Errorf("the coverage was %+v, and is %+v", released.Coverage, today.Coverage)
		}
	})
}

// A proxy writes the state that it has opened in today's format, and nothing may go on the way.
func TestStateOutlivesBeingWrittenAgain(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		opened := reportOn(t, release+"/state.json")
		var written bytes.Buffer
		testbed.Must(t, opened.Original.Write(&written))
		again, err := store.Read(&written)
		testbed.Must(t, err)
		if got, want := summarise(predict.Analyse(again).Parts), summarise(opened.Parts); !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestStateGivesTheSameSuggestion(t *testing.T) {
	if got, want := predict.Suggest(reportOn(t, "8a0cbd4/state.json").Original), read(t, "8a0cbd4/suggested.yaml"); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

// The release wrote this file after inserts under two foreign keys to one table, and then refused it.
func TestStateWithAnUnsoundEdgeOpens(t *testing.T) {
	r := reportOn(t, "31804f8/state-two-keys.json")
	crossing := func(f predict.Finding) bool {
		return f.Kind == store.PotentialDeadlock && slices.Equal(f.Tables, []string{"seats", "users"})
	}
	if !slices.ContainsFunc(r.Findings, crossing) || r.Applications[0].Transactions != 3 {
		t.Errorf("got %+v", r)
	}
}

func TestFingerprintsStay(t *testing.T) {
	plans := planner.NewCache()
	defer plans.Close()
	want := strings.Fields(read(t, "31804f8/fingerprints.txt"))
	statements := slices.Collect(strings.Lines(read(t, "31804f8/statements.sql")))
	if len(statements) != len(want) {
		t.Fatalf("%d statements for %d fingerprints", len(statements), len(want))
	}
	for i, sql := range statements {
		var st lexer.Statement
		st.Scan([]byte(sql), 0, lexer.Dialect{})
		plan := plans.Make(&st, offline.Schema(nil), planner.NewPath("", "", nil))
		if got := event.Fingerprint(plan.Fingerprint).String(); got != want[i] {
			t.Errorf("%s: got %s, want %s", sql, got, want[i])
		}
	}
}

func TestBaselineAcceptsItsTraffic(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		db, folder := testbed.NewDatabase(t, read(t, release+"/schema.sql")), "testdata/"+release
		check := func(args ...string) (string, error) {
			args = append([]string{"check", "--upstream", db.DSN(), "--config", folder + "/config.yaml"}, args...)
			command := exec.CommandContext(t.Context(), testbed.Binary(t), append(args, "--", db.Server.Bin+"/psql", "-q", "-f", folder+"/traffic.sql")...)
			output, err := command.CombinedOutput()
			return string(output), err
		}
		if output, err := check(); err == nil {
			t.Fatalf("it passes with no baseline:\n%s", output)
		}
		output, err := check("--baseline", folder+"/baseline.json")
		if err != nil {
			t.Errorf("%v:\n%s", err, output)
		}
		testbed.Contains(t, output, fmt.Sprintf("accepts %d errors", releases[release]))
	})
}

func TestTwoForeignKeysToOneTableLeaveAStateThatOpens(t *testing.T) {
	db := testbed.NewDatabase(t, read(t, "31804f8/schema.sql"))
	p := db.Proxy(t, "")
	p.Connect(t).Must(read(t, "31804f8/two-keys.sql"))
	_, written := p.Get("/api/state")
	state, err := store.Read(strings.NewReader(written))
	testbed.Must(t, err)
	for _, want := range []store.Way{{Direction: store.Rising, Key: "org\tid", Column: 1}, {Direction: store.Rising, Key: "id"}} {
		if !slices.ContainsFunc(state.Edges, func(e *store.Edge) bool { return e.Way == want }) {
			t.Errorf("no edge goes %+v", want)
		}
	}
}
