package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/policy/lock"
)

// A query is what the planner knows of one level of a statement.
type query struct {
	outputs []output
	open    bool
	facts   facts
	all     []*scan   // everything in its FROM, however deep
	scans   []*scan   // those of all that a FOR UPDATE at this level would lock
	own     []*target // the targets of this level
	locks   []*target // own, plus the targets of the subqueries and CTEs that it reads
	sort    []sortTerm
	limit   source
	// limited: some matching rows may be left out, as by OFFSET or a subquery's LIMIT.
	// reshaped: result rows do not correspond to the scans' rows, as with GROUP BY, DISTINCT or UNION.
	// oneRow: there is no FROM, and so at most one row.
	limited, reshaped, oneRow bool
	firstRow                  bool           // it stops after one row
	singles                   map[*scan]bool // see single
}

type sortTerm struct {
	term
	descending bool
}

// unproven notes that the statement's reply does not show whether q's row locks were taken.
func (q *query) unproven() {
	if q == nil {
		return
	}
	for _, t := range q.locks {
		if t.Proof != lock.Granted {
			t.Proof = lock.Unknown
		}
	}
}

type cte struct {
	*pg.CommonTableExpr
	scope   *scope
	planned bool
	query   *query // nil while it is being planned
}

// query plans a SELECT or a statement that writes rows. It returns nil for anything else.
func (p *planner) query(node *pg.Node, outer *scope) *query {
	var with *pg.WithClause
	var plan func(*scope) *query
	switch n := node.GetNode().(type) {
	case *pg.Node_SelectStmt:
		with = n.SelectStmt.WithClause
		plan = func(sc *scope) *query { return p.selection(n.SelectStmt, sc) }
	case *pg.Node_InsertStmt:
		with = n.InsertStmt.WithClause
		plan = func(sc *scope) *query { return p.insert(n.InsertStmt, sc) }
	case *pg.Node_UpdateStmt:
		with = n.UpdateStmt.WithClause
		plan = func(sc *scope) *query { return p.update(n.UpdateStmt, sc) }
	case *pg.Node_DeleteStmt:
		with = n.DeleteStmt.WithClause
		plan = func(sc *scope) *query { return p.delete(n.DeleteStmt, sc) }
	case *pg.Node_MergeStmt:
		with = n.MergeStmt.WithClause
		plan = func(sc *scope) *query { return p.merge(n.MergeStmt, sc) }
	default:
		return nil
	}
	visible := outer
	var defined []*cte
	for _, c := range with.GetCtes() {
		defined = append(defined, &cte{CommonTableExpr: c.GetCommonTableExpr(), scope: visible})
		visible = &scope{parent: outer, ctes: defined}
	}
	if with.GetRecursive() {
		for _, c := range defined {
			c.scope = visible
		}
	}
	first := len(p.plan.targets)
	q := plan(&scope{parent: visible, conditional: outer.conditional})
	q.locks = slices.Clone(p.plan.targets[first:])
	if q.reshaped {
		q.unproven() // count(*) gives a row even if none was locked
	}
	// Data-modifying CTEs that nothing reads run after the main statement, in reverse order. A SELECT CTE that nothing reads
	// never runs.
	for _, c := range slices.Backward(defined) {
		if !c.planned && c.Ctequery.GetSelectStmt() == nil {
			p.cte(c).unproven()
		}
	}
	return q
}

func (p *planner) cte(c *cte) *query {
	c.planned = true
	c.query = p.query(c.Ctequery, &scope{parent: c.scope, conditional: true})
	return c.query
}

