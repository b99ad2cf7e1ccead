package proxy

import (
	"time"

	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
)

// recheckMissing is how often a statement that is known to name an unknown table may start a catalog load.
const recheckMissing = 10 * time.Second

// An execution is a statement that is about to be sent.
type execution struct {
	statement  *sqltext.Statement
	command    sqltext.Command
	plan       *statement.Plan // nil for a command, or if analysis is off
	runs       *prepared       // what EXECUTE runs
	parameters []statement.Parameter
	formats    statement.Formats
}

// resolve finds an execution's plans. It reports false if that needs slow work, which cannot be done now.
func (s *session) resolve(x *execution) (ok bool) {
	if x.command.Verb != sqltext.Other {
		return true
	}
	x.plan, ok = s.planOf(x.statement, x.plan)
	if !ok || x.plan == nil || x.plan.Executes == "" {
		return ok
	}
	x.runs = s.named[x.plan.Executes]
	if x.runs != nil {
		x.runs.plan, ok = s.planOf(&x.runs.statement, x.runs.plan)
	}
	return ok
}

// resolveNow is resolve for the middle of a Query, which is too late to pause. After a survey it has slow work to do
// only if an earlier statement changed what names mean.
func (s *session) resolveNow(st *sqltext.Statement) execution {
	x := execution{statement: st, command: st.Command()}
	if !s.resolve(&x) {
		s.slow = false
		s.mayBlock = true
		s.impatient = true
		s.resolve(&x)
		s.mayBlock = false
		s.impatient = false
	}
	return x
}

// planOf returns the plan for a statement, which may be the one that it had before.
func (s *session) planOf(st *sqltext.Statement, known *statement.Plan) (plan *statement.Plan, ok bool) {
	if s.blind {
		return nil, true
	}
	// DDL waits only for the first load, or a restore would wait once for each of its statements.
	s.stale = s.stale && s.db.Loading()
	if s.stale && !s.impatient && (!st.DDL().Changes || s.db.schema.Load() == nil) {
		if !s.awaitCatalog() {
			return nil, false
		}
		s.stale = false
	}
	schema, path := s.schema()
	plan = known
	if plan == nil || !plan.Fits(schema, path) {
		plan = s.server.plans.Find(st, schema, path)
	}
	if plan != nil {
		if plan.Missing && !s.hasNewTables() {
			s.db.Suspect(recheckMissing)
		}
		return plan, true
	}
	if !s.canBlock() {
		return nil, false
	}
	plan = s.makePlan(st)
	if plan != nil && plan.Missing && !s.hasNewTables() && !s.stale && !s.impatient && s.db.lookups.Allow() {
		s.db.Suspect(0)
		if s.db.Loading() {
			s.awaitCatalog()
			plan = s.makePlan(st)
		}
	}
	return plan, true
}

// hasNewTables reports whether the transaction may have made tables that the proxy's connection cannot see yet.
func (s *session) hasNewTables() bool { return s.sending != nil && s.sending.changesCatalog }

func (s *session) awaitCatalog() bool {
	if s.canBlock() {
		s.unlocked(func() { s.db.Await(catalogPatience) })
	}
	return s.mayBlock
}

func (s *session) makePlan(st *sqltext.Statement) (plan *statement.Plan) {
	defer func() {
		if cause := recover(); cause != nil {
			s.notePanic(cause)
		}
	}()
	schema, path := s.schema()
	s.unlocked(func() { plan = s.server.plans.Make(st, schema, path) })
	return plan
}

func (s *session) ddlOf(x *execution) (ddl sqltext.DDL) {
	if x.plan != nil {
		ddl = x.plan.DDL
	} else if x.command.Verb == sqltext.Other {
		ddl = x.statement.DDL()
	}
	if ddl.Procedural {
		return x.statement.Block(s.View.Dialect)
	}
	return ddl
}
