package planner

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"pglockorder/policy/lock"

	pg "github.com/pganalyze/pg_query_go/v5"
)

// This file, alter.go and drop.go plan the table locks of DDL. TestDDLTakesThePlannedLocks compares them with pg_locks.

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

// lockImplied adds a lock on a table that the statement does not name, and returns its target. The table may be nil.
func (p *planner) lockImplied(t *table, mode lock.Mode) *target {
	if t == nil {
		return &target{}
	}
	added := p.add(p.tableLock(t, mode, lock.DDL))
	added.implied = true
	return added
}

// mayLock is lockImplied for a lock that depends on something which the plan does not know.
func (p *planner) mayLock(t *table, mode lock.Mode) { p.lockImplied(t, mode).Doubtful = true }

// nameOf converts a list such as [schema, table, column] to the name of its relation, without so many parts at its end.
func nameOf(object *pg.Node, trailing int) *pg.RangeVar {
	parts := append([]string{"", "", ""}, names(object.GetList().GetItems())...)
	parts = parts[:len(parts)-trailing]
	return &pg.RangeVar{Schemaname: parts[len(parts)-2], Relname: parts[len(parts)-1]}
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
		p.createTable(n.CreateStmt)
	case *pg.Node_CreateForeignTableStmt:
		p.createTable(n.CreateForeignTableStmt.BaseStmt)
	case *pg.Node_CreateSchemaStmt:
		p.plan.Hidden = p.plan.Hidden || len(n.CreateSchemaStmt.SchemaElts) > 0
	case *pg.Node_ViewStmt:
		p.mention(n.ViewStmt.Query)
		p.creates(n.ViewStmt.View, pg.OnCommitAction_ONCOMMIT_NOOP)
		if n.ViewStmt.Replace {
			p.lockNamed(n.ViewStmt.View, lock.AccessExclusive)
		}
	case *pg.Node_CreateTrigStmt:
		p.lockNamed(n.CreateTrigStmt.Relation, lock.ShareRowExclusive)
		p.lockNamed(n.CreateTrigStmt.Constrrel, lock.AccessShare)
	case *pg.Node_CreatePolicyStmt:
		p.lockNamed(n.CreatePolicyStmt.Table, lock.AccessExclusive)
		p.mention(node)
	case *pg.Node_AlterPolicyStmt:
		p.lockNamed(n.AlterPolicyStmt.Table, lock.AccessExclusive)
		p.mention(node)
	case *pg.Node_RuleStmt:
		p.lockNamed(n.RuleStmt.Relation, lock.AccessExclusive)
		p.mention(node)
	case *pg.Node_GrantStmt:
		p.mention(node) // from PostgreSQL 18 on
	case *pg.Node_CreateFunctionStmt:
		p.createFunction(n.CreateFunctionStmt)
	case *pg.Node_RefreshMatViewStmt:
		p.refresh(n.RefreshMatViewStmt)
	case *pg.Node_ReindexStmt:
		p.reindex(n.ReindexStmt)
	case *pg.Node_RenameStmt:
		p.rename(n.RenameStmt)
	case *pg.Node_AlterObjectSchemaStmt:
		p.lockNamed(n.AlterObjectSchemaStmt.Relation, lock.AccessExclusive)
	case *pg.Node_VacuumStmt, *pg.Node_ClusterStmt:
		named := p.lockAllNamed(node, weakIf(weak, lock.AccessExclusive))
		p.plan.Hidden = p.plan.Hidden || named == 0 // it is on the whole database
	case *pg.Node_CreateStatsStmt, *pg.Node_CreatePublicationStmt, *pg.Node_AlterPublicationStmt:
		p.lockAllNamed(node, lock.ShareUpdateExclusive)
	case *pg.Node_CommentStmt:
		p.describe(n.CommentStmt.Objtype, n.CommentStmt.Object)
	case *pg.Node_SecLabelStmt:
		p.describe(n.SecLabelStmt.Objtype, n.SecLabelStmt.Object)
	case *pg.Node_CreateSeqStmt:
		p.lockOwner(n.CreateSeqStmt.Options)
	case *pg.Node_AlterSeqStmt:
		p.lockNamed(n.AlterSeqStmt.Sequence, lock.ShareRowExclusive)
		p.lockOwner(n.AlterSeqStmt.Options)
	default:
		p.plan.Hidden = p.plan.Hidden || p.plan.DDL.Blocks
	}
}

// lockAllNamed locks every relation that a statement names, and returns how many names there are.
func (p *planner) lockAllNamed(node *pg.Node, mode lock.Mode) (count int) {
	walk(node, func(m proto.Message) bool {
		if name, isName := m.(*pg.RangeVar); isName {
			p.lockNamed(name, mode)
			count++
		}
		return true
	})
	return count
}

