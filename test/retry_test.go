package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestRetries(t *testing.T) {
	t.Parallel()
	const create = "CREATE TABLE fresh (id int)"
	for name, send := range ways {
		for i, sqls := range [][]string{
			{addPrice},
			{addPrice, create},
			{"BEGIN", create, "CREATE INDEX ON fresh (id)", "SELECT FROM notes", "SET LOCAL work_mem = '5MB'", addPrice, "INSERT INTO fresh VALUES (1)", "COMMIT"},
			{"BEGIN", "INSERT INTO notes VALUES (1)", "COMMIT", "DO $$BEGIN " + addPrice + "; END$$"},
			{create, addPrice, "SELECT 1"},
		} {
			if name == "pipeline" && sqls[0] == create {
				continue // an implicit transaction that is under way can have no savepoint
			}
			t.Run(fmt.Sprint(name, i), func(t *testing.T) {
				t.Parallel()
				db := testbed.NewDatabase(t, migrated)
				p := db.Proxy(t, retrying)
				holder, c := hold(t, p.Endpoint), p.Connect(t, "lock_timeout=9s")
				done := make(chan error, 1)
				go func() { done <- send(c, sqls...) }()
				testbed.Eventually(t, "two attempts have failed", func() bool { return len(c.Notices()) >= 2 || len(done) > 0 })
				db.Admin.Must(book(1)) // traffic goes on
				holder.Must("COMMIT")
				testbed.Must(t, <-done)
				db.Admin.Expect(hasPrice, "1")
				db.Admin.Expect("SELECT count(*) FROM notes", fmt.Sprint(strings.Count(fmt.Sprint(sqls), "INTO notes")))
				if c.Expect("SHOW lock_timeout", "9s"); c.TxStatus() != 'I' {
					t.Errorf("the transaction status is %c", c.TxStatus())
				}
				p.Stop()
				for n, notice := range c.Notices() {
					testbed.Contains(t, notice.Message, fmt.Sprintf("attempt %d got no lock within 40ms", n+1))
					if logged := p.Events("ddl lock timeout")[n]; logged.Attempt != n+1 {
						t.Errorf("attempt %d was logged as %d", n+1, logged.Attempt)
					}
				}
			})
		}
	}
}

func TestNoRetryWhileHoldingUpOthers(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, retrying)
	hold(t, db.Endpoint)
	for _, send := range ways {
		db.Admin.Must("DROP TABLE IF EXISTS unheard_of; CREATE TABLE unheard_of ()")
		for _, earlier := range []string{"DROP TABLE unheard_of", book(1), "ALTER TABLE notes ADD x int", "DO $$BEGIN EXECUTE 'SELECT ' || 1; END$$"} {
			c := p.Connect(t)
			testbed.Contains(t, expectCode(t, send(c, "BEGIN", earlier, addPrice), "55P03").Hint, "did not retry")
			if len(c.Notices()) > 0 || c.TxStatus() != 'E' {
				t.Errorf("after %s: notices %v, status %c", earlier, c.Notices(), c.TxStatus())
			}
		}
	}
}

func TestRetryInADatabaseNotSeenBefore(t *testing.T) {
	t.Parallel()
	p, db := testbed.NewDatabase(t, "").Proxy(t, retrying), testbed.NewDatabase(t, migrated)
	holder, c := hold(t, db.Endpoint), p.Connect(t, "dbname="+db.Name)
	migration := c.Start("CREATE TABLE fresh (); " + addPrice)
	testbed.Eventually(t, "an attempt has failed", func() bool { return len(c.Notices()) > 0 || migration.Done() })
	holder.Must("COMMIT")
	migration.Must()
}

