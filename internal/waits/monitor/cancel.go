package monitor

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/pool"
)

// claimClass is the first key of the advisory locks by which replicas claim a cycle. It spells "pglo".
const claimClass = "1885826159"

// claimSQL takes the advisory lock that stands for a cycle, checks that all its waits are still in pg_locks, and only then
// evaluates the action in place of %s. $1 says whether to release earlier claims first, $2 is the cycle's key, and $3 lists
// the waits as "pid@waitstart", which identifies a wait uniquely.
const claimSQL = `SELECT to_json(CASE
	WHEN CASE WHEN $1 THEN pg_advisory_unlock_all() IS NULL END THEN false -- void is never NULL
	WHEN NOT pg_try_advisory_lock(` + claimClass + `, $2) THEN false
	WHEN (SELECT count(*) < cardinality($3::text[]) FROM pg_locks
		WHERE NOT granted AND pid || '@' || (extract(epoch FROM waitstart) * 1e6)::int8 = ANY($3::text[])) THEN false
	ELSE %s END)`

func namesOf(waits []*Wait) string {
	names := make([]string, len(waits))
	for i, w := range waits {
		names[i] = fmt.Sprint(w.Process, "@", w.Start)
	}
	return array(names)
}

// A CycleClaim is a replica's intent to cancel the statement of Waits[0].
//
// Two replicas can decide to break one cycle at the same moment, each by cancelling a client of its own.
// So each first asks for an advisory lock that stands for the cycle, and only the one that gets it goes on.
type CycleClaim struct {
	Waits Cycle
	// ReleasesEarlier gives up the locks of earlier claims, which saves a round trip for that.
	ReleasesEarlier bool
}

func (c CycleClaim) arguments() []string {
	return []string{fmt.Sprint(c.ReleasesEarlier), fmt.Sprint(c.Waits.key()), namesOf(c.Waits)}
}

// Confirm takes the claim's advisory lock. It reports whether it got the lock and all the waits are still in pg_locks.
func (c CycleClaim) Confirm(ctx context.Context, conn *pool.Conn) (bool, error) {
	return pool.Query[bool](ctx, conn, fmt.Sprintf(claimSQL, "true"), c.arguments()...)
}

// ErrMayNotCancel means that the proxy's role may not signal a backend.
var ErrMayNotCancel = errors.New("the role may not cancel that backend")

// Cancel does as Confirm does and calls pg_cancel_backend in the same statement, and reports whether it has cancelled. A
// wait can still end between the check and the cancel.
func (c CycleClaim) Cancel(ctx context.Context, conn *pool.Conn) (bool, error) {
	const insufficientPrivilege = "42501"
	arguments := append(c.arguments(), fmt.Sprint(c.Waits[0].PID))
	cancelled, err := pool.Query[bool](ctx, conn, fmt.Sprintf(claimSQL, "pg_cancel_backend($4)"), arguments...)
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && refusal.Code == insufficientPrivilege {
		return false, ErrMayNotCancel
	}
	return cancelled, err
}

// ReleaseClaims gives up the locks of all claims.
func ReleaseClaims(ctx context.Context, conn *pool.Conn) error {
	_, err := conn.Column(ctx, "SELECT pg_advisory_unlock_all()")
	return err
}
