package doctor

import (
	"context"
	"fmt"
	"strings"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy/lock"
)

// candidatesSQL lists the user tables that have a unique index with a collation other than C or POSIX (OIDs 950 and 951). It
// stops at 2000 tables, to keep the check quick.
const candidatesSQL = `SELECT json_agg(oid::int8 ORDER BY oid) FROM (
	SELECT DISTINCT indrelid FROM pg_index WHERE indrelid >= 16384 AND indisunique AND NOT indcollation::oid[] <@ '{0, 950, 951}'
	ORDER BY 1 LIMIT 2000) found (oid)`

// hidingSQL lists the triggers and rules whose locks the proxy may be unable to see: triggers that use EXECUTE or a
// procedural language other than PL/pgSQL, and rules other than those of views.
const hidingSQL = `SELECT json_agg(what || ' on ' || CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname ORDER BY r.oid, what) FROM (
	SELECT tgrelid, tgname::text FROM pg_trigger JOIN pg_proc f ON f.oid = tgfoid JOIN pg_language l ON l.oid = prolang
	WHERE NOT tgisinternal AND tgenabled <> 'D' AND tgparentid = 0
		AND (lanname NOT IN ('plpgsql', 'internal', 'c') OR prosrc ~* '\mexecute\M')
	UNION
	SELECT ev_class, 'a rule' FROM pg_rewrite WHERE ev_class >= 16384 AND ev_type <> '1') found (oid, what)
	JOIN pg_class r USING (oid) JOIN pg_namespace n ON n.oid = r.relnamespace`

// untilRead calls ask until its answer needs no more catalog entries. The catalog is loaded on demand, so after each call it
// reads the definitions that the answer lacked.
func untilRead[T any](ctx context.Context, conn *pool.Conn, schema *planner.Schema, ask func() (T, *planner.Basis)) (T, error) {
	for {
		answer, basis := ask()
		if len(basis.Unread) == 0 {
			return answer, nil
		}
		for more := true; more; {
			var err error
			more, err = schema.Catalog.ReadQueued(ctx, conn)
			if err != nil {
				return answer, err
			}
		}
	}
}

func (e *examination) tables(ctx context.Context, conn *pool.Conn, order []config.OrderEntry) error {
	schema := planner.NewSchema(catalog.New(), order, 1, &planner.KnownTypes{})
	problems, err := untilRead(ctx, conn, schema, schema.CheckOrder)
	if err != nil {
		return err
	}
	for _, problem := range problems {
		finding, remedy, _ := strings.Cut(problem, "; ")
		e.say(failed, "order", finding, event.OneLine(remedy)+".")
	}
	if len(order) == 0 {
		e.say(warned, "order", "none is configured, so enforce rejects nothing", "Run in shadow mode with --state FILE, then pglockorder suggest FILE.")
	} else if len(problems) == 0 {
		e.say(passed, "order", "every entry fits the catalog", "")
	}
	if err := e.collations(ctx, conn, schema, len(order) > 0); err != nil {
		return err
	}
	hiding, err := pool.Query[[]string](ctx, conn, hidingSQL)
	if err != nil {
		return err
	}
	e.expectNone(hiding, "triggers", "triggers or rules that may hide locks",
		"The proxy cannot read rules, computed SQL or other languages than SQL and PL/pgSQL. If one writes to another table, list that table right after its own, or lock its rows explicitly first.")
	return nil
}

func (e *examination) collations(ctx context.Context, conn *pool.Conn, schema *planner.Schema, onlyListed bool) error {
	candidates, err := pool.Query[[]uint32](ctx, conn, candidatesSQL)
	if err != nil {
		return err
	}
	tables, err := untilRead(ctx, conn, schema, func() ([]*lock.Table, *planner.Basis) { return schema.Tables(candidates) })
	if err != nil {
		return err
	}
	var linguistic []string
	for _, t := range tables {
		if t.HasLinguisticKey() && t.Root == t.ID && (t.Rank > 0 || !onlyListed) {
			linguistic = append(linguistic, fmt.Sprintf("%s (%s)", t, t.Key))
		}
	}
	e.expectNone(linguistic, "collations", "text keys whose collation is not bytewise",
		`Their row order is only logged. Sort them by bytes, in code and with ORDER BY ... COLLATE "C", and then set the table's key in order.`)
	return nil
}
