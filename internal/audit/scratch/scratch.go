// Package scratch makes disposable copies of databases on a test server, and sees to it that none is left behind.
package scratch

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/pool"
)

// Prefix begins the name of every scratch database. The id of its run follows, and then a number.
const Prefix = "pglockorder_scratch_"

// cleanUpTime is how long dropping the copies may take once a run has been interrupted.
const cleanUpTime = time.Minute

// ErrNoCreateDB says that the role cannot make databases.
var ErrNoCreateDB = errors.New("the role may not create databases")

// A Workshop owns the scratch databases of one run. It keeps a connection to an empty one, so that it is never in the way of
// a suite that drops or copies its own. That connection's application_name tells other runs that this one is alive.
type Workshop struct {
	upstream *pgconn.Config
	run      string

	mu   sync.Mutex
	home *pgconn.PgConn
	made int
}

// Open drops what killed runs have left, and starts a new run. The caller must call Close.
func Open(ctx context.Context, upstream *pgconn.Config) (*Workshop, error) {
	w := &Workshop{upstream: upstream, run: Prefix + strings.ToLower(rand.Text()[:10])}
	first, err := w.connectOutside(ctx)
	if err != nil {
		return nil, err
	}
	defer Disconnect(first)
	allowed, err := Rows(ctx, first, "SELECT 1 FROM pg_roles WHERE rolname = current_user AND (rolcreatedb OR rolsuper)")
	if err != nil {
		return nil, err
	}
	if len(allowed) == 0 {
		return nil, ErrNoCreateDB
	}
	_ = dropAll(ctx, first, Prefix) // another run may be dropping the same ones
	w.home = first
	name, err := w.Copy(ctx, "template0")
	if err == nil {
		w.home, err = w.Connect(ctx, name)
	}
	if err != nil {
		Disconnect(first)
		w.home = nil
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

// connectOutside connects to a database that is not a scratch one. The upstream's own may not exist while the suite is not running.
func (w *Workshop) connectOutside(ctx context.Context) (*pgconn.PgConn, error) {
	conn, err := w.Connect(ctx, "postgres")
	if err != nil {
		return w.Connect(ctx, pool.DefaultDatabase(w.upstream))
	}
	return conn, nil
}

// dropAll drops the role's databases whose names have a prefix, unless their run has another connection.
func dropAll(ctx context.Context, conn *pgconn.PgConn, prefix string) error {
	names, err := Rows(ctx, conn, `SELECT datname FROM pg_database WHERE starts_with(datname, $1) AND pg_has_role(datdba, 'USAGE')
		AND ($1 <> $2 OR NOT EXISTS (SELECT FROM pg_stat_activity WHERE starts_with(application_name, $2) AND starts_with(pg_database.datname, application_name)))`,
		prefix, Prefix)
	for _, name := range names {
		err = errors.Join(err, drop(ctx, conn, name[0]))
	}
	return err
}

func drop(ctx context.Context, conn *pgconn.PgConn, name string) error {
	return conn.Exec(ctx, "DROP DATABASE IF EXISTS "+pgx.Identifier{name}.Sanitize()+" WITH (FORCE)").Close()
}

// Close drops all the run's databases.
func (w *Workshop) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTime)
	defer cancel()
	w.mu.Lock()
	defer w.mu.Unlock()
	Disconnect(w.home)
	conn, err := w.connectOutside(ctx)
	if err != nil {
		return err
	}
	defer Disconnect(conn)
	return dropAll(ctx, conn, w.run)
}

// Connect opens a connection to a database.
func (w *Workshop) Connect(ctx context.Context, database string) (*pgconn.PgConn, error) {
	config := w.upstream.Copy()
	config.Database = database
	config.RuntimeParams = maps.Clone(config.RuntimeParams)
	config.RuntimeParams["application_name"] = w.run
	return pgconn.ConnectConfig(ctx, config)
}

// Copy makes a copy of a database, and returns its name. PostgreSQL refuses while another session is connected to the original.
func (w *Workshop) Copy(ctx context.Context, original string) (string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.made++
	name := fmt.Sprintf("%s_%d", w.run, w.made)
	// An interrupted CREATE DATABASE could still finish after Close has looked for the run's databases.
	return name, w.home.Exec(context.WithoutCancel(ctx), "CREATE DATABASE "+name+" TEMPLATE "+pgx.Identifier{original}.Sanitize()).Close()
}

// Drop drops a copy. If that fails, Close tries again.
func (w *Workshop) Drop(ctx context.Context, name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = drop(context.WithoutCancel(ctx), w.home, name)
}

// Ask runs a query on the shared catalogs.
func (w *Workshop) Ask(ctx context.Context, sql string, args ...string) ([][]string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return Rows(context.WithoutCancel(ctx), w.home, sql, args...)
}

// Rows runs a query, and returns its result as text. NULL is the empty string.
func Rows(ctx context.Context, conn *pgconn.PgConn, sql string, args ...string) (rows [][]string, err error) {
	var values [][]byte
	for _, arg := range args {
		values = append(values, []byte(arg))
	}
	result := conn.ExecParams(ctx, sql, values, nil, nil, nil).Read()
	for _, row := range result.Rows {
		var texts []string
		for _, value := range row {
			texts = append(texts, string(value))
		}
		rows = append(rows, texts)
	}
	return rows, result.Err
}

// Disconnect closes a connection, which may be nil.
func Disconnect(conn *pgconn.PgConn) {
	if conn != nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = conn.Close(ctx)
	}
}
