package fix

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// LockSQL spells the statement that takes a lock ahead of time. values is the list that its FilterColumns are compared with.
func LockSQL(c event.LockKind, values string) string {
	switch {
	case c.Origin == lock.Advisory:
		return fmt.Sprintf("SELECT pg_advisory_xact_lock(hashtext('%s'))", strings.ReplaceAll(c.Name, "'", "''"))
	case c.Mode.OnTable():
		return fmt.Sprintf("LOCK TABLE %s IN %s MODE", Relation(c), c.Mode)
	}
	columns := FilterColumns(c)
	row := strings.Join(columns, ", ")
	if len(columns) > 1 {
		row = "(" + row + ")"
	}
	orderBy := ""
	if len(c.Key) > 0 {
		orderBy = sortingOf(c).OrderBy("") + " "
	}
	return fmt.Sprintf("SELECT 1 FROM %s WHERE %s IN (%s) %s%s", Relation(c), row, values, orderBy, c.Mode)
}

// FilterColumns spells the columns by which a lock's rows are found: those of a cascade's foreign key, or else of the key.
func FilterColumns(c event.LockKind) []string {
	if columns := c.Keys.Foreign[c.Through]; columns != nil {
		return identifiers(columns)
	}
	var columns []string
	for _, column := range c.Key {
		columns = append(columns, Identifier(column.Name))
	}
	return columns
}

func identifiers(names []string) (spelled []string) {
	for _, name := range names {
		spelled = append(spelled, Identifier(name))
	}
	return spelled
}

func sortingOf(c event.LockKind) rewrite.Sorting {
	by := rewrite.Sorting{Table: c.Name, Primary: identifiers(c.Keys.Primary), Mode: c.Mode}
	for _, column := range c.Key {
		term := rewrite.SortTerm{Column: column.Name, Spelled: Identifier(column.Name)}
		if slices.Contains(c.Bytewise, column.Name) {
			term.Suffix = ` COLLATE "C"`
		}
		if column.Descending {
			term.Suffix += " DESC"
		}
		by.Terms = append(by.Terms, term)
	}
	return by
}

// describeKey says what to sort by.
func describeKey(c event.LockKind) string {
	if len(c.Key) == 0 || c.Origin == lock.Advisory {
		return "their values"
	}
	return strings.TrimPrefix(sortingOf(c).OrderBy(""), "ORDER BY ")
}

// Relation spells a lock's table.
func Relation(c event.LockKind) string {
	if c.Schema == "" || c.Schema == "public" {
		return Identifier(c.Name)
	}
	return Identifier(c.Schema) + "." + Identifier(c.Name)
}

// reserved holds the keywords that PostgreSQL does not take as the name of a table or column.
const reserved = ` all analyse analyze and any array as asc asymmetric authorization binary both case cast check collate
 collation column concurrently constraint create cross current_catalog current_date current_role current_schema current_time
 current_timestamp current_user default deferrable desc distinct do else end except false fetch for foreign freeze from full
 grant group having ilike in initially inner intersect into is isnull join lateral leading left like limit localtime
 localtimestamp natural not notnull null offset on only or order outer overlaps placing primary references returning right
 select session_user similar some symmetric system_user table tablesample then to trailing true union unique user using
 variadic verbose when where window with`

var (
	reservedWords = strings.Fields(reserved)
	plainName     = regexp.MustCompile(`^[a-z_[:^ascii:]][a-z0-9_$[:^ascii:]]*$`)
)

// Identifier spells a name for people to paste into SQL: in quotes only if it needs them.
func Identifier(name string) string {
	if plainName.MatchString(name) && !slices.Contains(reservedWords, name) {
		return name
	}
	return `"` + strings.ReplaceAll(name, `"`, `""`) + `"`
}
