package planner

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// An order is one edition (version) of the lock order in the configuration.
type order struct {
	entries []config.OrderEntry
	edition uint32
	byName  map[string][]int // the entries that may mean a relation of that name
}

// A spelling is one way to read an entry's table name as a schema and a name. An empty schema matches any.
type spelling struct{ schema, name string }

// spellingsOf lists the ways to read an entry's table name. The first that finds a relation is used. For Shop.Seats they are: a
// table named exactly "Shop.Seats", then "Shop"."Seats", then shop.seats as SQL would read it.
func spellingsOf(entry string) (spellings []spelling) {
	for _, parts := range [][]string{{entry}, strings.SplitN(entry, ".", 2), lexer.Names(entry, '.')} {
		s := spelling{name: parts[len(parts)-1]}
		if len(parts) == 2 {
			s.schema = parts[0]
		}
		if len(parts) <= 2 && !slices.Contains(spellings, s) {
			spellings = append(spellings, s)
		}
	}
	return spellings
}

func newOrder(entries []config.OrderEntry, edition uint32) order {
	o := order{entries: entries, edition: edition, byName: map[string][]int{}}
	for i, entry := range entries {
		for _, s := range spellingsOf(entry.Table) {
			if !slices.Contains(o.byName[s.name], i) {
				o.byName[s.name] = append(o.byName[s.name], i)
			}
		}
	}
	return o
}

// matching returns the relations that a spelling finds; for a bare name, only the first few.
func (r *resolver) matching(s spelling) []catalog.Summary {
	if s.schema == "" {
		return r.definition(catalog.EntryKey{Kind: catalog.Namesakes, Name: s.name}).Namesakes
	}
	if found := r.definition(catalog.EntryKey{Kind: catalog.Named, Schema: s.schema, Name: s.name}).Named; found != nil && !found.Index {
		return []catalog.Summary{*found}
	}
	return nil
}

// meaning returns the first spelling of an entry that finds any relations, and those relations.
func (r *resolver) meaning(entry string) (spelling, []catalog.Summary) {
	for _, s := range spellingsOf(entry) {
		if found := r.matching(s); len(found) > 0 {
			return s, found
		}
	}
	return spelling{}, nil
}

// means reports whether an entry stands for a table. It looks at the catalog only if an earlier spelling could stand for another.
func (r *resolver) means(entry string, t *table) (matches, qualified bool) {
	spellings := spellingsOf(entry)
	at := slices.IndexFunc(spellings, func(s spelling) bool { return s.name == t.Name && (s.schema == "" || s.schema == t.Schema) })
	if at < 0 || slices.ContainsFunc(spellings[:at], func(s spelling) bool { return len(r.matching(s)) > 0 }) {
		return false, false
	}
	return true, spellings[at].schema != ""
}

func (r *resolver) problem(format string, args ...any) {
	r.problems = append(r.problems, fmt.Sprintf(format, args...))
}

// place finds a table's entry in the configured order, and copies its rank, guards and key to the table. An entry with a schema
// beats a bare name, whichever comes first.
func (r *resolver) place(t *table) {
	o := &r.schema.order
	chosen, chosenIsQualified := -1, false
	for _, i := range o.byName[t.Name] {
		matches, qualified := r.means(o.entries[i].Table, t)
		if matches && o.entries[i].Table != lock.AdvisoryName && (chosen < 0 || qualified && !chosenIsQualified) {
			chosen = i
			chosenIsQualified = qualified
		}
	}
	if chosen >= 0 {
		r.rank(t.lock, chosen)
		r.setKey(t, o.entries[chosen].Key)
	}
}

// advisory returns the table that stands for advisory locks.
func (r *resolver) advisory() *lock.Table {
	o := &r.schema.order
	t := &lock.Table{Name: lock.AdvisoryName, Edition: o.edition}
	for _, i := range o.byName[lock.AdvisoryName] {
		if o.entries[i].Table == lock.AdvisoryName {
			r.rank(t, i)
		}
	}
	return t
}

