package judge

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

// A form is a line of testdata/ddl.txt, whose head explains the marks.
type form struct {
	sql        string
	since      int
	alone      bool
	mayBeBlind bool
}

func readForms(t *testing.T) (forms []form) {
	text, err := os.ReadFile("testdata/ddl.txt")
	testbed.Must(t, err)
	for line := range strings.Lines(string(text)) {
		sql, marks, _ := strings.Cut(strings.TrimSpace(line), " -- ")
		if sql == "" || strings.HasPrefix(sql, "--") {
			continue
		}
		f := form{sql: sql}
		for mark := range strings.FieldsSeq(marks) {
			f.alone = f.alone || mark == "alone"
			f.mayBeBlind = f.mayBeBlind || mark == "hides"
			if version, err := strconv.Atoi(mark); err == nil {
				f.since = version
			}
		}
		forms = append(forms, f)
	}
	return forms
}

func TestDDLTakesThePlannedLocks(t *testing.T) {
	t.Parallel()
	c := newCourt(t, "testdata/ddl.sql")
	version, compared := c.db.Version(), 0
	for _, f := range readForms(t) {
		b := c.plan(f.sql)
		if b.Plan.Hidden != f.mayBeBlind || !b.Plan.Analysed {
			t.Errorf("%s: hides locks: %t, want %t; %s", f.sql, b.Plan.Hidden, f.mayBeBlind, b.Plan.Gap)
		}
		if version < f.since {
			continue
		}
		held := c.heldAfter(f)
		compared += len(held)
		for _, fault := range c.judgeTableLocks(b, held) {
			t.Errorf("%s: %s", f.sql, fault)
		}
	}
	if compared == 0 {
		t.Error("pg_locks showed no lock")
	}
}

// heldAfter runs a statement, and returns its table locks. Its changes are undone.
func (c *court) heldAfter(f form) []tableLock {
	if f.alone {
		return c.firstRequest(f.sql)
	}
	c.client.Must("BEGIN")
	defer c.client.Must("ROLLBACK")
	if _, err := c.client.Send(f.sql); err != nil {
		c.t.Errorf("%s: %v", f.sql, err)
	}
	return c.tableLocks()
}

// firstRequest is for a statement that commits by itself. It shows the lock that the statement waits for while another
// session keeps the table lone, and then cancels it.
func (c *court) firstRequest(sql string) []tableLock {
	blocker := c.db.Connect(c.t)
	defer blocker.Close()
	blocker.Must("BEGIN; LOCK lone IN EXCLUSIVE MODE")
	waiting := c.client.Start(sql)
	c.db.AwaitBlocked(c.client)
	locks := c.tableLocks()
	c.db.Admin.Must("SELECT pg_cancel_backend($1)", c.client.Process())
	waiting.Fails("57014")
	return locks
}
