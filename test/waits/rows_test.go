package waits

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pglockorder/internal/event"
	"pglockorder/internal/testbed"
)

// crowd is laid out afresh for each example, with its rows in the heap in the order of $1.
const crowd = `DROP TABLE IF EXISTS tickets, seats;
	CREATE TABLE seats (id int PRIMARY KEY, hall int, odd bool, n int DEFAULT 0);
	CREATE TABLE tickets (seat int REFERENCES seats ON DELETE CASCADE);
	INSERT INTO seats SELECT id, (id + 1) / 2, id %% 2 = 1 FROM unnest('{%s}'::int[]) id`

// reaches lock some rows. They are given three ids.
var reaches = []string{
	"UPDATE seats SET n = 1 WHERE id = %[1]d",
	"SELECT 1 FROM seats WHERE id = %[1]d FOR UPDATE",
	"UPDATE seats SET n = 1 WHERE id IN (%d, %d, %d)",
	"SELECT id FROM seats WHERE id IN (%[1]d, %[2]d) ORDER BY id FOR UPDATE",
	"UPDATE seats SET n = 1 WHERE id IN (%[1]d, %[2]d) AND odd",
	"SELECT 1 FROM seats WHERE id IN (%d, %d, %d) LIMIT 1 FOR UPDATE",
	"SELECT id FROM seats WHERE id IN (%d, %d, %d) LIMIT 1 FOR UPDATE",
	"SELECT 1 FROM seats WHERE id + 0 IN (%[1]d, %[2]d) FOR UPDATE",
	"INSERT INTO seats (id) VALUES (%[1]d), (%[2]d) ON CONFLICT (id) DO UPDATE SET n = 1",
	"INSERT INTO tickets VALUES (%[1]d), (%[2]d)",
}

const migrates = "ALTER TABLE seats ALTER n SET DEFAULT 1"

// A meeting is two transactions, each of which locks rows of its own and then reaches for any.
type meeting struct {
	heap  string
	turns [2][]string
}

func newMeeting(seed uint64) (m meeting) {
	random := rand.New(rand.NewPCG(seed, 0))
	var heap []string
	for _, i := range random.Perm(6) {
		heap = append(heap, strconv.Itoa(i+1))
	}
	m.heap = strings.Join(heap, ",")
	reach := func(ids ...int) string {
		random.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
		sql, _, _ := strings.Cut(fmt.Sprintf(reaches[random.IntN(len(reaches))], ids[0], ids[1], ids[2]), "%!")
		return sql
	}
	for party, own := range [2][]int{{1, 3, 4}, {2, 5, 6}} {
		others := [2][]int{{2, 5, 6}, {1, 3, 4}}[party]
		begin := []string{"BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"}[random.IntN(2)]
		m.turns[party] = []string{begin, reach(own...), reach(own...), reach(slices.Concat(others, own[:1])...)}
	}
	if random.IntN(6) == 0 {
		m.turns[0][lastTurn] = migrates
	}
	return m
}

// lastTurn is the number of the statement that waits. BEGIN is number 0.
const lastTurn = 3

// A fact is what the server shows of one wait: its row, which is empty for the table, and the holder's statement that took it.
type fact struct {
	row   string
	since int
}

// rowModes gives the mode that a waiter asks for, by the mode of its tuple lock.
var rowModes = map[string]string{"AccessShareLock": "KEY SHARE", "ExclusiveLock": "NO KEY UPDATE", "AccessExclusiveLock": "UPDATE"}

// observe plays a meeting directly, with nobody looking for deadlocks, and probes the locks after each statement. It returns
// what each party waits for, or nil unless both wait for something that the server names.
func (m meeting) observe(t *testing.T, db *testbed.Database) []fact {
	db.Admin.Must(fmt.Sprintf(crowd, m.heap))
	parties := []*testbed.Conn{db.Connect(t, patient), db.Connect(t, patient)}
	defer func() {
		for _, c := range parties {
			db.Admin.Must("SELECT pg_terminate_backend($1)", c.Process())
			c.Close()
		}
	}()
	byPlace := map[string]string{}
	for row := range strings.SplitSeq(db.Admin.Value("SELECT (ctid::text::point)[1], id FROM seats"), ",") {
		place, id, _ := strings.Cut(row, "|")
		byPlace[place] = id
	}
	since := map[[2]string]int{} // by row and by the mode that has to wait
	for turn := range lastTurn {
		for party, c := range parties {
			c.Must(m.turns[party][turn])
		}
		for _, mode := range rowModes {
			for _, id := range byPlace {
				if since[[2]string{id, mode}] == 0 && isLocked(db, id, mode) {
					since[[2]string{id, mode}] = turn
				}
			}
		}
	}
	facts := make([]fact, len(parties))
	for party, c := range parties {
		if !startsWaiting(t, db, c, m.turns[party][lastTurn]) {
			return nil
		}
		const tupleSQL = "SELECT tuple, mode FROM pg_locks WHERE pid = $1 AND locktype = 'tuple' AND mode <> 'SIReadLock'"
		place, mode, onRow := strings.Cut(db.Admin.Value(tupleSQL, c.Process()), "|")
		switch row := byPlace[place]; {
		case onRow:
			facts[party] = fact{row, cmp.Or(since[[2]string{row, rowModes[mode]}], lastTurn)}
		case m.turns[party][lastTurn] == migrates:
			facts[party] = fact{since: 1}
		default:
			return nil
		}
	}
	return facts
}

