// Package compatibility holds today's program to what users stored with a release. The released program wrote the
// config, the states, the baseline, the findings and the fingerprints in testdata, from the SQL there. Never write them again.
package compatibility

import (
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
	"pglockorder/internal/offline"
	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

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
	cfg, err := config.Load(config.Flags{Config: "testdata/config.yaml", Upstream: "dbname=shop"})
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
	var released predict.Report
	testbed.Must(t, json.Unmarshal([]byte(read(t, "findings.json")), &released))
	got, want := summarise(reportOn(t, "state.json").Findings), summarise(released.Findings)
	if len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// The release wrote this file after inserts under two foreign keys to one table, and then refused it.
func TestStateWithAnUnsoundEdgeOpens(t *testing.T) {
	r := reportOn(t, "state-two-keys.json")
	crossing := func(f predict.Finding) bool {
		return f.Kind == store.PotentialDeadlock && slices.Equal(f.Tables, []string{"seats", "users"})
	}
	if !slices.ContainsFunc(r.Findings, crossing) || r.Applications[0].Transactions != 3 {
		t.Errorf("got %+v", r)
	}
}

func TestFingerprintsStay(t *testing.T) {
	plans := statement.NewCache()
	defer plans.Close()
	want := strings.Fields(read(t, "fingerprints.txt"))
	statements := slices.Collect(strings.Lines(read(t, "statements.sql")))
	if len(statements) != len(want) {
		t.Fatalf("%d statements for %d fingerprints", len(statements), len(want))
	}
	for i, sql := range statements {
		var st sqltext.Statement
		st.Scan([]byte(sql), 0, sqltext.Dialect{})
		plan := plans.Make(&st, offline.Schema(nil), statement.NewPath("", "", nil))
		if got := event.Fingerprint(plan.Fingerprint).String(); got != want[i] {
			t.Errorf("%s: got %s, want %s", sql, got, want[i])
		}
	}
}

func TestBaselineAcceptsItsTraffic(t *testing.T) {
	db := testbed.NewDatabase(t, read(t, "schema.sql"))
	check := func(args ...string) (string, error) {
		args = append([]string{"check", "--upstream", db.DSN(), "--config", "testdata/config.yaml"}, args...)
		command := exec.CommandContext(t.Context(), testbed.Binary(t), append(args, "--", db.Server.Bin+"/psql", "-q", "-f", "testdata/traffic.sql")...)
		output, err := command.CombinedOutput()
		return string(output), err
	}
	if output, err := check(); err == nil {
		t.Fatalf("it passes with no baseline:\n%s", output)
	}
	output, err := check("--baseline", "testdata/baseline.json")
	if err != nil {
		t.Errorf("%v:\n%s", err, output)
	}
	testbed.Contains(t, output, "accepts 7 errors")
}

func TestTwoForeignKeysToOneTableLeaveAStateThatOpens(t *testing.T) {
	db := testbed.NewDatabase(t, read(t, "schema.sql"))
	p := db.Proxy(t, "")
	p.Connect(t).Must(read(t, "two-keys.sql"))
	_, written := p.Get("/api/state")
	state, err := store.Read(strings.NewReader(written))
	testbed.Must(t, err)
	for _, want := range []store.Way{{Direction: store.Rising, Key: "org\tid", Column: 1}, {Direction: store.Rising, Key: "id"}} {
		if !slices.ContainsFunc(state.Edges, func(e *store.Edge) bool { return e.Way == want }) {
			t.Errorf("no edge goes %+v", want)
		}
	}
}
