package lock

import (
	"hash/maphash"
	"math"
)

// The index is a hash table that finds a row's entries, the newest first. An entry is "listed" while it is in the index. An
// entry that only repeats an earlier one is not listed, so that looking up a row costs the same after ten thousand
// statements on it as after one. Entries are duplicates if they are the same lock on the same row, asked for in the same
// way.

// maxPendingDuplicates bounds the duplicates that are listed while their statements are unanswered, as in a long pipeline.
// The oldest few are kept, since the first of them to succeed is the one that took the lock. The newest is kept too, since
// the lock stays pending until that statement is answered.
const maxPendingDuplicates = 8

var seed = maphash.MakeSeed()

func hashOf(t *Table, k *Key, row RowKey) uint32 {
	h := t.ID * 0x9e3779b1
	if row == nil {
		return h >> 8
	}
	return h ^ k.ID ^ uint32(maphash.Bytes(seed, row))
}

// Buckets hold an entry's index plus one, so that cleared memory is an empty table.
func (l *Ledger) bucket(hash uint32) *int32 { return &l.buckets[hash&uint32(len(l.buckets)-1)] }

// before returns the entry that comes just before i's place in its bucket, or none.
func (l *Ledger) before(i int32) int32 {
	previous := int32(none)
	for at := *l.bucket(l.entries[i].hash) - 1; at > i; at = l.entries[at].next {
		previous = at
	}
	return previous
}

func (l *Ledger) link(i int32) {
	e := &l.entries[i]
	e.listed = true
	if previous := l.before(i); previous != none {
		e.next = l.entries[previous].next
		l.entries[previous].next = i
		return
	}
	head := l.bucket(e.hash)
	e.next = *head - 1
	*head = i + 1
}

func (l *Ledger) unlink(i int32) {
	e := &l.entries[i]
	if !e.listed {
		return
	}
	e.listed = false
	if previous := l.before(i); previous != none {
		l.entries[previous].next = e.next
		return
	}
	*l.bucket(e.hash) = e.next + 1
}

func (l *Ledger) grow() {
	l.buckets = make([]int32, max(firstBuckets, 4*len(l.buckets)))
	for i := range int32(len(l.entries)) {
		if l.entries[i].listed {
			l.link(i)
		}
	}
}

func (l *Ledger) areDuplicates(i, j int32) bool {
	a, b := &l.entries[i], &l.entries[j]
	if a.hash != b.hash || string(l.values[a.start:a.end]) != string(l.values[b.start:b.end]) {
		return false
	}
	x, y := &l.claims[a.claim], &l.claims[b.claim]
	return x.Table.ID == y.Table.ID && x.Key.id() == y.Key.id() && x.Mode == y.Mode && x.Origin == y.Origin &&
		x.Session == y.Session && x.Doubtful == y.Doubtful && x.Rewritten == y.Rewritten && x.Via.InBody() == y.Via.InBody()
}

// thinOut is called before entry i is listed. If maxPendingDuplicates of its duplicates are pending, it unlists the newest
// of them.
func (l *Ledger) thinOut(i int32) {
	newest, count := int32(none), 0
	for at := *l.bucket(l.entries[i].hash) - 1; at != none; at = l.entries[at].next {
		if l.entries[at].state == Pending && l.areDuplicates(at, i) {
			newest = max(newest, at)
			count++
		}
	}
	if count >= maxPendingDuplicates {
		l.unlink(newest)
		l.claims[l.entries[newest].claim].crowded = true
	}
}

// review updates the index for an entry whose statement has ended. The entry is unlisted if it is Missed or Released, or
// repeats an earlier one, and is otherwise listed. A repeated session advisory lock is counted in the earlier entry's extra.
func (l *Ledger) review(i int32) {
	e := &l.entries[i]
	c := &l.claims[e.claim]
	if e.end == e.start && !c.Mode.OnTable() {
		return // it names no row
	}
	if e.state == Missed || e.state == Released {
		l.unlink(i)
		return
	}
	duplicate := l.earlierEqual(i)
	switch {
	case duplicate != none && c.Session && l.entries[duplicate].extra < math.MaxUint16:
		l.entries[duplicate].extra++
		e.state = Released
		l.unlink(i)
	case duplicate != none && !c.Session:
		l.unlink(i)
	case !e.listed:
		l.link(i)
	}
}

// earlierEqual returns an earlier, listed duplicate of entry i that is Held or in the same state, or none.
func (l *Ledger) earlierEqual(i int32) int32 {
	e := &l.entries[i]
	for at := *l.bucket(e.hash) - 1; at != none; at = l.entries[at].next {
		if state := l.entries[at].state; at < i && (state == e.state || state == Held) && l.areDuplicates(at, i) {
			return at
		}
	}
	return none
}

// first returns the newest entry on a row, or on the table itself if row is nil.
func (l *Ledger) first(t *Table, k *Key, row RowKey) int32 {
	if len(l.entries) == 0 {
		return none
	}
	return l.same(*l.bucket(hashOf(t, k, row))-1, t, k, row)
}

// same follows a bucket's chain from entry i, and returns the first entry that is on the given row, or none.
func (l *Ledger) same(i int32, t *Table, k *Key, row RowKey) int32 {
	for ; i != none; i = l.entries[i].next {
		e := &l.entries[i]
		c := &l.claims[e.claim]
		if c.Table.ID == t.ID && string(l.values[e.start:e.end]) == string(row) && (row == nil || c.Key.ID == k.ID) {
			break
		}
	}
	return i
}
