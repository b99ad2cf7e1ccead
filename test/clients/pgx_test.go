package clients

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
)

const (
	updateSeat   = "UPDATE seats SET holder = $1 WHERE id = $2"
	updateTicket = "UPDATE tickets SET holder = $1 WHERE show = $2 AND starts = $3 AND section = $4 AND price = $5 AND id = $6"
	onConflict   = " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder"
	upsertSeat   = "INSERT INTO seats (holder, id) VALUES ($1, $2)" + onConflict
	upsertSeats  = "INSERT INTO seats (holder, id) SELECT $1, unnest($2::int[])" + onConflict
)

var (
	starts       = time.Date(2030, 5, 17, 21, 30, 0, 0, time.FixedZone("", 2*60*60))
	errNeverMind = errors.New("never mind")
)

func pgxReply(err error) (reply, error) {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return reply{Code: e.Code, Message: e.Message, Detail: e.Detail, Hint: e.Hint, Constraint: e.ConstraintName}, nil
	}
	return reply{}, err
}

// each stops at the first error.
func each(seats []int, do func(seat int) error) error {
	for _, seat := range seats {
		if err := do(seat); err != nil {
			return err
		}
	}
	return nil
}

func errorOf[T any](_ T, err error) error { return err }

func connectPgx(t *testing.T, _ testbed.Endpoint, url string) client {
	conn, err := pgx.Connect(t.Context(), url)
	if err != nil {
		return refused(err)
	}
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return func(o order) (reply, error) {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Timeout)
		defer cancel()
		r, err := pgxReply(pgxOrder(ctx, conn, o))
		return r, errors.Join(err, conn.QueryRow(ctx, "SELECT pg_backend_pid()").Scan(&r.PID))
	}
}

func pgxOrder(ctx context.Context, conn *pgx.Conn, o order) error {
	switch o.Way {
	case "tour":
		return pgxTour(ctx, conn)
	case "unnest":
		return errorOf(conn.Exec(ctx, upsertSeats, o.Holder, o.Seats))
	case "batch": // a batch is a transaction by itself
		var batch pgx.Batch
		for _, seat := range o.Seats {
			batch.Queue(updateSeat, o.Holder, seat)
		}
		return conn.SendBatch(ctx, &batch).Close()
	}
	return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
		return each(o.Seats, map[string]func(int) error{
			"plain": func(seat int) error { return errorOf(tx.Exec(ctx, updateSeat, o.Holder, seat)) },
			"prepared": func(seat int) error {
				return errors.Join(errorOf(tx.Prepare(ctx, "book", updateSeat)), errorOf(tx.Exec(ctx, "book", o.Holder, seat)))
			},
			"simple": func(seat int) error {
				return errorOf(tx.Exec(ctx, updateSeat, pgx.QueryExecModeSimpleProtocol, o.Holder, seat))
			},
			"nested": func(seat int) error {
				return pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return errorOf(tx.Exec(ctx, updateSeat, o.Holder, seat)) })
			},
			"upsert": func(seat int) error { return errorOf(tx.Exec(ctx, upsertSeat, o.Holder, seat)) },
			"typed": func(seat int) error {
				return errorOf(tx.Exec(ctx, updateTicket, o.Holder, show, starts, "Grün", 12.5, seat))
			},
		}[o.Way])
	})
}

// The tour is the same in every language. Ann joins, and Bob joins and leaves. Ann pays for seat 15, thinks better of it
// inside a savepoint, and takes seat 3, which is in order only because the savepoint let go of 15. Then she writes 500 notes.
func pgxTour(ctx context.Context, conn *pgx.Conn) error {
	const join = "INSERT INTO users (name, credit) VALUES ($1, 100) RETURNING id"
	var ann, bob, credit int64
	return errors.Join(
		conn.QueryRow(ctx, join, "ann").Scan(&ann),
		conn.QueryRow(ctx, join, "bob").Scan(&bob),
		errorOf(conn.Exec(ctx, "DELETE FROM users WHERE name = $1", "bob")),
		pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			err := errors.Join(
				tx.QueryRow(ctx, "SELECT credit FROM users WHERE id = $1 FOR UPDATE", ann).Scan(&credit),
				errorOf(tx.Exec(ctx, "UPDATE users SET credit = $1 WHERE id = $2", credit-30, ann)))
			_ = pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
				err = errors.Join(err, errorOf(tx.Exec(ctx, updateSeat, "ann", 15)))
				return errNeverMind
			})
			return errors.Join(err, errorOf(tx.Exec(ctx, updateSeat, "ann", 3)))
		}),
		errorOf(conn.CopyFrom(ctx, pgx.Identifier{"notes"}, []string{"user_id", "body"},
			pgx.CopyFromSlice(500, func(i int) ([]any, error) { return []any{ann, fmt.Sprint("note ", i)}, nil }))),
	)
}
