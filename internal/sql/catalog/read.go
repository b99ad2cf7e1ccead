package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/event"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/keys"
)

// batchSize bounds the keys of one read, so that a key which a statement is waiting for never queues behind a long read.
const batchSize = 64

var seed = maphash.MakeSeed()

// An answer is a definition that has been read and not yet stored.
type answer struct {
	key EntryKey
	Definition
	digest uint64
}

// ReadQueued reads one batch of the keys that have been asked for, and reports whether there were any.
func (c *Catalog) ReadQueued(ctx context.Context, conn *pool.Conn) (bool, error) {
	keys := c.takeQueued()
	if len(keys) == 0 {
		return false, nil
	}
	return true, c.read(ctx, conn, keys, true)
}

func (c *Catalog) takeQueued() (keys []EntryKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.queue {
		if len(keys) == batchSize {
			break
		}
		if e := c.entries[key]; e != nil && e.Version.Status() == Unread {
			keys = append(keys, key)
		} else {
			delete(c.queue, key)
		}
	}
	if len(keys) == 0 {
		c.behind = 0
	}
	return keys
}

// read looks keys up and stores the answers. It also reads what they lead to (see leadsTo), such as the relation that a name
// stands for and, if withParents is set, the tables that its foreign keys reference.
func (c *Catalog) read(ctx context.Context, conn *pool.Conn, keys []EntryKey, withParents bool) error {
	c.beginRead()
	var answers []answer
	defer func() { c.endRead(answers) }()
	asked := map[EntryKey]bool{}
	plain := map[EntryKey]bool{}
	for round := 0; len(keys) > 0; round++ {
		for _, key := range keys {
			asked[key] = true
		}
		found, err := lookUpPlainFirst(ctx, conn, keys, plain)
		if err != nil {
			return fmt.Errorf("reading the catalog: %w", err)
		}
		answers = append(answers, found...)
		keys = nil
		for _, a := range found {
			if a.SeemsPlain {
				plain[EntryKey{Kind: Defined, OID: a.Named.OID}] = true
			}
			for _, key := range a.leadsTo(withParents && round < 2) {
				if !asked[key] && !c.isCurrent(key) {
					asked[key] = true
					keys = append(keys, key)
				}
			}
		}
	}
	return nil
}

// leadsTo lists what a statement that needs this answer will most likely need next.
func (a *answer) leadsTo(parents bool) (keys []EntryKey) {
	if named := a.Named; named != nil {
		keys = append(keys, EntryKey{Kind: Defined, OID: named.OID}, EntryKey{Kind: Defined, OID: named.Root})
		if named.Kind == View {
			keys = append(keys, EntryKey{Kind: ViewQuery, OID: named.OID})
		}
	}
	if a.Relation != nil {
		for _, trigger := range a.Relation.Triggers {
			keys = append(keys, trigger.Function.Key())
			if trigger.Revision != "" {
				keys = append(keys, trigger.WhenKey())
			}
		}
	}
	for _, routine := range a.Routines {
		if routine.Revision != "" {
			keys = append(keys, routine.BodyKey())
		}
	}
	if a.Relation != nil && parents {
		for _, oid := range a.Relation.Owners {
			keys = append(keys, EntryKey{Kind: Defined, OID: oid})
		}
	}
	return keys
}

func (c *Catalog) isCurrent(key EntryKey) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[key]
	return e != nil && e.Version.Status() == Current
}

func (c *Catalog) beginRead() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reading = true
}

func (c *Catalog) endRead(answers []answer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range answers {
		delete(c.queue, a.key)
		c.put(a.key, a.Definition, a.digest)
	}
	// DDL invalidates relations by name, so a relation that was read by OID needs an entry under its name too.
	for _, a := range answers {
		if r := a.Relation; r != nil {
			c.put(EntryKey{Kind: Named, Schema: r.Schema, Name: r.Name}, Definition{Named: &r.Summary}, summaryDigest(&r.Summary))
		}
	}
	for _, changes := range c.changes {
		c.doubt(changes)
	}
	c.reading = false
	c.changes = nil
	if len(answers) > 0 {
		c.failing = false
		c.behind = 0
		if len(c.queue) > 0 {
			c.behind = event.Now()
		}
		c.announce()
	}
}

// announce wakes the goroutines that wait for a read to end.
func (c *Catalog) announce() {
	close(c.progress)
	c.progress = make(chan struct{})
}

// setFailing says whether reads fail, in which case nobody waits for one.
func (c *Catalog) setFailing(failing bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failing && !failing && c.behind != 0 {
		c.behind = event.Now()
	}
	c.failing = failing
	c.announce()
}

func summaryDigest(s *Summary) uint64 { return maphash.Comparable(seed, *s) }

// lookUpPlainFirst is lookUp, but tries the short query on the tables that seem plain.
func lookUpPlainFirst(ctx context.Context, conn *pool.Conn, keys []EntryKey, plain map[EntryKey]bool) ([]answer, error) {
	var tried, rest []EntryKey
	for _, key := range keys {
		if plain[key] {
			tried = append(tried, EntryKey{Kind: plainlyDefined, OID: key.OID})
		} else {
			rest = append(rest, key)
		}
	}
	found, err := lookUp(ctx, conn, tried)
	if err != nil {
		return nil, err
	}
	var answers []answer
	for _, a := range found {
		a.key.Kind = Defined
		if a.Relation == nil {
			rest = append(rest, a.key)
		} else {
			answers = append(answers, a)
		}
	}
	found, err = lookUp(ctx, conn, rest)
	return append(answers, found...), err
}

