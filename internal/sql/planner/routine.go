package planner

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/catalog"
	"pglockorder/policy/lock"
)

// routinesNamed returns the user-defined routines that a call may refer to. It returns none for a built-in or C function.
func (p *planner) routinesNamed(call *pg.FuncCall) (found []*catalog.Routine) {
	parts := names(call.Funcname)
	name := parts[len(parts)-1]
	if !p.onlyNames && len(parts) > 1 && strings.HasPrefix(parts[len(parts)-2], "pg_temp") {
		p.miss(GapReason(event.UnreadBody + name + ": it is temporary"))
		return nil
	}
	if p.onlyNames || !p.definition(catalog.EntryKey{Kind: catalog.Function, Name: name}).Exists {
		return nil
	}
	schemas := parts[max(0, len(parts)-2) : len(parts)-1]
	if len(schemas) == 0 {
		schemas = p.schemasOn(p.path)
		if len(p.path.schemas) == 0 {
			p.miss(HiddenLocks) // the path is not known
		}
	}
	for _, schema := range schemas {
		routines := p.definition(catalog.EntryKey{Kind: catalog.Routines, Schema: schema, Name: name}).Routines
		for i := range routines {
			r := &routines[i]
			hides := func(earlier *catalog.Routine) bool {
				return slices.EqualFunc(earlier.Parameters, r.Parameters, func(a, b catalog.RoutineParameter) bool { return a.Type == b.Type })
			}
			if takes(r, call.Args) && !slices.ContainsFunc(found, hides) {
				found = append(found, r)
			}
		}
	}
	return found
}

// takes reports whether a routine accepts these arguments, going by their number and names. Their types are not known.
func takes(r *catalog.Routine, args []*pg.Node) bool {
	if len(args) < len(r.Parameters)-r.Optional || len(args) > len(r.Parameters) && !r.Variadic {
		return false
	}
	return !slices.ContainsFunc(args, func(arg *pg.Node) bool { return placeOf(r, arg, 0) < 0 })
}

func placeOf(r *catalog.Routine, arg *pg.Node, position int) int {
	if named := arg.GetNamedArgExpr(); named != nil {
		return slices.IndexFunc(r.Parameters, func(parameter catalog.RoutineParameter) bool { return parameter.Name == named.Name })
	}
	return position
}

// argument plans an expression that is passed to a body. It returns the term if that is constant, and otherwise an opaque term.
func (p *planner) argument(node *pg.Node, sc *scope) term {
	if named := node.GetNamedArgExpr(); named != nil {
		node = named.Arg
	}
	if t := p.term(node, sc); t.kind == constantTerm {
		return t
	}
	return term{}
}

// callRoutines plans a call that refers to one of the given routines. Several overloads are planned as alternative branches.
func (p *planner) callRoutines(routines []*catalog.Routine, call *pg.FuncCall, sc *scope) term {
	result := unknownValue
	values := make([]term, len(call.Args))
	for i, arg := range call.Args {
		values[i] = p.argument(arg, sc)
		if values[i].kind != constantTerm {
			values[i] = unknownValue
			result = term{}
		}
	}
	p.choices++
	overloads := p.choices
	for n, r := range routines {
		f := p.enter()
		f.site.May = f.site.May || r.Strict || sc.conditional || len(sc.items) > 0
		if len(routines) > 1 {
			f.doubt()
			f.site.AddBranches(lock.Branch{Choice: overloads, Arms: 1 << min(n, 63)})
		}
		for i, arg := range call.Args {
			at := placeOf(r, arg, i)
			if gathered := r.Variadic && !call.FuncVariadic && at >= len(r.Parameters)-1; !gathered && at < len(r.Parameters) {
				f.variables[fmt.Sprint("$", at+1)] = values[i].cast(p.schema.Kind(r.Parameters[at].Type))
			}
		}
		p.runRoutine(f, r)
		if r.ReturnsSet {
			result = term{}
		}
	}
	return result
}

// runNamed plans a routine that a trigger, a policy, a default or a CHECK constraint refers to.
func (p *planner) runNamed(f *frame, name catalog.RoutineName) {
	routines := p.definition(name.Key()).Routines
	if i := slices.IndexFunc(routines, func(r catalog.Routine) bool { return r.OID == name.OID }); i >= 0 {
		p.runRoutine(f, &routines[i])
	}
}

func (p *planner) runRoutine(f *frame, r *catalog.Routine) {
	caller := p.nesting
	defer func() { p.nesting = caller }()
	recurs := p.frame.isRunning(r.OID)
	f.routine = r.OID
	f.site.Function = r.Name
	for i, parameter := range r.Parameters {
		number := fmt.Sprint("$", i+1)
		f.variables[number] = cmp.Or(f.variables[number], unknownValue)
		f.variables[parameter.Name] = f.variables[number]
	}
	if r.SearchPath != nil {
		p.path = NewPath(*r.SearchPath, p.path.user, p.path.temporary)
		p.path.role = "" // such a function most often runs as its owner
		f.ownsPath = true
		callersChange := p.changedPath
		p.changedPath = nil
		defer func() { p.changedPath = callersChange }()
	}
	p.plan.SetsTimeout = p.plan.SetsTimeout || r.SetsTimeout
	source := r.Source
	if r.Revision != "" {
		source = p.spelled(r.BodyKey())
	}
	switch {
	case recurs:
		p.frame = f
		p.unread("it calls itself")
	case f.depth() > maxCallDepth:
		p.frame = f
		p.unread("calls are nested too deeply")
	case source == "" && (r.Language == "sql" || r.Language == "plpgsql"):
		p.frame = f
		p.unread("it is too long, or DDL was in the way")
	default:
		p.run(f, r.Language, source)
	}
}

// spelled returns SQL that the server has to decompile, such as a BEGIN ATOMIC body or a trigger's definition. It returns "" if
// that has not been read yet, or if concurrent DDL blocked the read.
func (p *planner) spelled(key catalog.EntryKey) string {
	e := p.lookUp(key)
	if e == nil {
		return ""
	}
	if e.ViewQuery == "" {
		p.plan.absent = append(p.plan.absent, e.Version)
	}
	return e.ViewQuery
}

// doBlock plans a DO.
func (p *planner) doBlock(block *pg.DoStmt) {
	language, source := "plpgsql", ""
	for _, node := range block.Args {
		if option := node.GetDefElem(); option.Defname == "as" {
			source = option.Arg.GetString_().GetSval()
		} else {
			language = option.Arg.GetString_().GetSval()
		}
	}
	p.run(p.enter(), language, source)
}
