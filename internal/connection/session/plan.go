package session

import (
	"cmp"
	"time"

	"pglockorder/config"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
)

// The longest that a statement waits for the definitions of its tables. Then it is relayed unanalysed.
const (
	// LongCatalogWait applies in enforce and under check, where a statement that is not analysed escapes the rules.
	LongCatalogWait         = 2 * time.Second
	usualCatalogWait        = 250 * time.Millisecond
	catalogWaitWhileHolding = 20 * time.Millisecond // others may be waiting for the transaction's rows

	// Each wait is extended by the network round trips that it needs: those to read a table with its parents and triggers,
	// and those to log in first.
	readRoundTrips  = 8
	loginRoundTrips = 10
)

// A SchemaSource provides one database's catalog, combined with the configured lock order.
type SchemaSource interface {
	Schema() *planner.Schema
	// Counters returns nil unless the proxy is running under the check command.
	Counters() *Counters
}

// planning is the state that a session needs to look up and make plans.
type planning struct {
	database       SchemaSource
	off            bool          // planning has panicked
	firstRoundTrip time.Duration // measured at login; used until the monitor has measured a round trip
	// madeWay holds the done functions of Host.MakeWay. Calling them lets the proxy connect to those databases again, once
	// statements such as DROP DATABASE have finished.
	madeWay []func()
}

// resolve fills in x.plan, x.ddl and, for EXECUTE, x.runs. If it returns anything but notWaiting, it must be called again.
func (s *Session) resolve(x *execution) (reason wait) {
	if x.command.Verb != lexer.Ordinary {
		return notWaiting
	}
	x.plan, reason = s.planOf(x.statement, x.plan)
	if reason != notWaiting {
		return reason
	}
	if x.plan == nil {
		x.ddl = x.statement.DDL()
	} else {
		x.ddl = x.plan.DDL
	}
	if x.ddl.Procedural {
		x.ddl = x.statement.Block(s.tracker.View.Dialect)
		// The block's keywords cannot show that all its DDL is on temporary tables, but its plan can.
		x.ddl.Blocks = x.ddl.Blocks && (x.plan == nil || x.plan.Hidden || x.plan.BodiesBlock)
	}
	if x.ddl.OnDatabase {
		return s.makeWay(x.statement)
	}
	if x.plan != nil && x.plan.Executes != "" {
		x.runs = s.prepared.named[x.plan.Executes]
	}
	if x.runs != nil {
		x.runs.plan, reason = s.planOf(&x.runs.statement, x.runs.plan)
	}
	return reason
}

// resolveAndAwaitCancel also looks for a cancel request that has come while resolve was waiting.
func (s *Session) resolveAndAwaitCancel(x *execution) wait {
	if reason := s.resolve(x); reason != notWaiting {
		return reason
	}
	return s.awaitCancel()
}

// planOf returns the plan for a statement. known is the plan that it last ran with, or nil, and is reused if still valid.
func (s *Session) planOf(st *lexer.Statement, known *planner.Plan) (*planner.Plan, wait) {
	if s.planner.off {
		return nil, notWaiting
	}
	schema, path := s.planner.database.Schema(), s.tracker.Path()
	schema.Catalog.NoteUse()
	plan := known
	if plan == nil || !plan.Fits(schema, path) {
		plan = s.shared.Plans.Find(st, schema, path)
	}
	// Do not recheck the catalog in a transaction that has run DDL: the proxy's own connection cannot see its uncommitted
	// tables.
	if plan != nil && !s.tracker.Sending().ChangesCatalog && plan.Recheck() {
		plan = nil
	}
	if plan != nil && (len(plan.Unread()) == 0 || !schema.Catalog.IsWorthAwaiting(s.catalogWait())) {
		return plan, notWaiting
	}
	if !s.call.mayBlock {
		return nil, forGoroutine
	}
	return s.makePlan(st, schema, path), notWaiting
}

func (s *Session) catalogWait() time.Duration {
	roundTrip := cmp.Or(s.watch.RoundTrip(), s.planner.firstRoundTrip)
	switch {
	case s.behaviour.Mode == config.Enforce || s.config.Checking:
		return LongCatalogWait + (loginRoundTrips+readRoundTrips)*roundTrip
	case s.tracker.HoldsUpOthers():
		return catalogWaitWhileHolding + readRoundTrips*roundTrip
	}
	return usualCatalogWait + (loginRoundTrips+readRoundTrips)*roundTrip
}

// makePlan plans a statement, and waits a while for the definitions that it needs.
func (s *Session) makePlan(st *lexer.Statement, schema *planner.Schema, path *planner.Path) (plan *planner.Plan) {
	defer func() {
		if cause := recover(); cause != nil {
			s.notePanic(cause)
		}
	}()
	deadline := time.Now().Add(s.catalogWait())
	mayRecheck := !s.tracker.Sending().ChangesCatalog
	s.unlocked(func() {
		if first := s.shared.Plans.Make(st, schema, path); mayRecheck {
			first.Recheck()
		}
		plan = s.shared.Plans.MakeBy(deadline, st, schema, path)
	})
	return plan
}

// makeWay closes the proxy's own connections to the databases that a statement names, which would make DROP DATABASE and the
// like fail.
func (s *Session) makeWay(st *lexer.Statement) wait {
	if !s.call.mayBlock {
		return forGoroutine
	}
	var done func()
	s.unlocked(func() { done = s.host.MakeWay(st.Databases()) })
	s.planner.madeWay = append(s.planner.madeWay, done)
	return notWaiting
}

func (p *planning) endMakingWay() {
	for _, done := range p.madeWay {
		done()
	}
	p.madeWay = nil
}
