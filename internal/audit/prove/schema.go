package prove

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

// A schema is the little that replaying needs to know of a database. Tables go by their bare names.
type schema struct {
	Tables     map[string]bool
	Functions  map[string]bool // those that users have made
	References []reference
	Defers     map[string]bool // the tables with a constraint or a trigger that can be put off until COMMIT
}

// A reference is one column of a foreign key.
type reference struct{ Child, Column, Parent, ParentColumn string }

func readSchema(ctx context.Context, conn *pgconn.PgConn) (*schema, error) {
	rows, err := scratch.Rows(ctx, conn, `SELECT json_build_object(
		'Tables', (SELECT json_object_agg(relname, true) FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p')),
		'Functions', (SELECT json_object_agg(proname, true) FROM pg_proc WHERE oid >= 16384),
		'Defers', (SELECT json_object_agg(relname, true) FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid WHERE tgdeferrable),
		'References', (SELECT json_agg(json_build_object('Child', c.relname, 'Column', a.attname, 'Parent', p.relname, 'ParentColumn', b.attname) ORDER BY k.oid)
			FROM pg_constraint k CROSS JOIN unnest(conkey, confkey) u(child, parent)
			JOIN pg_class c ON c.oid = conrelid JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, child)
			JOIN pg_class p ON p.oid = confrelid JOIN pg_attribute b ON (b.attrelid, b.attnum) = (confrelid, parent)
			WHERE contype = 'f'))`)
	if err != nil {
		return nil, err
	}
	var s schema
	return &s, json.Unmarshal([]byte(rows[0][0]), &s)
}

// isPlainRead reports whether a statement changes nothing and locks no row, so that a replay can leave it out.
func (s *schema) isPlainRead(sql string) bool {
	tokens, _ := lexer.Tokens([]byte(sql))
	hasEffect := func(t lexer.Token) bool {
		return s.Functions[t.Name] || strings.Contains(t.Name, "advisory") || strings.HasPrefix(t.Word, "lo_") || slices.Contains(effectWords, t.Word)
	}
	return len(tokens) > 0 && slices.Contains([]string{"select", "show", "with"}, tokens[0].Word) && !slices.ContainsFunc(tokens, hasEffect)
}

var effectWords = []string{
	"insert", "update", "delete", "merge", "share", "into", "nextval", "setval", "currval", "lastval", "set_config", "gen_random_uuid", "uuidv4", "uuidv7",
}

// A domain names the set of values that a column draws on, so that a key can be told from another number that equals it.
type domain struct {
	table, column string
}

// anyKey is the domain of a column that holds keys of a table which is not known, such as a polymorphic owner_id.
var anyKey = domain{column: "id"}

// domainOf follows a column's foreign keys or, if it has none, the convention that board_id refers to boards.id.
func (s *schema) domainOf(table, column string) domain {
	const maxDepth = 8
	for range maxDepth {
		at := slices.IndexFunc(s.References, func(r reference) bool { return r.Child == table && r.Column == column })
		if at < 0 {
			break
		}
		table, column = s.References[at].Parent, s.References[at].ParentColumn
	}
	stem, isReference := strings.CutSuffix(column, "_id")
	if !isReference && s.Tables[table] && !strings.HasPrefix(column, "#") {
		return domain{table, column}
	}
	for _, name := range []string{stem, stem + "s", stem + "es", strings.TrimSuffix(stem, "y") + "ies"} {
		if isReference && s.Tables[name] {
			return domain{name, "id"}
		}
	}
	if isReference || column == "id" || strings.HasPrefix(column, "#") {
		return anyKey
	}
	return domain{column: column}
}

func (d domain) overlaps(other domain) bool {
	return d.column == other.column && (d.table == other.table || d.table == "" || other.table == "") ||
		d == anyKey && other.table != "" && strings.HasSuffix(other.column, "id")
}

// renames says which values to send in place of the recorded ones. It is indexed by the recorded value.
type renames map[string][]rename

type rename struct {
	domain domain
	to     string
}

// uniqueLength is the length from which a value, such as a UUID, is taken to mean the same thing wherever it appears.
const uniqueLength = 20

func (r renames) add(d domain, from, to string) {
	others := slices.DeleteFunc(slices.Clone(r[from]), func(old rename) bool { return old.domain == d })
	if from != to || len(r[from]) > 0 {
		r[from] = append(others, rename{d, to})
	}
}

func (r renames) apply(s *schema, sql string) string {
	if len(r) == 0 {
		return sql
	}
	var changed []rewrite.Literal
	for _, literal := range rewrite.Literals(sql) {
		for _, candidate := range slices.Backward(r[literal.Value]) {
			if d := s.domainOf(literal.Table, literal.Column); d.overlaps(candidate.domain) || len(literal.Value) >= uniqueLength {
				literal.Value = candidate.to
				changed = append(changed, literal)
				break
			}
		}
	}
	return rewrite.WithValues(sql, changed)
}
