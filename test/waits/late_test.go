package waits

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
)

const receipts = tables + "CREATE TABLE receipts (n int, parent int REFERENCES t DEFERRABLE INITIALLY DEFERRED);"

// pipeline sends batches of statements at once, each followed by a Sync. Wait returns the error of each batch.
func pipeline(t *testing.T, c *testbed.Conn, batches ...[]string) (wait func() []*pgconn.PgError) {
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Timeout)
	p := c.StartPipeline(ctx)
	for _, batch := range batches {
		for _, sql := range batch {
			p.SendQueryParams(sql, nil, nil, nil, nil)
		}
		p.SendPipelineSync()
	}
	testbed.Must(t, p.Flush())
	return func() []*pgconn.PgError {
		defer cancel()
		failures := make([]*pgconn.PgError, len(batches))
		for batch := 0; batch < len(batches); {
			reply, err := p.GetResults()
			switch reply := reply.(type) {
			case *pgconn.ResultReader:
				_, err = reply.Close()
			case *pgconn.PipelineSync:
				batch++
			}
			if err != nil && !errors.As(err, &failures[batch]) {
				t.Fatal(err)
			}
		}
		testbed.Must(t, p.Close())
		return failures
	}
}

// A lateRace is a cycle that a's statement_timeout ends at about the moment when guard acts. Guard cannot know of that timeout.
// B has waited first, so it would be the victim. Its transaction writes receipt n, and the next, which is in no cycle, n+1.
type lateRace struct {
	primary, standby *testbed.Database // the standby is the primary itself if there is none
	a, b             *testbed.Conn
}

var lateStyles = []string{"autocommit", "pipeline", "deferred", "block"}

func (r lateRace) play(t *testing.T, style string, n, timeoutMillis int) {
	receipt := func(n int, parent string) string {
		return fmt.Sprintf("INSERT INTO receipts VALUES (%d, %s)", n, parent)
	}
	next := []string{"SELECT pg_sleep(0.02)", receipt(n+1, "NULL")}
	first := map[string][][]string{
		"autocommit": {{"WITH held AS (" + bump("u", 1) + " RETURNING 1), wanted AS (" + bump("t", 1) + " AND EXISTS (TABLE held) RETURNING 1) " +
			fmt.Sprintf("INSERT INTO receipts SELECT %d FROM wanted", n)}},
		"pipeline": {{bump("u", 1), bump("t", 1), receipt(n, "NULL")}, next},
		"deferred": {{"BEGIN", bump("u", 1), receipt(n, "1"), "COMMIT"}},
		"block":    {{"BEGIN", bump("u", 1), bump("t", 1), receipt(n, "NULL")}},
	}[style]

	r.a.Must(fmt.Sprintf("BEGIN; SELECT FROM t WHERE id = 1 FOR UPDATE; SET LOCAL statement_timeout = %d", timeoutMillis))
	wait := pipeline(t, r.b, first...)
	r.primary.AwaitBlocked(r.b)
	closing := r.a.Start(bump("u", 1))
	failures := wait()
	if style == "block" {
		failures[0] = cmp.Or(failures[0], pipeline(t, r.b, []string{"COMMIT"})()[0])
	}
	applied := r.standby.Admin.Value("SELECT count(*) FROM receipts WHERE n = $1", fmt.Sprint(n)) == "1"
	ofA := closing.Wait()
	for r.a.TxStatus() != 'I' {
		_ = r.a.Start("ROLLBACK").Wait() // its timeout is still on
	}
	if style != "pipeline" {
		failures = append(failures, pipeline(t, r.b, next)()...)
	}

	switch code := testbed.Code(failures[0]); {
	case code != "" && code != "40P01" || !slices.Contains([]string{"", "40P01", "57014"}, testbed.Code(ofA)):
		t.Errorf("%s after %d ms: got %v and %v", style, timeoutMillis, ofA, failures[0])
	case applied != (code == ""):
		t.Errorf("%s after %d ms: the client was told %q, and the standby has its receipt: %t", style, timeoutMillis, code, applied)
	case failures[1] != nil:
		t.Errorf("%s after %d ms: a transaction outside the cycle got %v", style, timeoutMillis, failures[1])
	}
}

