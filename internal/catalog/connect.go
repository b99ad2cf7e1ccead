package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// ApplicationName marks the proxy's own connections in pg_stat_activity.
const ApplicationName = "pglockorder"

// ErrRefused means that the server is up, and would not admit the proxy's own connection.
var ErrRefused = errors.New("the server refused the credentials in upstream")

// Connect opens one of the proxy's own connections. An empty database means the DSN's.
func Connect(ctx context.Context, upstream *pgconn.Config, database string) (*pgconn.PgConn, error) {
	config := upstream.Copy()
	if database != "" {
		config.Database = database
	}
	config.RuntimeParams["application_name"] = ApplicationName
	config.RuntimeParams["client_encoding"] = "UTF8"
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		// The outer error spells out the DSN's user, which must not reach a log.
		if cause := errors.Unwrap(err); cause != nil {
			err = cause
		}
		if refusal := (*pgconn.PgError)(nil); errors.As(err, &refusal) && strings.HasPrefix(refusal.Code, "28") {
			err = fmt.Errorf("%w (SQLSTATE %s)", ErrRefused, refusal.Code)
		} else if refusal != nil {
			err = refusal // the other ways in, such as TLS that the server lacks, are beside the point
		}
		return nil, fmt.Errorf("connecting: %w", err)
	}
	const settings = `SET search_path = pg_catalog; SET lock_timeout = '100ms'; SET statement_timeout = '30s';
		SET jit = off; SET standard_conforming_strings = on; SET default_transaction_isolation = 'read committed'`
	if err := conn.Exec(ctx, settings).Close(); err != nil {
		Close(conn)
		return nil, err
	}
	return conn, nil
}

// Close ends a connection without waiting long for the server.
func Close(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.Close(ctx) // the socket is closed either way
}

func queryValue(ctx context.Context, conn *pgconn.PgConn, sql string, args ...string) ([]byte, error) {
	values := make([][]byte, len(args))
	for i, arg := range args {
		values[i] = []byte(arg)
	}
	result := conn.ExecParams(ctx, sql, values, nil, nil, nil).Read()
	if result.Err != nil || len(result.Rows) == 0 {
		return nil, result.Err
	}
	return result.Rows[0][0], nil
}

// Query runs SQL that gives one JSON value. NULL gives the zero T.
func Query[T any](ctx context.Context, conn *pgconn.PgConn, sql string, args ...string) (value T, err error) {
	raw, err := queryValue(ctx, conn, sql, args...)
	if err == nil && raw != nil {
		err = json.Unmarshal(raw, &value)
	}
	return value, err
}
