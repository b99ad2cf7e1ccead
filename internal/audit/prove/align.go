package prove

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// maxAlignments bounds the ways in which the parties of one cast are pointed at each other's rows, in one state.
const maxAlignments = 4

// A rowPair is a row that a party holds, and one that it goes on to ask for. Either is nil if any row will do, as for a table lock.
type rowPair struct{ held, wanted row }

// pairs lists the rows that the party could cross another on.
func (r reach) pairs() (found []rowPair) {
	isOneTable := r.role.Held.Table() == r.role.Wanted.Table()
	for _, at := range occurrences(r.lines, r.role) {
		held := r.rowsAt(at[0], r.role.Held, r.held, firstItem)
		wanted := r.rowsAt(at[1], r.role.Wanted, r.wanted, lastItem)
		if at[0] == at[1] && isOneTable {
			// A probe cannot see the order within a statement, but a list shows it.
			held, wanted = []row{listedRow(r.lines[at[0]], firstItem)}, []row{listedRow(r.lines[at[0]], lastItem)}
		}
		for _, h := range held[:min(len(held), 2)] {
			for _, w := range wanted[:min(len(wanted), 2)] {
				isKnown := func(p rowPair) bool { return isSameRow(p.held, h) && isSameRow(p.wanted, w) }
				if !slices.ContainsFunc(found, isKnown) && (!isOneTable || r.role.IsUpgrade == isSameRow(h, w)) {
					found = append(found, rowPair{h, w})
				}
			}
		}
	}
	return found
}

func (r reach) rowsAt(line int, kind event.LockKind, probed map[int][]row, which item) []row {
	switch {
	case len(probed[line]) > 0:
		return probed[line]
	case kind.Origin == lock.Insert || kind.Origin == lock.Upsert || kind.Origin == lock.Advisory:
		return []row{listedRow(r.lines[line], which)}
	case kind.Mode.OnTable() || r.facesTableLock:
		return []row{nil}
	}
	return nil
}

func isSameRow(a, b row) bool {
	for column, value := range a {
		if other, has := b[column]; has && other != value {
			return false
		}
	}
	return true
}

// An item picks one of the rows of a VALUES list, or one of the values of an IN list.
type item bool

const (
	firstItem item = false
	lastItem  item = true
)

// listed returns a statement's literals, with only one item of each list.
func listed(sql string, which item) []rewrite.Literal {
	all := rewrite.Literals(sql)
	last := map[string]int{}
	for _, literal := range all {
		last[literal.Column] = max(last[literal.Column], literal.Item)
	}
	return slices.DeleteFunc(all, func(l rewrite.Literal) bool {
		return which == firstItem && l.Item > 0 || which == lastItem && l.Item < last[l.Column]
	})
}

// listedRow makes a row of the values in a statement, for a lock that has no row to look at.
func listedRow(sent tape.Sent, which item) row {
	r := row{}
	for _, literal := range listed(sent.SQL, which) {
		if _, isSet := r[literal.Column]; !isSet || literal.Operator == "=" {
			r[literal.Column] = literal.Value
		}
	}
	return r
}

// align returns some ways to point the other parties of a cycle at the rows of the first. Each one's held statement goes to
// the row that the party before it wants, and the last one's wanted statement to the row that the first holds.
func (st *stage) align(ctx context.Context, cycle []party, first reach) (aligned [][]party, err error) {
	pairs := first.pairs()
	for variant := 0; variant < maxAlignments && len(pairs) > 0; variant++ {
		rows := pairs[variant%min(len(pairs), 2)]
		parties := slices.Clone(cycle)
		for i := 1; i < len(cycle); i++ {
			target := rowPair{held: rows.wanted}
			if i == len(cycle)-1 {
				target.wanted = rows.held
			}
			parties[i] = st.schema.pointed(cycle[i], target, variant/min(len(pairs), 2))
			if parties[i], err = st.rehearse(ctx, parties[i], func(*stage, int) {}, func(*stage, int, bool) {}); err != nil {
				return nil, err
			}
			if i < len(cycle)-1 {
				rows.wanted, err = st.wantedRow(ctx, parties, i)
			}
		}
		isKnown := func(other []party) bool { return slices.EqualFunc(other, parties, haveSameSQL) }
		if !isKnown(cycle) && !slices.ContainsFunc(aligned, isKnown) {
			aligned = append(aligned, parties)
		}
	}
	return aligned, err
}

func haveSameSQL(a, b party) bool {
	return slices.EqualFunc(a.lines, b.lines, func(x, y tape.Sent) bool { return x.SQL == y.SQL })
}

