package statement

import (
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"
	"google.golang.org/protobuf/proto"

	"pglockorder/internal/catalog"
	"pglockorder/policy/lock"
)

// utility plans a statement that is no query.
func (p *planner) utility(node *pg.Node) {
	switch n := node.GetNode().(type) {
	case *pg.Node_ExecuteStmt:
		p.plan.Executes = n.ExecuteStmt.Name
		p.plan.arguments = p.sources(n.ExecuteStmt.Params, &scope{})
	case *pg.Node_ExplainStmt:
		p.indirect(n.ExplainStmt.Query)
		if !analyses(n.ExplainStmt) {
			*p.plan = Plan{Fingerprint: p.plan.Fingerprint, Shape: p.plan.Shape, Analysed: true,
				shape: p.plan.shape, schema: p.plan.schema, path: p.plan.path}
		}
	case *pg.Node_CreateTableAsStmt:
		p.indirect(n.CreateTableAsStmt.Query)
		p.creates(n.CreateTableAsStmt.Into.Rel, n.CreateTableAsStmt.Into.OnCommit)
	case *pg.Node_DeclareCursorStmt:
		// Its rows are locked as they are fetched, which may be never.
		p.indirect(n.DeclareCursorStmt.Query)
		if len(p.plan.targets) > 0 {
			p.plan.targets = nil
			p.miss(HiddenLocks)
		}
	case *pg.Node_CopyStmt:
		p.copy(n.CopyStmt)
	case *pg.Node_DoStmt, *pg.Node_CallStmt:
		p.miss(HiddenLocks)
	case *pg.Node_LockStmt:
		p.lockTables(n.LockStmt)
	default:
		p.ddl(node)
	}
}

func (p *planner) lockTables(l *pg.LockStmt) {
	for _, name := range l.Relations {
		// A view is locked with every table that it reads.
		p.reads = nil
		p.named(name.GetRangeVar(), nil, &query{})
		for _, read := range p.reads {
			p.add(p.tableLock(p.schema.byOID[read.Table.ID], lock.AccessShare+lock.Mode(l.Mode-1), lock.LockTable)).NoWait = l.Nowait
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
			p.newRows(s, &q.facts, nil)
		}
	}
}

func (p *planner) creates(name *pg.RangeVar, onCommit pg.OnCommitAction) {
	if name.Relpersistence == "t" || name.Schemaname == "pg_temp" {
		p.plan.CreatesTemporary = name.Relname
		p.plan.UntilCommit = onCommit == pg.OnCommitAction_ONCOMMIT_DROP
	} else {
		p.plan.DDL.Changes = true
	}
}

func (p *planner) lockNamed(name *pg.RangeVar, mode lock.Mode) *table {
	if name == nil {
		return nil
	}
	t, _ := p.find(name.Schemaname, name.Relname)
	p.lockRelation(t, mode)
	return t
}

// lockSubject is lockNamed for a table that is worth a look at the catalog if it is unknown.
func (p *planner) lockSubject(name *pg.RangeVar, mode lock.Mode) *table {
	_, unknown := p.find(name.Schemaname, name.Relname)
	p.plan.Missing = unknown && p.indexed(name.Schemaname, name.Relname) == nil
	return p.lockNamed(name, mode)
}

func (p *planner) lockRelation(t *table, mode lock.Mode) {
	if t != nil {
		p.add(p.tableLock(t, mode, lock.DDL))
	}
}

func weakIf(concurrent bool, mode lock.Mode) lock.Mode {
	if concurrent {
		return lock.ShareUpdateExclusive
	}
	return mode
}