func TestRetriesEnd(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	hold(t, db.Endpoint)
	brief, patient := db.Proxy(t, "mode: guard\nddl: {lock_timeout: 20ms, retry_for: 300ms}"), db.Proxy(t, retrying)
	for _, send := range ways {
		for status, sqls := range map[byte][]string{'I': {addPrice}, 'E': {"BEGIN", "CREATE TABLE fresh ()", addPrice}} {
			c := brief.Connect(t)
			testbed.Contains(t, expectCode(t, send(c, sqls...), "55P03").Hint, "gave up after")

			cancelled, done := patient.Connect(t), make(chan error, 1)
			go func() { done <- send(cancelled, sqls...) }()
			testbed.Eventually(t, "an attempt has failed", func() bool { return len(cancelled.Notices()) > 0 })
			testbed.Must(t, cancelled.CancelRequest(t.Context()))
			expectCode(t, <-done, "57014")
			for _, c := range []*testbed.Conn{c, cancelled} {
				if c.TxStatus() != status {
					t.Errorf("%q left status %c", sqls, c.TxStatus())
				}
				c.Expect("ROLLBACK; SELECT current_setting('lock_timeout'), to_regclass('fresh')", "0|")
			}
		}
	}
	gone := patient.Connect(t)
	gone.Start(addPrice)
	testbed.Eventually(t, "an attempt has failed", func() bool { return len(gone.Notices()) > 0 })
	testbed.Must(t, gone.Conn().Close())
	testbed.Eventually(t, "the server connection of a client that left is closed", func() bool {
		return db.Admin.Value("SELECT count(*) FROM pg_stat_activity WHERE pid = $1", gone.Process()) == "0"
	})
}

func TestRetryGetsPastAutovacuum(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"autovacuum_naptime = 1s", "deadlock_timeout = 600ms"}})
	db := testbed.NewDatabaseOn(t, server, `
		CREATE TABLE seats (id int) WITH (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
		INSERT INTO seats SELECT generate_series(1, 300000)`)
	db.Admin.Must("DELETE FROM seats")
	testbed.Eventually(t, "autovacuum works on the table", func() bool {
		return db.Admin.Value("SELECT count(*) FROM pg_stat_progress_vacuum WHERE relid = 'seats'::regclass") == "1"
	})
	p := db.Proxy(t, "mode: guard\nddl: {lock_timeout: 200ms, retry_for: 30s}")
	c := p.Connect(t)
	c.Must(addPrice)
	testbed.Contains(t, string(server.Log()), "canceling autovacuum task")
	if !slices.ContainsFunc(c.Notices(), func(n *pgconn.Notice) bool { return strings.Contains(n.Detail, "(autovacuum)") }) {
		t.Errorf("no notice names autovacuum: %v", c.Notices())
	}
}

func TestNoRetryOfWhatCannotBeRepeated(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated+"CREATE PROCEDURE note() LANGUAGE plpgsql AS 'BEGIN INSERT INTO notes VALUES (1); COMMIT; END'")
	p := db.Proxy(t, retrying)
	hold(t, db.Endpoint)
	for _, sql := range []string{
		"DO $$BEGIN CALL note(); " + addPrice + "; END$$",
		"DO $$BEGIN DO 'BEGIN INSERT INTO notes VALUES (1); COMMIT; END'; " + addPrice + "; END$$",
		"SET client_encoding = LATIN1; " + addPrice + "; SELECT 'é'",
		"SET standard_conforming_strings = off; " + addPrice + `; SELECT 'a\tb'`,
	} {
		testbed.Contains(t, p.Connect(t, "client_encoding=UTF8").Fails("55P03", sql).Hint, "did not retry")
	}
	db.Admin.Expect("SELECT count(*) FROM notes", "2")
}

func TestPauseDoesNotCountAsIdle(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, migrated)
	p := db.Proxy(t, "mode: guard\nddl: {lock_timeout: 2s, retry_for: 1m}") // the first pause lasts at least a second
	hold(t, db.Endpoint)
	for _, sqls := range [][]string{{addPrice}, {"BEGIN", addPrice}} {
		t.Run(sqls[0], func(t *testing.T) {
			t.Parallel()
			c, done := p.Connect(t), make(chan error, 1)
			c.Must("SELECT FROM notes") // so that nothing waits for the catalog from here on
			go func() {
				done <- ways["queries"](c, append([]string{"SET idle_session_timeout = 950; SET idle_in_transaction_session_timeout = 950"}, sqls...)...)
			}()
			testbed.Eventually(t, "two attempts have failed", func() bool { return len(c.Notices()) >= 2 || len(done) > 0 })
			testbed.Must(t, c.CancelRequest(t.Context()))
			expectCode(t, <-done, "57014")
		})
	}
}
