package prove

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// mend makes a fix's changes to some parties, as a programmer would to their code. It reports false if one of the changes has to
// be made by hand.
func (st *stage) mend(ctx context.Context, parties []party, changes []event.Change) (mended []party, ok bool, err error) {
	for _, p := range parties {
		m := mending{stage: st, original: p, lines: slices.Clone(p.lines), others: parties}
		for _, change := range changes {
			if isGate(change) && len(m.lines) > 1 {
				// It begins the transaction, whose first statement may differ from that of the example in the report.
				change.Recipe.Site = m.original.lines[1].Fingerprint
			}
			if !m.has(change.Recipe.Site) || !m.has(change.Recipe.Serves) || p.isPacer {
				continue
			}
			if ok, err := m.make(ctx, change); !ok || err != nil {
				return nil, false, err
			}
		}
		mended = append(mended, p.with(m.lines))
	}
	return mended, !slices.EqualFunc(mended, parties, haveSameSQL), nil
}

func isGate(c event.Change) bool {
	return c.Action != event.SortRows && len(c.Recipe.Locks) == 1 && c.Recipe.Locks[0].Origin == lock.Advisory
}

// A mending is one party that is being changed. A changed line keeps its fingerprint.
type mending struct {
	stage    *stage
	original party
	lines    []tape.Sent
	others   []party
}

func (m *mending) has(fingerprint event.Fingerprint) bool { return m.first(fingerprint) >= 0 }

func (m *mending) first(fingerprint event.Fingerprint) int {
	return slices.IndexFunc(m.lines, func(s tape.Sent) bool { return s.Fingerprint == fingerprint })
}

func (m *mending) make(ctx context.Context, change event.Change) (bool, error) {
	recipe := change.Recipe
	switch {
	case recipe.Rewrite != nil:
		return m.rewrite(recipe), nil
	case change.Action == event.SortRows:
		return m.sort(recipe), nil
	case change.Action == event.MoveAhead:
		m.moveAhead(recipe)
		return true, nil
	case recipe.Copies != 0:
		return m.copyGate(recipe), nil
	}
	var ahead []string
	for _, kind := range recipe.Locks {
		keys, err := m.keysOf(ctx, kind)
		if err != nil {
			return false, err
		}
		ahead = append(ahead, fix.LockSQL(kind, keys))
	}
	m.insertBefore(recipe.Site, ahead)
	return len(ahead) > 0, nil
}

// rewrite changes each run of the site's statement, unless an earlier change already has.
func (m *mending) rewrite(recipe event.Recipe) bool {
	var lines []tape.Sent
	for _, line := range m.lines {
		isUnchanged := slices.ContainsFunc(m.original.lines, func(s tape.Sent) bool { return s.SQL == line.SQL })
		if line.Fingerprint != recipe.Site || !isUnchanged {
			lines = append(lines, line)
			continue
		}
		sql, ok := recipe.Rewrite(line.SQL)
		if !ok {
			return false
		}
		parts := tape.Split(sql)
		if len(parts) == 1 {
			line.SQL = parts[0].SQL
			parts[0] = line
		}
		lines = append(lines, parts...)
	}
	m.lines = lines
	return true
}

// insertBefore puts some statements before the site's first run. One that is already further on is moved there.
func (m *mending) insertBefore(site event.Fingerprint, statements []string) {
	for _, sql := range statements {
		isIt := func(s tape.Sent) bool { return s.SQL == sql }
		if at := m.first(site); !slices.ContainsFunc(m.lines[:at], isIt) {
			m.lines = slices.Concat(m.lines[:at], []tape.Sent{{SQL: sql}}, slices.DeleteFunc(slices.Clone(m.lines[at:]), isIt))
		}
	}
}

// keysOf spells the keys of all the rows that the party locks in a table, as the application would know them.
func (m *mending) keysOf(ctx context.Context, kind event.LockKind) (string, error) {
	if !isRowMode(kind.Mode) {
		return "", nil
	}
	var keys []string
	lines := m.original.lines
	_, err := m.stage.rehearse(ctx, m.original, func(st *stage, line int) {
		if lines[line].Verb != lexer.Commit && lines[line].Verb != lexer.Rollback {
			return
		}
		locked, _ := st.lockedRows(ctx, kind, lock.ForUpdate) // without them, the fix is not seen to hold
		for _, r := range locked {
			var values []string
			for _, column := range fix.FilterColumns(kind) {
				values = append(values, cmp.Or(quoteIfSet(r, lexer.Names(column, 0)[0]), "NULL"))
			}
			keys = append(keys, strings.Join(values, ", "))
		}
	}, func(*stage, int, bool) {})
	if len(keys) == 0 {
		keys = []string{strings.Repeat(", NULL", len(fix.FilterColumns(kind)))[2:]}
	}
	keys = slices.Compact(slices.Sorted(slices.Values(keys)))
	if len(fix.FilterColumns(kind)) > 1 {
		return "(" + strings.Join(keys, "), (") + ")", err
	}
	return strings.Join(keys, ", "), err
}