func (p *planner) ddl(node *pg.Node) {
	weak := !p.plan.DDL.Blocks
	switch n := node.GetNode().(type) {
	case *pg.Node_AlterTableStmt:
		p.alter(n.AlterTableStmt)
	case *pg.Node_DropStmt:
		p.drop(n.DropStmt)
	case *pg.Node_TruncateStmt:
		p.truncate(n.TruncateStmt)
	case *pg.Node_IndexStmt:
		if t := p.lockSubject(n.IndexStmt.Relation, weakIf(weak, lock.Share)); t != nil && !weak {
			p.plan.IndexedTable = t.lock
		}
	case *pg.Node_CreateStmt:
		p.creates(n.CreateStmt.Relation, n.CreateStmt.Oncommit)
		for _, parent := range n.CreateStmt.InhRelations {
			p.lockNamed(parent.GetRangeVar(), weakIf(n.CreateStmt.Partbound == nil, lock.AccessExclusive))
		}
		p.referenced(node)
	case *pg.Node_ViewStmt:
		p.query(n.ViewStmt.Query, &scope{})
		p.plan.targets = nil
		p.plan.Hidden = false
		p.plan.Missing = false
		p.plan.Gap = ""
		p.creates(n.ViewStmt.View, pg.OnCommitAction_ONCOMMIT_NOOP)
		if n.ViewStmt.Replace {
			p.lockNamed(n.ViewStmt.View, lock.AccessExclusive)
		}
	case *pg.Node_CreateTrigStmt:
		p.lockNamed(n.CreateTrigStmt.Relation, lock.ShareRowExclusive)
	case *pg.Node_RefreshMatViewStmt:
		if n.RefreshMatViewStmt.Concurrent {
			p.lockNamed(n.RefreshMatViewStmt.Relation, lock.Exclusive)
		} else {
			p.lockNamed(n.RefreshMatViewStmt.Relation, lock.AccessExclusive)
		}
	case *pg.Node_ReindexStmt:
		p.lockRelation(p.indexed(n.ReindexStmt.Relation.GetSchemaname(), n.ReindexStmt.Relation.GetRelname()), weakIf(weak, lock.Share))
		p.lockNamed(n.ReindexStmt.Relation, weakIf(weak, lock.Share))
	case *pg.Node_VacuumStmt, *pg.Node_ClusterStmt, *pg.Node_RenameStmt, *pg.Node_AlterObjectSchemaStmt,
		*pg.Node_RuleStmt, *pg.Node_CreatePolicyStmt, *pg.Node_AlterPolicyStmt:
		walk(node, func(m proto.Message) bool {
			if name, ok := m.(*pg.RangeVar); ok {
				p.lockNamed(name, weakIf(weak, lock.AccessExclusive))
			}
			_, isQuery := m.(*pg.SelectStmt)
			return !isQuery
		})
	default:
		p.plan.Hidden = p.plan.DDL.Blocks
	}
}

func (p *planner) indexed(schema, index string) *table {
	t, _ := p.path.find(p.schema.byIndex[index], schema, index)
	return t
}

// referenced locks the parents of the foreign keys that a statement adds.
func (p *planner) referenced(node proto.Message) {
	walk(node, func(m proto.Message) bool {
		if c, ok := m.(*pg.Constraint); ok {
			p.lockNamed(c.Pktable, lock.ShareRowExclusive)
		}
		return true
	})
}

func alterMode(cmd *pg.AlterTableCmd) lock.Mode {
	switch cmd.Subtype {
	case pg.AlterTableType_AT_ValidateConstraint, pg.AlterTableType_AT_SetStatistics, pg.AlterTableType_AT_SetOptions,
		pg.AlterTableType_AT_ResetOptions, pg.AlterTableType_AT_ClusterOn, pg.AlterTableType_AT_DropCluster,
		pg.AlterTableType_AT_AttachPartition, pg.AlterTableType_AT_DetachPartitionFinalize:
		return lock.ShareUpdateExclusive
	case pg.AlterTableType_AT_EnableTrig, pg.AlterTableType_AT_DisableTrig, pg.AlterTableType_AT_EnableTrigAll,
		pg.AlterTableType_AT_DisableTrigAll, pg.AlterTableType_AT_EnableTrigUser, pg.AlterTableType_AT_DisableTrigUser,
		pg.AlterTableType_AT_EnableAlwaysTrig, pg.AlterTableType_AT_EnableReplicaTrig:
		return lock.ShareRowExclusive
	case pg.AlterTableType_AT_SetRelOptions, pg.AlterTableType_AT_ResetRelOptions:
		return weakIf(!slices.ContainsFunc(cmd.Def.GetList().GetItems(), changesQueries), lock.AccessExclusive)
	case pg.AlterTableType_AT_DetachPartition:
		return weakIf(cmd.Def.GetPartitionCmd().Concurrent, lock.AccessExclusive)
	}
	if cmd.Def.GetConstraint().GetContype() == pg.ConstrType_CONSTR_FOREIGN {
		return lock.ShareRowExclusive
	}
	return lock.AccessExclusive
}

