package planner

import (
	"slices"

	pg "github.com/pganalyze/pg_query_go/v5"
	"google.golang.org/protobuf/proto"

	"pglockorder/internal/sql/keys"
)

// A scan is one occurrence in a statement of a table, a VALUES list or an unnest.
type scan struct {
	table    *table  // the root table; nil for a list of values, or an unknown relation
	values   *factor // what a list of values holds
	locked   *target
	limit    source // of the subquery that it is in
	assigned []int  // columns whose values in RETURNING are new
}

// rowID is the pseudo-column ctid, or the position in a list of values.
const rowID = -1

type columnRef struct {
	scan  *scan
	index int
}

type termKind uint8

const (
	opaqueTerm   termKind = iota // may differ from row to row
	constantTerm                 // the same for all rows; its source may say what it is
	columnTerm
)

// A term is what the planner knows of an expression.
type term struct {
	kind   termKind
	source source
	column columnRef
	try    *target // set if the term is the result of this pg_try_advisory_* lock
}

// unknownColumn returns a new column of no table. Its value is unknown, but equalities with it can still be followed.
func unknownColumn() term {
	return term{kind: columnTerm, column: columnRef{scan: &scan{limit: computed}}}
}

type output struct {
	name string
	term
	node *pg.Node // the expression, if it is in a select list
}

// An item is something in FROM, under the name that the statement calls it by.
type item struct {
	alias    string
	outputs  []output
	open     bool    // it has columns that are not known
	scans    []*scan // those that FOR UPDATE reaches
	rowID    *scan
	relation *table          // the table or view that it names, if it names one
	assumed  map[string]term // the columns of an open item that have been asked for
}

func (it *item) assume(name string) term {
	if it.assumed == nil {
		it.assumed = map[string]term{}
	}
	if it.assumed[name].kind == opaqueTerm {
		it.assumed[name] = unknownColumn()
	}
	return it.assumed[name]
}

type scope struct {
	parent *scope
	items  []*item
	ctes   []*cte
	// conditional is set where an expression may be evaluated any number of times, or never.
	conditional bool
	// In a select list, rows is the query that it is evaluated for, and sort the order of its rows.
	rows *query
	sort []sortTerm
}

// lookup resolves a column's name, from the innermost scope outward. It gives an opaque term if that is ambiguous.
func (sc *scope) lookup(fields []string) term {
	name := fields[len(fields)-1]
	alias := ""
	if len(fields) > 1 {
		alias = fields[len(fields)-2]
	}
	for ; sc != nil; sc = sc.parent {
		var unsure []*item
		for _, it := range sc.items {
			if alias != "" && it.alias != alias {
				continue
			}
			if i := slices.IndexFunc(it.outputs, func(o output) bool { return o.name == name }); i >= 0 {
				return it.outputs[i].term
			}
			if name == "ctid" && it.rowID != nil {
				return term{kind: columnTerm, column: columnRef{it.rowID, rowID}}
			}
			if it.open || alias != "" {
				unsure = append(unsure, it)
			}
		}
		if len(unsure) == 1 && name != "" {
			return unsure[0].assume(name)
		}
		if len(unsure) > 0 {
			break
		}
	}
	return term{}
}

func (p *planner) slot(location int32) term {
	slot, ok := p.slotAt[location]
	if !ok {
		slot = noSlot
	}
	return term{kind: constantTerm, source: source{slot: slot}}
}

// term reads an expression, and plans the subqueries and calls in it.
func (p *planner) term(node *pg.Node, sc *scope) term {
	switch n := node.GetNode().(type) {
	case nil:
		return term{}
	case *pg.Node_AConst:
		return p.literal(n.AConst)
	case *pg.Node_SetToDefault:
		return term{kind: constantTerm, source: source{slot: noSlot, isDefault: true}}
	case *pg.Node_ParamRef:
		return p.parameter(n.ParamRef)
	case *pg.Node_ColumnRef:
		if value, isVariable := p.frame.variable(names(n.ColumnRef.Fields), sc); isVariable {
			return value
		}
		return sc.lookup(names(n.ColumnRef.Fields))
	case *pg.Node_TypeCast:
		return p.term(n.TypeCast.Arg, sc).cast(p.castKind(n.TypeCast.TypeName))
	case *pg.Node_FuncCall:
		if t, special := p.call(n.FuncCall, sc); special {
			return t
		}
	}
	if p.explore(node, sc) {
		return term{}
	}
	return term{kind: constantTerm, source: computed}
}

