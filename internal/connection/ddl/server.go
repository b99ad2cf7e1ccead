package ddl

import (
	"context"
	"fmt"
	"time"

	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/pool"
	"pglockorder/internal/waits/monitor"
)

// askFor is the timeout for a query on the proxy's own connection. If the query fails, the migration goes on without the
// answer.
const askFor = time.Second

// A ServerView answers questions about one client's backend. Its methods may block.
type ServerView interface {
	// Blockers describes the sessions that were blocking the client at a poll, which may be nil.
	Blockers(*monitor.Poll) []event.Blocker
	// UseDatabase calls a function with the proxy's own connection to the client's database.
	UseDatabase(context.Context, func(context.Context, *pool.Conn) error) error
}

// askServer runs question on the proxy's own connection, with the session's mutex released. Errors are ignored.
func (m *Migration) askServer(question func(context.Context, *pool.Conn) error) {
	m.Conn.Unlocked(func() {
		ctx, cancel := context.WithTimeout(context.Background(), askFor)
		defer cancel()
		_ = m.Server.UseDatabase(ctx, question)
	})
}

func ask[T any](m *Migration, sql string, id uint32) (answer T) {
	m.askServer(func(ctx context.Context, conn *pool.Conn) (err error) {
		answer, err = pool.Query[T](ctx, conn, sql, fmt.Sprint(id))
		return err
	})
	return answer
}

// askForRolesTimeout finds out whether lock_timeout is set for the client's role. It uses the proxy's own connection,
// because any SELECT on the client's would take the transaction's snapshot.
func (m *Migration) askForRolesTimeout() {
	client := m.Tracker.Client
	answer := track.NotAsked
	m.askServer(func(ctx context.Context, conn *pool.Conn) error {
		switch sets, err := monitor.RoleSetsLockTimeout(ctx, conn, client); {
		case err != nil:
			return err
		case sets:
			answer = track.Chosen
		default:
			answer = track.Inherited
		}
		return nil
	})
	m.Tracker.LoginLockTimeout = answer
}

// holdsTables asks pg_locks whether the client holds a lock that blocks writes to a non-temporary table. The ledger misses
// locks on tables that are not in the proxy's catalog.
func (m *Migration) holdsTables() bool {
	return ask[bool](m, `SELECT to_json(count(*) > 0) FROM pg_locks l WHERE pid = $1 AND locktype = 'relation' AND granted
		AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
		AND (SELECT relpersistence <> 't' FROM pg_class WHERE oid = l.relation)`, m.Tracker.Client.PID)
}

// tableSize returns a table's size in bytes. If there is an ACCESS EXCLUSIVE lock on the table, possibly the migration's
// own, pg_relation_size would block, so it returns the size as of the last ANALYZE.
func (m *Migration) tableSize(table uint32) int64 {
	return ask[int64](m, `SELECT CASE WHEN EXISTS (SELECT FROM pg_locks WHERE relation = c.oid AND mode = 'AccessExclusiveLock')
		THEN relpages * current_setting('block_size')::bigint ELSE pg_relation_size(oid) END FROM pg_class c WHERE oid = $1`, table)
}