// isLocked probes a row. Even NOWAIT can wait, for a later version of the row, so it needs a timeout too.
func isLocked(db *testbed.Database, id, mode string) bool {
	_, err := db.Admin.Send("SET LOCAL lock_timeout = '10ms'; SELECT FROM seats WHERE id = " + id + " FOR " + mode + " NOWAIT")
	return err != nil
}

func startsWaiting(t *testing.T, db *testbed.Database, c *testbed.Conn, sql string) bool {
	statement := c.Start(sql)
	testbed.Eventually(t, "a statement ends or waits", func() bool {
		return statement.Done() || db.Admin.Value("SELECT count(*) FROM pg_locks WHERE pid = $1 AND NOT granted", c.Process()) != "0"
	})
	return !statement.Done()
}

// explain plays a meeting through a proxy, and returns the deadlock's parties in the order of the meeting's.
func (m meeting) explain(t *testing.T, db *testbed.Database, p *testbed.Proxy) (cycle []event.Party, detail string) {
	db.Admin.Must("TRUNCATE tickets, seats")
	_, fill, _ := strings.Cut(fmt.Sprintf(crowd, m.heap), "CASCADE);")
	db.Admin.Must(fill)
	first, second := p.Connect(t, patient), p.Connect(t, "deadlock_timeout=20")
	defer first.Close()
	defer second.Close()
	for turn := range lastTurn {
		first.Must(m.turns[0][turn])
		second.Must(m.turns[1][turn])
	}
	before := len(p.Events("deadlock"))
	waiting := first.Start(m.turns[0][lastTurn])
	db.AwaitBlocked(first)
	detail = second.Fails("40P01", m.turns[1][lastTurn]).Detail
	_ = waiting.Wait()
	testbed.Eventually(t, "the deadlock is logged", func() bool { return len(p.Events("deadlock")) > before })
	cycle = p.Events("deadlock")[before].Cycle
	slices.Reverse(cycle)
	return cycle, detail
}

// TestNoRowOrStatementIsNamedWrongly covers lists, filters, LIMIT, upserts, foreign keys, DDL and SERIALIZABLE. EXAMPLES sets
// how many meetings it tries.
func TestNoRowOrStatementIsNamedWrongly(t *testing.T) {
	t.Parallel()
	examples, err := strconv.Atoi(os.Getenv("EXAMPLES"))
	if err != nil {
		examples = 120
	}
	db := testbed.NewDatabase(t, "")
	var parties, certain, named int
	for seed := range uint64(examples) {
		m := newMeeting(seed)
		facts := m.observe(t, db)
		if facts == nil {
			continue
		}
		p := db.Proxy(t, "")
		cycle, detail := m.explain(t, db, p)
		p.Stop()
		for i, f := range facts {
			wants, holder := cycle[i].Wants, cycle[1-i]
			isWrongRow := func(l event.ShownLock) bool { return f.row != "" && l.Key != nil && l.Key["id"] != f.row }
			if isWrongRow(wants) && !cycle[i].WantsGuess || holder.Certain && (isWrongRow(holder.Holds) || holder.Holds.Number != f.since) {
				t.Errorf("seed %d: party %d waits for row %q of statement %d, in %q:\n%s", seed, i, f.row, f.since, m.turns, detail)
			}
			isTheOne := func(l event.ShownLock) bool { return l.Number == f.since }
			if !isTheOne(holder.Holds) && !slices.ContainsFunc(holder.Suspects, isTheOne) {
				t.Errorf("seed %d: statement %d of party %d is not among the guesses, in %q:\n%s", seed, f.since, 1-i, m.turns, detail)
			}
			parties++
			if holder.Certain {
				certain++
			}
			if wants.Key != nil {
				named++
			}
		}
	}
	t.Logf("of %d waits, %d have their holder's statement for certain, and %d their row", parties, certain, named)
	if parties < examples/4 || certain < parties/3 {
		t.Error("too little was explained")
	}
}