func (r *resolver) rank(t *lock.Table, i int) {
	entry := r.schema.order.entries[i]
	t.Rank = i + 1
	t.AnyOrder = entry.AnyOrder
	switch entry.GuardedBy {
	case "":
	case lock.AdvisoryName:
		t.GuardedBy = []uint32{0} // 0 is the ID of the table that stands for advisory locks
	default:
		r.setGuards(t, entry.GuardedBy)
	}
}

func (r *resolver) setGuards(t *lock.Table, guardedBy string) {
	var guards []catalog.Summary
	for _, s := range spellingsOf(guardedBy) {
		// With a schema per tenant, a bare name means the tenant's own table.
		if len(guards) == 0 && s.schema == "" && t.Schema != "" {
			guards = r.matching(spelling{schema: t.Schema, name: s.name})
		}
		if len(guards) == 0 {
			guards = r.matching(s)
		}
	}
	if len(guards) == 0 {
		r.problem("%s is guarded_by %s, which this database lacks; check the spelling and the schema", t, guardedBy)
	}
	for _, guard := range guards {
		t.GuardedBy = append(t.GuardedBy, guard.Root)
	}
}

func (r *resolver) setKey(t *table, configured []lock.KeyColumn) {
	columns := slices.Clone(configured)
	for i, c := range columns {
		if t.column(c.Name) < 0 {
			columns[i].Name = lexer.Names(c.Name, 0)[0]
		}
		at := t.column(columns[i].Name)
		if at < 0 {
			// Falling back on the primary key would reject statements for breaking a row order that nobody configured.
			r.problem("the key of %s names column %s, which it lacks; its row order is not checked until that is corrected", t.lock, c.Name)
			t.lock.AnyOrder = true
			return
		}
		if t.types[at].Kind == keys.Unreadable {
			r.problem("the key of %s has column %s, whose type cannot be compared; choose other columns, or key: none", t.lock, c.Name)
		}
	}
	t.keyIsSet = len(columns) > 0
	if t.keyIsSet {
		t.addKey(columns, true)
	}
}

// CheckOrder lists the entries of the configured order that do not fit the catalog. The list is reliable only if basis.Unread
// is empty.
func (s *Schema) CheckOrder() (problems []string, basis *Basis) {
	r := newResolver(s)
	r.advisory()
	listed := map[uint32]bool{}
	for _, entry := range s.order.entries {
		if entry.Table == lock.AdvisoryName {
			continue
		}
		_, found := r.meaning(entry.Table)
		if len(found) == 0 {
			r.problem("order lists %s, which this database lacks; check the spelling and the schema", entry.Table)
		}
		for _, relation := range found {
			r.checkListed(entry, relation, len(found) == 1 && listed[relation.OID])
			listed[relation.OID] = listed[relation.OID] || len(found) == 1
		}
	}
	return r.problems, r.basis
}

func (r *resolver) checkListed(entry config.OrderEntry, relation catalog.Summary, twice bool) {
	name := &lock.Table{Schema: relation.Schema, Name: relation.Name}
	switch {
	case !relation.IsTable():
		r.problem("order lists %s, which is not a table; list the table behind it", name)
	case relation.Root != relation.OID:
		if root := r.table(relation.Root); root != nil {
			r.problem("order lists %s, which is a partition; list %s instead", name, root.lock)
		}
	case twice:
		r.problem("order lists %s twice, spelled differently; keep one of the two", name)
	case len(entry.Key) > 0 || entry.GuardedBy != "":
		r.table(relation.OID) // building the table reports problems with its key and guarded_by
	}
}

// Tables returns the relations with the given OIDs, each with its rank and key from the configured order.
func (s *Schema) Tables(oids []uint32) (tables []*lock.Table, basis *Basis) {
	r := newResolver(s)
	for _, oid := range oids {
		if t := r.table(oid); t != nil {
			tables = append(tables, t.lock)
		}
	}
	return tables, r.basis
}
