package planner_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/sql/redact"
	"pglockorder/internal/testbed/offline"
	"pglockorder/policy/lock"
)

// TestLocks plays the files in testdata/locks. `go test -rewrite` writes their output anew.
//
//	schema   DDL, which offline.ReadSchema reads
//	locks    each line is a statement; it is printed with the locks that it asks for, in the order of its plan
func TestLocks(t *testing.T) {
	datadriven.Walk(t, "testdata/locks", func(t *testing.T, path string) {
		var schema *planner.Schema
		plans := planner.NewCache()
		defer plans.Close()
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			switch d.Cmd {
			case "schema":
				var err error
				if schema, err = offline.ReadSchema(d.Input, nil); err != nil {
					t.Fatal(err)
				}
				return "ok"
			case "locks":
				var out strings.Builder
				for sql := range strings.SplitSeq(d.Input, "\n") {
					out.WriteString(sql + "\n" + describeLocks(plans, schema, sql))
				}
				return out.String()
			}
			t.Fatalf("unknown command %q", d.Cmd)
			return ""
		})
	})
}

func describeLocks(plans *planner.Cache, schema *planner.Schema, sql string) string {
	var st lexer.Statement
	st.Scan([]byte(sql), 0, lexer.Dialect{})
	var binder planner.Binder
	bound := binder.Bind(plans.Make(&st, schema, planner.NewPath("public", "", nil)), &planner.Args{Statement: &st})

	var out strings.Builder
	for _, request := range bound.Requests {
		fmt.Fprintf(&out, "  %s %s: %s\n", describeRows(request), request.Mode, strings.Join(traits(request), ", "))
	}
	if bound.Plan.Learns {
		out.WriteString("  its result names the rows\n")
	}
	if bound.Plan.Hidden {
		out.WriteString("  it may take other locks\n")
	}
	if bound.Plan.Gap != "" {
		fmt.Fprintf(&out, "  gap: %s\n", bound.Plan.Gap)
	}
	return out.String()
}

func describeRows(request lock.Request) string {
	switch {
	case request.Mode.OnTable():
		return request.Table.Name
	case !request.Named:
		return request.Table.Name + "(?)"
	case len(request.Rows) == 0:
		return request.Table.Name + "(no row)"
	}
	view := redact.View{Values: config.AllValues}
	var rows []string
	for _, row := range request.Rows {
		rows = append(rows, view.Lock(event.ClaimOf(&request.Claim), row, event.ShownStatement{}).Subject())
	}
	return strings.Join(rows, " ")
}

// traits lists what takes the lock, and then whatever sets it apart from a plain one.
func traits(request lock.Request) []string {
	origin, _ := request.Origin.MarshalText()
	all := []string{string(origin)}
	note := func(has bool, trait string) {
		if has {
			all = append(all, trait)
		}
	}
	several := !request.Mode.OnTable() && !request.Single && (!request.Named || len(request.Rows) > 1)
	note(several && request.Sequence == lock.Listed, "as listed")
	note(several && request.Sequence == lock.Sorted, "in key order")
	note(several && request.Sequence == lock.Reversed, "against key order")
	note(several && request.Sequence == lock.Unordered, "in any order")
	note(request.Sequence == lock.Fed, "locked by its subquery")
	note(request.NoWait, "never waits")
	note(request.Deferred, "at COMMIT")
	note(request.Session, "for the session")
	note(request.MayRekey, "FOR UPDATE if the key changes")
	note(request.Rewritten, "only if the value changes")
	note(request.Doubtful, "perhaps")
	if request.Via != nil {
		all = append(all, "in "+request.Via.String())
	}
	return all
}
