package offline

import (
	"strconv"
	"strings"
	"time"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy"
)

// Audit plays transactions one after another, as a session in shadow mode would, and returns the audit's report.
// A transaction is statements with "; " between them. Each statement succeeds and touches one row,
// unless it ends in " -> COUNT".
func Audit(schema *planner.Schema, transactions ...string) *predict.Report {
	state := store.NewState()
	c := client{schema: schema, plans: planner.NewCache(), auditor: record.New(state, panics.None, func() {})}
	defer c.plans.Close()
	c.tracker = track.New(event.Client{}, &c)
	c.feed = c.auditor.Source(c.tracker.Client)
	c.tracker.Rules.Policy = policy.Default()
	c.tracker.SetDefaults(track.Defaults{track.SearchPath: "public"})
	c.tracker.SetTime(time.Second)

	for _, transaction := range transactions {
		c.run("BEGIN", track.InBlock)
		for sql := range strings.SplitSeq(transaction, "; ") {
			c.run(sql, track.InBlock)
		}
		c.run("COMMIT", track.Idle)
	}
	var report *predict.Report
	c.auditor.With(func(state *store.State, _ uint64) { report = predict.Analyse(state) })
	return report
}

// A client calls a tracker as a session does, and passes on to the auditor what the tracker notices.
type client struct {
	schema  *planner.Schema
	plans   *planner.Cache
	binder  planner.Binder
	tracker track.Tracker
	auditor *record.Auditor
	feed    record.Feed
}

// run sends a statement, and answers it as the server would: with a count of rows, and then the transaction's status.
func (c *client) run(line string, status track.BlockStatus) {
	done := track.Completion{Rows: 1}
	sql, count, hasCount := strings.Cut(line, " -> ")
	if hasCount {
		done.Rows, _ = strconv.ParseInt(count, 10, 64)
	}
	var statement, sync track.InFlight
	c.tracker.Active()
	c.send(sql, &statement)
	c.tracker.SentSync(&sync)
	c.tracker.Done(&statement, done)
	c.tracker.Ready(&sync, status)
	c.tracker.Reconcile(status)
}

func (c *client) send(sql string, inFlight *track.InFlight) {
	var st lexer.Statement
	st.Scan([]byte(sql), 0, lexer.Dialect{})
	if command := st.Command(); command.Verb != lexer.Ordinary {
		c.auditor.Statement(event.Full)
		c.tracker.SentCommand(command, &st, inFlight)
		return
	}
	args := planner.Args{Statement: &st}
	c.tracker.Describe(&args)
	bound := c.binder.Bind(c.plans.Make(&st, c.schema, c.tracker.Path()), &args)
	if bound.Plan.Analysed {
		c.auditor.Statement(event.Full)
	} else {
		c.auditor.Statement(event.None)
	}
	var ruling track.Ruling
	c.tracker.Judge(bound, &ruling)
	c.tracker.Sent(bound, &ruling, inFlight)
}

func (c *client) Violation(v *event.Violation)         { c.auditor.Violation(v) }
func (c *client) Finished(txn record.EndedTransaction) { c.feed.Finish(txn) }
func (c *client) Wrapper()                             { c.auditor.Wrapper() }
func (c *client) Idle(event.ShownLock, time.Duration)  {}
func (c *client) CatalogChanged(*catalog.Changes)      {}
