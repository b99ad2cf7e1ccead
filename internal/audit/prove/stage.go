package prove

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/sql/rewrite"
)

// A stage is a scratch database in the state of some point of the recording. A trial rolls back, and so leaves it as it was.
type stage struct {
	workshop *scratch.Workshop
	database string
	conns    map[int]*pgconn.PgConn // by a recorded session's number, or a key below
	schema   *schema
	// setup is the SQL that takes the database from its first login to this state.
	setup     []string
	sequences []string // a call of setval for each sequence
}

// The keys of a stage's own connections.
const (
	controlKey    = 0
	firstPartyKey = -1 // the next is -2
)

// conn returns a connection, and reports whether it has just been opened.
func (st *stage) conn(ctx context.Context, key int) (conn *pgconn.PgConn, isNew bool, err error) {
	if conn := st.conns[key]; conn != nil && !conn.IsClosed() {
		return conn, false, nil
	}
	conn, err = st.workshop.Connect(ctx, st.database)
	if err != nil {
		return nil, false, err
	}
	st.conns[key] = conn
	sql := "SET synchronous_commit = off"
	if key == controlKey {
		sql += "; SET lock_timeout = '20ms'; SET statement_timeout = '10s'; SET jit = off"
	}
	return conn, true, conn.Exec(ctx, sql).Close()
}

// ask runs a query on the stage's own connection.
func (st *stage) ask(ctx context.Context, sql string, args ...string) ([][]string, error) {
	conn, _, err := st.conn(ctx, controlKey)
	if err != nil {
		return nil, err
	}
	return scratch.Rows(ctx, conn, sql, args...)
}

func (st *stage) disconnect() {
	for _, conn := range st.conns {
		scratch.Disconnect(conn)
	}
	clear(st.conns)
}

// copy returns a stage that may be changed. The caller must call its drop.
func (st *stage) copy(ctx context.Context) (*stage, error) {
	st.disconnect()
	name, err := st.workshop.Copy(ctx, st.database)
	if err != nil {
		return nil, err
	}
	other := *st
	other.database = name
	other.conns = map[int]*pgconn.PgConn{}
	other.setup = slices.Clip(st.setup)
	return &other, nil
}

func (st *stage) drop(ctx context.Context) {
	st.disconnect()
	st.workshop.Drop(ctx, st.database)
}

// try lends the stage to some work, and then undoes what a rollback does not. If the work commits, it gets a copy.
func (st *stage) try(ctx context.Context, commits bool, work func(*stage) error) error {
	if commits {
		other, err := st.copy(ctx)
		if err != nil {
			return err
		}
		defer other.drop(ctx)
		return work(other)
	}
	if err := work(st); err != nil || len(st.sequences) == 0 {
		return err
	}
	_, err := st.ask(ctx, "SELECT ARRAY["+strings.Join(st.sequences, ", ")+"]")
	return err
}

func (st *stage) readSchema(ctx context.Context) error {
	conn, _, err := st.conn(ctx, controlKey)
	if err == nil {
		st.schema, err = readSchema(ctx, conn)
	}
	return err
}

// noteSequences reads where the sequences stand, and adds those that have moved to the set-up, which omits what was rolled back.
func (st *stage) noteSequences(ctx context.Context) error {
	names, err := st.ask(ctx, `SELECT relnamespace::regnamespace || '.' || quote_ident(relname) FROM pg_class
		WHERE relkind = 'S' AND relpersistence <> 't' AND pg_has_role(relowner, 'USAGE') ORDER BY oid`)
	if err != nil || len(names) == 0 {
		return err
	}
	var reads strings.Builder
	for _, name := range names {
		fmt.Fprintf(&reads, "SELECT last_value, is_called::text FROM %s;", name[0])
	}
	results, err := st.conns[controlKey].Exec(ctx, reads.String()).ReadAll()
	if err != nil {
		return err
	}
	before := map[string]bool{}
	for _, call := range st.sequences {
		before[call] = true
	}
	st.sequences = nil
	for i, result := range results {
		call := fmt.Sprintf("setval(%s, %s, %s)", rewrite.Quote(names[i][0]), result.Rows[0][0], result.Rows[0][1])
		st.sequences = append(st.sequences, call)
		if !before[call] {
			st.setup = append(st.setup, "SELECT "+call+";")
		}
	}
	return nil
}