func (st *stage) wantedRow(ctx context.Context, cycle []party, index int) (row, error) {
	r, err := st.reachOf(ctx, cycle, index)
	if pairs := r.pairs(); len(pairs) > 0 {
		return pairs[0].wanted, err
	}
	return nil, err
}

// pointed returns a party whose two statements reach some rows. A key that is changed in them is changed in its other
// statements too, so that it keeps any lock that would keep it apart from the others. variant picks among the statements' runs.
func (s *schema) pointed(p party, target rowPair, variant int) party {
	choices := occurrences(p.lines, p.role)
	if !p.role.IsUpgrade && p.role.Held.Table() == p.role.Wanted.Table() {
		choices = slices.DeleteFunc(choices, func(at [2]int) bool { return at[0] != at[1] && s.nameSameRow(p.lines[at[0]], p.lines[at[1]]) })
	}
	if len(choices) == 0 {
		return p
	}
	at := choices[min(variant, 1)*(len(choices)-1)]
	wantedItem := firstItem
	if at[0] == at[1] && p.role.Held.Table() == p.role.Wanted.Table() {
		wantedItem = lastItem
	}
	point := func(lines []tape.Sent, changed renames) {
		lines[at[0]].SQL = s.pointAt(lines[at[0]].SQL, p.role.Held, target.held, firstItem, changed)
		lines[at[1]].SQL = s.pointAt(lines[at[1]].SQL, p.role.Wanted, target.wanted, wantedItem, changed)
	}
	changed := renames{}
	point(slices.Clone(p.lines), changed)
	lines := slices.Clone(p.lines)
	for i := range lines {
		lines[i].SQL = changed.apply(s, lines[i].SQL)
	}
	point(lines, renames{})
	return p.with(lines)
}

// nameSameRow reports whether two statements have the same conditions.
func (s *schema) nameSameRow(a, b tape.Sent) bool {
	conditions := func(sent tape.Sent) (found []string) {
		for _, literal := range rewrite.Literals(sent.SQL) {
			if literal.Operator != "" || !rewrite.Mentions(sent.SQL, "where") {
				found = append(found, literal.Column+literal.Operator+literal.Value)
			}
		}
		return found
	}
	return slices.Equal(conditions(a), conditions(b))
}

// pointAt changes the values by which a statement finds a lock's row, and notes the changes.
func (s *schema) pointAt(sql string, kind event.LockKind, target row, which item, changed renames) string {
	var literals []rewrite.Literal
	for _, literal := range listed(sql, which) {
		value, applies := target[s.columnOf(literal, kind)]
		if !applies {
			continue
		}
		if literal.Operator == "" || literal.Operator == "=" {
			changed.add(s.domainOf(literal.Table, literal.Column), literal.Value, value)
		}
		literal.Value = justInside(literal.Operator, value)
		literals = append(literals, literal)
	}
	return rewrite.WithValues(sql, literals)
}

// columnOf returns the column of a lock's table that a literal has to equal for the statement to take the lock, or "".
func (s *schema) columnOf(literal rewrite.Literal, kind event.LockKind) string {
	isOwn := literal.Table == kind.Name || !s.Tables[literal.Table]
	isWritten := literal.Operator == ""
	byReference := kind.Origin.Traits().ByForeignKey || kind.Origin == lock.Cascade || !isOwn
	switch {
	case kind.Origin == lock.Advisory:
		return literal.Column
	case strings.HasPrefix(literal.Column, "#"):
		return ""
	case !byReference && (!isWritten || kind.Origin == lock.Insert || kind.Origin == lock.Upsert && slices.Contains(kind.Keys.Unique, literal.Column)):
		return literal.Column
	case !byReference:
		return ""
	}
	for _, r := range s.References {
		if r.Child == literal.Table && r.Column == literal.Column && r.Parent == kind.Name && kind.Origin != lock.Cascade {
			return r.ParentColumn
		}
		if r.Parent == literal.Table && r.ParentColumn == literal.Column && r.Child == kind.Name && !isWritten && kind.Origin != lock.ForeignKey {
			return r.Column
		}
	}
	return ""
}

// justInside returns a bound that a value satisfies.
func justInside(operator, value string) string {
	n, err := strconv.ParseInt(value, 10, 64)
	if step := map[string]int64{"<": 1, ">": -1}[operator]; err == nil {
		return strconv.FormatInt(n+step, 10)
	}
	return value
}

func isKeyName(column string) bool {
	return strings.HasSuffix(column, "id") || strings.HasPrefix(column, "#")
}
