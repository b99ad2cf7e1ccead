package prove

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// A gap is a lock whose statement found no row, with the values that a row for it needs.
type gap struct {
	table  event.LockKind
	values row
}

// gapsOf returns the locks of a cycle's first party that found no row. Where its statement leaves a column open, the statement
// that it is to meet decides.
func (s *schema) gapsOf(cycle []party, first reach) (gaps []gap) {
	choices := occurrences(first.lines, first.role)
	if len(choices) == 0 {
		return nil
	}
	add := func(kind event.LockKind, own tape.Sent, other party, otherBy event.Fingerprint, otherKind event.LockKind) {
		if !isRowMode(kind.Mode) || kind.Origin == lock.Insert || kind.Origin.Traits().ByForeignKey && kind.Origin != lock.Cascade {
			return
		}
		values := row{}
		if at := slices.IndexFunc(other.lines, func(l tape.Sent) bool { return l.Fingerprint == otherBy }); at >= 0 {
			s.addConditions(values, other.lines[at].SQL, otherKind)
			for _, column := range kind.Keys.Primary {
				delete(values, column) // that row may exist, and the other party is pointed at the new one anyway
			}
		}
		s.addConditions(values, own.SQL, kind)
		gaps = append(gaps, gap{kind, values})
	}
	hasRows := func(probed map[int][]row) bool {
		for _, rows := range probed {
			if len(rows) > 0 {
				return true
			}
		}
		return false
	}
	previous, next := cycle[len(cycle)-1], cycle[1]
	if !hasRows(first.held) {
		add(first.role.Held, first.lines[choices[0][0]], previous, previous.role.WantedBy, previous.role.Wanted)
	}
	if !hasRows(first.wanted) {
		add(first.role.Wanted, first.lines[choices[0][1]], next, next.role.HeldBy, next.role.Held)
	}
	return gaps
}

func (s *schema) addConditions(values row, sql string, kind event.LockKind) {
	for _, literal := range listed(sql, firstItem) {
		if column := s.columnOf(literal, kind); column != "" {
			values[column] = justInside(map[string]string{"<": ">", ">": "<"}[literal.Operator], literal.Value)
		}
	}
}

// columnsSQL lists a table's columns: the name, and for one that must be given, SQL for a value. The value is a parent's key,
// else one more than the greatest if it is a unique number, else that of any row, else the plainest of its type.
const columnsSQL = `
SELECT attname, CASE WHEN attnotnull AND NOT atthasdef AND attidentity = '' THEN coalesce(
  (SELECT format('(SELECT %I FROM %s LIMIT 1)', p.attname, confrelid::regclass) FROM pg_constraint, pg_attribute p
   WHERE conrelid = a.attrelid AND contype = 'f' AND a.attnum = ANY (conkey) AND (p.attrelid, p.attnum) = (confrelid, confkey[array_position(conkey, a.attnum)]) LIMIT 1),
  CASE WHEN isKey AND typcategory = 'N' THEN format('(SELECT coalesce(max(%I), 0) + 1 FROM %s)', attname, attrelid::regclass)
       WHEN isKey THEN plainest
       ELSE format('coalesce((SELECT %I FROM %s LIMIT 1), %s)', attname, attrelid::regclass, plainest) END) END
FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid,
LATERAL (SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND attnum = ANY (indkey)),
  format('(%s)::%s', CASE typcategory WHEN 'N' THEN '1' WHEN 'B' THEN 'false' WHEN 'D' THEN 'now()' WHEN 'S' THEN '''planted'''
    WHEN 'E' THEN format('enum_first(NULL::%s)', atttypid::regtype)
    ELSE CASE typname WHEN 'uuid' THEN '''00000000-0000-4000-8000-000000000001''' ELSE '''{}''' END END, format_type(atttypid, atttypmod))) x(isKey, plainest)
WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum`

// plant inserts a row for a gap, and commits it.
func (st *stage) plant(ctx context.Context, g gap) error {
	all, err := st.ask(ctx, columnsSQL, fix.Relation(g.table))
	if err != nil {
		return err
	}
	var columns, values []string
	for _, column := range all {
		name, value := column[0], column[1]
		if given, isGiven := g.values[name]; isGiven {
			value = rewrite.Quote(given)
		}
		if value != "" {
			columns = append(columns, fix.Identifier(name))
			values = append(values, value)
		}
	}
	sql := fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES (%s);", fix.Relation(g.table), strings.Join(columns, ", "), strings.Join(values, ", "))
	if _, err := st.ask(ctx, sql); err != nil {
		return err
	}
	st.setup = append(st.setup, sql)
	return st.noteSequences(ctx)
}
