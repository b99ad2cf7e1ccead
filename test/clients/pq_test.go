package clients

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"testing"

	"github.com/lib/pq"

	"pglockorder/internal/testbed"
)

func connectPq(t *testing.T, _ testbed.Endpoint, url string) client {
	db, err := sql.Open("postgres", url)
	testbed.Must(t, err)
	t.Cleanup(func() { _ = db.Close() })
	db.SetMaxOpenConns(1)
	book, err := db.Prepare(updateSeat)
	if err != nil {
		return refused(err)
	}
	return func(o order) (r reply, err error) {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Timeout)
		defer cancel()
		err = pqOrder(ctx, db, book, o)
		if e, ok := errors.AsType[*pq.Error](err); ok {
			r, err = reply{Code: string(e.Code), Message: e.Message, Detail: e.Detail, Hint: e.Hint, Constraint: e.Constraint}, nil
		}
		return r, errors.Join(err, db.QueryRowContext(ctx, "SELECT pg_backend_pid()").Scan(&r.PID))
	}
}

func transaction(ctx context.Context, db *sql.DB, do func(*sql.Tx) error) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := do(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func pqOrder(ctx context.Context, db *sql.DB, book *sql.Stmt, o order) error {
	switch o.Way {
	case "tour":
		return pqTour(ctx, db)
	case "unnest":
		return errorOf(db.ExecContext(ctx, upsertSeats, o.Holder, pq.Array(o.Seats)))
	}
	return transaction(ctx, db, func(tx *sql.Tx) error {
		exec := func(query string, args ...any) error { return errorOf(tx.ExecContext(ctx, query, args...)) }
		return each(o.Seats, map[string]func(int) error{
			"plain":    func(seat int) error { return exec(updateSeat, o.Holder, seat) },
			"prepared": func(seat int) error { return errorOf(tx.Stmt(book).ExecContext(ctx, o.Holder, seat)) },
			"nested": func(seat int) error {
				return errors.Join(exec("SAVEPOINT seat"), exec(updateSeat, o.Holder, seat), exec("RELEASE seat"))
			},
			"upsert": func(seat int) error { return exec(upsertSeat, o.Holder, seat) },
			"typed":  func(seat int) error { return exec(updateTicket, o.Holder, show, starts, "Grün", 12.5, seat) },
		}[o.Way])
	})
}

func pqTour(ctx context.Context, db *sql.DB) error {
	const join = "INSERT INTO users (name, credit) VALUES ($1, 100) RETURNING id"
	var ann, bob, credit int64
	return errors.Join(
		db.QueryRowContext(ctx, join, "ann").Scan(&ann),
		db.QueryRowContext(ctx, join, "bob").Scan(&bob),
		errorOf(db.ExecContext(ctx, "DELETE FROM users WHERE name = $1", "bob")),
		transaction(ctx, db, func(tx *sql.Tx) error {
			return errors.Join(
				tx.QueryRow("SELECT credit FROM users WHERE id = $1 FOR UPDATE", ann).Scan(&credit),
				errorOf(tx.Exec("UPDATE users SET credit = $1 WHERE id = $2", credit-30, ann)),
				errorOf(tx.Exec("SAVEPOINT choice")),
				errorOf(tx.Exec(updateSeat, "ann", 15)),
				errorOf(tx.Exec("ROLLBACK TO choice")),
				errorOf(tx.Exec(updateSeat, "ann", 3)))
		}),
		transaction(ctx, db, func(tx *sql.Tx) error {
			notes, err := tx.Prepare("COPY notes (user_id, body) FROM STDIN")
			if err != nil {
				return err
			}
			for i := range 500 {
				err = errors.Join(err, errorOf(notes.Exec(ann, fmt.Sprint("note ", i))))
			}
			return errors.Join(err, errorOf(notes.Exec()), notes.Close())
		}),
	)
}
