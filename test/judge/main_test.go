// Package judge makes the server the judge of the lock model. It runs one statement at a time, and compares its plan with
// the locks that are then really held.
package judge

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/pool"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/testbed"
	"pglockorder/internal/waits/monitor"
	"pglockorder/policy/lock"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// A court is a database, with a planner that reads its real catalog.
type court struct {
	t         *testing.T
	db        *testbed.Database
	client    *testbed.Conn
	reader    *pool.Conn
	schema    *planner.Schema
	plans     *planner.Cache
	relations map[uint32]relation
}

// A relation is a table or a view that existed before any statement was tried.
type relation struct {
	name string
	top  uint32 // the table at the top of its tree of partitions or of inheritance
}

func newCourt(t *testing.T, schemaFile string) *court {
	ddl, err := os.ReadFile(schemaFile)
	testbed.Must(t, err)
	c := &court{t: t, db: testbed.NewDatabase(t, string(ddl)), plans: planner.NewCache(), relations: map[uint32]relation{}}
	t.Cleanup(c.plans.Close)
	c.client = c.db.Connect(t)
	c.schema = planner.NewSchema(catalog.New(), nil, 1, &planner.KnownTypes{})

	upstream, err := pgconn.ParseConfig(c.db.DSN())
	testbed.Must(t, err)
	c.reader, err = pool.Connect(t.Context(), upstream, c.db.Name)
	testbed.Must(t, err)
	t.Cleanup(c.reader.Close)

	const relationsSQL = `SELECT oid, relname, coalesce(pg_partition_root(oid), (SELECT min(inhparent) FROM pg_inherits WHERE inhrelid = oid), oid)::oid
		FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relnamespace = 'public'::regnamespace`
	for _, row := range rowsOf(c.db.Admin, relationsSQL) {
		c.relations[number(row[0])] = relation{name: row[1], top: number(row[2])}
	}
	return c
}

func rowsOf(c *testbed.Conn, sql string, args ...string) (rows [][]string) {
	for row := range strings.SplitSeq(c.Value(sql, args...), ",") {
		if row != "" {
			rows = append(rows, strings.Split(row, "|"))
		}
	}
	return rows
}

func number(text string) uint32 {
	n, _ := strconv.ParseUint(text, 10, 32)
	return uint32(n)
}

// plan returns the locks that the proxy expects of a statement.
func (c *court) plan(sql string) *planner.Bound {
	var st lexer.Statement
	st.Scan([]byte(sql), 0, lexer.Dialect{})
	path := planner.NewPath("public", "postgres", nil)
	plan := c.plans.Make(&st, c.schema, path)
	for len(plan.Unread()) > 0 {
		_, err := c.schema.Catalog.ReadQueued(c.t.Context(), c.reader)
		testbed.Must(c.t, err)
		plan = c.plans.Make(&st, c.schema, path)
	}
	return new(planner.Binder).Bind(plan, &planner.Args{Statement: &st})
}

// A tableLock is a row of pg_locks.
type tableLock struct {
	oid  uint32
	mode lock.Mode
}

// tableLocks lists the locks that the client holds or waits for.
func (c *court) tableLocks() (held []tableLock) {
	for _, row := range rowsOf(c.db.Admin, "SELECT relation, mode FROM pg_locks WHERE pid = $1 AND locktype = 'relation'", c.client.Process()) {
		if oid := number(row[0]); c.relations[oid].name != "" {
			held = append(held, tableLock{oid, monitor.ModeNamed(row[1])})
		}
	}
	return held
}

// judgeTableLocks compares the table locks of a plan with those that are held. A partition counts as its root table, so a
// lock that is planned on a root stands for the same lock on its partitions, and a lock on rows is planned on the root.
func (c *court) judgeTableLocks(b *planner.Bound, held []tableLock) (faults []string) {
	for _, h := range held {
		plans := func(r lock.Request) bool {
			return (r.Table.ID == h.oid || r.Table.ID == c.relations[h.oid].top) && r.TableMode().Covers(h.mode)
		}
		// Whatever uses a partition may look at the tables above it.
		looksUp := func(r lock.Request) bool {
			return h.mode == lock.AccessShare && c.relations[r.Table.ID].top == c.relations[h.oid].top
		}
		if !b.Plan.Hidden && !slices.ContainsFunc(b.Requests, plans) && !slices.ContainsFunc(b.Requests, looksUp) {
			faults = append(faults, fmt.Sprintf("%s (%s) is held, and not planned", c.relations[h.oid].name, h.mode))
		}
	}
	for _, r := range b.Requests {
		holds := func(h tableLock) bool {
			return (h.oid == r.Table.ID || c.relations[h.oid].top == r.Table.ID && !r.Mode.OnTable()) && h.mode.Covers(r.TableMode())
		}
		isSure := !r.Doubtful && !r.Deferred && r.Origin != lock.ForeignKey && c.relations[r.Table.ID].name != ""
		if isSure && !slices.ContainsFunc(held, holds) {
			faults = append(faults, fmt.Sprintf("%s (%s) is called sure, and not held", r.Table, r.TableMode()))
		}
	}
	return faults
}
