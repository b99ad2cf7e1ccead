package rewrite

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/policy/lock"
)

// A Sorting says in what order to lock the rows of a table.
type Sorting struct {
	Table   string   // its bare name
	Primary []string // the columns of its primary key, spelled for SQL
	Terms   []SortTerm
	Mode    lock.Mode
}

// A SortTerm is one term of ORDER BY.
type SortTerm struct {
	Column  string // its name
	Spelled string // the name as SQL needs it
	Suffix  string // as in ` COLLATE "C" DESC`
}

// OrderBy spells the terms, with a prefix such as "seats." before each column.
func (by Sorting) OrderBy(prefix string) string {
	terms := make([]string, len(by.Terms))
	for i, term := range by.Terms {
		terms[i] = prefix + term.Spelled + term.Suffix
	}
	return "ORDER BY " + strings.Join(terms, ", ")
}

// Sorted makes a SELECT, an UPDATE, a DELETE or an INSERT ... SELECT lock a table's rows in order.
func Sorted(sql string, by Sorting) (string, bool) {
	s, ok := read(sql)
	verb := s.verb()
	switch {
	case !ok || len(by.Terms) == 0:
	case s.has(verb, "select"):
		return s.sortedSelect(verb, by)
	case s.has(verb, "update"):
		return s.sortedWrite(verb+1, "set", "from", by)
	case s.has(verb, "delete", "from"):
		return s.sortedWrite(verb+2, "using", "using", by)
	case s.has(verb, "insert", "into"):
		return s.sortedInsert(verb, by)
	}
	return "", false
}

var (
	lockingClauses = []string{"for update", "for no key update", "for share", "for key share"}
	// With one of these, another order would give other rows.
	pickingClauses = []string{"limit", "offset", "fetch", "distinct on", "union", "intersect", "except"}
	afterAlias     = []string{"", "on", "using", "join", "inner", "left", "right", "full", "cross", "natural", "where", "order", "for", "set", "returning"}
)

func (s statement) sortedSelect(verb int, by Sorting) (string, bool) {
	from := s.find(verb, "from")
	locking := s.find(from, lockingClauses...)
	if locking == len(s.tokens) || !s.lacks(pickingClauses...) {
		return "", false
	}
	end := min(locking, s.find(from, "where", "order by"))
	var aliases []string
	isJoin := false
	for i := from; i < end; i = s.find(i+1, ",", "join") {
		isJoin = i > from
		if alias, isIt := s.aliasOf(i+1, by.Table); isIt {
			aliases = append(aliases, alias)
		}
	}
	if len(aliases) != 1 {
		return "", false
	}
	prefix := ""
	if isJoin {
		prefix = aliases[0] + "."
	}
	return s.splice(min(locking, s.find(from, "order by")), locking, by.OrderBy(prefix)), true
}

// aliasOf reads the table at an index, and returns what the statement calls it. It reports whether it has the given name.
func (s statement) aliasOf(at int, table string) (alias string, isIt bool) {
	if s.has(at, "only") {
		at++
	}
	end := s.nameEnd(at)
	if at >= len(s.tokens) || s.tokens[end-1].Name != table {
		return "", false
	}
	if s.has(end, "as") {
		end++
	}
	if end < len(s.tokens) && s.tokens[end].Name != "" && (s.tokens[end].Word == "" || !slices.Contains(afterAlias, s.tokens[end].Word)) {
		return s.text(end, end+1), true
	}
	return s.text(s.nameEnd(at)-1, s.nameEnd(at)), true
}