// selection plans a SELECT, in the order in which the server evaluates its clauses.
func (p *planner) selection(s *pg.SelectStmt, sc *scope) *query {
	q := &query{limit: computed}
	switch {
	case s.Larg != nil:
		for _, side := range []*pg.SelectStmt{s.Larg, s.Rarg} {
			p.query(&pg.Node{Node: &pg.Node_SelectStmt{SelectStmt: side}}, &scope{parent: sc, conditional: true}).unproven()
		}
		q.open = true
		q.reshaped = true
	case len(s.ValuesLists) > 0:
		var rows [][]*pg.Node
		for _, row := range s.ValuesLists {
			rows = append(rows, row.GetList().GetItems())
		}
		q.outputs = q.addValues(p.transpose(rows, len(rows[0]), sc), "column")
		sc.items = []*item{{outputs: q.outputs}}
	default:
		p.from(s.FromClause, sc, q)
		p.condition(s.WhereClause, sc, &q.facts)
		q.oneRow = len(s.FromClause) == 0
		// A function in the select list, such as pg_advisory_lock(id), runs for each row after sorting. WHERE may give the
		// values of its arguments.
		sc.rows = q
		sc.sort = q.sort
		if s.SortClause != nil {
			sc.sort = p.sortTerms(s.SortClause, nil, sc)
		}
		sc.conditional = sc.conditional || s.WhereClause != nil || s.LimitCount != nil
		p.outputs(s.TargetList, sc, q)
		sc.rows = nil
		sc.sort = nil
	}
	if s.IntoClause != nil {
		p.creates(s.IntoClause.Rel, s.IntoClause.OnCommit)
	}
	if len(s.DistinctClause)+len(s.GroupClause) > 0 || s.HavingClause != nil {
		q.reshaped = true
		q.sort = nil
		p.explore(s.HavingClause, sc)
	}
	if s.SortClause != nil {
		q.sort = p.sortTerms(s.SortClause, q.outputs, sc)
	}
	q.limited = q.limited || s.LimitOffset != nil
	if s.LimitCount != nil {
		q.limit = p.sources([]*pg.Node{s.LimitCount}, sc)[0]
		if s.LimitOption == pg.LimitOption_LIMIT_OPTION_WITH_TIES {
			q.limit = computed
		}
		q.limited = q.limited || q.limit.slot == noSlot
		// For FETCH FIRST ROW ONLY the parser makes up a count of 1, which has no location in the text.
		q.firstRow = s.LimitCount.GetAConst().GetLocation() < 0 && s.LimitOption != pg.LimitOption_LIMIT_OPTION_WITH_TIES
		for _, scan := range q.all {
			scan.limit = q.limit
		}
	}
	p.lockRows(s.LockingClause, sc, q)
	return q
}

func (p *planner) sortTerms(clause []*pg.Node, outputs []output, sc *scope) []sortTerm {
	const maxTerms = 32 // the columns of an index
	var terms []sortTerm
	for _, node := range clause[:min(len(clause), maxTerms)] {
		by := node.GetSortBy()
		for _, key := range rowItems(by.Node) {
			t := sortTerm{descending: by.SortbyDir == pg.SortByDir_SORTBY_DESC}
			if by.SortbyDir != pg.SortByDir_SORTBY_USING && len(terms) < maxTerms {
				t.term = sortKey(key, outputs, sc)
			}
			terms = append(terms, t)
		}
	}
	return terms
}

// sortKey resolves one term of ORDER BY: a position, a name or expression of the select list, or a column.
func sortKey(key *pg.Node, outputs []output, sc *scope) term {
	if collated := key.GetCollateClause(); collated != nil && slices.Contains([]string{"C", "POSIX", "ucs_basic"}, lastName(collated.Collname)) {
		key = collated.Arg
	}
	fields := names(key.GetColumnRef().GetFields())
	at := int(key.GetAConst().GetIval().GetIval()) - 1
	if at < 0 {
		at = slices.IndexFunc(outputs, func(o output) bool {
			return len(fields) == 1 && o.name == fields[0] || len(fields) == 0 && sameExpression(o.node, key)
		})
	}
	switch {
	case at >= 0 && at < len(outputs):
		return outputs[at].term
	case len(fields) > 0:
		return sc.lookup(fields)
	}
	return term{}
}

