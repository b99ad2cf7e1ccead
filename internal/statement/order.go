package statement

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/keyvalue"
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
)

// matching finds the relations that an entry of the order names: by its exact spelling, else as SQL reads it.
func (s *Schema) matching(entry string) (found []*table, qualified bool) {
	spellings := [][]string{{entry}, strings.SplitN(entry, ".", 2), sqltext.Names(entry, '.')}
	for _, parts := range spellings {
		for _, t := range s.byName[parts[len(parts)-1]] {
			if !t.System && (len(parts) == 1 || len(parts) == 2 && parts[0] == t.Schema) {
				found = append(found, t)
			}
		}
		if len(found) > 0 {
			return found, len(parts) > 1
		}
	}
	return nil, false
}

func (s *Schema) problem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}

func (s *Schema) applyOrder(order []config.OrderEntry) {
	// An entry with a schema beats a bare name, wherever the two stand.
	for _, wantQualified := range []bool{true, false} {
		for i, entry := range order {
			tables, qualified := s.matching(entry.Table)
			switch {
			case qualified != wantQualified:
			case entry.Table == lock.AdvisoryName:
				s.place(s.advisory, i, entry)
				s.advisory.Turn = uint32(s.advisory.Rank)
			case len(tables) == 0:
				s.problem("order lists %s, which this database lacks; check the spelling and the schema", entry.Table)
			default:
				s.placeTables(tables, i, entry)
			}
		}
	}
}

func (s *Schema) placeTables(tables []*table, i int, entry config.OrderEntry) {
	for _, t := range tables {
		switch {
		case !t.IsTable():
			s.problem("order lists %s, which is not a table; list the table behind it", t.lock)
		case t.root != t:
			s.problem("order lists %s, which is a partition; list %s instead", t.lock, t.root.lock)
		case t.lock.Rank > 0 && len(tables) == 1:
			s.problem("order lists %s twice, spelled differently; keep one of the two", t.lock)
		case t.lock.Rank == 0:
			s.place(t.lock, i, entry)
			s.setKey(t, entry.Key)
		}
	}
}

func (s *Schema) place(t *lock.Table, i int, entry config.OrderEntry) {
	t.Rank = i + 1
	t.AnyOrder = entry.AnyOrder
	if entry.GuardedBy == "" {
		return
	}
	if entry.GuardedBy == lock.AdvisoryName {
		t.GuardedBy = []uint32{s.advisory.ID}
		return
	}
	guards, _ := s.matching(entry.GuardedBy)
	if len(guards) == 0 {
		s.problem("%s is guarded_by %s, which this database lacks; check the spelling and the schema", t, entry.GuardedBy)
	}
	// With a schema per tenant, a bare name means the tenant's own table.
	if own := slices.IndexFunc(guards, func(g *table) bool { return g.Schema == t.Schema }); own >= 0 {
		guards = guards[own : own+1]
	}
	for _, guard := range guards {
		t.GuardedBy = append(t.GuardedBy, guard.Root)
	}
}

func (s *Schema) setKey(t *table, configured []lock.KeyColumn) {
	columns := slices.Clone(configured)
	for i, c := range columns {
		if t.column(c.Name) < 0 {
			columns[i].Name = sqltext.Names(c.Name, 0)[0]
		}
		at := t.column(columns[i].Name)
		if at < 0 {
			// Falling back on the primary key would reject by an order that nobody chose.
			s.problem("the key of %s names column %s, which it lacks; its row order is not checked until that is corrected", t.lock, c.Name)
			t.lock.AnyOrder = true
			return
		}
		if t.types[at].Kind == keyvalue.Unreadable {
			s.problem("the key of %s has column %s, whose type cannot be compared; choose other columns, or key: none", t.lock, c.Name)
		}
	}
	t.keyIsSet = len(columns) > 0
	if t.keyIsSet {
		t.addKey(columns)
	}
}
