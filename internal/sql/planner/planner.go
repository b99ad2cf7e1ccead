package planner

import (
	"bytes"
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/plpgsql"
	"pglockorder/policy/lock"
)

// Bounds on one plan, so that nested views and wide cascades cannot make it huge.
const (
	maxTargets = 1024
	maxViews   = 100
	maxScans   = 256
	maxFacts   = 512  // equalities, and lists of values, of one query
	maxOutputs = 1664 // PostgreSQL's own limit
)

// A planner builds one plan from one syntax tree.
type planner struct {
	resolver
	plan *Plan
	nesting
	slotAt map[int32]int // from offset in the parsed SQL to slot; nil in a view, whose literals have no slots
	reads  []*target     // table locks waiting for addReads
	views  int
	scans  int

	locksRows bool // the statement takes locks, even if on tables that are not known
	// Whether the statement names temporary relations, and whether it names permanent ones.
	namesTemporary, namesLasting bool

	outlines                  map[string]*plpgsql.Body // parsed bodies, by source text
	bodyStatements, bodySteps int
	bodyChanges               []*catalog.Changes // catalog changes by DDL that a body surely runs
	released                  []lock.Branch      // see release
	changedPath               *string            // the search_path that a body has set; empty if that is not known
	exits                     int
	choices                   int
	policies                  []policyName // the row security policies planned so far
	onlyNames                 bool         // the query does not run; only its table names matter
	commits                   bool         // a body ends the transaction
}

// nesting is the part of a planner's state that is restored when it leaves a body.
type nesting struct {
	frame  *frame // nil in the client's own statement
	path   *Path
	leaves bool // a RETURN or an EXIT has been passed
}

func build(plan *Plan, st *lexer.Statement, s *Schema, path *Path) {
	parsed := parse(st)
	node := parsed.node
	if node == nil {
		plan.MaySetRole = bytes.Contains(st.Shape, []byte("set_config"))
		return
	}
	plan.Gap = ""
	plan.Analysed = true
	plan.Source.ShortForm = st.ShortForm()
	plan.Source.DiscardsTables = node.GetTruncateStmt() != nil || node.GetDropStmt().GetRemoveType() == pg.ObjectType_OBJECT_TABLE
	plan.Source.EmptiesTable = deletesAllRows(node.GetDeleteStmt())
	plan.Hidden = false
	p := &planner{resolver: newResolver(s), plan: plan, nesting: nesting{path: path}, slotAt: parsed.slotAt, outlines: map[string]*plpgsql.Body{}}
	p.statement(node)
	p.noteDropped(parsed)
	p.addReads()
	plan.basis = p.basis
	if len(p.basis.Unread) > 0 {
		p.dropLocks()
	}
	plan.Learns = len(plan.learners) > 0
	if plan.DDL.Changes && plan.Changes == nil {
		plan.Changes = changesOf(st, path)
	}
	for _, changes := range p.bodyChanges {
		plan.DDL.Changes = true
		plan.Changes = changes.With(plan.Changes)
	}
}

func deletesAllRows(d *pg.DeleteStmt) bool {
	return d != nil && d.WhereClause == nil && d.UsingClause == nil && d.WithClause == nil
}

// dropLocks removes all locks from a plan for which some catalog entries had not been read. What the statement does to its
// session, such as set_config, stays.
func (p *planner) dropLocks() {
	plan := p.plan
	plan.Unseen = p.locksRows
	plan.Gap = NoCatalog
	plan.Analysed = false
	plan.Hidden = true
	plan.targets = nil
	plan.learners = nil
}

func (p *planner) statement(node *pg.Node) {
	q := p.query(node, &scope{})
	if q == nil {
		p.utility(node)
		return
	}
	for _, t := range q.locks {
		p.prove(t, q)
	}
	if !q.open {
		p.plan.columns = len(q.outputs)
		p.learnFrom(q)
	}
}

// indirect plans a statement that is wrapped in another, as under EXPLAIN ANALYZE. The client does not get its command tag or
// its rows, so the reply does not show which rows it locked.
func (p *planner) indirect(node *pg.Node) {
	first := len(p.plan.targets)
	if p.query(node, &scope{}) == nil {
		p.utility(node)
	}
	for _, t := range p.plan.targets[first:] {
		if t.Proof != lock.Granted {
			t.Proof = lock.Unknown
		}
	}
}

// prove marks a target as Counted if the row count in the command tag is the number of rows that it locked. That needs a target
// of the top-level query, and a query that reads nothing but that table.
func (p *planner) prove(t *target, q *query) {
	if t.Proof == lock.Implied && t.Sequence != lock.Fed && slices.Contains(q.own, t) && len(q.all) == 1 {
		t.Proof = lock.Counted
	}
}

