package fix

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/policy/lock"
)

// keyColumns returns the key's columns in two forms: as a select list, "a, b", and as a row value, "(a, b)".
func keyColumns(c event.LockKind) (list, row string) {
	names := make([]string, len(c.Key))
	for i, column := range c.Key {
		names[i] = Identifier(column.Name)
	}
	list = strings.Join(names, ", ")
	if len(names) > 1 {
		return list, "(" + list + ")"
	}
	return list, list
}

func lockFirst(c event.LockKind, mode lock.Mode) string {
	if _, row := keyColumns(c); row != "" {
		return lockWhere("1", c, row+" IN (...)", mode)
	}
	return lockWhere("1", c, "...", mode)
}

func lockTable(c event.LockKind, mode lock.Mode) string {
	return fmt.Sprintf("LOCK TABLE %s IN %s MODE", relation(c), mode)
}

func lockWhere(columns string, c event.LockKind, filter string, mode lock.Mode) string {
	return fmt.Sprintf("SELECT %s FROM %s WHERE %s ORDER BY %s %s", columns, relation(c), filter, sortKey(c), mode)
}

func sortKey(c event.LockKind) string {
	if len(c.Key) == 0 {
		return "<columns that identify a row>"
	}
	terms := make([]string, len(c.Key))
	for i, column := range c.Key {
		terms[i] = Identifier(column.Name)
		if slices.Contains(c.Bytewise, column.Name) {
			terms[i] += ` COLLATE "C"`
		}
		if column.Descending {
			terms[i] += " DESC"
		}
	}
	return strings.Join(terms, ", ")
}

func relation(c event.LockKind) string {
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