// changesQueries reports whether a storage parameter is one that PostgreSQL changes under ACCESS EXCLUSIVE.
// The others only guide vacuum, the planner or the filling of pages.
func changesQueries(option *pg.Node) bool {
	name := option.GetDefElem().GetDefname()
	if strings.Contains(name, "vacuum_") || strings.HasPrefix(name, "log_auto") {
		return false
	}
	return !slices.Contains([]string{"fillfactor", "parallel_workers", "toast_tuple_target", "deduplicate_items"}, name)
}

func (p *planner) alter(a *pg.AlterTableStmt) {
	mode := lock.ShareUpdateExclusive
	blocks := false
	for _, node := range a.Cmds {
		cmd := node.GetAlterTableCmd()
		mode = max(mode, alterMode(cmd))
		blocks = blocks || mode.BlocksTraffic() || cmd.Subtype == pg.AlterTableType_AT_AttachPartition
	}
	p.plan.DDL.Blocks = p.plan.DDL.Blocks && blocks
	t := p.lockSubject(a.Relation, mode)
	p.referenced(a)
	for _, node := range a.Cmds {
		cmd := node.GetAlterTableCmd()
		p.lockNamed(cmd.Def.GetPartitionCmd().GetName(), weakIf(!blocks, lock.AccessExclusive))
		if t == nil || cmd.Subtype != pg.AlterTableType_AT_DropConstraint {
			continue
		}
		for _, ref := range t.parents {
			if ref.Name == cmd.Name {
				p.lockRelation(ref.parent, lock.AccessExclusive)
			}
		}
	}
}

func (p *planner) drop(d *pg.DropStmt) {
	p.plan.Hidden = d.Behavior == pg.DropBehavior_DROP_CASCADE
	onlyTemporary := true
	for _, object := range d.Objects {
		parts := append([]string{"", "", ""}, names(object.GetList().GetItems())...)
		if slices.Contains([]pg.ObjectType{pg.ObjectType_OBJECT_TRIGGER, pg.ObjectType_OBJECT_RULE, pg.ObjectType_OBJECT_POLICY}, d.RemoveType) {
			parts = parts[:len(parts)-1]
		}
		schema := parts[len(parts)-2]
		name := parts[len(parts)-1]
		t, temporary := p.path.find(p.schema.byName[name], schema, name)
		if d.RemoveType == pg.ObjectType_OBJECT_INDEX {
			t = p.indexed(schema, name)
			temporary = false
		}
		onlyTemporary = onlyTemporary && temporary
		if temporary {
			p.plan.DropsTemporary = append(p.plan.DropsTemporary, name)
		}
		p.lockRelation(t, weakIf(d.Concurrent, lock.AccessExclusive))
		if t != nil && d.RemoveType == pg.ObjectType_OBJECT_TABLE {
			for _, ref := range t.parents {
				p.lockRelation(ref.parent, lock.AccessExclusive)
			}
		}
	}
	if onlyTemporary {
		p.plan.DDL.Changes = false
		p.plan.DDL.Blocks = false
	}
}

func (p *planner) truncate(t *pg.TruncateStmt) {
	var tables []*table
	for _, name := range t.Relations {
		if found := p.relation(name.GetRangeVar()); found != nil {
			tables = append(tables, found)
		}
	}
	for i := 0; i < len(tables) && i <= maxTargets; i++ {
		p.lockRelation(tables[i], lock.AccessExclusive)
		p.fires(tables[i], catalog.OnTruncate)
		for _, ref := range tables[i].children {
			if t.Behavior == pg.DropBehavior_DROP_CASCADE && !slices.Contains(tables, ref.child) {
				tables = append(tables, ref.child)
			}
		}
	}
}
