// Package catalog reads the definitions that the lock model needs from PostgreSQL, over the proxy's own connections.
//
// It reads only what statements use, so its cost does not grow with the size of the schema. A Catalog has an Entry for each
// EntryKey that was asked for. Find never waits: it returns the entry as it stands, and queues a read if the entry is Unread.
//
// DDL "doubts" (invalidates) the entries that it may have changed: they become Unread again, and are read when they are next
// needed. An entry that turns out to be unchanged becomes Current again, so that the plans made from it stay valid.
package catalog

import (
	"sync"
	"sync/atomic"
	"time"

	"pglockorder/internal/event"
)

const (
	// maxEntries bounds one database's entries. A table takes about three. Past it, a quarter are forgotten at random.
	maxEntries = 60_000
	// maxChangesInRead bounds the DDL changes remembered while one read is in progress. Past it, every entry is invalidated
	// when the read ends.
	maxChangesInRead = 1000
)

// A Catalog is what is known of one database's definitions.
type Catalog struct {
	generation     atomic.Uint64 // changes with any entry's status
	used           atomic.Bool   // a statement has used the catalog since the last periodic check
	routineChanges atomic.Uint64 // counts the DDL that may have made a function or a type
	wake           chan struct{} // tells the reader that the queue has grown

	mu        sync.Mutex
	entries   map[EntryKey]*Entry
	queue     map[EntryKey]bool
	toConfirm *confirmation
	isFixed   bool // it has no server behind it
	// complete is set for a kind once every object of that kind has an entry. A key without an entry is then known to find
	// nothing, and needs no read.
	complete [kindCount]bool

	progress chan struct{} // closed when a read ends
	behind   time.Duration // the time since which queued work has made no progress; 0 if there is no work
	failing  bool
	reading  bool
	changes  []*Changes // DDL that ran during the current read, which may have missed its effects
}

// New returns an empty catalog. ReadQueued fills in the entries that Find has been asked for.
func New() *Catalog {
	return &Catalog{entries: map[EntryKey]*Entry{}, queue: map[EntryKey]bool{}, wake: make(chan struct{}, 1), progress: make(chan struct{})}
}

// Fixed returns a catalog that has just these relations and routines, and the SQL of some views.
func Fixed(relations []*Relation, views map[uint32]string, routines ...Routine) *Catalog {
	c := New()
	c.isFixed = true
	for kind := range c.complete {
		c.complete[kind] = true
	}
	namesakes := map[string][]Summary{}
	for _, r := range relations {
		namesakes[r.Name] = append(namesakes[r.Name], r.Summary)
		c.put(EntryKey{Kind: Namesakes, Name: r.Name}, Definition{Namesakes: namesakes[r.Name]}, uint64(r.OID))
		c.put(EntryKey{Kind: Named, Schema: r.Schema, Name: r.Name}, Definition{Named: &r.Summary}, 0)
		c.put(EntryKey{Kind: Defined, OID: r.OID}, Definition{Relation: r}, 0)
		c.put(EntryKey{Kind: ViewQuery, OID: r.OID}, Definition{ViewQuery: views[r.OID]}, 0)
		c.put(EntryKey{Kind: Schema, Name: r.Schema}, Definition{Exists: true}, 0)
	}
	for _, r := range routines {
		c.put(r.Key(), Definition{Routines: []Routine{r}}, 0)
		c.put(EntryKey{Kind: Function, Name: r.Name}, Definition{Exists: true}, 0)
	}
	return c
}

// Generation changes whenever the status of any entry does.
func (c *Catalog) Generation() uint64 { return c.generation.Load() }

// NoteUse notes that a statement relies on the catalog, which keeps the periodic check going.
func (c *Catalog) NoteUse() {
	if !c.used.Load() {
		c.used.Store(true)
	}
}

// Find returns the entry for a key, with its status at that moment.
func (c *Catalog) Find(key EntryKey) (*Entry, Freshness) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[key]
	switch {
	case e == nil && c.complete[key.Kind]:
		e = c.put(key, Definition{}, 0)
	case e == nil:
		e = c.add(key)
	}
	status := e.Version.Status()
	if status == Unread {
		c.enqueue(key)
	}
	return e, status
}

func (c *Catalog) add(key EntryKey) *Entry {
	if len(c.entries) >= maxEntries {
		c.evict()
	}
	e := &Entry{Version: &Version{key: key, catalog: c}}
	c.entries[key] = e
	return e
}

func (c *Catalog) evict() {
	c.complete = [kindCount]bool{}
	for key, e := range c.entries {
		if len(c.entries) <= maxEntries*3/4 {
			return
		}
		e.Version.set(Replaced)
		delete(c.entries, key)
		delete(c.queue, key)
	}
}

// put stores a definition. The digest is a hash of it, or 0 if the object does not exist. If the digest is unchanged, the old
// entry is kept and becomes Current again.
func (c *Catalog) put(key EntryKey, d Definition, digest uint64) *Entry {
	old := c.entries[key]
	wasRead := old != nil && old.Version.pause > 0
	if wasRead && old.digest == digest {
		old.Version.confirm()
		return old
	}
	if old != nil {
		old.Version.set(Replaced)
	}
	e := c.add(key)
	e.Definition = d
	e.digest = digest
	e.Version.confirm()
	return e
}

func (c *Catalog) enqueue(key EntryKey) {
	c.queue[key] = true
	c.noteWork()
}

func (c *Catalog) noteWork() {
	if c.behind == 0 {
		c.behind = event.Now()
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// waitLeft returns how much longer a statement may wait for a read. It is 0 once the reader has made no progress for maxWait,
// so that a read which hangs delays statements once, not each of them in turn.
func (c *Catalog) waitLeft(maxWait time.Duration) time.Duration {
	switch {
	case c.failing:
		return 0
	case c.behind == 0:
		return maxWait
	}
	return max(0, c.behind+maxWait-event.Now())
}

// IsWorthAwaiting reports whether waiting for a read makes sense: reads are not failing, and have not stalled for maxWait.
func (c *Catalog) IsWorthAwaiting(maxWait time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.waitLeft(maxWait) > 0
}

// Await waits until the given entries have been read. It reports false if maxWait runs out or the catalog cannot be read.
func (c *Catalog) Await(versions []*Version, maxWait time.Duration) bool {
	deadline := event.Now() + maxWait
	for {
		progress, left, done := c.checkProgress(versions, maxWait)
		left = min(left, deadline-event.Now())
		if done || left <= 0 {
			return done
		}
		select {
		case <-progress:
		case <-time.After(left):
		}
	}
}

func (c *Catalog) checkProgress(versions []*Version, maxWait time.Duration) (progress <-chan struct{}, left time.Duration, done bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	done = true
	for _, v := range versions {
		if v.Status() == Unread {
			done = false
			c.enqueue(v.key) // DDL may have invalidated it again
		}
	}
	return c.progress, c.waitLeft(maxWait), done
}

// Lookup returns the definition under a key, or the zero Definition if it cannot be read within maxWait.
func (c *Catalog) Lookup(key EntryKey, maxWait time.Duration) Definition {
	e, status := c.Find(key)
	if status != Current && c.Await([]*Version{e.Version}, maxWait) {
		e, status = c.Find(key)
	}
	if status != Current {
		return Definition{}
	}
	return e.Definition
}
