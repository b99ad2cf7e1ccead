package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/connection/session"
	"pglockorder/internal/pool"
	"pglockorder/internal/ui/report"
)

// A reading is the server's statistics at one moment.
type reading struct {
	Now       string // on the server's clock
	NextXID   int64
	Databases map[string]databaseCounters
}

type databaseCounters struct {
	OID                       uint32
	Sessions, Rows, Deadlocks int64
	// Active counts the sessions that connected before the run began, and have changed state during it.
	Active int64
}

const clockSQL = `SELECT json_build_object('Now', clock_timestamp(), 'NextXID',
	CASE WHEN pg_is_in_recovery() THEN 0 ELSE pg_snapshot_xmax(pg_current_snapshot())::text::int8 END)`

const databasesSQL = `SELECT json_object_agg(datname, json_build_object('OID', datid::int8, 'Sessions', sessions,
	'Rows', tup_inserted + tup_updated + tup_deleted, 'Deadlocks', deadlocks,
	'Active', (SELECT count(*) FROM pg_stat_activity a WHERE a.datid = d.datid AND backend_type = 'client backend'
		AND backend_start < $1::timestamptz AND state_change > $1::timestamptz AND pid <> pg_backend_pid())))
	FROM pg_stat_database d WHERE datname IS NOT NULL`

// A bypassWatch detects traffic that bypassed the proxy, by comparing pg_stat_database with the proxy's own counts. It
// checks only the upstream's database and those that the suite reached through the proxy, since other databases may be in
// use by anyone.
type bypassWatch struct {
	upstream *pgconn.Config
	before   reading
	others   *otherChecks

	mu        sync.Mutex
	ownLogins map[string]int64 // of the proxy's own connections, by database
}

// watchForBypass reads the server's counters before a run. It also sets upstream.AfterConnect to count the proxy's own
// logins, so that they are not mistaken for sessions that bypassed it.
func watchForBypass(ctx context.Context, upstream *pgconn.Config) (w *bypassWatch, err error) {
	w = &bypassWatch{upstream: upstream, ownLogins: map[string]int64{}}
	w.before, err = w.read(ctx, "infinity")
	if err != nil {
		return nil, err
	}
	upstream.AfterConnect = w.countLogin
	w.others, err = joinOtherChecks(upstream)
	return w, err
}

func (w *bypassWatch) countLogin(ctx context.Context, conn *pgconn.PgConn) error {
	result := conn.ExecParams(ctx, "SELECT pg_catalog.current_database()", nil, nil, nil, nil).Read()
	if result.Err != nil {
		return result.Err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ownLogins[string(result.Rows[0][0])]++
	return nil
}

// read takes a reading. began is when the run started, on the server's clock. It disconnects afterwards, because an open
// connection would keep the suite from dropping the database or using it as a template.
func (w *bypassWatch) read(ctx context.Context, began string) (c reading, err error) {
	const noSuchDatabase = "3D000"
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	conn, err := pool.Connect(ctx, w.upstream, "")
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && refusal.Code == noSuchDatabase {
		conn, err = pool.Connect(ctx, w.upstream, "postgres") // the suite creates or drops its database itself
	}
	if err != nil {
		return c, err
	}
	defer conn.Close()
	time.Sleep(countersLag(conn))
	c, err = pool.Query[reading](ctx, conn, clockSQL)
	if err == nil {
		c.Databases, err = pool.Query[map[string]databaseCounters](ctx, conn, databasesSQL, began)
	}
	return c, err
}

// countersLag is how long the counts of a session that has just ended may take to show.
func countersLag(conn *pool.Conn) time.Duration {
	if conn.ServerVersion() < 15 {
		return 550 * time.Millisecond // the statistics collector may answer from a file that is 500 ms old
	}
	return 50 * time.Millisecond
}

// finish reads the counters again, and says what the proxy has missed. It must come after the proxy has stopped.
func (w *bypassWatch) finish(ctx context.Context, carried map[string]*session.Counters, out io.Writer) ([]store.BlindSpot, error) {
	after, err := w.read(ctx, w.before.Now)
	sharesDatabase := w.others.leave()
	if err != nil {
		return nil, err
	}
	target := pool.DefaultDatabase(w.upstream)
	carried[target] = cmp.Or(carried[target], new(session.Counters))
	var writers int64
	for _, tally := range carried {
		writers += tally.Writers.Load()
	}
	// Row counts alone would mislead: triggers, cascades and DDL write rows that no command tag reports to the proxy. But
	// they use no extra transaction ids, so also require that most ids went to transactions that the proxy did not see.
	mostXIDsUnseen := after.NextXID-w.before.NextXID > 2*writers

	var spots []store.BlindSpot
	for _, name := range slices.Sorted(maps.Keys(carried)) {
		seen := carried[name]
		counted := after.Databases[name].since(w.before.Databases[name])
		if counted.Active == 0 && counted.Sessions <= seen.Logins.Load()+w.ownLogins[name] {
			continue // nobody else was there
		}
		if name == target && sharesDatabase {
			fmt.Fprintf(out, "pglockorder check: another check has used database %s meanwhile, so its counters say nothing of this suite.\n", name)
			continue
		}
		if counted.Deadlocks > seen.Deadlocks.Load() {
			spots = append(spots, store.UnseenDeadlocks)
			fmt.Fprintf(out, "pglockorder check: the server counted %s in database %s, and the proxy saw %d.\n",
				report.Count(counted.Deadlocks, "deadlock"), name, seen.Deadlocks.Load())
		}
		if counted.Rows > 2*seen.Rows.Load() && mostXIDsUnseen {
			spots = append(spots, store.UnseenWrites)
			fmt.Fprintf(out, "pglockorder check: the server counted %s written in database %s, and the proxy saw %d.\n",
				report.Count(counted.Rows, "row"), name, seen.Rows.Load())
		}
	}
	return spots, nil
}

// since returns the counts since an earlier reading. A database that was dropped and recreated has a new OID, and counts
// from 0.
func (c databaseCounters) since(earlier databaseCounters) databaseCounters {
	if c.OID == earlier.OID {
		c.Sessions -= earlier.Sessions
		c.Rows -= earlier.Rows
		c.Deadlocks -= earlier.Deadlocks
	}
	return c
}
