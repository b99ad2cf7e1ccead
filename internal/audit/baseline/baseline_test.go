package baseline_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/testbed/offline"
)

// crossing is a transaction that updates row 1 of each table in turn.
func crossing(tables ...string) string {
	var statements []string
	for _, table := range tables {
		statements = append(statements, "UPDATE "+table+" SET n = 1 WHERE id = 1")
	}
	return strings.Join(statements, "; ")
}

func audit(transactions ...string) *predict.Report {
	return offline.Audit(offline.Schema(nil), transactions...)
}

var (
	ringOfTAndU = []string{crossing("t", "u"), crossing("t", "u"), crossing("u", "t")}
	ringOfVAndW = []string{crossing("v", "w"), crossing("v", "w"), crossing("w", "v")}
)

const gate = "SELECT pg_advisory_xact_lock(1); "

// failures lists the tables of each finding that a baseline does not accept.
func failures(b *baseline.Baseline, transactions ...string) (tables []string) {
	for _, f := range b.Judge(audit(transactions...), predict.Likely).Failures {
		tables = append(tables, strings.Join(slices.Sorted(slices.Values(f.Tables)), " "))
	}
	return tables
}

func TestJudge(t *testing.T) {
	accepted := baseline.New(audit(ringOfTAndU...), predict.Likely)
	const deletesT = "UPDATE u SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 1"
	for _, c := range []struct {
		name         string
		baseline     *baseline.Baseline
		transactions []string
		want         []string
	}{
		{"no baseline", nil, ringOfTAndU, []string{"t u"}},
		{"the same traffic", accepted, ringOfTAndU, nil},
		{"a part of it", accepted, ringOfTAndU[2:], nil},
		{"the other direction has become the commoner", accepted, slices.Concat(ringOfTAndU, ringOfTAndU[2:], ringOfTAndU[2:]), nil},
		{"a new ring", accepted, slices.Concat(ringOfTAndU, ringOfVAndW), []string{"v w"}},
		{"a new statement in the accepted ring", accepted, append(slices.Clone(ringOfTAndU), deletesT), []string{"t u"}},
		{"a new statement against the order, with no ring in this run", accepted, []string{deletesT}, []string{"t u"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := failures(c.baseline, c.transactions...); !slices.Equal(got, c.want) {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestAStepThatLosesItsGateIsNew(t *testing.T) {
	gated := []string{gate + crossing("t", "u"), gate + crossing("t", "u"), gate + crossing("u", "t")}
	accepted := baseline.New(audit(gated...), predict.Likely)
	if got := failures(accepted, gated...); got != nil {
		t.Errorf("with the gate: got %q", got)
	}
	if got := failures(accepted, ringOfTAndU...); !slices.Equal(got, []string{"t u"}) {
		t.Errorf("without it: got %q", got)
	}
}

func TestAnUpdateOnlyAdds(t *testing.T) {
	first := baseline.New(audit(ringOfTAndU...), predict.Likely)
	both := first.With(audit(ringOfVAndW...), predict.Likely)
	if got := failures(both, slices.Concat(ringOfTAndU, ringOfVAndW)...); got != nil {
		t.Errorf("got %q", got)
	}
	if lost := first.Without(both); lost != nil {
		t.Errorf("it lost %q", lost)
	}
	unseen := both.Unseen(audit(ringOfVAndW...))
	if len(unseen) == 0 || len(unseen) != len(first.Steps) {
		t.Errorf("want the first run's %d steps, got %q", len(first.Steps), unseen)
	}
}

func TestAFileIsTheSameWhateverTheOrderOfTheTests(t *testing.T) {
	save := func(transactions []string) (path, text string) {
		path = filepath.Join(t.TempDir(), "baseline.json")
		if err := baseline.New(audit(transactions...), predict.Likely).Save(path); err != nil {
			t.Fatal(err)
		}
		content, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return path, string(content)
	}
	transactions := slices.Concat(ringOfTAndU, ringOfVAndW)
	path, text := save(transactions)
	slices.Reverse(transactions)
	if _, reversed := save(transactions); reversed != text {
		t.Errorf("got\n%s\nand\n%s", text, reversed)
	}

	loaded, err := baseline.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	if got := failures(loaded, transactions...); got != nil {
		t.Errorf("the file does not accept %q", got)
	}
}
