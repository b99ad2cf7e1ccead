package catalog

import (
	"sync/atomic"
	"time"

	"pglockorder/internal/event"
)

// An Entry is what the catalog has under a key. Its definition counts only while its version is Current.
type Entry struct {
	Definition
	// Version is allocated separately, so that a plan which holds on to it does not keep the definition in memory.
	Version *Version
	digest  uint64
}

// Freshness says whether an entry can be used.
type Freshness uint32

// The statuses.
const (
	Unread Freshness = iota // it has never been read, or may have changed since
	Current
	Replaced // the key has another entry now, or none
)

// The pause before searching again for something that was not found starts at firstRecheck, and doubles up to lastRecheck.
const (
	firstRecheck = 50 * time.Millisecond
	lastRecheck  = 10 * time.Second
)

// A Version tells those who have used an entry whether it still holds. Its methods take no lock.
type Version struct {
	key       EntryKey
	catalog   *Catalog
	status    atomic.Uint32
	recheckAt atomic.Int64
	pause     time.Duration // guarded by the catalog's mutex
}

// Status returns the present status.
func (v *Version) Status() Freshness { return Freshness(v.status.Load()) }

func (v *Version) set(to Freshness) {
	if Freshness(v.status.Swap(uint32(to))) != to {
		v.catalog.generation.Add(1)
	}
}

func (v *Version) doubt() bool {
	doubted := v.status.CompareAndSwap(uint32(Current), uint32(Unread))
	if doubted {
		v.catalog.generation.Add(1)
	}
	return doubted
}

func (v *Version) confirm() {
	v.pause = min(max(2*v.pause, firstRecheck), lastRecheck)
	v.recheckAt.Store(int64(event.Now() + v.pause))
	v.set(Current)
}

// Recheck is for an entry that says an object does not exist, when a client's statement suggests that it does. Unless the entry
// was read recently, it becomes Unread, and Recheck reports true.
func (v *Version) Recheck() bool {
	return event.Now() >= time.Duration(v.recheckAt.Load()) && v.doubt()
}
