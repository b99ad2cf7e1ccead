package planner

import (
	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// This file plans what foreign keys do to child tables when a parent row is deleted or gets a new key.

// maxSearchedChildren bounds the child tables whose ROW SHARE a plan lists, since each needs its definition read. That lock
// conflicts only with DDL and LOCK TABLE. With more of them, none is listed.
const maxSearchedChildren = 64

func locksChildren(a catalog.ReferentialAction) bool {
	return a == catalog.Cascade || a == catalog.SetNull || a == catalog.SetDefault
}

// cascade adds the locks that deleting rows of parent takes in its children, and in theirs.
func (p *planner) cascade(parent *table, reached map[*table]*target) {
	p.searchChildren(parent, func(fk *catalog.ForeignKey) bool { return !locksChildren(fk.OnDelete) })
	for _, ref := range p.children(parent, func(fk *catalog.ForeignKey) bool { return locksChildren(fk.OnDelete) }) {
		if first := reached[ref.child]; first != nil {
			// This table is reached a second time. Deletes of different parent rows can lock the same child rows only in such a
			// table, which they reach by different foreign keys.
			first.several = first.several || ref.child != parent
			first.Through = 0
			continue
		}
		if p.plan.Gap == TooComplex {
			continue
		}
		t := p.cascadeInto(ref)
		if ref.OnDelete != catalog.Cascade {
			p.updateChildren(ref, ref.OnDelete, t)
			continue
		}
		t.Mode = lock.ForUpdate
		reached[ref.child] = t
		w := &write{table: ref.child, event: catalog.OnDelete, unsure: true}
		p.fire(w, beforeStatement, beforeRow)
		p.cascade(ref.child, reached)
		p.fire(w, afterRow, afterStatement)
	}
}

// cascadeInto adds the target for the child rows that a foreign key's action reaches.
func (p *planner) cascadeInto(ref *reference) *target {
	t := p.add(p.claim(ref.child, lock.ForNoKeyUpdate, lock.Cascade))
	t.Doubtful = true
	t.Through = lock.ForeignKeyTag(keyID(ref.Name))
	return t
}

// updateChildren plans the UPDATE by which a foreign key's action gives child rows a new value, NULL or their default.
func (p *planner) updateChildren(ref *reference, action catalog.ReferentialAction, t *target) {
	w := &write{table: ref.child, event: catalog.OnUpdate, columns: ref.Columns, unsure: true}
	if w.setsKey() {
		t.Mode = lock.ForUpdate
	}
	p.fire(w, beforeStatement, beforeRow)
	if action == catalog.SetDefault {
		p.checkParent(ref, &scan{table: ref.child}, &facts{}).Doubtful = true
	}
	p.fire(w, afterRow, afterStatement)
}

// followKeyChanges adds the locks that an UPDATE takes in child tables, if it changes the key that they refer to. changes
// lists the assignments to some columns.
func (p *planner) followKeyChanges(parent *table, changes func(columns []int) []change) {
	isChanged := func(fk *catalog.ForeignKey) bool {
		k := parent.keyOn(fk.ParentColumns)
		return k != nil && len(changes(k.columns)) > 0
	}
	for _, ref := range p.children(parent, func(fk *catalog.ForeignKey) bool { return isChanged(fk) && locksChildren(fk.OnUpdate) }) {
		t := p.cascadeInto(ref)
		t.changes = changes(ref.key.columns)
		t.onChange = true
		p.updateChildren(ref, ref.OnUpdate, t)
	}
	for _, ref := range p.searchedChildren(parent, func(fk *catalog.ForeignKey) bool { return isChanged(fk) && !locksChildren(fk.OnUpdate) }) {
		t := p.searchChild(ref)
		t.changes = changes(ref.key.columns)
		t.onChange = true
	}
}

// searchChildren adds the table locks with which NO ACTION and RESTRICT look for rows that still refer to a parent.
func (p *planner) searchChildren(parent *table, wanted func(*catalog.ForeignKey) bool) {
	for _, ref := range p.searchedChildren(parent, wanted) {
		p.searchChild(ref)
	}
}

func (p *planner) searchedChildren(parent *table, wanted func(*catalog.ForeignKey) bool) []*reference {
	if len(parent.Referrers) > maxSearchedChildren || len(p.plan.targets) > maxTargets/2 {
		return nil
	}
	return p.children(parent, wanted)
}

func (p *planner) searchChild(ref *reference) *target {
	t := p.add(p.claim(ref.child, lock.RowShare, lock.Read))
	t.Doubtful = true
	t.byOrigin = true
	t.Deferred = ref.Deferred
	return t
}