// lookUp sends one query for each kind of key. A name that is not ASCII gets a query of its own, since that query fails if the
// database's encoding cannot represent the name.
func lookUp(ctx context.Context, conn *pool.Conn, wanted []EntryKey) (answers []answer, err error) {
	var groups [kindCount][]EntryKey
	var apart [][]EntryKey
	for _, key := range wanted {
		if keys.IsASCII([]byte(key.Schema + key.Name)) {
			groups[key.Kind] = append(groups[key.Kind], key)
		} else {
			apart = append(apart, []EntryKey{key})
		}
	}
	for _, group := range slices.Concat(groups[:], apart) {
		if len(group) == 0 {
			continue
		}
		found, err := lookUpAlike(ctx, conn, group)
		if err != nil {
			return nil, err
		}
		answers = append(answers, found...)
	}
	return answers, nil
}

func lookUpAlike(ctx context.Context, conn *pool.Conn, keys []EntryKey) ([]answer, error) {
	list, err := json.Marshal(keys)
	if err != nil {
		return nil, err
	}
	rows, err := conn.Column(ctx, lookupSQL[keys[0].Kind], string(list))
	if meansNotFound(err, keys[0].Kind) {
		rows = make([][]byte, len(keys))
	} else if err != nil {
		return nil, err
	}
	answers := make([]answer, len(keys))
	for i, row := range rows {
		a := &answers[i]
		a.key = keys[i]
		if row == nil {
			continue
		}
		if err := json.Unmarshal(row, &a.Definition); err != nil {
			return nil, err
		}
		if a.Relation != nil {
			// Both relation.sql and plain.sql read relations. Encode it again, so that either gives the same digest.
			row, _ = json.Marshal(a.Relation) // it has just been decoded
		}
		a.digest = maphash.Bytes(seed, row)
		if a.Named != nil {
			a.digest = summaryDigest(a.Named)
		}
	}
	return answers, nil
}

// meansNotFound reports whether an error concerns only the keys that were asked for, so that they count as not found and the
// read has not failed. That is so for a name that the database's encoding cannot represent, and for any error in decompiling a
// view, a body or a trigger. Decompiling locks the tables involved, so it times out behind DDL, and fails if they have just
// been dropped.
func meansNotFound(err error, kind EntryKind) bool {
	failure, fromServer := errors.AsType[*pgconn.PgError](err)
	if !fromServer || failure.SeverityUnlocalized != "ERROR" {
		return false
	}
	isSpelled := kind == ViewQuery || kind == BodyQuery || kind == TriggerQuery
	const untranslatable, notInRepertoire, unsupported = "22P05", "22021", "0A000"
	return isSpelled || slices.Contains([]string{untranslatable, notInRepertoire, unsupported}, failure.Code)
}

// readAll reads keys in batches, and lets those that statements wait for go first.
func (c *Catalog) readAll(ctx context.Context, conn *pool.Conn, keys []EntryKey) error {
	for batch := range slices.Chunk(keys, batchSize) {
		if _, err := c.ReadQueued(ctx, conn); err != nil {
			return err
		}
		if err := c.read(ctx, conn, batch, false); err != nil {
			return err
		}
	}
	return nil
}

// readAhead reads all of a small database, so that no statement has to wait.
func (c *Catalog) readAhead(ctx context.Context, conn *pool.Conn) error {
	type inventory struct {
		Relations, Functions, Types []EntryKey
		ManyTypes                   bool
	}
	before := c.routineChanges.Load()
	found, err := pool.Query[inventory](ctx, conn, inventorySQL)
	if err != nil {
		return err
	}
	var names []EntryKey
	for _, key := range found.Functions {
		names = append(names, EntryKey{Name: key.Name})
	}
	for kind, keys := range map[EntryKind][]EntryKey{Named: found.Relations, Function: names, Routines: found.Functions, UserType: found.Types} {
		if len(keys) > smallDatabase || kind == UserType && found.ManyTypes {
			continue
		}
		for i := range keys {
			keys[i].Kind = kind
		}
		if err := c.readAll(ctx, conn, keys); err != nil {
			return err
		}
		// Statements often name built-in functions and types, such as count() or jsonb, and marking these kinds complete saves
		// a read for each. Relations are never marked: an unknown one is always looked up.
		if kind == Function || kind == UserType {
			c.markComplete(kind, before)
		}
	}
	return nil
}

// markComplete records that all objects of a kind have been read, unless DDL may have created another since the caller loaded
// c.routineChanges.
func (c *Catalog) markComplete(kind EntryKind, routineChanges uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.complete[kind] = c.routineChanges.Load() == routineChanges
}

// refresh reads all Current entries again, to find DDL that did not pass through the proxy. The old entries stay usable
// meanwhile.
func (c *Catalog) refresh(ctx context.Context, conn *pool.Conn) error {
	c.mu.Lock()
	c.complete = [kindCount]bool{}
	var keys []EntryKey
	for key, e := range c.entries {
		if e.Version.Status() == Current {
			keys = append(keys, key)
		}
	}
	c.mu.Unlock()
	slices.SortFunc(keys, func(a, b EntryKey) int { return int(a.Kind) - int(b.Kind) })
	return c.readAll(ctx, conn, keys)
}
