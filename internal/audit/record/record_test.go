package record

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// A client feeds an auditor as a connection does.
type client struct {
	source   Feed
	recorder Recorder
	held     policy.Held
}

func newClient(a *Auditor) *client {
	return &client{source: a.Source(event.Client{}), held: policy.Held{Transaction: &lock.Ledger{}, Session: &lock.Ledger{}}}
}

func (c *client) transact(text []byte, requests ...*lock.Request) {
	tx := c.held.Transaction
	for _, r := range requests {
		c.recorder.Note(c.held, HintedRequest{r, &noHint, tx.Open(lock.LedgerStatement{Fingerprint: uint64(r.Table.ID), Text: text})})
		tx.Add(r)
	}
	c.source.Finish(EndedTransaction{Recorder: &c.recorder, Held: c.held})
	c.recorder.Reset()
	tx.Reset()
}

var noHint = lock.Hint{StatementFacts: &lock.StatementFacts{}}

var byID = &lock.Key{ID: 1, Columns: []lock.KeyColumn{{Name: "id"}}, Unique: true}

// request updates a row, or takes an advisory lock if the table is 0.
func request(table uint32, row uint64) *lock.Request {
	c := lock.Claim{Table: &lock.Table{ID: table, Name: fmt.Sprint("t", table), Key: byID}, Key: byID, Mode: lock.ForNoKeyUpdate, Origin: lock.Update, Reach: lock.Reach{Single: true}}
	if table == 0 {
		c.Mode, c.Origin = lock.AdvisoryExclusive, lock.Advisory
	}
	return &lock.Request{Claim: c, Named: true, Rows: []lock.RowKey{binary.BigEndian.AppendUint64(nil, row)}}
}

func TestKnownTransactionsAllocateNothing(t *testing.T) {
	c, requests := newClient(New(store.NewState(), panics.None, func() {})), []*lock.Request{request(0, 1)}
	for table := range uint32(12) {
		requests = append(requests, request(table+1, 1), request(table+1, 2))
	}
	session := request(0, 7)
	c.held.Session.Open(lock.LedgerStatement{})
	c.held.Session.Add(session)
	// The advisory key is a new one each time, as when it is a user's id.
	transact := func() {
		requests[0].Rows[0][7]++
		c.transact(nil, requests...)
	}
	for range store.MaxVariants + 1 {
		transact()
	}
	if n := testing.AllocsPerRun(100, transact); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestQueriesGoOnWhileTheStateIsInUse(t *testing.T) {
	drops := 0
	a := New(store.NewState(), panics.None, func() { drops++ })
	a.With(func(*store.State, uint64) {
		a.folding = true // nothing else is to run beside this test
		c := newClient(a)
		for table := range uint32(batchSteps + 5) {
			c.transact(nil, request(1, 1), request(table+2, 1))
		}
	})
	a.With(func(s *store.State, _ uint64) {
		if r := predict.Analyse(s); drops != 5 || len(s.Edges) != batchSteps || !r.Incomplete || r.Applications[0].Transactions != batchSteps+5 {
			t.Errorf("%d drops, %d edges, incomplete: %v, %+v", drops, len(s.Edges), r.Incomplete, r.Applications)
		}
	})
}

func TestTraceIDsDoNotCrowdOutStatements(t *testing.T) {
	a := New(store.NewState(), panics.None, func() {})
	c := newClient(a)
	for n := range 30_000 { // more text than a state can hold
		c.transact(fmt.Appendf(nil, "/* trace %d %s */", n, strings.Repeat("x", 900)), request(1, 1), request(2, 1))
		a.With(func(*store.State, uint64) {})
	}
	c.transact([]byte("/* the culprit */"), request(2, 1), request(1, 1))
	a.With(func(s *store.State, _ uint64) {
		if got := predict.Analyse(s).Findings[0].Interleaving[0].WaitsFor.Statement; got != "/* the culprit */" {
			t.Errorf("got %q", got)
		}
	})
}
