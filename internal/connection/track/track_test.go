package track_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"pglockorder/config"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/testbed/offline"
	"pglockorder/policy"
)

// TestLedger plays the files in testdata, on the tables of package offline in the order t, u, parents, children.
// Each command prints what the tracker reported, and then its state. `go test -rewrite` writes the output anew.
//
//	rules [enforce] [savepoint-depth=N]
//	send    each line is SQL or "sync", and none is answered
//	reply   each line answers the oldest request: "row A B", "done [COUNT]", "error", or "ready idle|block|failed"
//	run     each line is SQL, answered at once inside a block; " -> COUNT" gives its count of rows if that is not 1
//	wait    two seconds pass
func TestLedger(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		c := newConnection(t)
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			c.heard.Reset()
			switch d.Cmd {
			case "rules":
				c.setRules(t, d)
				return "ok"
			case "wait":
				c.now += 2 * time.Second
				c.tracker.SetTime(c.now)
				c.tracker.Tidy()
			default:
				handle := map[string]func(string){"send": c.send, "reply": c.reply, "run": c.run}[d.Cmd]
				for line := range strings.Lines(d.Input) {
					handle(strings.TrimSpace(line))
				}
			}
			return c.heard.String() + c.tracker.String()
		})
	})
}

// A connection calls a tracker as a session does, and is its observer.
type connection struct {
	t       *testing.T
	tracker track.Tracker
	schema  *planner.Schema
	plans   *planner.Cache
	binder  planner.Binder
	now     time.Duration
	queue   []*request
	heard   strings.Builder
}

type request struct {
	track.InFlight
	sync bool
	sql  string
}

func newConnection(t *testing.T) *connection {
	order := []config.OrderEntry{{Table: "t"}, {Table: "u"}, {Table: "parents"}, {Table: "children"}}
	c := &connection{t: t, schema: offline.Schema(order), plans: planner.NewCache(), now: time.Second}
	t.Cleanup(c.plans.Close)
	c.tracker = track.New(event.Client{}, c)
	c.tracker.Rules.Policy = policy.Default()
	c.tracker.SetDefaults(track.Defaults{track.SearchPath: "public"})
	c.tracker.SetTime(c.now)
	return c
}

func (c *connection) setRules(t *testing.T, d *datadriven.TestData) {
	c.tracker.Rules.Policy.Enforce = d.HasArg("enforce")
	if d.HasArg("savepoint-depth") {
		d.ScanArgs(t, "savepoint-depth", &c.tracker.Rules.SavepointDepth)
	}
	defaults := track.Defaults{track.SearchPath: "public"}
	c.tracker.SetDefaults(defaults)
}

func (c *connection) send(sql string) {
	r := &request{sql: sql, sync: sql == "sync"}
	c.queue = append(c.queue, r)
	c.tracker.Active()
	if r.sync {
		c.tracker.SentSync(&r.InFlight)
		return
	}
	var st lexer.Statement
	st.Scan([]byte(sql), 0, lexer.Dialect{})
	if command := st.Command(); command.Verb != lexer.Ordinary {
		c.tracker.SentCommand(command, &st, &r.InFlight)
		return
	}
	args := planner.Args{Statement: &st}
	c.tracker.Describe(&args)
	bound := c.binder.Bind(c.plans.Make(&st, c.schema, c.tracker.Path()), &args)

	var verdict track.Ruling
	before := c.tracker.String()
	c.tracker.Judge(bound, &verdict)
	if after := c.tracker.String(); after != before {
		c.t.Errorf("judging %s changed\n%s\ninto\n%s", sql, before, after)
	}
	if verdict.Rejection != nil {
		c.Violation(verdict.Rejection)
	}
	c.tracker.Sent(bound, &verdict, &r.InFlight)
}

func (c *connection) reply(line string) {
	words := strings.Fields(line)
	head := c.queue[0]
	switch words[0] {
	case "row":
		var row [][]byte
		for _, value := range words[1:] {
			row = append(row, []byte(value))
		}
		learned, complete := c.binder.Learn(head.Plan(), row, planner.ResultFormats{}, keys.TextSettings{})
		c.tracker.Row(&head.InFlight, learned, complete)
	case "done":
		done := track.Completion{Rows: track.NoCount, RolledBack: head.sql == "ROLLBACK"}
		if len(words) > 1 {
			done.Rows, _ = strconv.ParseInt(words[1], 10, 64)
		}
		c.tracker.Done(&head.InFlight, done)
		c.queue = c.queue[1:]
	case "error":
		c.fail()
	case "ready":
		status := map[string]track.BlockStatus{"idle": track.Idle, "block": track.InBlock, "failed": track.InFailedBlock}[words[1]]
		c.tracker.Ready(&head.InFlight, status)
		c.queue = c.queue[1:]
		if len(c.queue) == 0 {
			c.tracker.Reconcile(status)
		}
	default:
		c.t.Fatalf("unknown reply %q", line)
	}
}

// fail drops the requests up to the next sync.
func (c *connection) fail() {
	c.tracker.Failed()
	skipped := 0
	for !c.queue[skipped].sync {
		skipped++
	}
	for i := skipped - 1; i >= 0; i-- {
		c.tracker.Dropped(&c.queue[i].InFlight)
	}
	c.queue = c.queue[skipped:]
}

func (c *connection) run(line string) {
	sql, count, given := strings.Cut(line, " -> ")
	if !given {
		count = "1"
	}
	c.send(sql)
	c.send("sync")
	c.reply("done " + count)
	if sql == "COMMIT" || sql == "ROLLBACK" {
		c.reply("ready idle")
	} else {
		c.reply("ready block")
	}
}

func (c *connection) Violation(v *event.Violation) {
	fmt.Fprintf(&c.heard, "! %s %s: %s", v.Action, v.Rule, v.Requested.Subject())
	if v.Held != nil {
		fmt.Fprintf(&c.heard, " after %s of statement %d", v.Held.Subject(), v.Held.Number)
	}
	c.heard.WriteString("\n")
}

func (c *connection) Finished(txn record.EndedTransaction) {
	fmt.Fprintf(&c.heard, "! finished with %d locks\n", txn.Held.Transaction.Len())
}

func (c *connection) Wrapper() { c.heard.WriteString("! wrapper\n") }

func (c *connection) Idle(held event.ShownLock, _ time.Duration) {
	fmt.Fprintf(&c.heard, "! idle, holding %s\n", held.Subject())
}

func (c *connection) CatalogChanged(*catalog.Changes) { c.heard.WriteString("! catalog changed\n") }