// outputs reads a select list or RETURNING.
func (p *planner) outputs(list []*pg.Node, sc *scope, q *query) {
	var spread [][]source
	var spreadAt []int
	for _, node := range list {
		if len(q.outputs) > maxOutputs {
			q.open = true
			break
		}
		res := node.GetResTarget()
		fields := res.Val.GetColumnRef().GetFields()
		if n := len(fields); n > 0 && fields[n-1].GetAStar() != nil {
			for _, it := range sc.items {
				if n == 1 || it.alias == lastName(fields[:n-1]) {
					q.outputs = append(q.outputs, it.outputs...)
					q.open = q.open || it.open
				}
			}
			continue
		}
		o := output{name: res.Name, node: res.Val}
		value := res.Val
		if cast := value.GetTypeCast(); cast != nil {
			value = cast.Arg
		}
		call := value.GetFuncCall()
		if o.name == "" {
			o.name = lastName(value.GetColumnRef().GetFields()) + lastName(call.GetFuncname())
		}
		if lastName(call.GetFuncname()) == "unnest" && len(call.Args) == 1 {
			array := call.Args[0]
			if cast := res.Val.GetTypeCast(); cast != nil {
				array = &pg.Node{Node: &pg.Node_TypeCast{TypeCast: &pg.TypeCast{Arg: array, TypeName: cast.TypeName}}}
			}
			spread = append(spread, p.elements(array, sc))
			spreadAt = append(spreadAt, len(q.outputs))
		} else {
			o.term = p.term(res.Val, sc)
			if o.kind == opaqueTerm && o.try == nil {
				o.term = unknownColumn()
			}
		}
		if call != nil && returnsSet(call) {
			q.oneRow = false
		} else if call != nil && call.Over == nil && slices.Contains(aggregates, lastName(call.Funcname)) {
			q.reshaped = true
		}
		q.outputs = append(q.outputs, o)
	}
	if len(spread) > 0 {
		for i, o := range q.addValues(spread, "") {
			q.outputs[spreadAt[i]].term = o.term
		}
	}
	if len(q.outputs) > maxOutputs {
		q.outputs = slices.Clone(q.outputs[:maxOutputs])
		q.open = true
	}
}

var aggregates = []string{"count", "sum", "min", "max", "avg", "array_agg", "json_agg", "jsonb_agg", "string_agg", "bool_and", "bool_or"}

var rowModes = map[pg.LockClauseStrength]lock.Mode{
	pg.LockClauseStrength_LCS_FORKEYSHARE:    lock.ForKeyShare,
	pg.LockClauseStrength_LCS_FORSHARE:       lock.ForShare,
	pg.LockClauseStrength_LCS_FORNOKEYUPDATE: lock.ForNoKeyUpdate,
	pg.LockClauseStrength_LCS_FORUPDATE:      lock.ForUpdate,
}

// lockRows plans FOR UPDATE, FOR SHARE and the other locking clauses. A table that several clauses name gets the strongest
// mode.
func (p *planner) lockRows(clauses []*pg.Node, sc *scope, q *query) {
	for _, node := range clauses {
		p.locksRows = true
		clause := node.GetLockingClause()
		for _, it := range lockedItems(clause, sc) {
			if it.relation != nil && len(it.scans) > 0 && it.relation != it.scans[0].table {
				p.read(it.relation, lock.RowShare) // a view or a partition, whose rows count as another table's
			}
			for _, s := range it.scans {
				if !slices.Contains(q.own, s.locked) {
					p.lockScan(s, q, rowModes[clause.Strength], lock.Select)
				}
				t := s.locked
				t.Mode = max(t.Mode, rowModes[clause.Strength])
				t.NoWait = t.NoWait || clause.WaitPolicy != pg.LockWaitPolicy_LockWaitBlock
				t.Exact = t.Exact && clause.WaitPolicy != pg.LockWaitPolicy_LockWaitSkip
			}
		}
	}
}

// lockedItems returns what a locking clause names in its OF list, or else all that is in FROM.
func lockedItems(clause *pg.LockingClause, sc *scope) (items []*item) {
	if len(clause.LockedRels) == 0 {
		return sc.items
	}
	for _, name := range clause.LockedRels {
		for _, it := range sc.items {
			if it.alias == name.GetRangeVar().GetRelname() {
				items = append(items, it)
			}
		}
	}
	return items
}
