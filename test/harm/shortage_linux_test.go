package harm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/sys/unix"

	"pglockorder/internal/testbed"
)

const (
	budgetUsed  = "pglockorder_memory_budget_used_bytes"
	budgetTotal = "pglockorder_memory_budget_bytes"
)

func TestMessagesPastTheBudgetAreStreamed(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, seats).Serve(t, enforce)
	const size, clients, start = 15 << 20, 24, 100_000
	query := testbed.Encode(t, &pgproto3.Query{String: "SELECT 1 /* " + strings.Repeat("x", size) + " */"})
	var senders []*testbed.Raw
	for range clients {
		c := p.Raw(t)
		_, err := c.Write(query[:start])
		testbed.Must(t, err)
		senders = append(senders, c)
	}
	fit := int(p.Metric(budgetTotal)) / size
	testbed.Eventually(t, "the rest are streamed", func() bool { return int(unanalysed(p)) == clients-fit })
	if used := p.Metric(budgetUsed); used > p.Metric(budgetTotal) || used < p.Metric(budgetTotal)-size {
		t.Errorf("%v bytes are in use", used)
	}
	p.Connect(t).Fails("LK001", crossed)
	for _, c := range senders {
		_, err := c.Write(query[start:])
		testbed.Must(t, err)
		testbed.Contains(t, strings.Join(c.Until("ReadyForQuery"), "\n"), "SELECT 1")
	}
	testbed.Eventually(t, "the memory is free", func() bool { return p.Metric(budgetUsed) == 0 })
}

func TestPreparedStatementsShareTheBudget(t *testing.T) {
	t.Parallel()
	p := testbed.NewDatabase(t, seats).Serve(t, enforce)
	const size = 8 << 20
	prepare := func(c *testbed.Conn, tag int) {
		_, err := c.Prepare(t.Context(), fmt.Sprint(tag), fmt.Sprintf("SELECT 1 /* %d %s */", tag, strings.Repeat("x", size)), nil)
		testbed.Must(t, err)
	}
	var clients []*testbed.Conn
	for range 12 {
		c := p.Connect(t)
		prepare(c, 0)
		clients = append(clients, c)
	}
	if used := p.Metric(budgetUsed); used < size || used > 2*size {
		t.Errorf("one statement on many connections takes %v bytes", used)
	}
	for i := range 3 * len(clients) {
		prepare(clients[i%len(clients)], i+1)
	}
	if used := p.Metric(budgetUsed); used > p.Metric(budgetTotal) {
		t.Errorf("%v bytes are in use", used)
	}
	last := clients[len(clients)-1]
	testbed.Must(t, last.ExecPrepared(t.Context(), fmt.Sprint(3*len(clients)), nil, nil, nil).Read().Err)
	if unanalysed(p) != 1 {
		t.Errorf("%v statements were counted as unanalysed", unanalysed(p))
	}
	for _, c := range clients {
		c.Close()
	}
	testbed.Eventually(t, "the memory is free", func() bool { return p.Metric(budgetUsed) == 0 })
}

func TestOutOfFiles(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	// What is left over after the last connection that fits depends on whether the limit is odd.
	for _, spare := range []int{12, 13} {
		p := db.Serve(t, enforce)
		first := p.Connect(t)
		first.Fails("LK001", crossed)
		pid := p.Process.Process.Pid
		open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
		testbed.Must(t, err)
		limit := uint64(len(open) + spare)
		testbed.Must(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}, nil))
		var admitted []*testbed.Conn
		for range 3 * spare {
			c, err := testbed.Dial(t, p.DSN())
			if refusal, _ := errors.AsType[*pgconn.PgError](err); err != nil && testbed.Code(refusal) != "53300" {
				t.Fatalf("a login ended with %v", err)
			}
			if err == nil {
				admitted = append(admitted, c)
			}
		}
		if len(admitted) < spare/2-1 || len(admitted) > spare {
			t.Errorf("%d clients were admitted with %d files", len(admitted), spare)
		}
		for _, c := range admitted {
			c.Fails("LK001", crossed)
			c.Close()
		}
		testbed.Eventually(t, "logins work again", func() bool {
			_, err := testbed.Dial(t, p.DSN())
			return err == nil
		})
	}
}

func TestAStateThatCannotBeSaved(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, seats)
	folder := filepath.Join(t.TempDir(), "gone")
	testbed.Must(t, os.Mkdir(folder, 0o700))
	p := db.Serve(t, "", "--state", filepath.Join(folder, "state.json"))
	testbed.Must(t, os.RemoveAll(folder))
	p.Connect(t).Must(crossed)
	testbed.Eventually(t, "the failure is counted", func() bool { return p.Metric("pglockorder_state_save_failures_total") > 0 })

	// Nobody can make a file in /proc.
	output, err := exec.Command(testbed.Binary(t), "doctor", "--upstream", db.DSN(), "--state", "/proc/state.json").CombinedOutput()
	if err == nil {
		t.Error("doctor passed")
	}
	testbed.Contains(t, string(output), "FAIL  state: it cannot be saved")
}
