// Package pool opens and lends the connections that the proxy uses for its own queries, such as those of the catalog and
// pg_locks. Clients' connections are not pooled. The proxy's own must never obstruct a client, for example by blocking DROP
// DATABASE or by taking the last place under a CONNECTION LIMIT.
package pool

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// ApplicationName marks the proxy's own connections in pg_stat_activity.
const ApplicationName = "pglockorder"

// ErrRefused means that the server is up, and would not admit the proxy's own connection.
var ErrRefused = errors.New("the server refused the credentials in upstream (a password goes in its URL, or in PGPASSWORD)")

// A Conn is one of the proxy's own connections. It prepares each query once.
type Conn struct {
	pg       *pgconn.PgConn
	prepared map[string]string // names by SQL
	names    int               // counts statement names; none is reused, since a failed query can leave one prepared
}

// settings override whatever the role or the database has. The queries are written to follow indexes,
// and planning one takes longer than running it.
const settings = `SET search_path = pg_catalog; SET lock_timeout = '10ms'; SET statement_timeout = '30s';
	SET standard_conforming_strings = on; SET default_transaction_isolation = 'read committed';
	SET jit = off; SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_bitmapscan = off;
	SET max_parallel_workers_per_gather = 0; SET plan_cache_mode = force_generic_plan`

// Connect opens a connection. An empty database means the DSN's.
func Connect(ctx context.Context, upstream *pgconn.Config, database string) (*Conn, error) {
	config := upstream.Copy()
	if database != "" {
		config.Database = database
	}
	config.RuntimeParams["application_name"] = ApplicationName
	config.RuntimeParams["client_encoding"] = "UTF8"
	pg, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("connecting: %w", causeOf(err))
	}
	conn := &Conn{pg: pg, prepared: map[string]string{}}
	sql := settings
	if pg.ParameterStatus("server_encoding") == "SQL_ASCII" {
		sql += "; SET client_encoding = SQL_ASCII" // else one name that is not UTF-8 fails a whole query
	}
	if err := pg.Exec(ctx, sql).Close(); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// causeOf returns the cause of a failure to connect, without pgconn's wrapping. That names the DSN's user, which must not
// reach a log.
func causeOf(err error) error {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	case refused && strings.HasPrefix(refusal.Code, "28"):
		return fmt.Errorf("%w (SQLSTATE %s)", ErrRefused, refusal.Code)
	case refused:
		return refusal // the other attempts' errors, such as TLS that the server lacks, do not matter
	case errors.Unwrap(err) != nil:
		return errors.Unwrap(err)
	}
	return err
}

// IsOutage reports whether an error means that the server is down or the database is missing, rather than that the server
// rejects the proxy's role or query.
func IsOutage(err error) bool {
	const noSuchDatabase, operatorIntervention = "3D000", "57P"
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		return refusal.Code == noSuchDatabase || strings.HasPrefix(refusal.Code, operatorIntervention)
	}
	_, network := errors.AsType[*net.OpError](err)
	return network || errors.Is(err, io.ErrUnexpectedEOF)
}

// PID is the process id that the server gave at login.
func (c *Conn) PID() uint32 { return c.pg.PID() }

// The major versions of PostgreSQL that pglockorder is tested with.
const (
	OldestTested = 14
	NewestTested = 18
)

// ServerVersion is the server's major version, or 0 if that cannot be read.
func (c *Conn) ServerVersion() (major int) {
	_, _ = fmt.Sscanf(c.pg.ParameterStatus("server_version"), "%d", &major)
	return major
}

// Close ends the connection, and waits up to a second for its backend to exit. Until that has, it still counts
// against limits and stands in the way of DROP DATABASE.
func (c *Conn) Close() {
	const maxWait = time.Second
	hijacked, err := c.pg.Hijack()
	if err != nil { // it is broken, and pgconn is closing it
		ctx, cancel := context.WithTimeout(context.Background(), maxWait)
		defer cancel()
		_ = c.pg.Close(ctx)
		select {
		case <-c.pg.CleanupDone():
		case <-ctx.Done():
		}
		return
	}
	defer hijacked.Conn.Close()
	hijacked.Frontend.Send(&pgproto3.Terminate{})
	if hijacked.Conn.SetDeadline(time.Now().Add(maxWait)) == nil && hijacked.Frontend.Flush() == nil {
		_, _ = io.Copy(io.Discard, hijacked.Conn) // the only answer is the close
	}
}

// Column runs SQL in one round trip, and returns the first column of each row. NULL gives nil.
func (c *Conn) Column(ctx context.Context, sql string, args ...string) ([][]byte, error) {
	values := make([][]byte, len(args))
	for i, arg := range args {
		values[i] = []byte(arg)
	}
	pipeline := c.pg.StartPipeline(ctx)
	name, isPrepared := c.prepared[sql]
	if !isPrepared {
		c.names++
		name = fmt.Sprint(ApplicationName, c.names)
		pipeline.SendPrepare(name, sql, nil)
	}
	pipeline.SendQueryPrepared(name, values, nil, nil)
	var column [][]byte
	for err := pipeline.Sync(); ; {
		if err != nil {
			_ = pipeline.Close() // it reads up to the Sync, and has no better error
			return nil, err
		}
		var reply any
		reply, err = pipeline.GetResults()
		switch reply := reply.(type) {
		case *pgconn.StatementDescription:
			if err == nil {
				c.prepared[sql] = name
			}
		case *pgconn.ResultReader:
			column, err = firstColumn(reply.Read())
		case *pgconn.PipelineSync:
			return column, pipeline.Close()
		}
	}
}

func firstColumn(result *pgconn.Result) ([][]byte, error) {
	column := make([][]byte, len(result.Rows))
	for i, row := range result.Rows {
		column[i] = row[0]
	}
	return column, result.Err
}

// Query runs SQL that gives one JSON value. NULL, or no row, gives the zero T.
func Query[T any](ctx context.Context, conn *Conn, sql string, args ...string) (value T, err error) {
	column, err := conn.Column(ctx, sql, args...)
	if err == nil && len(column) > 0 && column[0] != nil {
		err = json.Unmarshal(column[0], &value)
	}
	return value, err
}
