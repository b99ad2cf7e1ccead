package rewrite

import (
	"slices"
	"strings"

	"pglockorder/policy/lock"
)

// WithRowMode changes each locking clause of one mode to another.
func WithRowMode(sql string, from, to lock.Mode) (string, bool) {
	s, ok := read(sql)
	words := strings.Fields(strings.ToLower(from.String()))
	changed := false
	for i := len(s.tokens) - 1; ok && i >= 0; i-- {
		if s.has(i, words...) {
			s.sql = s.splice(i, i+len(words), to.String()) // the tokens before it stay where they are
			changed = true
		}
	}
	return s.sql, changed
}

// WithTableMode changes the mode of a LOCK.
func WithTableMode(sql string, mode lock.Mode) (string, bool) {
	s, ok := read(sql)
	if !ok || !s.has(0, "lock") {
		return "", false
	}
	return s.splice(s.find(0, "in", "nowait"), s.find(0, "nowait"), "IN "+mode.String()+" MODE"), true
}

// WithExclusiveAdvisory changes the calls that take or release a shared advisory lock to those for an exclusive one.
func WithExclusiveAdvisory(sql string) (string, bool) {
	s, ok := read(sql)
	changed := false
	for i := len(s.tokens) - 1; ok && i >= 0; i-- {
		if name, isShared := strings.CutSuffix(s.tokens[i].Word, "_shared"); isShared && strings.Contains(name, "advisory_") {
			s.sql = s.splice(i, i+1, name)
			changed = true
		}
	}
	return s.sql, changed
}

// Concurrently makes a REFRESH MATERIALIZED VIEW concurrent.
func Concurrently(sql string) (string, bool) {
	s, ok := read(sql)
	if !ok || !s.has(0, "refresh", "materialized", "view") || !s.lacks("concurrently", "no data") {
		return "", false
	}
	return s.splice(3, 3, "CONCURRENTLY"), true
}

// SkippingConflicts gives an INSERT the clause ON CONFLICT DO NOTHING.
func SkippingConflicts(sql string) (string, bool) {
	s, ok := read(sql)
	if !ok || !s.has(s.verb(), "insert") || !s.lacks("on conflict") {
		return "", false
	}
	end := s.find(s.verb(), "returning")
	return s.splice(end, end, "ON CONFLICT DO NOTHING"), true
}

// WithoutConflictKey takes the columns of an upsert's conflict target out of its SET, where they can only be given the value
// that they have. It reports false unless SET then has some columns, and none of those in unique.
func WithoutConflictKey(sql string, unique []string) (string, bool) {
	s, ok := read(sql)
	set := s.find(0, "do update set") + 3
	target := s.conflictTarget()
	if !ok || set > len(s.tokens) || target == nil {
		return "", false
	}
	end := s.find(set, "where", "returning")
	items := s.items(set, end)
	var kept []string
	for _, item := range items {
		column := s.tokens[item[0]].Name
		if slices.Contains(target, column) {
			continue
		}
		if column == "" || slices.Contains(unique, column) {
			return "", false
		}
		kept = append(kept, s.text(item[0], item[1]))
	}
	return s.splice(set, end, strings.Join(kept, ", ")), len(kept) > 0 && len(kept) < len(items)
}

// ConflictTarget returns the columns of an upsert's ON CONFLICT, or nil unless it lists plain columns.
func ConflictTarget(sql string) []string {
	s, ok := read(sql)
	if !ok {
		return nil
	}
	return s.conflictTarget()
}

func (s statement) conflictTarget() []string { return s.columnsAt(s.find(0, "on conflict") + 2) }

// columnsAt reads a list of names in brackets, or returns nil if something else is at an index.
func (s statement) columnsAt(open int) (columns []string) {
	if !s.has(open, "(") || s.has(open+1, ")") {
		return nil
	}
	for _, item := range s.items(open+1, s.closing(open)) {
		if item[1] != item[0]+1 || s.tokens[item[0]].Name == "" {
			return nil
		}
		columns = append(columns, s.tokens[item[0]].Name)
	}
	return columns
}
