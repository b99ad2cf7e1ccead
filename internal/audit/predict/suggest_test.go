package predict_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed/offline"
	"pglockorder/policy/lock"
)

func TestNoGateIsSuggestedForATableThatHasDeadlocked(t *testing.T) {
	const gate = "SELECT 1 FROM u WHERE id = 1 FOR UPDATE; "
	state := offline.Audit(offline.Schema(nil),
		gate+"UPDATE t SET n = 1 WHERE id = 1; UPDATE t SET n = 1 WHERE id = 2",
		gate+"UPDATE t SET n = 1 WHERE id = 2; UPDATE t SET n = 1 WHERE id = 1",
	).Original
	if suggestion := predict.Suggest(state); !strings.Contains(suggestion, "guarded_by: u") {
		t.Errorf("the gate is missing from:\n%s", suggestion)
	}
	state.AddObservation("id", &store.Observation{Kind: store.Deadlock, Tables: []string{"t"}, Tally: store.Tally{Count: 46}})
	if suggestion := predict.Suggest(state); strings.Contains(suggestion, "guarded_by") {
		t.Errorf("the gate is still in:\n%s", suggestion)
	}
}

// BenchmarkSuggestScale reports how many times as long ten times the tables take, with all of them in the configured order.
func BenchmarkSuggestScale(b *testing.B) {
	timeOf := func(tables int) time.Duration {
		state := store.NewState()
		var previous store.End
		for i := range tables {
			name := state.AddTable(&lock.Table{Schema: "public", Name: fmt.Sprint("t", i), Rank: i + 1})
			state.Order = append(state.Order, store.Listing{Table: name})
			end := store.End{Table: name, Mode: lock.ForUpdate, Origin: lock.Update}
			if i > 0 {
				state.AddEdge(&store.Edge{EdgeKey: store.EdgeKey{Held: previous, Wants: end}, Tally: store.Tally{Count: 1}, Uses: []store.Use{{}}})
			}
			previous = end
		}
		began := time.Now()
		predict.Suggest(state)
		return time.Since(began)
	}
	var small, large time.Duration
	for b.Loop() {
		small += timeOf(1000)
		large += timeOf(10_000)
	}
	b.ReportMetric(float64(large)/float64(small), "times")
}
