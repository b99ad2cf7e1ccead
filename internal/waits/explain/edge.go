package explain

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/waits/monitor"
	"pglockorder/policy/lock"
)

// A WaitEdge is what the server says of one wait. It comes from pg_locks, or from a deadlock error (SQLSTATE 40P01): one
// line of its DETAIL, and for the victim also its CONTEXT, which the protocol calls Where.
type WaitEdge struct {
	PID     uint32
	kind    waitKind
	mode    lock.Mode // of a wait for a table
	numbers []uint32  // the line's numbers after the PID; they include any table OID or transaction ID
	key     []string  // of an advisory lock

	// oids and name identify the table that is waited for, or whose row is. Resolve turns them into relation.
	oids     []uint32
	name     string
	relation *catalog.Summary

	cause event.Cause // set if the wait is of the kind otherWait

	outermost bool // the wait is in the client's own statement, not in a function or a trigger
}

type waitKind uint8

const (
	anyWait waitKind = iota
	rowWait
	tupleWait // second in the queue for a row: the blocker waits for it too
	advisoryWait
	tableWait
	otherWait // for something that no ledger has
)

// notifyClass is the OID of pg_database. NOTIFY locks the object 0 of that class.
const notifyClass = 1262

// waitsForObject marks a wait as one for an object of a system catalog, given the numbers that identify it.
func (e *WaitEdge) waitsForObject(numbers ...uint32) {
	e.kind = otherWait
	e.cause = event.CatalogObject
	zeros := len(numbers) - len(slices.DeleteFunc(slices.Clone(numbers), func(n uint32) bool { return n == 0 }))
	if slices.Contains(numbers, notifyClass) && zeros == 2 {
		e.cause = event.Notify
	}
}

// The words of an error depend on lc_messages, so these patterns read only numbers, brackets, quotes and lock mode names.
var (
	numberPattern   = regexp.MustCompile(`\d+`)
	tuplePattern    = regexp.MustCompile(`\(\d+, ?\d+\)`)
	advisoryPattern = regexp.MustCompile(`\[\d+, ?(\d+), ?(\d+), ?(\d+)\]`)
	virtualPattern  = regexp.MustCompile(`\d+/\d+`)
	modePattern     = regexp.MustCompile(`(?:Access|Row|Share|Update|Exclusive)+Lock`)
	quotedPattern   = regexp.MustCompile(`["«»“„][\s\x{a0}]?(.+?)[\s\x{a0}]?["«»“”][^"«»“”]*$`)
)

func numbersIn(text string) (numbers []uint32) {
	for _, digits := range numberPattern.FindAllString(text, -1) {
		n, _ := strconv.ParseUint(digits, 10, 32) // one too large matches nothing
		numbers = append(numbers, uint32(n))
	}
	return numbers
}

// ParseDetail reads the cycle from a 40P01's Detail, victim first. It returns nil if that holds none.
func ParseDetail(detail, where string) []WaitEdge {
	var edges []WaitEdge
	for line := range strings.Lines(detail) {
		numbers := numbersIn(line)
		mode := modePattern.FindString(line)
		if len(numbers) < 3 || mode == "" {
			break
		}
		e := WaitEdge{PID: numbers[0], numbers: numbers[1:], mode: monitor.ModeNamed(mode)}
		switch {
		case advisoryPattern.MatchString(line):
			parts := numbersIn(advisoryPattern.FindString(line))
			e.kind = advisoryWait
			e.key = advisoryKey(parts[1], parts[2], parts[3])
		case tuplePattern.MatchString(line):
			e.kind = tupleWait
			e.oids = numbersIn(tuplePattern.ReplaceAllString(line, ""))[1:]
		case len(numbers) == 3:
			e.kind = rowWait
		case len(numbers) == 4 && !virtualPattern.MatchString(line):
			e.kind = tableWait
			e.oids = slices.Clone(numbers[1:])
		case len(numbers) == 5: // the object, its class and its database
			e.waitsForObject(numbers[1:]...)
		}
		edges = append(edges, e)
	}
	if len(edges) < 2 {
		return nil
	}
	// Remove the blocker's PID from oids. That leaves the OIDs of the table and of its database, in an order that depends on
	// the language of the message.
	for i := range edges {
		if at := slices.Index(edges[i].oids, edges[(i+1)%len(edges)].PID); at >= 0 {
			edges[i].oids = slices.Delete(edges[i].oids, at, at+1)
		}
	}
	edges[0].ReadWhere(where)
	return edges
}

// advisoryKey formats an advisory lock's key from pg_locks' classid, objid and objsubid. The last is 1 for one bigint key,
// which the server has split in two, and 2 for a pair of integers.
func advisoryKey(high, low, parts uint32) []string {
	if parts == 1 {
		return []string{fmt.Sprint(int64(high)<<32 | int64(low))}
	}
	return []string{fmt.Sprint(int32(high)), fmt.Sprint(int32(low))}
}

