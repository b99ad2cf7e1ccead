package session

import (
	"bytes"
	"slices"
	"time"

	"pglockorder/internal/limit/panics"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
	"pglockorder/policy/lock"
)

// Limits on the statements that are kept, with their values, to be analysed again. Past them an explanation has to guess.
const (
	maxReplanBytes      = 8 << 10 // of one statement
	maxReplanStatements = 200     // only a transaction's first so many statements are kept
)

// replanOf keeps what is needed to analyse a statement again when a deadlock or a wait has to be explained, by which
// time the catalog has usually caught up. It returns nil past the limits.
func (s *Session) replanOf(x *execution, args planner.Args) lock.Replan {
	size := len(x.statement.Text)
	for _, p := range args.Parameters {
		size += len(p.Data)
	}
	if size > maxReplanBytes || s.tracker.Statements() > maxReplanStatements {
		return nil
	}
	args.Held = nil
	args.Parameters = slices.Clone(args.Parameters)
	for i := range args.Parameters {
		args.Parameters[i].Data = bytes.Clone(args.Parameters[i].Data)
	}
	sql := bytes.Clone(x.statement.Text)
	dialect := s.tracker.View.Dialect
	path := s.tracker.Path()
	database := s.planner.database
	shared := s.shared

	return func(deadline time.Time) lock.Replanned {
		found := lock.Replanned{Hidden: true}
		shared.Container.Contain(panics.Monitor, func() {
			args := args // several explanations may run at once
			args.Statement = new(lexer.Statement)
			args.Statement.ScanFirst(sql, dialect)
			shared.Plans.Make(args.Statement, database.Schema(), path).Recheck()
			plan := shared.Plans.MakeBy(deadline, args.Statement, database.Schema(), path)
			found.Requests = new(planner.Binder).Bind(plan, &args).Requests
			found.Hidden = plan.Hidden
			found.LacksDefinitions = plan.LacksDefinitions()
		})
		return found
	}
}
