package monitor

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/own"
)

// standsSQL is true if none of some waits has ended. A process and the start of its wait name that wait alone.
const standsSQL = `(SELECT count(*) = cardinality($1::text[]) FROM pg_locks
	WHERE NOT granted AND pid || '@' || (extract(epoch FROM waitstart) * 1e6)::int8 = ANY($1::text[]))`

func namesOf(waits []*Wait) string {
	names := make([]string, len(waits))
	for i, w := range waits {
		names[i] = fmt.Sprint(w.Process, "@", w.Start)
	}
	return array(names)
}

// Stand reports whether all of some waits are still going on.
func Stand(ctx context.Context, conn *own.Conn, waits []*Wait) (bool, error) {
	return own.Query[bool](ctx, conn, "SELECT to_json("+standsSQL+")", namesOf(waits))
}

// ErrMayNotCancel means that the proxy's role may not signal a backend.
var ErrMayNotCancel = errors.New("the role may not cancel that backend")

// CancelFirst cancels the statement of the first of some waits, and reports whether it has. It does so only if all
// still stand, and checks that in the same statement, which leaves only microseconds for one to end unseen.
func CancelFirst(ctx context.Context, conn *own.Conn, waits []*Wait) (bool, error) {
	const sql, insufficientPrivilege = "SELECT to_json(CASE WHEN " + standsSQL + " THEN pg_cancel_backend($2) END)", "42501"
	cancelled, err := own.Query[bool](ctx, conn, sql, namesOf(waits), fmt.Sprint(waits[0].PID))
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && refusal.Code == insufficientPrivilege {
		return false, ErrMayNotCancel
	}
	return cancelled, err
}
