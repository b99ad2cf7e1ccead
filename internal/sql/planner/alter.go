package planner

import (
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// alterMode is the lock that one subcommand of ALTER TABLE takes on the table.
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
	if cmd.Subtype == pg.AlterTableType_AT_AddConstraint && cmd.Def.GetConstraint().GetContype() == pg.ConstrType_CONSTR_FOREIGN {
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
	toggles := true
	for _, node := range a.Cmds {
		cmd := node.GetAlterTableCmd()
		mode = max(mode, alterMode(cmd))
		toggles = toggles && alterMode(cmd) == lock.ShareRowExclusive && cmd.Def == nil
		blocks = blocks || mode.BlocksTraffic() || cmd.Subtype == pg.AlterTableType_AT_AttachPartition
		p.plan.Hidden = p.plan.Hidden || cmd.Behavior == pg.DropBehavior_DROP_CASCADE
	}
	p.plan.DDL.Blocks = p.plan.DDL.Blocks && blocks
	p.plan.Source.TogglesTriggers = toggles
	t := p.lockSubject(a.Relation, mode)
	p.referenced(a)
	for _, node := range a.Cmds {
		cmd := node.GetAlterTableCmd()
		if a.Objtype == pg.ObjectType_OBJECT_INDEX {
			p.alterIndex(a.Relation, cmd)
			continue
		}
		p.lockNamed(cmd.Def.GetPartitionCmd().GetName(), weakIf(!blocks, lock.AccessExclusive))
		if t != nil {
			p.lockNeighbours(t, cmd)
		}
	}
}

// alterIndex plans ALTER INDEX ... ATTACH PARTITION, the one form that locks tables.
func (p *planner) alterIndex(index *pg.RangeVar, cmd *pg.AlterTableCmd) {
	if cmd.Subtype != pg.AlterTableType_AT_AttachPartition {
		return
	}
	for _, name := range []*pg.RangeVar{index, cmd.Def.GetPartitionCmd().GetName()} {
		t, _ := p.find(name.GetSchemaname(), name.GetRelname())
		p.lockImplied(t, lock.AccessShare)
	}
}

// lockNeighbours adds the locks that one subcommand of ALTER TABLE takes on other tables than t.
func (p *planner) lockNeighbours(t *table, cmd *pg.AlterTableCmd) {
	isNamed := func(fk *catalog.ForeignKey) bool { return fk.Name == cmd.Name }
	isFromColumn := func(fk *catalog.ForeignKey) bool { return slices.Contains(fk.Columns, cmd.Name) }
	isToColumn := func(fk *catalog.ForeignKey) bool { return slices.Contains(fk.ParentColumns, cmd.Name) }
	switch cmd.Subtype {
	case pg.AlterTableType_AT_DropConstraint:
		p.lockParents(t, isNamed, lock.AccessExclusive)
	case pg.AlterTableType_AT_DropColumn:
		p.lockParents(t, isFromColumn, lock.AccessExclusive)
	case pg.AlterTableType_AT_AlterColumnType:
		// Its foreign keys are dropped and made again.
		p.lockParents(t, isFromColumn, lock.AccessExclusive)
		p.lockChildren(t, isToColumn, lock.AccessExclusive)
	case pg.AlterTableType_AT_ValidateConstraint:
		p.mayLockParents(t, isNamed, lock.RowShare) // unless it is valid already
	case pg.AlterTableType_AT_AlterConstraint:
		// NOT ENFORCED drops the triggers on the parent. The parser is not shown which of the options it is.
		p.mayLockParents(t, func(fk *catalog.ForeignKey) bool { return fk.Name == cmd.Def.GetConstraint().GetConname() }, lock.AccessExclusive)
	case pg.AlterTableType_AT_SetLogged:
		p.mayLockParents(t, anyForeignKey, lock.AccessShare)
	case pg.AlterTableType_AT_AddInherit:
		p.lockNamed(cmd.Def.GetRangeVar(), lock.ShareUpdateExclusive)
	case pg.AlterTableType_AT_DropInherit:
		p.lockNamed(cmd.Def.GetRangeVar(), lock.AccessShare)
	case pg.AlterTableType_AT_AttachPartition:
		p.addPartition(t)
	case pg.AlterTableType_AT_DetachPartition, pg.AlterTableType_AT_DetachPartitionFinalize:
		p.lockImplied(p.defaultPartition(t), lock.AccessExclusive)
		p.lockParents(t.root, anyForeignKey, lock.ShareRowExclusive)
		p.lockChildren(t.root, anyForeignKey, lock.AccessExclusive)
	}
}

// addPartition adds the locks that a new partition of t takes. The default partition is checked for rows that belong in the
// new one, and the foreign keys from and to t get triggers for it.
func (p *planner) addPartition(t *table) {
	p.lockImplied(p.defaultPartition(t), lock.AccessExclusive)
	p.lockParents(t.root, anyForeignKey, lock.ShareRowExclusive)
	p.lockChildren(t.root, func(fk *catalog.ForeignKey) bool { return !fk.OnlyOnPartitions }, lock.ShareRowExclusive)
	p.lockChildren(t.root, func(fk *catalog.ForeignKey) bool { return fk.OnlyOnPartitions }, lock.AccessShare)
}

func (p *planner) defaultPartition(t *table) *table {
	if t.DefaultPartition == 0 {
		return nil
	}
	return p.table(t.DefaultPartition)
}

func anyForeignKey(*catalog.ForeignKey) bool { return true }

// lockParents locks the tables that some of t's foreign keys reference.
func (p *planner) lockParents(t *table, wanted func(*catalog.ForeignKey) bool, mode lock.Mode) (added []*target) {
	for i := range t.ForeignKeys {
		if fk := &t.ForeignKeys[i]; wanted(fk) {
			parent := p.lockImplied(p.table(fk.Parent), mode)
			parent.Doubtful = parent.Doubtful || fk.OnlyOnPartitions && mode == lock.AccessExclusive
			added = append(added, parent)
		}
	}
	return added
}

func (p *planner) mayLockParents(t *table, wanted func(*catalog.ForeignKey) bool, mode lock.Mode) {
	for _, added := range p.lockParents(t, wanted, mode) {
		added.Doubtful = true
	}
}

// lockChildren locks the tables that reference t by some foreign keys.
func (p *planner) lockChildren(t *table, wanted func(*catalog.ForeignKey) bool, mode lock.Mode) {
	for _, ref := range p.children(t, wanted) {
		p.lockImplied(ref.child, mode)
	}
}