// castKind returns the kind of a cast's type. It is Unreadable for a type with a modifier, such as varchar(3), since that cast
// may round or truncate the value.
func (p *planner) castKind(name *pg.TypeName) keys.TypeKind {
	if len(name.Typmods) > 0 {
		return keys.Unreadable
	}
	return p.kindNamed(lastName(name.Names))
}

func (t term) cast(kind keys.TypeKind) term {
	switch s := t.column.scan; {
	case t.kind == constantTerm:
		t.source = t.source.cast(kind)
	case t.kind != columnTerm:
	case s.values != nil && t.column.index != rowID:
		sources := s.values.values[t.column.index]
		for i := range sources {
			sources[i] = sources[i].cast(kind)
		}
	case s.table == nil || t.column.index == rowID || kind == keys.Unreadable || s.table.types[t.column.index].Kind != kind:
		return term{}
	}
	return t
}

// explore plans the subqueries and calls under a node, and reports whether its value may vary by row.
func (p *planner) explore(node proto.Message, sc *scope) (varies bool) {
	inner := &scope{parent: sc, conditional: true}
	walk(node, func(m proto.Message) bool {
		switch n := m.(type) {
		case *pg.ColumnRef:
			_, isVariable := p.frame.variable(names(n.Fields), sc)
			varies = varies || !isVariable
		case *pg.SubLink:
			varies = p.explore(n.Testexpr, sc) || varies
			p.query(n.Subselect, inner).unproven()
			return false
		case *pg.FuncCall:
			result, special := p.call(n, inner)
			varies = varies || special && result.kind != constantTerm || returnsSet(n)
			return !special
		}
		return true
	})
	return varies
}

func returnsSet(call *pg.FuncCall) bool {
	return slices.Contains([]string{
		"unnest", "generate_series", "generate_subscripts", "json_array_elements", "jsonb_array_elements",
		"json_array_elements_text", "jsonb_array_elements_text", "regexp_split_to_table", "string_to_table",
	}, lastName(call.Funcname))
}

// elements reads an expression whose value is an array, as the sources of its elements.
func (p *planner) elements(node *pg.Node, sc *scope) []source {
	if cast := node.GetTypeCast(); cast != nil {
		sources := p.elements(cast.Arg, sc)
		for i := range sources {
			sources[i] = sources[i].cast(p.castKind(cast.TypeName))
		}
		return sources
	}
	if array := node.GetAArrayExpr(); array != nil {
		return p.sources(array.Elements, sc)
	}
	sources := p.sources([]*pg.Node{node}, sc)
	sources[0].spread = true
	return sources
}

func (p *planner) sources(nodes []*pg.Node, sc *scope) []source {
	sources := make([]source, len(nodes))
	for i, node := range nodes {
		sources[i] = computed
		if t := p.term(node, sc); t.kind == constantTerm {
			sources[i] = t.source
		}
	}
	return sources
}

// sameExpression reports whether two expressions are spelled alike, but for their constants.
func sameExpression(a, b *pg.Node) bool {
	spell := func(node *pg.Node) (tokens []string) {
		walk(node, func(m proto.Message) bool {
			token := string(m.ProtoReflect().Descriptor().Name())
			if name, ok := m.(*pg.String); ok {
				token = name.Sval
			}
			tokens = append(tokens, token)
			return token != "A_Const"
		})
		return tokens
	}
	return a != nil && slices.Equal(spell(a), spell(b))
}

// rowItems gives the members of a row constructor, or else the expression itself.
func rowItems(node *pg.Node) []*pg.Node {
	if row := node.GetRowExpr(); row != nil {
		return row.Args
	}
	return []*pg.Node{node}
}
