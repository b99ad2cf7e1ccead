package planner

import (
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"
	"google.golang.org/protobuf/proto"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// lockNamed adds a table lock on the named relation. It does nothing if the name is nil or is that of an index, since ALTER
// INDEX and similar commands do not lock the index's table.
func (p *planner) lockNamed(name *pg.RangeVar, mode lock.Mode) *table {
	if name == nil {
		return nil
	}
	t, found := p.find(name.Schemaname, name.Relname)
	if t == nil || found.summary.Index {
		return nil
	}
	p.lockRelation(t, mode)
	return t
}

// lockSubject is lockNamed for the table that the DDL is about. If that table is not found, Plan.Recheck will have the catalog
// search for it again.
func (p *planner) lockSubject(name *pg.RangeVar, mode lock.Mode) *table {
	_, found := p.find(name.Schemaname, name.Relname)
	p.plan.absent = append(p.plan.absent, found.absent...)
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
		p.plan.Source.AwaitsSnapshots = weak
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
		before, locksRows := *p.plan, p.locksRows
		p.onlyNames = true
		p.query(n.ViewStmt.Query, &scope{})
		p.onlyNames = false
		*p.plan = before
		p.locksRows = locksRows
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
		p.plan.Source.AwaitsSnapshots = weak
		if name := n.ReindexStmt.Relation; name != nil {
			t, _ := p.find(name.Schemaname, name.Relname)
			p.lockRelation(t, weakIf(weak, lock.Share))
		}
	case *pg.Node_RenameStmt:
		p.rename(n.RenameStmt)
	case *pg.Node_VacuumStmt, *pg.Node_ClusterStmt, *pg.Node_AlterObjectSchemaStmt,
		*pg.Node_RuleStmt, *pg.Node_CreatePolicyStmt, *pg.Node_AlterPolicyStmt:
		walk(node, func(m proto.Message) bool {
			if name, ok := m.(*pg.RangeVar); ok {
				p.lockNamed(name, weakIf(weak, lock.AccessExclusive))
			}
			_, isQuery := m.(*pg.SelectStmt)
			return !isQuery
		})
	default:
		p.plan.Hidden = p.plan.Hidden || p.plan.DDL.Blocks
	}
}

func (p *planner) rename(r *pg.RenameStmt) {
	mode := weakIf(!p.plan.DDL.Blocks, lock.AccessExclusive)
	p.lockNamed(r.Relation, mode)
	if p.namesTemporary && (r.RenameType == pg.ObjectType_OBJECT_TABLE || r.RenameType == pg.ObjectType_OBJECT_VIEW) {
		p.plan.DropsTemporary = []string{r.Relation.Relname}
		p.plan.CreatesTemporary = r.Newname
	}
}

// referenced locks the tables referenced by the foreign keys that a statement adds.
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
	toggles := true
	for _, node := range a.Cmds {
		cmd := node.GetAlterTableCmd()
		mode = max(mode, alterMode(cmd))
		toggles = toggles && alterMode(cmd) == lock.ShareRowExclusive && cmd.Def == nil
		blocks = blocks || mode.BlocksTraffic() || cmd.Subtype == pg.AlterTableType_AT_AttachPartition
	}
	p.plan.DDL.Blocks = p.plan.DDL.Blocks && blocks
	p.plan.Source.TogglesTriggers = toggles
	t := p.lockSubject(a.Relation, mode)
	p.referenced(a)
	for _, node := range a.Cmds {
		cmd := node.GetAlterTableCmd()
		p.lockNamed(cmd.Def.GetPartitionCmd().GetName(), weakIf(!blocks, lock.AccessExclusive))
		if t == nil || cmd.Subtype != pg.AlterTableType_AT_DropConstraint {
			continue
		}
		for _, ref := range p.parents(t) {
			if ref.Name == cmd.Name {
				p.lockRelation(ref.parent, lock.AccessExclusive)
			}
		}
	}
}

func (p *planner) drop(d *pg.DropStmt) {
	p.plan.Hidden = d.Behavior == pg.DropBehavior_DROP_CASCADE
	onTable := false
	switch d.RemoveType {
	case pg.ObjectType_OBJECT_TRIGGER, pg.ObjectType_OBJECT_RULE, pg.ObjectType_OBJECT_POLICY:
		onTable = true
	case pg.ObjectType_OBJECT_TABLE, pg.ObjectType_OBJECT_VIEW, pg.ObjectType_OBJECT_MATVIEW,
		pg.ObjectType_OBJECT_INDEX, pg.ObjectType_OBJECT_SEQUENCE, pg.ObjectType_OBJECT_FOREIGN_TABLE:
	default:
		return
	}
	dropsKnown := false
	for _, object := range d.Objects {
		parts := append([]string{"", ""}, names(object.GetList().GetItems())...)
		if onTable {
			parts = parts[:len(parts)-1]
		}
		name := parts[len(parts)-1]
		t, found := p.find(parts[len(parts)-2], name)
		dropsKnown = dropsKnown || !found.temporary && len(found.absent) == 0
		if found.temporary && !onTable {
			p.plan.DropsTemporary = append(p.plan.DropsTemporary, name)
		}
		p.lockRelation(t, weakIf(d.Concurrent, lock.AccessExclusive))
		if t != nil && d.RemoveType == pg.ObjectType_OBJECT_TABLE {
			for _, ref := range p.parents(t) {
				p.lockRelation(ref.parent, lock.AccessExclusive)
			}
		}
	}
	// Dropping only temporary or missing relations leaves the catalog correct, so it need not be read again. A common case is
	// DROP TABLE IF EXISTS before each CREATE TEMP TABLE.
	p.plan.DDL.Changes = dropsKnown || len(p.basis.Unread) > 0
}

func (p *planner) truncate(t *pg.TruncateStmt) {
	var tables []*table
	for _, name := range t.Relations {
		if found, _ := p.relation(name.GetRangeVar()); found != nil {
			tables = append(tables, found)
		}
	}
	for i := 0; i < len(tables) && i <= maxTargets; i++ {
		p.lockRelation(tables[i], lock.AccessExclusive)
		p.fire(&write{table: tables[i], event: catalog.OnTruncate}, beforeStatement, afterStatement)
		cascades := func(*catalog.ForeignKey) bool { return t.Behavior == pg.DropBehavior_DROP_CASCADE }
		for _, ref := range p.children(tables[i], cascades) {
			if !slices.Contains(tables, ref.child) {
				tables = append(tables, ref.child)
			}
		}
	}
}
