package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// utility plans any statement other than SELECT, INSERT, UPDATE, DELETE and MERGE.
func (p *planner) utility(node *pg.Node) {
	switch n := node.GetNode().(type) {
	case *pg.Node_ExecuteStmt:
		p.plan.Executes = n.ExecuteStmt.Name
		p.plan.arguments = p.sources(n.ExecuteStmt.Params, &scope{})
	case *pg.Node_ExplainStmt:
		p.explain(n.ExplainStmt)
	case *pg.Node_CreateTableAsStmt:
		p.indirect(n.CreateTableAsStmt.Query)
		p.creates(n.CreateTableAsStmt.Into.Rel, n.CreateTableAsStmt.Into.OnCommit)
	case *pg.Node_DeclareCursorStmt:
		first, settings := len(p.plan.targets), len(p.plan.settings)
		p.indirect(n.DeclareCursorStmt.Query)
		for i := settings; i < len(p.plan.settings); i++ {
			p.plan.settings[i].value = computed
		}
		p.leaveToFetch(first)
	case *pg.Node_CopyStmt:
		p.copy(n.CopyStmt)
	case *pg.Node_DoStmt:
		p.doBlock(n.DoStmt)
	case *pg.Node_CallStmt:
		p.call(n.CallStmt.Funccall, &scope{})
	case *pg.Node_LockStmt:
		p.lockTables(n.LockStmt)
	default:
		p.ddl(node)
		if p.namesTemporary && !p.namesLasting {
			// No other session can wait for a temporary table, and the proxy's catalog does not track them.
			p.plan.DDL.Changes = false
			p.plan.DDL.Blocks = false
		}
	}
}

// leaveToFetch drops the targets of a cursor's query, which begin at first, unless it only reads. Its rows are locked as they
// are fetched, which may be much later or never.
func (p *planner) leaveToFetch(first int) {
	if slices.ContainsFunc(p.plan.targets[first:], func(t *target) bool { return t.Origin != lock.Read }) {
		p.plan.targets = p.plan.targets[:first]
		p.miss(HiddenLocks)
	}
}

func (p *planner) explain(e *pg.ExplainStmt) {
	before, locksRows := *p.plan, p.locksRows
	p.indirect(e.Query)
	if !analyses(e) {
		*p.plan = before
		p.locksRows = locksRows
	}
}

func (p *planner) lockTables(l *pg.LockStmt) {
	p.locksRows = true
	mode := lock.AccessShare + lock.Mode(l.Mode-1)
	for _, name := range l.Relations {
		// A view is locked with every table that it reads.
		p.reads = nil
		p.onlyNames = true
		p.named(name.GetRangeVar(), nil, &query{})
		p.onlyNames = false
		for _, read := range p.reads {
			t := p.table(read.Table.ID)
			p.add(p.tableLock(t, mode, lock.LockTable)).NoWait = l.Nowait
			p.plan.CoversUnknownRows = p.plan.CoversUnknownRows || t != t.root && mode.BlocksTraffic()
		}
	}
	p.reads = nil
}

func analyses(e *pg.ExplainStmt) bool {
	return slices.ContainsFunc(e.Options, func(option *pg.Node) bool {
		value := option.GetDefElem().Arg
		on := value == nil || value.GetInteger().GetIval() == 1 || slices.Contains([]string{"true", "on"}, value.GetString_().GetSval())
		return option.GetDefElem().Defname == "analyze" && on
	})
}

func (p *planner) copy(c *pg.CopyStmt) {
	q, sc := &query{}, &scope{}
	switch {
	case c.Query != nil:
		p.indirect(c.Query)
	case !c.IsFrom:
		p.named(c.Relation, sc, q)
	default:
		if s, _ := p.written(c.Relation, catalog.OnInsert, sc, q); s != nil {
			w := &write{table: s.table, event: catalog.OnInsert}
			p.fire(w, beforeStatement, beforeRow)
			p.applyDefaults(s.table, func(column string) bool { return len(c.Attlist) == 0 || slices.Contains(names(c.Attlist), column) })
			p.newRows(w, s, &q.facts, nil)
			p.fire(w, afterRow, afterStatement)
		}
	}
}

func (p *planner) creates(name *pg.RangeVar, onCommit pg.OnCommitAction) {
	if name.Relpersistence == "t" || name.Schemaname == "pg_temp" {
		p.plan.CreatesTemporary = name.Relname
		p.plan.UntilCommit = onCommit == pg.OnCommitAction_ONCOMMIT_DROP
	} else {
		p.plan.DDL.Changes = true
		p.namesLasting = true
	}
}