// learnFrom finds the result columns that name locked rows: those that give all of a key, as id does in
// SELECT id, n FROM t WHERE n = 0 FOR UPDATE.
func (p *planner) learnFrom(q *query) {
	for _, s := range q.all {
		if s.locked == nil || s.locked.Proof == lock.Unknown || q.reshaped {
			continue
		}
		for _, k := range s.table.keys {
			l := learner{part: s.locked.Part, key: k.lock}
			for _, c := range k.columns {
				at := slices.IndexFunc(q.outputs, func(o output) bool { return o.kind == columnTerm && o.column == columnRef{s, c} })
				if at >= 0 && !slices.Contains(s.assigned, c) {
					l.columns = append(l.columns, at)
					l.types = append(l.types, s.table.types[c])
				}
			}
			if len(l.columns) == len(k.columns) && !k.partial {
				p.plan.learners = append(p.plan.learners, l)
				if len(s.locked.parts) == 0 {
					s.locked.Key = k.lock
				}
				break
			}
		}
	}
	for i, o := range q.outputs {
		if o.try != nil && q.oneRow {
			p.plan.learners = append(p.plan.learners, learner{part: o.try.Part, columns: []int{i}})
		}
	}
}

// addReads adds the table locks of what the statement only reads.
func (p *planner) addReads() {
	plan := p.plan
	// A claim on rows implies its table lock, so a read of the same table adds nothing.
	for _, read := range p.reads {
		if !slices.ContainsFunc(plan.targets, func(t *target) bool { return t.Table == read.Table && t.TableMode().Covers(read.Mode) && !isUnsure(t) }) {
			p.add(read)
		}
	}
	p.reads = nil
}

func isUnsure(t *target) bool { return t.Via != nil && t.Via.May }

func (p *planner) add(t *target) *target {
	t.Part = uint16(len(p.plan.targets))
	if t.Part >= maxTargets {
		p.miss(TooComplex)
		return t
	}
	p.plan.targets = append(p.plan.targets, t)
	return t
}

// claim makes a target on rows of a table. It does not add it to the plan.
func (p *planner) claim(t *table, mode lock.Mode, origin lock.Origin) *target {
	return &target{Claim: lock.Claim{Table: t.lock, Mode: mode, Origin: origin, Proof: lock.Implied, Sequence: lock.Unordered}, limit: computed}
}

func (p *planner) tableLock(t *table, mode lock.Mode, origin lock.Origin) *target {
	target := p.claim(t, mode, origin)
	target.Proof = lock.Granted
	return target
}

func (p *planner) read(t *table, mode lock.Mode) {
	if len(p.reads) < maxTargets {
		p.reads = append(p.reads, p.tableLock(t, mode, lock.Read))
	}
}

// miss notes that the statement may take locks that the plan lacks.
func (p *planner) miss(gap GapReason) {
	p.plan.Hidden = true
	if p.plan.Gap == "" {
		p.plan.Gap = gap
	}
}

// find resolves the name of a relation or an index. The table is nil if the name is unknown, or is a temporary or system
// relation, since those take no part in deadlocks.
func (p *planner) find(schema, name string) (*table, resolution) {
	found := p.resolve(p.path, schema, name)
	p.namesTemporary = p.namesTemporary || found.temporary
	p.namesLasting = p.namesLasting || !found.temporary
	if found.summary == nil {
		return nil, found
	}
	return p.table(found.summary.OID), found
}

// relation resolves a name that must exist for the statement to run. It also reports whether the name is unknown.
func (p *planner) relation(name *pg.RangeVar) (t *table, unknown bool) {
	t, found := p.find(name.Schemaname, name.Relname)
	if t != nil || found.temporary || found.system {
		return t, false
	}
	p.plan.absent = append(p.plan.absent, found.absent...)
	if p.plan.Gap == "" {
		p.plan.Gap = UnknownTable
	}
	return nil, true
}

// walk visits the nodes under m from the top, and does not descend where visit returns false.
func walk(m proto.Message, visit func(proto.Message) bool) {
	message := m.ProtoReflect()
	if !message.IsValid() || !visit(m) {
		return
	}
	if node, ok := m.(*pg.Node); ok {
		// A Node has hundreds of fields, of which one is set.
		if field := message.WhichOneof(message.Descriptor().Oneofs().Get(0)); field != nil && node.Node != nil {
			walk(message.Get(field).Message().Interface(), visit)
		}
		return
	}
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		switch {
		case field.Kind() != protoreflect.MessageKind || !message.Has(field):
		case field.IsList():
			for list, n := message.Get(field).List(), 0; n < list.Len(); n++ {
				walk(list.Get(n).Message().Interface(), visit)
			}
		default:
			walk(message.Get(field).Message().Interface(), visit)
		}
	}
}

func names(nodes []*pg.Node) []string {
	texts := make([]string, len(nodes))
	for i, n := range nodes {
		texts[i] = n.GetString_().GetSval()
	}
	return texts
}

func lastName(nodes []*pg.Node) string {
	if len(nodes) == 0 {
		return ""
	}
	return nodes[len(nodes)-1].GetString_().GetSval()
}
