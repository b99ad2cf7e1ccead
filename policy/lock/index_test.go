package lock

import "testing"

// TestRepeatsKeepTheIndexShort sends the same lock many times before any reply, as a pipeline does.
func TestRepeatsKeepTheIndexShort(t *testing.T) {
	table, key, row := &Table{ID: 1}, &Key{ID: 1, Unique: true}, RowKey("row")
	const repeats = 1000
	for name, c := range map[string]struct {
		claim  Claim
		rows   func(i int) int64
		isHeld bool
	}{
		"no match":     {Claim{Mode: ForUpdate, Origin: Update}, func(int) int64 { return 0 }, false},
		"all match":    {Claim{Mode: ForUpdate, Origin: Select}, func(int) int64 { return 1 }, true},
		"one matches":  {Claim{Mode: ForUpdate, Origin: Update}, func(i int) int64 { return int64(max(0, 1-(i-500)*(i-500))) }, true},
		"unconfirmed":  {Claim{Mode: ForKeyShare, Origin: ForeignKey, Proof: Unknown}, func(int) int64 { return 1 }, true},
		"session lock": {Claim{Mode: AdvisoryExclusive, Origin: Advisory, Proof: Granted, Timing: Timing{Session: true}}, func(int) int64 { return 1 }, true},
	} {
		t.Run(name, func(t *testing.T) {
			var l Ledger
			c.claim.Table = table
			c.claim.Key = key
			checkIndex := func() {
				listed := 0
				for i := l.first(table, key, row); i != none; i = l.entries[i].next {
					listed++
				}
				if listed > maxPendingDuplicates+1 {
					t.Fatalf("the row has %d entries in the index", listed)
				}
			}
			var refs []Ref
			for range repeats {
				refs = append(refs, l.Open(LedgerStatement{}))
				l.Add(&Request{Claim: c.claim, Named: true, Rows: []RowKey{row}})
				checkIndex()
			}
			for i, ref := range refs {
				if !l.Holding(table, key, row, c.claim.Mode).Enough {
					t.Fatalf("before reply %d, the row does not count as pending", i)
				}
				l.Settle(ref, Outcome{Rows: c.rows(i)})
				checkIndex()
			}
			if l.Holding(table, key, row, c.claim.Mode).Enough != c.isHeld {
				t.Errorf("held is not %t", c.isHeld)
			}
			released := 0
			for l.Release(table, key, row, c.claim.Mode) {
				released++
			}
			if c.claim.Session && released != repeats {
				t.Errorf("it was released %d times", released)
			}
		})
	}
}
