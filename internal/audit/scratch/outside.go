package scratch

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/sql/lexer"
)

// outside matches SQL, in lower case, whose effect goes beyond the database that it runs in. It is also read by PostgreSQL, so
// it keeps to the syntax that both have.
const outside = `(^|[^a-z0-9_])(` +
	`(create|alter|drop)\s+(role|user|group|database|tablespace|system|subscription|server|foreign\s+data)\s|` +
	`(reassign|drop)\s+owned\s|(prepare\s+transaction|commit\s+prepared|rollback\s+prepared)\s|` +
	`(grant|revoke|comment|label)\s([^;]*\s)?on\s+(database|tablespace|role|parameter)\s|` +
	`(grant|revoke)\s+([a-z]+\s+option\s+for\s+)?[^\s,]+(\s*,\s*[^\s,]+)*\s+(to|from)\s|` + // of a role
	`copy\s[^;]*\s((to|from)\s+program|to\s+e?['$%])|` +
	`(extension|language)\s[^;]*(dblink|_fdw|http|pg_net|pg_cron|plpython|plperlu|pltclu|plsh)|` +
	`(dblink[a-z_]*|lo_export|pg_file_[a-z]+|http(_[a-z]+)?|pg_(terminate|cancel)_backend)\s*[(]|` +
	`pg_(reload_conf|rotate_logfile|promote|switch_wal|stat_reset[a-z_]*|backup_[a-z]+|[a-z_]*replication_[a-z_]+)\s*[(])`

var outsidePattern = regexp.MustCompile(outside)

// ReachesOutside reports whether a statement may change something that all databases share, or another system.
func ReachesOutside(sql string) bool {
	tokens, ok := lexer.Tokens([]byte(sql))
	if !ok || len(tokens) == 0 {
		return true
	}
	// In these statements a string is a value. In any other it may be code.
	hasValues := slices.Contains([]string{"select", "insert", "update", "delete", "merge", "with"}, tokens[0].Word)
	mayCallOutside := func(t lexer.Token) bool {
		return slices.ContainsFunc([]string{"pg_", "lo_", "http", "dblink"}, func(prefix string) bool { return strings.HasPrefix(t.Name, prefix) })
	}
	if hasValues && !slices.ContainsFunc(tokens, mayCallOutside) {
		return false
	}
	var text strings.Builder
	for _, t := range tokens {
		switch {
		case t.Value != nil && hasValues:
			text.WriteString("'' ")
		case t.Name != "":
			text.WriteString(t.Name + " ")
		default:
			text.WriteString(sql[t.Start:t.End] + " ")
		}
	}
	return outsidePattern.MatchString(strings.ToLower(text.String()))
}

// Isolate drops from a copy whatever would let an ordinary statement reach outside it: foreign servers, extensions that open
// connections or files, functions in untrusted languages, and functions whose code reaches outside.
func Isolate(ctx context.Context, conn *pgconn.PgConn) error {
	drops, err := Rows(ctx, conn, `
		SELECT format('DROP EXTENSION IF EXISTS %I CASCADE', extname) FROM pg_extension
		WHERE extname ~ '_fdw$|^(dblink|http|pg_net|pg_cron|pg_background|adminpack|aws_.*|citus|pglogical)$'
		UNION ALL SELECT format('DROP SERVER IF EXISTS %I CASCADE', srvname) FROM pg_foreign_server
		UNION ALL SELECT format('DROP ROUTINE IF EXISTS %I.%I(%s) CASCADE', nspname, proname, pg_get_function_identity_arguments(p.oid))
		FROM pg_proc p JOIN pg_language l ON l.oid = prolang JOIN pg_namespace n ON n.oid = pronamespace
		WHERE p.oid >= 16384 AND prokind IN ('f', 'p') AND lanname NOT IN ('c', 'internal')
		  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e')
		  AND (NOT lanpltrusted OR lower(coalesce(pg_get_function_sqlbody(p.oid), prosrc)) ~ $1)`, outside)
	for _, sql := range drops {
		if err := conn.Exec(ctx, sql[0]).Close(); err != nil {
			return err
		}
	}
	return err
}