func TestALateCancelHarmsNobody(t *testing.T) {
	t.Parallel()
	rounds, _ := strconv.Atoi(cmp.Or(os.Getenv("EXAMPLES"), "24"))
	for seed, name := range []string{"with a synchronous standby", "without"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			db := patientServer(t, receipts)
			away := db.Away(t, 4*time.Millisecond)
			roles := []string{"", watcher(away)} // the first may signal, and the second may not
			race := lateRace{primary: db, standby: db}
			if seed == 0 {
				race.standby = db.SynchronousStandby(t)
				// Each commit now waits long enough for a cancel to hit it.
				race.standby.Admin.Must("ALTER SYSTEM SET recovery_min_apply_delay = '30ms'")
				race.standby.Admin.Must("SELECT pg_reload_conf()")
			}
			n := 0
			for _, role := range roles {
				replicas := []*testbed.Proxy{away.Proxy(t, role+"mode: guard"), away.Proxy(t, role+"mode: guard"), away.Proxy(t, role+"mode: guard")}
				for _, count := range []int{1, 3} {
					race.a, race.b = replicas[0].Connect(t), replicas[count-1].Connect(t)
					bystander := replicas[count/2].Connect(t)
					for round := range rounds {
						busy := bystander.Start("SELECT pg_sleep(0.02)") // it keeps its replica looking
						n += 2
						race.play(t, lateStyles[round%len(lateStyles)], n, 2+random.IntN(24))
						busy.Must()
					}
				}
			}
		})
	}
}

func TestOnlyAPartyThatALateCancelCannotHarmIsTheVictim(t *testing.T) {
	t.Parallel()
	db := patientServer(t, receipts)
	p := db.Proxy(t, "mode: guard")
	a, b := p.Connect(t), p.Connect(t)
	cross := []string{bump("u", 1), bump("t", 1)}
	victim := func(batches ...[]string) string {
		b.Must("BEGIN; " + bump("t", 1))
		wait := pipeline(t, a, batches...)
		db.AwaitBlocked(a)
		ofB := b.Start(bump("u", 1)).Wait()
		b.Must("ROLLBACK")
		ofA := wait()[0]
		a.Must("ROLLBACK")
		return victimOf(ofA, ofB)
	}
	expect := func(what, want, got string) {
		if got != want {
			t.Errorf("%s: the victim is %s", what, got)
		}
	}
	expect("autocommit", "a", victim(cross))
	expect("a second transaction behind it", "b", victim(cross, []string{"SELECT 1"}))
	db.SynchronousStandby(t)
	expect("autocommit with a standby", "b", victim(cross))
	expect("COMMIT behind it with a standby", "b", victim(slices.Concat([]string{"BEGIN"}, cross, []string{"COMMIT"})))
	expect("an open block with a standby", "a", victim(slices.Concat([]string{"BEGIN"}, cross)))
}

// A standby becomes synchronous, and the cycle ends, both while the cancel request is on its way.
func TestACommitWhoseWaitWasCancelledIsNotAcknowledged(t *testing.T) {
	t.Parallel()
	testbed.Eventually(t, "a cancel request hits the wait for a standby", func() bool {
		db := patientServer(t, tables)
		p := db.Proxy(t, watcher(db.Away(t, 300*time.Millisecond))+"mode: guard")
		a, b := p.Connect(t), db.Connect(t)
		// Guard never cancels a statement that it could not analyse, and over this network the catalog can be late.
		testbed.Eventually(t, "the catalog has been read", func() bool {
			const analysed = `pglockorder_statements_total{analysis="full"}`
			before := p.Metric(analysed)
			a.Must(bump("u", 1) + ";" + bump("t", 1))
			return p.Metric(analysed) == before+2
		})
		b.Must("BEGIN; " + bump("t", 1))
		outcome := make(chan error)
		go func() {
			_, err := a.Send(bump("u", 1) + ";" + bump("t", 1))
			outcome <- err
		}()
		db.AwaitBlocked(a)
		b.Start(bump("u", 1))
		testbed.Eventually(t, "guard has confirmed the cycle", func() bool {
			return db.Admin.Value("SELECT count(*) FROM pg_stat_activity WHERE state = 'idle' AND query LIKE '%ELSE true END%'") == "1"
		})
		db.AwaitStandbys(t)
		db.Admin.Must("SELECT pg_cancel_backend($1)", b.Process())

		err := <-outcome
		if !strings.Contains(string(db.Server.Log()), "canceling wait for synchronous replication") {
			return false
		}
		if _, isAnswer := errors.AsType[*pgconn.PgError](err); err == nil || isAnswer {
			t.Errorf("the client was told %v", err)
		}
		p.Await("closing a connection whose commit may not have reached the standby")
		return true
	})
}