// sortedWrite moves the condition of an UPDATE or a DELETE into a subquery that locks. The table is at index target, and
// ends at the keyword afterTarget. The keyword joins begins the list of other tables.
func (s statement) sortedWrite(target int, afterTarget, joins string, by Sorting) (string, bool) {
	alias, isIt := s.aliasOf(target, by.Table)
	if !isIt || len(by.Primary) == 0 || !s.lacks("current of") {
		return "", false
	}
	end := s.find(target, "returning")
	where := min(end, s.find(target, "where"))
	table := s.text(target, min(where, s.find(target, afterTarget)))
	others := s.text(s.find(target, joins)+1, where)
	condition := s.text(where+1, end)

	prefix, of, rest := "", "", ""
	if others != "" {
		table += ", " + others
		prefix = alias + "."
		of = " OF " + alias
	}
	if condition != "" {
		table += " WHERE " + condition
	}
	if others != "" && condition != "" {
		rest = "(" + condition + ") AND " // it joins the other tables
	}
	columns := prefix + strings.Join(by.Primary, ", "+prefix)
	row := columns
	if len(by.Primary) > 1 {
		row = "(" + row + ")"
	}
	return s.splice(where, end, fmt.Sprintf("WHERE %s%s IN (SELECT %s FROM %s %s %s%s)", rest, row, columns, table, by.OrderBy(prefix), by.Mode, of)), true
}

// sortedInsert sorts the SELECT of an INSERT by the positions of the key's columns in its column list.
func (s statement) sortedInsert(verb int, by Sorting) (string, bool) {
	open := s.nameEnd(verb + 2)
	if s.has(open, "as") {
		open += 2
	}
	columns := s.columnsAt(open)
	query := s.find(verb, "select")
	if columns == nil || query == len(s.tokens) || !s.lacks(pickingClauses...) {
		return "", false
	}
	var terms []string
	for _, term := range by.Terms {
		at := slices.Index(columns, term.Column)
		if at < 0 || strings.Contains(term.Suffix, "COLLATE") { // a position cannot take a collation
			return "", false
		}
		terms = append(terms, fmt.Sprint(at+1, term.Suffix))
	}
	end := s.find(query, slices.Concat(lockingClauses, []string{"on conflict", "returning"})...)
	return s.splice(min(end, s.find(query, "order by")), end, "ORDER BY "+strings.Join(terms, ", ")), true
}

// WithRowsIn reorders the rows of an INSERT's VALUES. Each item of order is the present position of the row that is to come there.
func WithRowsIn(sql string, order []int) (string, bool) {
	s, ok := read(sql)
	first := s.find(0, "values") + 1
	if !ok || first >= len(s.tokens) {
		return "", false
	}
	end := s.find(first, "on conflict", "returning")
	rows := s.items(first, end)
	if len(rows) != len(order) {
		return "", false
	}
	moved := make([]string, len(rows))
	for i, from := range order {
		moved[i] = s.text(rows[from][0], rows[from][1])
	}
	return s.splice(first, end, strings.Join(moved, ", ")), true
}

// WithRow leaves an INSERT only one row of its VALUES, by its position. It reports false unless another row follows that one.
func WithRow(sql string, position int) (string, bool) {
	s, ok := read(sql)
	first := s.find(0, "values") + 1
	if !ok || first >= len(s.tokens) {
		return "", false
	}
	end := s.find(first, "on conflict", "returning")
	rows := s.items(first, end)
	if position+1 >= len(rows) {
		return "", false
	}
	return s.splice(first, end, s.text(rows[position][0], rows[position][1])), true
}

// WithTableFirst makes a locking SELECT take one table's row before the others', by naming it first in the OF list.
func WithTableFirst(sql, table string) (string, bool) {
	s, ok := read(sql)
	from := s.find(s.verb(), "from")
	locking := s.find(from, lockingClauses...)
	if !ok || locking == len(s.tokens) || s.find(locking+1, lockingClauses...) < len(s.tokens) {
		return "", false
	}
	var first, all []string
	for i := from; i < min(locking, s.find(from, "where", "order by")); i = s.find(i+1, ",", "join") {
		name := s.tokens[s.nameEnd(i+1)-1].Name
		alias, isTable := s.aliasOf(i+1, name)
		if !isTable || name == "" {
			return "", false
		}
		all = append(all, alias)
		if name == table {
			first = append(first, alias)
		}
	}
	end := s.find(locking, "nowait", "skip", "limit", "offset", "fetch")
	of := min(end, s.find(locking, "of"))
	if of < end {
		all = nil
		for _, item := range s.items(of+1, end) {
			all = append(all, s.text(item[0], item[1]))
		}
	}
	rest := slices.DeleteFunc(all, func(alias string) bool { return slices.Contains(first, alias) })
	return s.splice(of, end, "OF "+strings.Join(slices.Concat(first, rest), ", ")), len(first) > 0
}