func quoteIfSet(r row, column string) string {
	if value, isSet := r[column]; isSet {
		return rewrite.Quote(value)
	}
	return ""
}

func (m *mending) moveAhead(recipe event.Recipe) {
	at := m.first(recipe.Site)
	var moved, rest []tape.Sent
	for _, line := range m.lines[at:] {
		if line.Fingerprint == recipe.Copies {
			moved = append(moved, line)
		} else {
			rest = append(rest, line)
		}
	}
	m.lines = slices.Concat(m.lines[:at], moved, rest)
}

func (m *mending) copyGate(recipe event.Recipe) bool {
	for _, other := range m.others {
		if at := slices.IndexFunc(other.lines, func(s tape.Sent) bool { return s.Fingerprint == recipe.Copies }); at >= 0 {
			m.insertBefore(recipe.Site, []string{other.lines[at].SQL})
			return true
		}
	}
	return false
}

// sort puts the rows of each of the site's statements in key order, and then the statements themselves. Advisory locks are
// also brought together, ahead of the work that they guard.
func (m *mending) sort(recipe event.Recipe) bool {
	kind := recipe.Locks[0]
	var places []int
	var sorted []tape.Sent
	for i, line := range m.lines {
		if line.Fingerprint != recipe.Site && line.Fingerprint != recipe.Serves {
			continue
		}
		keys := m.stage.schema.sortKeys(line.SQL, kind)
		if len(keys) == 0 {
			return false
		}
		order := make([]int, len(keys))
		for n := range order {
			order[n] = n
		}
		slices.SortStableFunc(order, func(a, b int) int { return compareKeys(keys[a], keys[b], kind) })
		if sql, ok := rewrite.WithRowsIn(line.SQL, order); ok {
			line.SQL = sql
		}
		places = append(places, i)
		sorted = append(sorted, line)
	}
	slices.SortStableFunc(sorted, func(a, b tape.Sent) int {
		return compareKeys(m.stage.schema.sortKeys(a.SQL, kind)[0], m.stage.schema.sortKeys(b.SQL, kind)[0], kind)
	})
	for n, at := range places {
		m.lines[at] = sorted[n]
	}
	if kind.Origin == lock.Advisory {
		for _, at := range slices.Backward(places) {
			m.lines = slices.Delete(m.lines, at, at+1)
		}
		m.lines = slices.Insert(m.lines, places[0], sorted...)
	}
	return true
}

// sortKeys returns the key of each row that a statement lists. Without a key that it names, that is all the row's values.
func (s *schema) sortKeys(sql string, kind event.LockKind) (keys [][]string) {
	literals := rewrite.Literals(sql)
	var ordered []rewrite.Literal
	for _, column := range kind.Key {
		for _, literal := range literals {
			if s.columnOf(literal, kind) == column.Name {
				ordered = append(ordered, literal)
			}
		}
	}
	if len(ordered) == 0 {
		hasConditions := rewrite.Mentions(sql, "where") && !rewrite.Mentions(sql, "insert")
		ordered = slices.DeleteFunc(literals, func(l rewrite.Literal) bool { return hasConditions && l.Operator == "" })
	}
	for _, literal := range ordered {
		for len(keys) <= literal.Item {
			keys = append(keys, nil)
		}
		keys[literal.Item] = append(keys[literal.Item], literal.Value)
	}
	return keys
}

func compareKeys(a, b []string, kind event.LockKind) int {
	for i := range min(len(a), len(b)) {
		order := strings.Compare(a[i], b[i])
		x, errX := strconv.ParseFloat(a[i], 64)
		y, errY := strconv.ParseFloat(b[i], 64)
		if errX == nil && errY == nil && x != y {
			order = cmp.Compare(x, y)
		}
		if i < len(kind.Key) && kind.Key[i].Descending {
			order = -order
		}
		if order != 0 {
			return order
		}
	}
	return 0
}
