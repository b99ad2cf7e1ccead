package monitor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/pool"
)

// A Backend is a row of pg_stat_activity, or a prepared transaction. Without pg_read_all_stats, the server shows only the
// application, role and database names of other roles' sessions, not their state or query.
type Backend struct {
	PID, Leader                 uint32
	Application, Role, Database string
	State, Query                string
	Age                         float64 // of its transaction, in seconds
	InState                     float64 // seconds
	Autovacuum                  bool
	Replay                      bool // it is the process that replays the primary's WAL on a standby
}

const backendsSQL = `SELECT json_object_agg(pid, json_build_object('PID', pid, 'Leader', leader_pid, 'Application', application_name,
	'Role', usename, 'Database', datname, 'State', state, 'Query', nullif(query, '<insufficient privilege>'),
	'Age', extract(epoch FROM clock_timestamp() - xact_start), 'InState', extract(epoch FROM clock_timestamp() - state_change),
	'Autovacuum', usesysid IS NULL AND datid IS NOT NULL AND coalesce(backend_type, 'autovacuum worker') = 'autovacuum worker',
	'Replay', usesysid IS NULL AND datid IS NULL AND pg_is_in_recovery() AND coalesce(backend_type, 'startup') = 'startup'))
	FROM pg_stat_activity WHERE pid = ANY($1::int[])`

// Describe returns the pg_stat_activity rows of the given process IDs.
func Describe(ctx context.Context, conn *pool.Conn, pids []uint32) (map[uint32]Backend, error) {
	return pool.Query[map[uint32]Backend](ctx, conn, backendsSQL, array(pids))
}

// Describe fills in the poll's Backends from pg_stat_activity.
func (l *Poll) Describe(ctx context.Context, conn *pool.Conn) (err error) {
	if len(l.Waits) == 0 {
		return nil
	}
	pids := map[uint32]bool{}
	for _, row := range l.locks {
		pids[row.PID] = true
	}
	l.Backends, err = Describe(ctx, conn, slices.Collect(maps.Keys(pids)))
	l.findWaits() // again, so that a parallel worker's locks count as its leader's
	return err
}

// Deadlocks returns the server's own count of deadlocks, by database.
func Deadlocks(ctx context.Context, conn *pool.Conn) (map[string]int64, error) {
	return pool.Query[map[string]int64](ctx, conn, "SELECT json_object_agg(datname, deadlocks) FROM pg_stat_database WHERE datname IS NOT NULL")
}

const roleSettingSQL = `SELECT to_json(EXISTS (SELECT FROM pg_db_role_setting, unnest(setconfig) setting
	WHERE setrole = (SELECT oid FROM pg_roles WHERE rolname = $1) AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = $2))
	AND setting LIKE 'lock\_timeout=%'))`

// RoleSetsLockTimeout reports whether ALTER ROLE has given a client's role a lock_timeout of its own.
func RoleSetsLockTimeout(ctx context.Context, conn *pool.Conn, client event.Client) (bool, error) {
	return pool.Query[bool](ctx, conn, roleSettingSQL, client.Role, client.Database)
}

func array[T any](values []T) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = fmt.Sprint(value)
	}
	return "{" + strings.Join(texts, ",") + "}"
}
