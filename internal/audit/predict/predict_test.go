package predict_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/testbed/offline"
)

// TestFindings plays the files in testdata. `go test -rewrite` writes their output anew.
//
//	schema     DDL, which offline.ReadSchema reads
//	findings   each line is a transaction, as offline.Audit takes it; each command starts with an empty state
func TestFindings(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var schema *planner.Schema
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			switch d.Cmd {
			case "schema":
				var err error
				if schema, err = offline.ReadSchema(d.Input, nil); err != nil {
					t.Fatal(err)
				}
				return "ok"
			case "findings":
				return describe(offline.Audit(schema, strings.Split(d.Input, "\n")...))
			}
			t.Fatalf("unknown command %q", d.Cmd)
			return ""
		})
	})
}

// describe begins with how much traffic was seen, so that a report with no finding shows that it had something to judge.
func describe(r *predict.Report) string {
	var out strings.Builder
	var transactions int64
	for _, application := range r.Applications {
		transactions += application.Transactions
	}
	fmt.Fprintf(&out, "transactions: %d, not analysed: %d, findings: %d\n", transactions, r.Coverage.None, len(r.Findings))
	for _, f := range r.Findings {
		fmt.Fprintf(&out, "%s %s, %s: %s\n", f.Severity, f.Kind, f.Evidence, f.Summary)
		for _, folded := range f.Also {
			fmt.Fprintf(&out, "  also %s %s: %s\n", folded.Severity, folded.Kind, folded.Summary)
		}
		for _, party := range f.Interleaving {
			fmt.Fprintf(&out, "  takes %s\n    waits in %s\n", party.Takes.Statement, party.WaitsFor.Statement)
		}
		fmt.Fprintf(&out, "  fix: %s\n", f.Fix)
	}
	return out.String()
}
