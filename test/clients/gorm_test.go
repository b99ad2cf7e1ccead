package clients

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/logger"

	"pglockorder/internal/testbed"
)

type (
	User struct {
		ID     int64
		Name   string
		Credit int
	}
	Seat struct {
		ID     int
		Holder string
	}
	Ticket struct {
		Show    string    `gorm:"primaryKey"`
		Starts  time.Time `gorm:"primaryKey"`
		Section string    `gorm:"primaryKey"`
		Price   float64   `gorm:"primaryKey"`
		ID      int       `gorm:"primaryKey"`
		Holder  string
	}
	Note struct {
		ID, UserID int64
		Body       string
	}
)

var forUpdate = clause.Locking{Strength: clause.LockingStrengthUpdate}

func connectGorm(t *testing.T, _ testbed.Endpoint, url string) client {
	db, err := gorm.Open(postgres.Open(url), &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return refused(err)
	}
	pool, err := db.DB()
	testbed.Must(t, err)
	t.Cleanup(func() { _ = pool.Close() })
	pool.SetMaxOpenConns(1)
	return func(o order) (reply, error) {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Timeout)
		defer cancel()
		db := db.Session(&gorm.Session{Context: ctx, PrepareStmt: o.Way == "prepared"})
		r, err := pgxReply(gormOrder(db, o))
		return r, errors.Join(err, db.Raw("SELECT pg_backend_pid()").Scan(&r.PID).Error)
	}
}

func gormOrder(db *gorm.DB, o order) error {
	switch o.Way {
	case "tour":
		return gormTour(db)
	case "upsert":
		var seats []Seat
		for _, seat := range o.Seats {
			seats = append(seats, Seat{seat, o.Holder})
		}
		return db.Clauses(clause.OnConflict{UpdateAll: true}).Create(&seats).Error
	}
	return db.Transaction(func(tx *gorm.DB) error {
		update := func(seat int) error { return tx.Model(&Seat{ID: seat}).Update("holder", o.Holder).Error }
		return each(o.Seats, map[string]func(int) error{
			"plain":    update,
			"prepared": update,
			"save":     func(seat int) error { return tx.Save(&Seat{seat, o.Holder}).Error },
			"locking": func(seat int) error {
				if err := tx.Clauses(forUpdate).First(&Seat{}, seat).Error; err != nil {
					return err
				}
				return update(seat)
			},
			"nested": func(seat int) error {
				return tx.Transaction(func(tx *gorm.DB) error { return tx.Save(&Seat{seat, o.Holder}).Error })
			},
			"typed": func(seat int) error {
				return tx.Model(&Ticket{show, starts, "Grün", 12.5, seat, ""}).Update("holder", o.Holder).Error
			},
		}[o.Way])
	})
}

func gormTour(db *gorm.DB) error {
	ann, bob := User{Name: "ann", Credit: 100}, User{Name: "bob", Credit: 100}
	err := errors.Join(db.Create(&ann).Error, db.Create(&bob).Error, db.Delete(&bob).Error,
		db.Transaction(func(tx *gorm.DB) error {
			err := tx.Clauses(forUpdate).First(&ann).Error
			ann.Credit -= 30
			err = errors.Join(err, tx.Save(&ann).Error)
			_ = tx.Transaction(func(tx *gorm.DB) error {
				err = errors.Join(err, tx.Save(&Seat{15, "ann"}).Error)
				return errNeverMind
			})
			return errors.Join(err, tx.Save(&Seat{3, "ann"}).Error)
		}))
	notes := make([]Note, 500)
	for i := range notes {
		notes[i] = Note{UserID: ann.ID, Body: fmt.Sprint("note ", i)}
	}
	return errors.Join(err, db.CreateInBatches(notes, 200).Error)
}
