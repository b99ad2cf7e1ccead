package record

import (
	"hash/maphash"
	"slices"
	"sync/atomic"

	"pglockorder/policy/lock"
)

// maxValues bounds the values of one transaction that are compared in pairs.
const maxValues = 16

// A value is a hash of something that blocks only a transaction with an equal value: the unique key of an inserted row, or
// the values in a WHERE clause that does not name a key. The audit looks for two values that are taken in both orders.
type value struct {
	space     uint64 // the table, and the key
	hash      uint64
	key       *lock.Key // nil for the values of a WHERE clause
	step      int
	statement lock.Ref
}

func (rec *Recorder) noteValues(r HintedRequest, at int) {
	v := value{space: uint64(r.Table.ID) << 32, hash: r.Values, step: at, statement: r.Statement}
	switch {
	case r.Waits() != lock.WaitsNow || r.Table.AnyOrder:
	case r.Origin == lock.Insert && r.Named && r.Key.Unique:
		v.space |= uint64(r.Key.ID)
		v.key = r.Key
		for _, row := range r.Rows[:min(len(r.Rows), maxValues-len(rec.values))] {
			v.hash = maphash.Bytes(seed, row)
			rec.values = append(rec.values, v)
		}
	case r.Values != 0 && r.Mode.IsExclusive() && len(rec.values) < maxValues:
		rec.values = append(rec.values, v)
	}
}

// A pairTable is a fixed-size hash table of the facts "a transaction took value A before value B". It is never saved. A new
// pair overwrites whatever is in its slot, so random keys such as UUIDs use no extra memory and are soon forgotten.
type pairTable []atomic.Uint64

func (t pairTable) slot(database uint64, first, then value) (*atomic.Uint64, uint64) {
	hash := maphash.Comparable(seed, [...]uint64{database, first.space, first.hash, then.hash}) | 1
	return &t[hash>>1%uint64(len(t))], hash
}

// cross stores each ordered pair of a transaction's values. If a pair has also been seen in the opposite order, it sets
// isCrossed on the step of the later value.
func (t pairTable) cross(rec *Recorder, database uint64) {
	for i, then := range rec.values {
		if slices.ContainsFunc(rec.values[:i], func(v value) bool { return v.space == then.space && v.hash == then.hash }) {
			continue // it is held already
		}
		for _, first := range rec.values[:i] {
			if first.space != then.space {
				continue
			}
			slot, hash := t.slot(database, first, then)
			slot.Store(hash)
			if slot, hash := t.slot(database, then, first); slot.Load() == hash {
				rec.steps[then.step].isCrossed = true
				rec.steps[then.step].crossedKey = then.key
				rec.steps[then.step].crossed = [2]lock.Ref{first.statement, then.statement}
			}
		}
	}
}
