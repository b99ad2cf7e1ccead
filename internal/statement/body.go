package statement

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/event"
	"pglockorder/internal/need"
	"pglockorder/internal/plpgsql"
	"pglockorder/internal/site"
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
)

// Bounds on the bodies of one plan. What is past them stays hidden.
const (
	maxCallDepth      = 8
	maxBodyStatements = 2000
)

// unread notes that the present body, or a part of it, hides its locks.
func (p *planner) unread(why string) {
	what := cmp.Or(p.frame.site.Function, "a DO block")
	if !strings.HasPrefix(string(p.plan.Gap), event.UnreadBody) {
		p.plan.Gap = "" // the report lists bodies by this reason
	}
	p.miss(Gap(event.UnreadBody + what + ": " + why))
}

func (p *planner) unreadLine(why string) {
	p.unread(fmt.Sprintf("%s at line %d", why, p.frame.site.Line))
}

// run plans a body in a frame that enter has made, with its variables set.
func (p *planner) run(f *frame, language, source string) {
	p.addReads() // the caller has had its tables since it was parsed
	outer, scans := p.nesting, p.scans
	p.frame = f
	p.leaves = false
	defer func() {
		p.nesting = outer
		p.scans = scans
	}()
	var err error
	switch language {
	case "plpgsql":
		f.body, err = plpgsql.Parse(source)
	case "sql":
		f.body, err = plpgsql.ParseSQL(source)
	default:
		err = errors.New("it is written in " + language)
	}
	if err != nil {
		p.unread(err.Error())
		return
	}
	f.forgetWritten()
	first := len(p.plan.targets)
	p.steps(f.body.Statements)
	if p.commits {
		// Its locks are not held together, and none is left when it ends.
		p.plan.targets = p.plan.targets[:first]
	}
}

// steps plans statements in turn, and reports whether they surely end in a RETURN.
func (p *planner) steps(list []plpgsql.Statement) (returns bool) {
	f := p.frame
	for i := range list {
		s := &list[i]
		f.site.Line = s.Line
		switch s.Kind {
		case plpgsql.Run, plpgsql.Assign:
			p.step(s)
		case plpgsql.Computed:
			p.unreadLine("computed SQL")
		case plpgsql.Commit:
			p.commits = true
			p.unreadLine("the end of a transaction")
		case plpgsql.Choice:
			returns = p.choice(s.Arms)
		case plpgsql.Loop:
			p.perhaps(s.Body)
		case plpgsql.Block:
			returns = p.block(s)
		case plpgsql.Exit:
			f.doubt()
			p.leaves = true
		case plpgsql.Return:
			p.leaves = true
			return true
		}
		if returns {
			return true
		}
	}
	return false
}

// perhaps plans statements that may not run, and reports whether they end in a RETURN if they do.
func (p *planner) perhaps(list []plpgsql.Statement, branches ...site.Branch) (returns bool) {
	f := p.frame
	before, left := *f, p.leaves
	p.leaves = false
	f.doubt()
	f.variables = maps.Clone(f.variables)
	f.site.Branches = slices.Concat(f.site.Branches, branches)
	returns = p.steps(list)
	*f = before
	if p.leaves {
		f.doubt()
	}
	p.leaves = p.leaves || left
	return returns
}

// block plans a BEGIN ... END. With a handler, an error undoes its locks and the function goes on.
func (p *planner) block(s *plpgsql.Statement) (returns bool) {
	if len(s.Handlers) == 0 {
		return p.steps(s.Body)
	}
	p.plan.Catches = true
	p.plan.CatchesAtCommit = p.plan.CatchesAtCommit || p.frame.firing.deferrable
	arms := []plpgsql.Arm{{Body: s.Body}}
	for _, handler := range s.Handlers {
		arms = append(arms, plpgsql.Arm{Body: handler})
	}
	return p.either(arms)
}

// choice plans an IF or a CASE, without the arms that cannot be taken for this trigger.
func (p *planner) choice(arms []plpgsql.Arm) (returns bool) {
	var possible []plpgsql.Arm
	for _, arm := range arms {
		holds := always
		if arm.Condition != "" {
			holds = p.test(arm, len(possible) > 0)
		}
		if holds != never {
			possible = append(possible, arm)
		}
		if holds == always {
			break
		}
	}
	if len(possible) == 1 {
		return p.steps(possible[0].Body)
	}
	return p.either(possible)
}

// test plans an arm's condition, and says what is known of its outcome.
func (p *planner) test(arm plpgsql.Arm, mayBeSkipped bool) truth {
	sql := "SELECT " + arm.Condition
	if strings.Contains(sql, "(") {
		p.frame.site.Line = arm.Line
		p.step(&plpgsql.Statement{SQL: sql, Lazy: mayBeSkipped})
	}
	if p.frame.statics == nil || !strings.Contains(strings.ToLower(sql), "tg_") {
		return perhaps
	}
	return p.frame.truthOf(valueOf(parseWhole(sql)))
}

