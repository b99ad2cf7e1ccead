// Package monitor asks the server what its sessions are doing.
package monitor

import (
	"context"
	"strconv"
	"strings"

	"pglockorder/internal/own"
)

// A Monitor asks over a connection that something lends it.
type Monitor struct {
	Use func(context.Context, func(context.Context, *own.Conn) error) error
}

func ask[T any](ctx context.Context, m *Monitor, sql string, args ...string) (value T, err error) {
	err = m.Use(ctx, func(ctx context.Context, conn *own.Conn) (err error) {
		value, err = own.Query[T](ctx, conn, sql, args...)
		return err
	})
	return value, err
}

// A Backend is a row of pg_stat_activity. Without pg_read_all_stats, other roles' State, Age and Query are empty.
type Backend struct {
	PID                         uint32
	Application, Role, Database string
	State, Query                string
	Age                         float64 // of its transaction, in seconds
	Autovacuum                  bool
	BlockedBy                   []uint32
}

const backendsSQL = `SELECT json_agg(json_build_object('PID', pid, 'Application', application_name, 'Role', usename,
	'Database', datname, 'State', state, 'Query', nullif(query, '<insufficient privilege>'),
	'Age', extract(epoch FROM clock_timestamp() - xact_start),
	'Autovacuum', usesysid IS NULL AND datid IS NOT NULL AND coalesce(backend_type, 'autovacuum worker') = 'autovacuum worker',
	'BlockedBy', pg_blocking_pids(pid)) ORDER BY pid) FROM pg_stat_activity WHERE `

// Describe returns the sessions with the given process ids.
func (m *Monitor) Describe(ctx context.Context, pids []uint32) ([]Backend, error) {
	texts := make([]string, len(pids))
	for i, pid := range pids {
		texts[i] = number(pid)
	}
	return ask[[]Backend](ctx, m, backendsSQL+"pid = ANY($1::int[])", "{"+strings.Join(texts, ",")+"}")
}

// Blockers returns the sessions that pid waits for.
func (m *Monitor) Blockers(ctx context.Context, pid uint32) ([]Backend, error) {
	return ask[[]Backend](ctx, m, backendsSQL+"pid IN (SELECT unnest(pg_blocking_pids($1)))", number(pid))
}

// Waits returns every session that waits for a lock, and those that they wait for.
func (m *Monitor) Waits(ctx context.Context) ([]Backend, error) {
	return ask[[]Backend](ctx, m, backendsSQL+
		"pid IN (SELECT unnest(pg_blocking_pids(l.pid) || l.pid) FROM pg_locks l WHERE NOT granted)")
}

const blockingLocksSQL = `SELECT to_json(count(*) > 0) FROM pg_locks WHERE pid = $1 AND locktype = 'relation'
	AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') AND `

// QueuesTraffic reports whether pid is waiting for a table lock that reads or writes must wait behind.
func (m *Monitor) QueuesTraffic(ctx context.Context, pid uint32) (bool, error) {
	return ask[bool](ctx, m, blockingLocksSQL+"NOT granted", number(pid))
}

// BlocksTraffic reports whether pid holds such a lock, on a relation of the monitor's database that others can use.
func (m *Monitor) BlocksTraffic(ctx context.Context, pid uint32) (bool, error) {
	return ask[bool](ctx, m, blockingLocksSQL+"granted AND relation IN (SELECT oid FROM pg_class WHERE relpersistence <> 't')", number(pid))
}

// Deadlocks returns the server's own count of deadlocks, by database.
func (m *Monitor) Deadlocks(ctx context.Context) (map[string]int64, error) {
	return ask[map[string]int64](ctx, m, "SELECT json_object_agg(datname, deadlocks) FROM pg_stat_database WHERE datname IS NOT NULL")
}

// Size returns a table's size in bytes; as of the last ANALYZE if a lock is in the way, which may be the asker's own.
func (m *Monitor) Size(ctx context.Context, table uint32) (int64, error) {
	return ask[int64](ctx, m, `SELECT CASE WHEN EXISTS (SELECT FROM pg_locks WHERE relation = c.oid AND mode = 'AccessExclusiveLock')
		THEN relpages * current_setting('block_size')::bigint ELSE pg_relation_size(oid) END FROM pg_class c WHERE oid = $1`, number(table))
}

func number(n uint32) string { return strconv.FormatUint(uint64(n), 10) }
