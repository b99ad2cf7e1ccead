package test

import (
	"bytes"
	bigendian "encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/sys/unix"

	"pglockorder/internal/testbed"
)

// memoryCap counts all writable memory, including 8 MB for the stack of each thread. Past it the proxy dies.
const memoryCap = 448 << 20

func TestLimitsUnderAMemoryCap(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats+"CREATE UNLOGGED TABLE big AS SELECT generate_series(1, 1000000) AS id; ALTER TABLE big ADD PRIMARY KEY (id)")
	p := db.Serve(t, "mode: enforce\norder: [seats, big]")
	testbed.Must(t, unix.Prlimit(p.Process.Process.Pid, unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))
	neighbour := p.Connect(t)
	othersAreServed := func() { neighbour.Fails("LK001", book(2)+";"+book(1)) }
	unanalysed := func() float64 { return p.Metric(`pglockorder_statements_total{analysis="none"}`) }

	t.Run("a million rows", func(t *testing.T) {
		c := p.Connect(t)
		c.Must("BEGIN")
		rows, err := c.Send("SELECT id FROM big ORDER BY id FOR UPDATE")
		if testbed.Must(t, err); len(rows) != 1_000_000 {
			t.Errorf("%d rows came", len(rows))
		}
		othersAreServed()
		c.Must("SELECT FROM big WHERE id = 900000 FOR UPDATE; SELECT FROM big WHERE id = 800000 FOR UPDATE; COMMIT")
		c.Fails("LK001", book(2)+";"+book(1))
	})

	t.Run("a long history", func(t *testing.T) {
		c := p.Connect(t)
		c.Must("BEGIN")
		comment := "/* " + strings.Repeat("x", 7000) + " */ "
		_, err := c.Prepare(t.Context(), "lock", comment+"SELECT FROM big WHERE id = $1 FOR UPDATE", nil)
		testbed.Must(t, err)
		var batch pgconn.Batch
		for id := range 80_000 {
			batch.ExecPrepared("lock", [][]byte{[]byte(strconv.Itoa(id + 2))}, nil, nil)
		}
		testbed.Must(t, c.ExecBatch(t.Context(), &batch).Close())
		c.Fails("LK001", "DELETE FROM big WHERE id = 1")
	})

	t.Run("a 500 MB parameter", func(t *testing.T) {
		const size, pieces = 500 << 20, 500
		c := p.Raw(t)
		c.Send(&pgproto3.Parse{Query: "SELECT octet_length($1::bytea)"})
		head := bigendian.BigEndian.AppendUint32([]byte{'B'}, size+18)
		_, err := c.Write(bigendian.BigEndian.AppendUint32(append(head, 0, 0, 0, 1, 0, 1, 0, 1), size))
		testbed.Must(t, err)
		piece := bytes.Repeat([]byte{'x'}, size/pieces)
		for i := range pieces {
			_, err = c.Write(piece)
			if testbed.Must(t, err); i == pieces/2 {
				othersAreServed()
			}
		}
		_, err = c.Write([]byte{0, 0})
		testbed.Must(t, err)
		c.Send(&pgproto3.Execute{}, &pgproto3.Sync{})
		testbed.Contains(t, strings.Join(c.Until("ReadyForQuery"), "\n"), strconv.Itoa(size))
	})

	t.Run("a client that stops reading", func(t *testing.T) {
		c := p.Raw(t)
		c.Send(&pgproto3.Query{String: "COPY (SELECT repeat('x', 1000000) FROM generate_series(1, 600)) TO STDOUT"})
		testbed.Eventually(t, "the server cannot write", func() bool {
			return db.Admin.Value("SELECT wait_event FROM pg_stat_activity WHERE pid = $1", fmt.Sprint(c.PID)) == "ClientWrite"
		})
		othersAreServed()
		// Every row is there once the client goes on.
		tail, buffer, total := "", make([]byte, 1<<20), 0
		for !strings.Contains(tail, "COPY 600") {
			n, err := c.Read(buffer)
			testbed.Must(t, err)
			tail, total = tail[max(0, len(tail)-20):]+string(buffer[max(0, n-40):n]), total+n
		}
		if total < 600_000_000 {
			t.Errorf("%d bytes came", total)
		}
	})

	t.Run("SQL too large to analyse", func(t *testing.T) {
		c, before := p.Connect(t), unanalysed()
		c.Expect("SELECT length('"+strings.Repeat("x", 40<<20)+"')", strconv.Itoa(40<<20))
		c.Expect("SELECT count(*) FROM (VALUES "+strings.Repeat("(1 + 1), (2), ", 20_000)+"(3)) v", "40001")
		if counted := unanalysed() - before; counted != 2 {
			t.Errorf("%v statements were counted as unanalysed", counted)
		}
		c.Fails("LK001", book(2)+";"+book(1))
	})

	t.Run("prepared statements", func(t *testing.T) {
		c, before := p.Connect(t), unanalysed()
		comment := "/* " + strings.Repeat("x", 40_000) + " */ "
		for i := range 12_000 {
			_, err := c.Prepare(t.Context(), strconv.Itoa(i), comment+"SELECT 1", nil)
			testbed.Must(t, err)
		}
		testbed.Must(t, c.ExecPrepared(t.Context(), "0", nil, nil, nil).Read().Err)
		testbed.Must(t, c.ExecPrepared(t.Context(), "11999", nil, nil, nil).Read().Err)
		if counted := unanalysed() - before; counted != 1 {
			t.Errorf("%v statements were counted as unanalysed", counted)
		}
	})
	othersAreServed()
}