// either plans arms of which one is taken. If some of them return, what follows belongs to the others.
func (p *planner) either(arms []plpgsql.Arm) (returns bool) {
	const lastBit = 63
	p.choices++
	rest := site.Branch{Choice: p.choices}
	start := *p.frame
	for i, arm := range arms {
		bit := uint64(1) << min(i, lastBit)
		if !p.perhaps(arm.Body, site.Branch{Choice: rest.Choice, Arms: bit}) {
			rest.Arms |= bit
		}
	}
	if p.leaves {
		p.frame.doubt()
		p.frame.site.Branches = slices.Concat(start.site.Branches, []site.Branch{rest})
	}
	return rest.Arms == 0
}

// parseWhole returns the tree of one statement with its literals, or nil.
func parseWhole(sql string) *pg.Node {
	var st sqltext.Statement
	if st.Scan([]byte(sql), 0, sqltext.Dialect{}) < len(strings.TrimRight(sql, "; \t\r\n")) || st.Flaw != "" {
		return nil
	}
	tree, err := pg.Parse(sql)
	if err != nil || len(tree.Stmts) != 1 {
		return nil
	}
	return tree.Stmts[0].Stmt
}

// valueOf returns the expression of a SELECT that is nothing more, or nil.
func valueOf(node *pg.Node) *pg.Node {
	s := node.GetSelectStmt()
	if len(s.GetTargetList()) != 1 || s.FromClause != nil || s.WhereClause != nil {
		return nil
	}
	return s.TargetList[0].GetResTarget().GetVal()
}

// step plans the SQL of one statement of a body.
func (p *planner) step(s *plpgsql.Statement) {
	f := p.frame
	before := *f
	f.site.May = f.site.May || s.Lazy
	if s.Using != nil {
		f.variables = p.using(s.Using)
		f.body = &plpgsql.Body{}
	}
	var value term
	var st sqltext.Statement
	for sql, next := []byte(s.SQL), 0; next < len(sql); {
		next = st.Scan(sql, next, sqltext.Dialect{})
		if len(st.Shape) > 0 && st.Command().Verb == sqltext.Other {
			value = p.inner(&st)
		}
	}
	*f = before
	if s.Kind == plpgsql.Assign && f.body.Writes[s.Target] == 1 && value.kind == constantTerm {
		f.variables[s.Target] = value
	}
}

// using gives the parameters of an EXECUTE, which sees no variables.
func (p *planner) using(expressions []string) map[string]term {
	parameters := map[string]term{}
	for i, expression := range expressions {
		parameters[fmt.Sprint("$", i+1)] = p.argument(valueOf(parseWhole("SELECT "+expression)), &scope{})
	}
	return parameters
}

// inner plans one statement of SQL in a body. If that is only a value, it returns its term.
func (p *planner) inner(st *sqltext.Statement) (value term) {
	p.bodyStatements++
	if p.bodyStatements > maxBodyStatements {
		p.unread("too many statements are reached")
		return term{}
	}
	node := parseWhole(string(st.Text))
	if node == nil {
		p.unreadLine(string(cmp.Or(Gap(st.Flaw), NotParsed)))
		return term{}
	}
	// What a body does to the catalog is left to the periodic check, since it may seldom be reached.
	plan, first := p.plan, len(p.plan.targets)
	outer, hidden, settings := plan.effects, plan.Hidden, len(plan.settings)
	plan.effects = effects{DDL: st.DDL()}
	p.scans = 0
	p.namesTemporary = false
	if expression := valueOf(node); expression != nil {
		value = p.term(expression, &scope{})
	} else if p.query(node, &scope{}) == nil {
		p.utility(node)
	}
	p.addReads()
	if plan.CreatesTemporary != "" {
		p.path = p.path.withTemporary(plan.CreatesTemporary)
	}
	plan.effects = outer
	plan.Hidden = plan.Hidden || hidden
	if p.frame.site.May {
		plan.settings = plan.settings[:settings]
	}
	p.placeInBody(plan.targets[first:])
	return value
}

// placeInBody marks the targets that a statement of the present body has added, and not one of a body that it calls.
func (p *planner) placeInBody(targets []*target) {
	f := p.frame
	sure, unsure := f.site, f.site
	unsure.May = true
	for _, t := range targets {
		if t.Via.InBody() {
			continue
		}
		t.Via = &sure
		found := need.TraitsOf(t.Origin).Target && t.Proof != lock.Granted
		if t.Doubtful || t.NoWait || found && !t.Exact {
			t.Via = &unsure
		}
		t.Doubtful = t.Doubtful || t.Via.May
		t.Session = t.Session && !t.Via.May // else it would seem held for ever
		t.byOrigin = f.firing.byOrigin
		t.Deferred = t.Deferred || f.firing.deferred
		t.deferrable = t.deferrable || f.firing.deferrable
		switch {
		case f.firing.byRow:
			t.Proof = lock.Implied
			t.Doubtful = true
		case t.Proof != lock.Granted || t.Doubtful:
			t.Proof = lock.Unknown
		}
		if t.isPerRow() {
			t.Single = false
			t.Sequence = lock.Unordered
			if f.firing.rowsListed {
				t.Sequence = lock.Listed
			}
		}
		if f.conditional && t.Key != nil {
			unordered := *t.Key
			unordered.Order = lock.Computed
			t.Key = &unordered
		}
	}
}
