package predict

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/sql/lexer"
)

// Families returns the groups of schemas that are analysed as one schema, as when each tenant or each test has its own.
// Schemas form a family if they have mostly the same tables, and no transaction uses two of them together. The largest
// family comes first.
func Families(s *store.State) (families [][]string) {
	tables := map[string]map[string]bool{}
	for _, t := range s.Tables {
		if tables[t.Schema] == nil {
			tables[t.Schema] = map[string]bool{}
		}
		tables[t.Schema][t.Name] = true
	}
	delete(tables, "") // advisory locks
	together := map[[2]string]bool{}
	for _, e := range s.Edges {
		if a, b := s.Tables[e.Held.Table].Schema, s.Tables[e.Wants.Table].Schema; a != b {
			together[[2]string{a, b}] = true
			together[[2]string{b, a}] = true
		}
	}
	var shared []map[string]bool // by family
	for _, schema := range slices.Sorted(maps.Keys(tables)) {
		at := 0
		for at < len(families) && (!areAlike(shared[at], tables[schema]) ||
			slices.ContainsFunc(families[at], func(member string) bool { return together[[2]string{member, schema}] })) {
			at++
		}
		if at == len(families) {
			families = append(families, nil)
			shared = append(shared, map[string]bool{})
		}
		families[at] = append(families[at], schema)
		maps.Copy(shared[at], tables[schema])
	}
	families = slices.DeleteFunc(families, func(family []string) bool { return len(family) < 2 })
	slices.SortStableFunc(families, func(a, b []string) int { return len(b) - len(a) })
	return families
}

// areAlike reports whether more than half of the smaller set of table names is in the larger. Equality would be too strict,
// since traffic shows only some of a schema's tables.
func areAlike(a, b map[string]bool) bool {
	if len(b) < len(a) {
		a, b = b, a
	}
	common := 0
	for name := range a {
		if b[name] {
			common++
		}
	}
	return 2*common > len(a)
}

// familyNames maps the tables of each family to a common name, such as tenant1.orders and tenant2.orders to orders. That is
// the unqualified name, which in `order` matches any schema. If public or a larger family has a table of that name too, it
// is qualified with the family's first schema.
func familyNames(s *store.State, families [][]string) map[string]string {
	familyOf := map[string]int{}
	for i, family := range families {
		for _, schema := range family {
			familyOf[schema] = i + 1
		}
	}
	owner := map[string]int{} // the family that gets each unqualified name; 0 is public
	for _, t := range s.Tables {
		family := familyOf[t.Schema]
		if known, has := owner[t.Name]; t.Schema == "public" || family > 0 && (!has || family < known && !isPublic(s, t.Name)) {
			owner[t.Name] = family
		}
	}
	names := map[string]string{}
	for name, t := range s.Tables {
		switch family := familyOf[t.Schema]; {
		case family == 0:
		case owner[t.Name] == family:
			names[name] = t.Name
		default:
			names[name] = families[family-1][0] + "." + t.Name
		}
	}
	return names
}

func isPublic(s *store.State, name string) bool { return s.Tables[name].Schema == "public" }

// joinFamilies returns a state in which each family is one schema. The result shares memory with s, and may be s itself.
func joinFamilies(s *store.State, families [][]string) *store.State {
	if len(families) == 0 {
		return s
	}
	names := familyNames(s, families)
	rename := func(name string) string { return cmp.Or(names[name], name) }
	joined := store.NewState()
	joined.Widen()
	joined.Texts = s.Texts
	for _, name := range slices.Sorted(maps.Keys(s.Tables)) {
		t := s.Tables[name]
		if names[name] == t.Name {
			t.Schema = "public" // so that hints leave it out
		}
		joined.Tables[rename(name)] = t
	}
	for id, outline := range s.Outlines {
		renamed := &store.LockOutline{Steps: slices.Clone(outline.Steps), Autocommit: outline.Autocommit}
		for i := range renamed.Steps {
			renamed.Steps[i].Table = rename(renamed.Steps[i].Table)
		}
		joined.Outlines[id] = renamed
	}
	for _, original := range s.Edges {
		e := original.Clone()
		e.Held.Table = rename(e.Held.Table)
		e.Wants.Table = rename(e.Wants.Table)
		for i := range e.Gates {
			e.Gates[i].Table = rename(e.Gates[i].Table)
		}
		joined.AddEdge(e)
	}
	for _, id := range slices.Sorted(maps.Keys(s.Observations)) {
		o := *s.Observations[id]
		o.Tables = slices.Clone(o.Tables)
		for i, table := range o.Tables {
			o.Tables[i] = rename(table)
			o.Summary = strings.ReplaceAll(o.Summary, table, o.Tables[i])
		}
		if !slices.Equal(o.Tables, s.Observations[id].Tables) {
			id = store.Hash(slices.Concat([]string{string(o.Kind), o.Summary}, o.Tables, shortFormsOf(o.Statements))...).String()
		}
		joined.AddObservation(id, &o)
	}
	return joined
}

func shortFormsOf(statements []string) (shortForms []string) {
	for _, text := range statements[:min(len(statements), 1)] {
		shortForms = append(shortForms, lexer.ShortFormOf([]byte(text), lexer.Dialect{}))
	}
	return shortForms
}
