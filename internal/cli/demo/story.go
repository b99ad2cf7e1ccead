package demo

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/prove"
	"pglockorder/internal/ui/admin"
	"pglockorder/internal/ui/report"
)

const book = "UPDATE seats SET holder = $1 WHERE id = $2"

func (s *stage) book(conn *pgx.Conn, holder string, seat int) error {
	_, err := conn.Exec(s.ctx, book, holder, seat)
	return err
}

// cross has two bookings take seats 10 and 11 in opposite orders, and gives the loser's error and how long both were stuck.
func (s *stage) cross(address string) (time.Duration, error) {
	web := s.connect(address, "web")
	app := s.connect(address, "app")
	s.exec(web, "BEGIN")
	s.exec(app, "BEGIN")
	must(errors.Join(s.book(web, "web", 10), s.book(app, "app", 11)))
	first := s.inBackground(func() error { return s.book(web, "web", 11) })
	s.awaitBlocked(web)
	start := time.Now()
	err := cmp.Or(s.book(app, "app", 10), <-first)
	return time.Since(start).Round(100 * time.Microsecond), err
}

func (s *stage) bare() {
	s.title("Two bookings cross, straight on PostgreSQL")
	stuck, err := s.cross(s.server.Addr())
	s.say("One takes seat 10 and then 11; the other 11 and then 10. After %s, one of them gets:\n", stuck)
	s.show(err, "40P01")
	s.say("\nWhich statements took those locks? Neither this nor the server's log says.")
}

func (s *stage) explained() {
	s.title("The same through pglockorder, in shadow mode")
	_, err := s.cross(s.proxy.Addr())
	s.show(err, "40P01")
}

func (s *stage) guarded() {
	s.title("Guard mode sees the cycle in the lock table, and ends it at once")
	s.setMode(config.Guard)
	stuck, err := s.cross(s.proxy.Addr())
	s.show(err, "40P01")
	s.say("\nThat took %s.", stuck)
}

func (s *stage) rejected() {
	s.title("Enforce mode, with order: [seats], rejects the booking even when it runs alone")
	s.setMode(config.Enforce)
	app := s.connect(s.proxy.Addr(), "app")
	s.exec(app, "BEGIN")
	must(s.book(app, "app", 11))
	s.show(s.book(app, "app", 10), "LK001")
}

func (s *stage) sorted() {
	s.title("The fix: lock the seats in order first")
	const lockBoth = "SELECT 1 FROM seats WHERE id IN (10, 11) ORDER BY id FOR NO KEY UPDATE"
	s.quote(lockBoth)
	web := s.connect(s.proxy.Addr(), "web")
	app := s.connect(s.proxy.Addr(), "app")
	s.exec(web, "BEGIN; "+lockBoth)
	second := s.inBackground(func() error {
		_, err := app.Exec(s.ctx, "BEGIN; "+lockBoth)
		return errors.Join(err, s.book(app, "app", 11), s.book(app, "app", 10))
	})
	s.awaitBlocked(app)
	must(errors.Join(s.book(web, "web", 10), s.book(web, "web", 11)))
	s.exec(web, "COMMIT")
	must(<-second)
	s.exec(app, "COMMIT")
	s.say("\nThe second booking waited for the first. Both committed.")
}

func (s *stage) migrated() {
	s.title("A migration behind an idle transaction gives up, and traffic goes on")
	idler := s.connect(s.proxy.Addr(), "reports")
	migration := s.connect(s.proxy.Addr(), "migrate")
	web := s.connect(s.proxy.Addr(), "web")
	s.exec(idler, "BEGIN; SELECT count(*) FROM seats")
	const alter = "ALTER TABLE seats ADD COLUMN price int"
	s.quote(alter)
	altered := s.inBackground(func() error {
		_, err := migration.Exec(s.ctx, alter)
		return err
	})
	queries, slowest := 0, time.Duration(0)
	for begun := time.Now(); len(altered) == 0 || time.Since(begun) < time.Second; queries++ {
		start := time.Now()
		s.exec(web, "SELECT holder FROM seats WHERE id = 10")
		slowest = max(slowest, time.Since(start))
	}
	s.show(<-altered, "55P03")
	s.say("\nIn that second %d queries ran, the slowest in %s. Without the timeout, all would wait until the idle transaction ends.",
		queries, slowest.Round(time.Millisecond))
}

func (s *stage) predicted() {
	s.title("A deadlock that has not happened yet")
	s.isChecking = true
	s.setMode(config.Shadow)
	s.say("Three jobs each update two tables, one job at a time, as a test suite would. Nothing waits or fails.")
	s.say("The audit predicts a deadlock, makes it happen on a copy of the database, and tries its fix, as `check --prove` does:\n")
	upstream, err := config.ParseDSN(s.flags.Upstream)
	must(err)
	recording, err := prove.Record(s.ctx, upstream)
	must(err)
	defer func() { must(recording.Close()) }()
	s.proxy.Record(recording)
	for _, job := range [][3]string{{"billing", "customers", "invoices"}, {"collect", "invoices", "payments"}, {"refund", "payments", "customers"}} {
		conn := s.connect(s.proxy.Addr(), job[0])
		s.exec(conn, "BEGIN")
		for i, table := range job[1:] {
			s.exec(conn, fmt.Sprintf("/* %s.go:%d */ UPDATE %s SET total = total + 1 WHERE id = 1", job[0], 20+10*i, table))
		}
		s.exec(conn, "COMMIT")
	}
	state, err := admin.FetchState(s.ctx, "http://"+s.proxy.AdminAddr(), "")
	must(err)
	s.proxy.Record(nil)
	state.Proofs, err = recording.Prove(s.ctx, prove.Job{Report: predict.Analyse(state), Progress: io.Discard})
	must(err)
	findings := predict.Analyse(state).Findings
	ring := slices.IndexFunc(findings, func(f predict.Finding) bool { return len(f.Interleaving) == 3 && f.Evidence == predict.Proved })
	if ring < 0 {
		must(errors.New("the ring was not proved"))
	}
	s.quote(report.FindingWithValues(findings[ring]))
}
