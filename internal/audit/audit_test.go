package audit

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"pglockorder/internal/event"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// A client feeds an auditor as a connection does.
type client struct {
	source   Source
	recorder Recorder
	held     policy.Held
}

func newClient(a *Auditor) *client {
	return &client{source: a.Source(event.Client{}), held: policy.Held{Transaction: &lock.Ledger{}, Session: &lock.Ledger{}}}
}

func (c *client) transact(text []byte, requests ...*lock.Request) {
	tx := c.held.Transaction
	for _, r := range requests {
		c.recorder.Note(c.held, r, tx.Open(lock.Statement{Fingerprint: uint64(r.Table.ID), Text: text}))
		tx.Add(r)
	}
	c.source.Finish(&c.recorder, c.held, event.View{}, false, 0)
	c.recorder.Reset()
	tx.Reset()
}

var byID = &lock.Key{ID: 1, Columns: []lock.KeyColumn{{Name: "id"}}, Unique: true}

// request updates a row, or takes an advisory lock if the table is 0.
func request(table uint32, row uint64) *lock.Request {
	c := lock.Claim{Table: &lock.Table{ID: table, Name: fmt.Sprint("t", table), Key: byID}, Key: byID, Mode: lock.ForNoKeyUpdate, Origin: lock.Update, Single: true}
	if table == 0 {
		c.Mode, c.Origin = lock.AdvisoryExclusive, lock.Advisory
	}
	return &lock.Request{Claim: c, Named: true, Rows: []lock.Value{binary.BigEndian.AppendUint64(nil, row)}}
}

func TestKnownTransactionsAllocateNothing(t *testing.T) {
	c, requests := newClient(New(NewState(), func() {})), []*lock.Request{request(0, 1)}
	for table := range uint32(12) {
		requests = append(requests, request(table+1, 1), request(table+1, 2))
	}
	session := request(0, 7)
	c.held.Session.Open(lock.Statement{})
	c.held.Session.Add(session)
	// The advisory key is a new one each time, as when it is a user's id.
	transact := func() {
		requests[0].Rows[0][7]++
		c.transact(nil, requests...)
	}
	for range maxVariants + 1 {
		transact()
	}
	if n := testing.AllocsPerRun(100, transact); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestQueriesGoOnWhileTheStateIsInUse(t *testing.T) {
	drops := 0
	a := New(NewState(), func() { drops++ })
	a.With(func(*State, uint64) {
		a.folding = true // nothing else is to run beside this test
		c := newClient(a)
		for table := range uint32(batchSteps + 5) {
			c.transact(nil, request(1, 1), request(table+2, 1))
		}
	})
	a.With(func(s *State, _ uint64) {
		if r := s.Report(); drops != 5 || len(s.Edges) != batchSteps || !r.Incomplete || r.Applications[0].Transactions != batchSteps+5 {
			t.Errorf("%d drops, %d edges, incomplete: %v, %+v", drops, len(s.Edges), r.Incomplete, r.Applications)
		}
	})
}

func TestTraceIDsDoNotCrowdOutStatements(t *testing.T) {
	a := New(NewState(), func() {})
	c := newClient(a)
	a.state.textBytes = maxTextBytes - 10_000 // as after a long time of this
	for n := range 100 {
		c.transact(fmt.Appendf(nil, "/* trace %d %s */", n, strings.Repeat("x", 900)), request(1, 1), request(2, 1))
		a.With(func(*State, uint64) {})
	}
	c.transact([]byte("/* the culprit */"), request(2, 1), request(1, 1))
	a.With(func(s *State, _ uint64) {
		if got := s.Report().Findings[0].Interleaving[0].WaitsFor.Statement; got != "/* the culprit */" {
			t.Errorf("got %q", got)
		}
	})
}

func TestAdviceLeavesRoomForErrors(t *testing.T) {
	s := NewState()
	for n := range maxObservations + 1 {
		s.addObservation(fmt.Sprint(n), &Observation{Severity: Advice, Tally: Tally{Count: 1, First: time.Now()}})
	}
	s.addObservation("late", &Observation{Severity: Error})
	if r := s.Report(); len(r.Errors()) != 1 || len(r.Findings) > maxObservations || !r.Incomplete {
		t.Errorf("%d errors in %d findings, incomplete: %v", len(r.Errors()), len(r.Findings), r.Incomplete)
	}
}

// FuzzRead checks that whatever is accepted can be reported on, suggested from, and written back with the same meaning.
func FuzzRead(f *testing.F) {
	first, err := os.ReadFile("../../test/audit/testdata/state-v1.json")
	if err != nil {
		f.Fatal(err)
	}
	const head = `{"format":"pglockorder state","version":1,`
	f.Add(first)
	f.Add([]byte(head + `"gaps":{"1":null}}`))
	f.Add([]byte(head + `"dictionary":["","a","b","FOR UPDATE","update","1","falling"],"edges":[` +
		`[0,1,3,4,0,2,3,4,0,0,0,0,0,0,0,1,9,9,0,1,0,5,0,5,1],[0,2,3,4,0,1,3,4,0,0,0,0,0,0,1,1,3,0,0,0,1,9,9,0,1,0,5,0,5,1],[0,1,3,4,0,1,3,4,0,6,2,0,0,0,0,1,9,9,0,1,0,5,0,5,1]]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := Read(bytes.NewReader(data))
		if err != nil {
			return
		}
		var written bytes.Buffer
		if err := s.Write(&written); err != nil {
			t.Fatal(err)
		}
		again, err := Read(&written)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(s.Report(), again.Report()); diff != "" {
			t.Error(diff)
		}
		var suggested map[string][]any
		if err := yaml.Unmarshal([]byte(s.Suggest()), &suggested); err != nil || len(suggested) != 1 {
			t.Errorf("%v in\n%s", err, s.Suggest())
		}
		s.Merge(again)
	})
}
