package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

func (p *planner) drop(d *pg.DropStmt) {
	// CASCADE reaches objects that the statement does not name. Statistics are dropped under a lock on their table.
	p.plan.Hidden = d.Behavior == pg.DropBehavior_DROP_CASCADE || d.RemoveType == pg.ObjectType_OBJECT_STATISTIC_EXT
	trailing := 0
	if isOnTable(d.RemoveType) {
		trailing = 1
	} else if !isRelation(d.RemoveType) {
		return
	}
	dropsKnown := false
	var dropped []*table
	for _, object := range d.Objects {
		name := nameOf(object, trailing)
		t, found := p.find(name.Schemaname, name.Relname)
		dropsKnown = dropsKnown || !found.temporary && len(found.absent) == 0
		if found.temporary && trailing == 0 {
			p.plan.DropsTemporary = append(p.plan.DropsTemporary, name.Relname)
		}
		if t != nil && d.RemoveType == pg.ObjectType_OBJECT_TABLE {
			p.lockAbovePartition(t)
			dropped = append(dropped, t)
		}
		p.lockRelation(t, weakIf(d.Concurrent, lock.AccessExclusive))
	}
	for _, t := range dropped {
		isKept := func(fk *catalog.ForeignKey) bool { return !slices.Contains(dropped, p.table(fk.Parent)) }
		p.lockParents(t, isKept, lock.AccessExclusive)
	}
	// Dropping only temporary or missing relations leaves the catalog correct, so it need not be read again. A common case is
	// DROP TABLE IF EXISTS before each CREATE TEMP TABLE.
	p.plan.DDL.Changes = dropsKnown || len(p.basis.Unread) > 0
}

// lockAbovePartition adds the locks that dropping t takes first if it is a partition: on its parent, and on the default
// partition beside it.
func (p *planner) lockAbovePartition(t *table) {
	if t == t.root || len(t.InheritsFrom) == 0 {
		return
	}
	if parent := p.table(t.InheritsFrom[0]); parent != nil {
		p.lockImplied(parent, lock.AccessExclusive)
		p.lockImplied(p.defaultPartition(parent), lock.AccessExclusive)
	}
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
