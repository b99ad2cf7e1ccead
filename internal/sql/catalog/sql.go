package catalog

import (
	"embed"
	"fmt"
	"strings"
	"text/template"

	"pglockorder/internal/sql/plpgsql"
)

const (
	// maxNamesakes bounds what a lookup by a bare name finds, since each of thousands of tenants may have one.
	maxNamesakes = 16
	// smallDatabase is the most relations, functions or types that are read before anyone asks for them.
	smallDatabase = 500
)

//go:embed sql
var sqlFiles embed.FS

// fragment makes a template function that spells a piece of SQL for some aliases or expressions.
func fragment(format string) func(...any) string {
	return func(args ...any) string { return fmt.Sprintf(format, args...) }
}

var (
	columnsSQL = fragment(`ARRAY(SELECT (SELECT attname FROM pg_attribute WHERE attrelid = %s AND attnum = k.num)
		FROM unnest(%s) WITH ORDINALITY k (num, place) ORDER BY k.place)`)
	parentSQL = fragment(`coalesce(pg_partition_root(%[1]s.confrelid)::oid, %[1]s.confrelid)::int8`)
)

var fragments = template.FuncMap{
	"maxNamesakes":  func() int { return maxNamesakes },
	"smallDatabase": func() int { return smallDatabase },
	"maxSource":     func() int { return plpgsql.MaxSize },
	"columns":       columnsSQL,
	"parent":        parentSQL,

	"root": fragment(`coalesce(pg_partition_root(%[1]s.oid)::oid, %[1]s.oid)::int8`),

	"usable": fragment(`%[1]s.relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND %[1]s.relpersistence <> 't'
		AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'pg_toast')`),

	// A foreign key has triggers on both of its tables, so relhastriggers rules out foreign keys too.
	"plain": fragment(`%[1]s.relkind = 'r' AND %[1]s.relchecks = 0
		AND NOT (%[1]s.relhastriggers OR %[1]s.relhasrules OR %[1]s.relrowsecurity OR %[1]s.relhassubclass OR %[1]s.relispartition)
		AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = %[1]s.oid OFFSET 0)`),

	// A function's language is C or internal if its OID is 13 or 12.
	"mayLock": fragment(`%[1]s.oid >= 16384 AND %[1]s.prolang NOT IN (12, 13)`),

	"routine": fragment(`(SELECT json_build_object('OID', oid::int8, 'Name', proname, 'Schema', (SELECT nspname FROM pg_namespace WHERE oid = pronamespace))
		FROM pg_proc WHERE oid = %s)`),

	// The pg_depend rows of one object, limited to its dependencies in one system catalog.
	"dependencies": fragment(`pg_depend WHERE classid = '%s'::regclass AND objid = %s AND refclassid = '%s'::regclass`),

	// A foreign key is enforced unless its INSERT trigger is disabled. One of a partitioned table counts anyway, since its
	// partitions have their own triggers, and before PostgreSQL 15 it has none. conenforced is new in PostgreSQL 18.
	"inForce": fragment(`%[1]s.contype = 'f' AND %[1]s.conparentid = 0 AND to_jsonb(%[1]s) ->> 'conenforced' IS DISTINCT FROM 'false'
		AND (NOT EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = %[1]s.oid AND tgenabled NOT IN ('O', 'A') AND tgtype & 4 <> 0 OFFSET 0)
			OR EXISTS (SELECT FROM pg_constraint WHERE conparentid = %[1]s.oid OFFSET 0))`),

	"foreignKey": func(f string) string {
		return fmt.Sprintf(`json_build_object('Name', %[1]s.conname, 'Child', %[1]s.conrelid::int8, 'Parent', %[2]s,
			'OnDelete', %[1]s.confdeltype, 'OnUpdate', %[1]s.confupdtype, 'Deferrable', %[1]s.condeferrable, 'Deferred', %[1]s.condeferred,
			'OnlyOnPartitions', NOT EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = %[1]s.oid AND tgrelid = %[1]s.confrelid OFFSET 0),
			'Columns', %[3]s, 'ParentColumns', %[4]s)`,
			f, parentSQL(f), columnsSQL(f+".conrelid", f+".conkey"), columnsSQL(f+".confrelid", f+".confkey"))
	},

	// The provider 'b' is built in, 'c' is libc, and 'd' stands for the database's. datlocprovider is new in PostgreSQL 15.
	"bytewise": fragment(`CASE %[1]s.collprovider WHEN 'b' THEN true WHEN 'c' THEN %[1]s.collcollate::text ~* '^(c|posix|c\.utf-?8)$'
		WHEN 'd' THEN (SELECT CASE coalesce(to_jsonb(d) ->> 'datlocprovider', 'c')
			WHEN 'b' THEN true WHEN 'c' THEN d.datcollate::text ~* '^(c|posix|c\.utf-?8)$' ELSE false END
			FROM pg_database d WHERE d.datname = current_database())
		ELSE false END`),

	// This follows domains and array types down to an enum or a built-in type.
	"type": fragment(`(WITH RECURSIVE down (oid, arrays, depth) AS (
			SELECT %[1]s, 0, 0
			UNION ALL
			SELECT t.next, down.arrays + t.arrays, down.depth + 1 FROM down, LATERAL (
				SELECT coalesce(nullif(typbasetype, 0), typelem), (typbasetype = 0)::int FROM pg_type
				WHERE oid = down.oid AND oid >= 10000 AND (typbasetype <> 0 OR typelem <> 0) OFFSET 0) t (next, arrays))
		SELECT json_build_object('OID', declared.oid::int8, 'ArrayOID', declared.typarray::int8, 'Name', declared.typname, 'Array', down.arrays > 0,
			'Base', (SELECT CASE WHEN typtype = 'e' THEN 0 ELSE oid::int8 END FROM pg_type WHERE oid = down.oid),
			'Labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = down.oid ORDER BY enumsortorder))
		FROM down, pg_type declared WHERE declared.oid = %[1]s ORDER BY down.depth DESC LIMIT 1)`),
}

var templates = template.Must(template.New("").Funcs(fragments).ParseFS(sqlFiles, "sql/*.sql"))

func expand(file string) string {
	var sql strings.Builder
	if err := templates.ExecuteTemplate(&sql, file, nil); err != nil {
		panic(err) // the files are part of the program
	}
	return sql.String()
}

// perKey makes a query that takes a JSON list of keys, and gives a row for each: a Definition in JSON, or NULL.
func perKey(file string) string {
	return "SELECT (" + expand(file) + `) FROM ROWS FROM (json_to_recordset($1) AS (schema name, name name, oid oid))
		WITH ORDINALITY wanted (schema, name, oid, place) ORDER BY wanted.place`
}

var (
	lookupSQL = [kindCount]string{
		Named:          perKey("named.sql"),
		Defined:        perKey("relation.sql"),
		plainlyDefined: perKey("plain.sql"),
		ViewQuery:      perKey("view.sql"),
		Namesakes:      perKey("namesakes.sql"),
		Schema:         perKey("schema.sql"),
		Usage:          perKey("usage.sql"),
		Function:       perKey("function.sql"),
		Routines:       perKey("routines.sql"),
		BodyQuery:      perKey("body.sql"),
		TriggerQuery:   perKey("trigger.sql"),
		UserType:       perKey("type.sql"),
	}
	inventorySQL = expand("inventory.sql")
	stampSQL     = expand("stamp.sql")
)
