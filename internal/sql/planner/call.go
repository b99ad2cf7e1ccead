package planner

import (
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"
	"google.golang.org/protobuf/proto"

	"pglockorder/internal/sql/keys"
	"pglockorder/policy/lock"
)

// advisoryKeys is indexed by the number of arguments. An advisory key is one bigint or two integers, and a lock of one form
// never conflicts with a lock of the other.
var advisoryKeys = [...]*key{
	1: advisoryKey(lock.KeyColumn{Name: "key"}),
	2: advisoryKey(lock.KeyColumn{Name: "key1"}, lock.KeyColumn{Name: "key2"}),
}

func advisoryKey(columns ...lock.KeyColumn) *key {
	k := &key{lock: &lock.Key{Columns: columns, Unique: true}}
	for i := range columns {
		k.columns = append(k.columns, i)
		k.types = append(k.types, keys.Type{Kind: keys.Integer})
	}
	k.lock.ID = keyID(k.lock.String())
	return k
}

var computedKey = &lock.Key{ID: keyID("expression"), Columns: []lock.KeyColumn{{Name: "expression"}}, Order: lock.Computed}

// An expression identifies an advisory key that the server computes, such as hashtext($1), by its SQL text. The text is
// pieces[0], the value of sources[0], pieces[1], and so on.
type expression struct {
	pieces   []string
	sources  []source
	personal bool // the same text may give another value in another session
}

// call plans a function call. It reports special for set_config, the advisory lock functions and user-defined routines, and has
// then planned the arguments too. For any other function that is left to the caller.
func (p *planner) call(call *pg.FuncCall, sc *scope) (result term, special bool) {
	name := lastName(call.Funcname)
	if name == "set_config" && len(call.Args) == 3 {
		args := p.sources(call.Args, sc)
		p.setConfig(args[0], args[1], args[2])
		return term{}, true
	}
	rest, tries := strings.CutPrefix(name, "pg_try_advisory_")
	if !tries {
		rest, special = strings.CutPrefix(name, "pg_advisory_")
	}
	if !tries && !special || len(call.Args) >= len(advisoryKeys) {
		if routines := p.routinesNamed(call); len(routines) > 0 {
			return p.callRoutines(routines, call, sc), true
		}
		return term{}, false
	}
	p.locksRows = true
	t := &target{limit: computed, all: rest == "unlock_all", Claim: lock.Claim{
		Table: p.advisory(), Mode: lock.AdvisoryExclusive, Origin: lock.Advisory, Proof: lock.Granted,
		Timing: lock.Timing{Session: !strings.HasPrefix(rest, "xact_"), NoWait: tries},
		Reach:  lock.Reach{Exact: !sc.conditional},
	}}
	if strings.HasSuffix(rest, "_shared") {
		t.Mode = lock.AdvisoryShared
	}
	if len(call.Args) > 0 {
		p.advisoryKey(t, call.Args, sc)
	}
	if strings.HasPrefix(rest, "unlock") {
		p.plan.unlocks = append(p.plan.unlocks, t)
		p.release()
		return term{}, true
	}
	t.untilUnlock = t.Session
	p.add(t)
	if tries {
		t.Proof = lock.Queried
		return term{try: t}, true
	}
	if !t.Exact {
		t.Proof = lock.Implied
		t.Doubtful = true
	}
	return term{}, true
}

// advisoryKey names the key of an advisory lock: by its values, or else by the expression that computes it.
func (p *planner) advisoryKey(t *target, args []*pg.Node, sc *scope) {
	k := advisoryKeys[len(args)]
	s := &scan{}
	q := &query{sort: sc.sort}
	if sc.rows != nil {
		q.facts.inherit(&sc.rows.facts)
		t.Exact = t.Exact && len(sc.items) == 0
	}
	for i, arg := range args {
		q.facts.equate(term{kind: columnTerm, column: columnRef{s, i}}, p.term(arg, sc))
	}
	if q.facts.nameBy(t, k, s, k.columns) {
		if len(sc.sort) > 0 {
			t.Sequence = q.direction(s, k.columns, k.lock)
		} else if sc.rows == nil || !sc.rows.listed() {
			t.Sequence = lock.Unordered
		}
		return
	}
	e := &expression{pieces: []string{""}}
	mentionsColumn := slices.ContainsFunc(args, func(arg *pg.Node) bool { return hasColumnRef(arg, sc) })
	if !mentionsColumn && e.list(p, args) {
		t.Key = computedKey
		t.expression = e
		t.Exact = t.Exact && !e.personal
	}
}

func (e *expression) write(text string) { e.pieces[len(e.pieces)-1] += text }

func (e *expression) list(p *planner, nodes []*pg.Node) bool {
	for i, node := range nodes {
		if i > 0 {
			e.write(", ")
		}
		if !e.add(p, node) {
			return false
		}
	}
	return true
}

// impersonal lists functions that are commonly used to compute advisory keys and that give the same result in every session.
var impersonal = []string{"hashtext", "hashtextextended", "md5", "abs", "lower", "upper", "concat", "concat_ws", "left", "right", "substr", "substring"}

// add appends the text of an expression made of constants, function calls and operators, and reports false for any other. Casts
// are left out of the text, since drivers differ in the casts that they add.
func (e *expression) add(p *planner, node *pg.Node) (ok bool) {
	switch n := node.GetNode().(type) {
	case *pg.Node_AConst, *pg.Node_ParamRef, *pg.Node_ColumnRef:
		value := p.term(node, nil)
		if value.kind != constantTerm {
			return false
		}
		s := value.source
		e.pieces = append(e.pieces, "")
		e.sources = append(e.sources, s)
		return s.slot != noSlot
	case *pg.Node_TypeCast:
		before := len(e.sources)
		e.personal = e.personal || strings.HasPrefix(lastName(n.TypeCast.TypeName.Names), "reg") // it depends on search_path
		ok = e.add(p, n.TypeCast.Arg)
		if ok && n.TypeCast.Arg.GetParamRef() != nil {
			e.sources[before] = e.sources[before].cast(p.castKind(n.TypeCast.TypeName))
		}
	case *pg.Node_FuncCall:
		name := lastName(n.FuncCall.Funcname)
		e.write(name + "(")
		e.personal = e.personal || !slices.Contains(impersonal, name)
		ok = e.list(p, n.FuncCall.Args) && name != "random" && name != "nextval"
		e.write(")")
	case *pg.Node_AExpr:
		e.write("(")
		ok = n.AExpr.Kind == pg.A_Expr_Kind_AEXPR_OP && (n.AExpr.Lexpr == nil || e.add(p, n.AExpr.Lexpr))
		e.write(" " + lastName(n.AExpr.Name) + " ")
		ok = ok && e.add(p, n.AExpr.Rexpr)
		e.write(")")
	}
	return ok
}

func hasColumnRef(node *pg.Node, sc *scope) (found bool) {
	walk(node, func(m proto.Message) bool {
		ref, isRef := m.(*pg.ColumnRef)
		found = found || isRef && sc.hasColumn(names(ref.Fields))
		return true
	})
	return found
}
