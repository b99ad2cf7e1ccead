package store_test

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.yaml.in/yaml/v3"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
)

func TestAdviceLeavesRoomForErrors(t *testing.T) {
	s := store.NewState()
	for n := range store.MaxObservations + 1 {
		s.AddObservation(fmt.Sprint(n), &store.Observation{Severity: store.Advice, Tally: store.Tally{Count: 1, First: time.Now()}})
	}
	s.AddObservation("late", &store.Observation{Severity: store.Error})
	if r := predict.Analyse(s); len(r.Errors()) != 1 || len(r.Findings) > store.MaxObservations || !r.Incomplete {
		t.Errorf("%d errors in %d findings, incomplete: %v", len(r.Errors()), len(r.Findings), r.Incomplete)
	}
}

// FuzzRead checks that whatever is accepted can be reported on, suggested from, and written back with the same meaning.
func FuzzRead(f *testing.F) {
	first, err := os.ReadFile("../../../test/audit/testdata/state-v1.json")
	if err != nil {
		f.Fatal(err)
	}
	const head = `{"format":"pglockorder state","version":1,`
	f.Add(first)
	f.Add([]byte(head + `"gaps":{"1":null}}`))
	f.Add([]byte(head + `"dictionary":["","a","b","FOR UPDATE","update","1","falling"],"edges":[` +
		`[0,1,3,4,0,2,3,4,0,0,0,0,0,0,0,1,9,9,0,1,0,5,0,5,1],[0,2,3,4,0,1,3,4,0,0,0,0,0,0,1,1,3,0,0,0,1,9,9,0,1,0,5,0,5,1],[0,1,3,4,0,1,3,4,0,6,2,0,0,0,0,1,9,9,0,1,0,5,0,5,1]]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := store.Read(bytes.NewReader(data))
		if err != nil {
			return
		}
		var written bytes.Buffer
		if err := s.Write(&written); err != nil {
			t.Fatal(err)
		}
		again, err := store.Read(&written)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(predict.Analyse(s), predict.Analyse(again), cmpopts.IgnoreFields(predict.Report{}, "Order", "State", "Original", "byStatement"), cmpopts.IgnoreFields(event.Change{}, "Recipe"), cmpopts.EquateComparable(predict.Arrow{}), cmpopts.EquateEmpty()); diff != "" {
			t.Error(diff)
		}
		var suggested map[string][]any
		if err := yaml.Unmarshal([]byte(predict.Suggest(s)), &suggested); err != nil || len(suggested) != 1 {
			t.Errorf("%v in\n%s", err, predict.Suggest(s))
		}
		s.Merge(again)
	})
}