// ReadWhere reads the CONTEXT of the error that ended the wait. In a wait for a row, the first line names the table, as in
// `while updating tuple (0,1) in relation "seats"`. Any other line means that the wait was in a function, a trigger or a
// foreign key check.
func (e *WaitEdge) ReadWhere(where string) {
	first, rest, _ := strings.Cut(where, "\n")
	if e.kind != rowWait || !tuplePattern.MatchString(first) {
		e.outermost = where == ""
		return
	}
	e.outermost = rest == ""
	if quoted := quotedPattern.FindStringSubmatch(first); quoted != nil {
		e.name = quoted[1]
	}
}

// EdgeOf reads a wait in pg_locks.
func EdgeOf(w *monitor.Wait) WaitEdge {
	e := WaitEdge{PID: w.PID, mode: w.Mode}
	if w.Table != 0 {
		e.oids = []uint32{w.Table}
	}
	switch w.Type {
	case monitor.OnRelation:
		e.kind = tableWait
		e.numbers = e.oids
	case monitor.OnTuple:
		e.kind = tupleWait
		e.numbers = e.oids
	case monitor.OnTransaction:
		e.kind = rowWait
	case monitor.OnAdvisoryKey:
		e.kind = advisoryWait
		e.key = advisoryKey(w.Class, w.Object, w.Sub)
	case monitor.OnObject:
		e.waitsForObject(w.Object, w.Class, w.Database)
	}
	return e
}

// ReadPoll fills in the table of a wait for a row from an earlier poll of pg_locks, if that shows the same wait. The error's
// DETAIL names only the transaction that is waited for.
func (e *WaitEdge) ReadPoll(poll *monitor.Poll) {
	if w := poll.Waits[e.PID]; w != nil && e.kind == rowWait && w.Table != 0 && slices.Contains(e.numbers, w.Transaction) {
		e.oids = []uint32{w.Table}
	}
}

// Resolve finds the table that the server has named by OID or by name. It tries the tables in the two snapshots, either of
// which may be nil, and then calls find to look in the catalog.
func (e *WaitEdge) Resolve(find func(catalog.EntryKey) catalog.Definition, waiter, holder *Snapshot) {
	var known []catalog.Summary
	for _, d := range []*Snapshot{waiter, holder} {
		known = append(known, d.tables()...)
	}
	for _, table := range known {
		if slices.Contains(e.oids, table.OID) || len(e.oids) == 0 && table.Name == e.name {
			e.relation = &table
			return
		}
	}
	for _, oid := range e.oids {
		if found := find(catalog.EntryKey{Kind: catalog.Defined, OID: oid}).Relation; found != nil {
			e.relation = &found.Summary
			return
		}
	}
	if e.name != "" {
		e.relation = resolveName(find, e.name, known)
	}
	if e.relation == nil && strings.HasPrefix(e.name, "pg_") {
		e.kind = otherWait
		e.cause = event.CatalogEntry
	}
}

// resolveName finds a relation by its unqualified name, which may be that of an index. It tries the schemas of the tables
// that the parties use, and then any schema, provided that only one has the name.
func resolveName(find func(catalog.EntryKey) catalog.Definition, name string, known []catalog.Summary) *catalog.Summary {
	asked := map[string]bool{}
	for _, table := range known {
		if asked[table.Schema] {
			continue
		}
		asked[table.Schema] = true
		if found := find(catalog.EntryKey{Kind: catalog.Named, Schema: table.Schema, Name: name}).Named; found != nil {
			return found
		}
	}
	if found := find(catalog.EntryKey{Kind: catalog.Namesakes, Name: name}).Namesakes; len(found) == 1 {
		return &found[0]
	}
	return nil
}

// keyOf formats an advisory lock's key. It returns nil for any other lock, and for a key that the server computes.
func keyOf(l SnapshotLock) []string {
	if l.Origin != lock.Advisory || len(l.Key) == 0 || !strings.HasPrefix(l.Key[0].Name, "key") {
		return nil
	}
	return keys.Format(l.Row)
}

// confirms reports whether the server says that the wait is on the table, or the advisory key, of a lock.
func (e WaitEdge) confirms(l SnapshotLock) bool {
	if e.relation != nil {
		return l.Root == e.relation.Root
	}
	return e.key != nil && slices.Equal(e.key, keyOf(l))
}

// contradicts reports whether the server says that the wait is on something else.
func (e WaitEdge) contradicts(l SnapshotLock) bool {
	return (e.kind == otherWait || e.relation != nil || e.key != nil && len(keyOf(l)) > 0) && !e.confirms(l)
}

// inferred makes up a lock from what the server says alone, for a statement that is not known to take one there. Its
// SnapshotClaim is nil if the server has named neither a table nor an advisory lock.
func (e WaitEdge) inferred(statement int) SnapshotLock {
	l := SnapshotLock{Statement: statement, cause: e.cause}
	switch {
	case e.relation != nil:
		l.SnapshotClaim = &SnapshotClaim{
			LockKind: event.LockKind{Schema: e.relation.Schema, Name: e.relation.Name, Inferred: true},
			Place:    Place{ID: e.relation.OID, Root: e.relation.Root},
		}
		l.Whole = e.kind == tableWait
	case e.kind == advisoryWait:
		l.SnapshotClaim = &SnapshotClaim{LockKind: event.LockKind{Name: lock.AdvisoryName, Origin: lock.Advisory, Inferred: true}}
	}
	return l
}
