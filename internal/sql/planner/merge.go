package planner

import (
	"google.golang.org/protobuf/proto"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"

	pg "github.com/pganalyze/pg_query_go/v5"
)

// merge plans a MERGE as an UPDATE or DELETE of the rows that match, and a doubtful INSERT of those that do not.
func (p *planner) merge(m *pg.MergeStmt, sc *scope) *query {
	q := &query{limit: computed, open: true} // its RETURNING has been left out; see lexer.Respell
	s, it := p.written(m.Relation, catalog.OnInsert|catalog.OnUpdate|catalog.OnDelete, sc, q)
	p.fromItem(m.SourceRelation, sc, q)
	var unjoined facts
	unjoined.inherit(&q.facts)
	p.condition(m.JoinCondition, sc, &q.facts)

	actions := map[pg.CmdType][]*pg.MergeWhenClause{}
	for _, node := range m.MergeWhenClauses {
		when := node.GetMergeWhenClause()
		p.explore(when.Condition, sc)
		actions[when.CommandType] = append(actions[when.CommandType], when)
		if isNotMatchedBySource(when) {
			q.facts = facts{} // any row of the table may be locked, whatever the source lists
		}
	}
	q.sort = nil
	q.facts.inexact = true
	if s == nil {
		return q
	}
	p.mergeMatched(actions, s, it, sc, q)
	for _, when := range actions[pg.CmdType_CMD_INSERT] {
		var f facts
		f.inherit(&unjoined)
		p.mergeInsert(when, s, it, sc, &f)
	}
	return q
}

func isNotMatchedBySource(when *pg.MergeWhenClause) (found bool) {
	walk(when.Condition, func(m proto.Message) bool {
		ref, isColumn := m.(*pg.ColumnRef)
		found = found || isColumn && lastName(ref.Fields) == lexer.NotMatchedBySource
		return !found
	})
	return found
}

// mergeMatched plans the actions that update or delete rows.
func (p *planner) mergeMatched(actions map[pg.CmdType][]*pg.MergeWhenClause, s *scan, it *item, sc *scope, q *query) {
	updates := actions[pg.CmdType_CMD_UPDATE]
	deletes := actions[pg.CmdType_CMD_DELETE]
	if len(updates)+len(deletes) == 0 {
		return
	}
	t := p.lockScan(s, q, lock.ForNoKeyUpdate, lock.Update)
	if len(updates) == 0 {
		t.Mode = lock.ForUpdate
		t.Origin = lock.Delete
	}
	t.MayRekey = len(updates) > 0 && len(deletes) > 0
	if len(actions[pg.CmdType_CMD_INSERT]) > 0 {
		t.Origin = lock.Upsert
	}
	for _, when := range updates {
		set := p.assignments(when.TargetList, it, sc)
		w := updateOf(s, set)
		w.unsure = true
		p.fire(w, beforeStatement)
		p.assign(t, s, set, &q.facts, w)
	}
	// With several actions, the one that changes a key may not be the one that runs.
	t.mayKeepKey = len(updates) > 1
	if len(deletes) > 0 {
		w := &write{table: s.table, event: catalog.OnDelete, old: rowValues{scan: s, facts: &q.facts}, unsure: true}
		p.fire(w, beforeStatement)
		p.deleted(w)
	}
}

func (p *planner) mergeInsert(when *pg.MergeWhenClause, s *scan, it *item, sc *scope, f *facts) {
	values := []output{}
	for _, value := range when.Values {
		values = append(values, output{term: p.term(value, &scope{parent: sc, conditional: true})})
	}
	var matched *lock.Key
	if s.locked != nil {
		matched = s.locked.Key
	}
	made := p.newRow(s, it, when.TargetList, values, f)
	w := &write{table: s.table, event: catalog.OnInsert, new: rowValues{scan: made, facts: f}, unsure: true}
	p.fire(w, beforeStatement, beforeRow)
	p.applyDefaults(s.table, givenBy(when.TargetList))
	for _, t := range p.newRows(w, made, f, matched) {
		t.Doubtful = true
	}
	p.fire(w, afterRow, afterStatement)
}
