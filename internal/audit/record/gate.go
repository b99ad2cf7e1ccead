package record

import (
	"bytes"
	"hash/maphash"
	"slices"
	"sync/atomic"

	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

// gateSearch is how many of a transaction's first locks are searched for gates and the rows behind them.
const gateSearch = 32

// A gateTable is a fixed-size hash table of the facts "this row was locked behind that key of a gate". Like a pairTable, it is
// never saved, and a new fact overwrites whatever is in its slot.
//
// A transfer that begins by locking its sender looks as if that were a gate. But once one wallet has been seen behind two
// senders, two transfers can plainly reach it at the same time, and the gate has fallen.
type gateTable []atomic.Uint64

// check notes the rows that a transaction has locked behind assumed gates, and returns the gates that fall.
func (t gateTable) check(tx *lock.Ledger, database uint64) (fallen []store.FallenGate) {
	count := min(tx.Len(), gateSearch)
	for g := range count {
		gate := tx.At(g)
		if !isRowLock(gate) || gate.Origin == lock.Insert {
			continue
		}
		for i := g + 1; i < count; i++ {
			row := tx.At(i)
			if isBehind(row, gate) && isOnlyOneIn(tx, gate, count) && !tx.Created(row.Table, row.Key, row.Value) && t.wasBehindAnother(database, row, gate) {
				fallen = append(fallen, store.FallenGate{Gate: gate.Table.Name, Table: row.Table.Name})
			}
		}
	}
	return fallen
}

func isRowLock(l lock.Lock) bool {
	return l.Value != nil && l.State == lock.Held && l.Mode.IsExclusive()
}

// isBehind reports whether a gate, which was taken first, would be assumed to guard a row.
func isBehind(row, gate lock.Lock) bool {
	isAssumed := gate.Origin == lock.Select || gate.Origin == lock.Advisory || slices.Contains(row.Table.Owners, gate.Table.ID)
	return isAssumed && isRowLock(row) && row.Table.ID != gate.Table.ID
}

// isOnlyOneIn reports whether no other row of the gate's table is among the first locks of a ledger.
func isOnlyOneIn(tx *lock.Ledger, gate lock.Lock, count int) bool {
	for i := range count {
		if l := tx.At(i); l.Table.ID == gate.Table.ID && isRowLock(l) && !bytes.Equal(l.Value, gate.Value) {
			return false
		}
	}
	return true
}

// wasBehindAnother stores that a row is behind a gate, and reports whether it was last behind another key of it. A slot has a
// hash of the row in its high half, and one of the gate's key in its low half.
func (t gateTable) wasBehindAnother(database uint64, row, gate lock.Lock) bool {
	const half = 32
	tables := uint64(row.Table.ID)<<half | uint64(gate.Table.ID)
	keys := uint64(row.Key.ID)<<half | uint64(gate.Key.ID)
	rowHash := maphash.Comparable(seed, [...]uint64{database, tables, keys, maphash.Bytes(seed, row.Value)})
	fact := rowHash>>half<<half | maphash.Bytes(seed, gate.Value)>>half
	before := t[rowHash%uint64(len(t))].Swap(fact)
	return before>>half == fact>>half && before != fact
}

// mayHaveGate is a quick test of whether a transaction can have locked a row behind an assumed gate.
func (rec *Recorder) mayHaveGate() bool {
	for i := range rec.steps {
		s := &rec.steps[i]
		if s.origin == lock.Select || s.origin == lock.Advisory || i > 0 && s.origin.Traits().Target && len(s.table.Owners) > 0 {
			return true
		}
	}
	return false
}
