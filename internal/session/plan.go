package session

import (
	"time"

	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
)

const (
	// CatalogPatience is the longest that a statement waits for the catalog.
	CatalogPatience = 2 * time.Second
	// recheckMissing is how often a statement that is known to name an unknown table may start a catalog load.
	recheckMissing = 10 * time.Second
)

// A Database is one database's catalog, with the order applied.
type Database interface {
	// Schema returns nil before the first load.
	Schema() *statement.Schema
	Loading() bool
	Await(limit time.Duration)
	Changed()
	Suspect(period time.Duration)
	MayLookUp() bool
}

// planner is a session's part in finding plans.
type planner struct {
	database Database
	stale    bool // the catalog may lack something that this session knows of
	off      bool // planning has panicked
}

// resolve finds an execution's plans.
func (s *Session) resolve(x *execution) (reason wait) {
	if x.command.Verb != sqltext.Other {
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

// planOf returns the plan for a statement, which may be the one that it had before.
func (s *Session) planOf(st *sqltext.Statement, known *statement.Plan) (*statement.Plan, wait) {
	p := &s.planner
	if p.off {
		return nil, notWaiting
	}
	p.stale = p.stale && p.database.Loading()
	// DDL waits only for the first load, or a restore would wait once for each of its statements.
	if p.stale && (!st.DDL().Changes || p.database.Schema() == nil) {
		if !s.call.mayBlock {
			return nil, forGoroutine
		}
		s.unlocked(func() { p.database.Await(CatalogPatience) })
		p.stale = false
	}
	// The transaction may have made tables that the proxy's connection cannot see yet.
	mayBeNew := s.tracker.Sending().ChangesCatalog
	schema, path := p.database.Schema(), s.tracker.Path()
	plan := known
	if plan == nil || !plan.Fits(schema, path) {
		plan = s.shared.Plans.Find(st, schema, path)
	}
	if plan != nil {
		if plan.Missing && !mayBeNew {
			p.database.Suspect(recheckMissing)
		}
		return plan, notWaiting
	}
	if !s.call.mayBlock {
		return nil, forGoroutine
	}
	plan = s.makePlan(st)
	if plan != nil && plan.Missing && !mayBeNew && !p.stale && p.database.MayLookUp() {
		p.database.Suspect(0)
		s.unlocked(func() { p.database.Await(CatalogPatience) })
		plan = s.makePlan(st)
	}
	return plan, notWaiting
}

func (s *Session) makePlan(st *sqltext.Statement) (plan *statement.Plan) {
	defer func() {
		if cause := recover(); cause != nil {
			s.notePanic(cause)
		}
	}()
	path := s.tracker.Path()
	s.unlocked(func() { plan = s.shared.Plans.Make(st, s.planner.database.Schema(), path) })
	return plan
}