// mention adds the table locks of SQL that the server only parses, as for a view, a policy or a rule.
func (p *planner) mention(node *pg.Node) {
	add := func(name *pg.RangeVar, mode lock.Mode) {
		if t, _ := p.find(name.Schemaname, name.Relname); t != nil {
			p.mayLock(t, mode) // the name may be that of a CTE
		}
	}
	walk(node, func(m proto.Message) bool {
		switch n := m.(type) {
		case *pg.RangeVar:
			add(n, lock.AccessShare)
		case *pg.InsertStmt:
			add(n.Relation, lock.RowExclusive)
		case *pg.UpdateStmt:
			add(n.Relation, lock.RowExclusive)
		case *pg.DeleteStmt:
			add(n.Relation, lock.RowExclusive)
		}
		return true
	})
}

func (p *planner) createTable(c *pg.CreateStmt) {
	p.creates(c.Relation, c.Oncommit)
	for _, name := range c.InhRelations {
		parent := p.lockNamed(name.GetRangeVar(), weakIf(c.Partbound == nil, lock.AccessExclusive))
		if parent != nil && c.Partbound != nil {
			p.addPartition(parent)
		}
	}
	for _, element := range c.TableElts {
		p.lockNamed(element.GetTableLikeClause().GetRelation(), lock.AccessShare)
	}
	p.referenced(c)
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

// createFunction notes that the server checks a body in LANGUAGE sql by parsing it, which locks its tables.
func (p *planner) createFunction(f *pg.CreateFunctionStmt) {
	isSQL := func(option *pg.Node) bool { return option.GetDefElem().GetArg().GetString_().GetSval() == "sql" }
	if f.SqlBody != nil {
		p.mention(f.SqlBody)
	} else if slices.ContainsFunc(f.Options, isSQL) {
		p.plan.Hidden = true // the body is a literal, which the statement's shape lacks
	}
}

func (p *planner) refresh(r *pg.RefreshMatViewStmt) {
	mode := lock.AccessExclusive
	if r.Concurrent {
		mode = lock.Exclusive
	}
	if t := p.lockNamed(r.Relation, mode); t != nil && !r.SkipData {
		p.view(t)
	}
}

func (p *planner) reindex(r *pg.ReindexStmt) {
	weak := !p.plan.DDL.Blocks
	p.plan.Source.AwaitsSnapshots = weak
	if r.Relation == nil {
		p.plan.Hidden = true // it is on a whole schema or database
		return
	}
	t, _ := p.find(r.Relation.Schemaname, r.Relation.Relname)
	p.lockRelation(t, weakIf(weak, lock.Share))
}

func (p *planner) rename(r *pg.RenameStmt) {
	mode := weakIf(!p.plan.DDL.Blocks, lock.AccessExclusive)
	p.lockNamed(r.Relation, mode)
	if p.namesTemporary && (r.RenameType == pg.ObjectType_OBJECT_TABLE || r.RenameType == pg.ObjectType_OBJECT_VIEW) {
		p.plan.DropsTemporary = []string{r.Relation.Relname}
		p.plan.CreatesTemporary = r.Newname
	}
}

// describe plans COMMENT ON and SECURITY LABEL ON.
func (p *planner) describe(kind pg.ObjectType, object *pg.Node) {
	switch {
	case isRelation(kind):
		p.lockNamed(nameOf(object, 0), lock.ShareUpdateExclusive)
	case kind == pg.ObjectType_OBJECT_COLUMN:
		p.lockNamed(nameOf(object, 1), lock.ShareUpdateExclusive)
	case isOnTable(kind):
		p.lockNamed(nameOf(object, 1), lock.AccessShare)
	}
}

func isRelation(kind pg.ObjectType) bool {
	return slices.Contains([]pg.ObjectType{
		pg.ObjectType_OBJECT_TABLE, pg.ObjectType_OBJECT_VIEW, pg.ObjectType_OBJECT_MATVIEW,
		pg.ObjectType_OBJECT_INDEX, pg.ObjectType_OBJECT_SEQUENCE, pg.ObjectType_OBJECT_FOREIGN_TABLE,
	}, kind)
}

// isOnTable reports whether objects of a kind belong to a table, and are named together with it.
func isOnTable(kind pg.ObjectType) bool {
	return slices.Contains([]pg.ObjectType{
		pg.ObjectType_OBJECT_TRIGGER, pg.ObjectType_OBJECT_RULE, pg.ObjectType_OBJECT_POLICY, pg.ObjectType_OBJECT_TABCONSTRAINT,
	}, kind)
}

// lockOwner locks the table of a sequence's OWNED BY.
func (p *planner) lockOwner(options []*pg.Node) {
	for _, node := range options {
		if option := node.GetDefElem(); option.GetDefname() == "owned_by" {
			p.lockNamed(nameOf(option.Arg, 1), lock.AccessShare)
		}
	}
}
