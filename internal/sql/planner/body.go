package planner

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/plpgsql"
	"pglockorder/policy/lock"
)

// Bounds on the bodies of one plan. The locks of whatever lies beyond them are left out, and the plan is marked Hidden.
const (
	maxCallDepth      = 8
	maxBodyStatements = 2000   // SQL statements
	maxBodySteps      = 50_000 // statements of any kind, including IF and LOOP
	bytesPerStep      = 32     // a body that cannot be parsed counts as one step per this many bytes
	tooManySteps      = "too many statements are reached"
)

// unread notes that the current body, or a part of it, could not be analysed, so that its locks are not known.
func (p *planner) unread(why string) {
	what := cmp.Or(p.frame.site.Function, "a DO block")
	if !strings.HasPrefix(string(p.plan.Gap), event.UnreadBody) {
		p.plan.Gap = "" // this reason replaces any other, since the report lists bodies by it
	}
	p.miss(GapReason(event.UnreadBody + what + ": " + why))
}

func (p *planner) unreadLine(why string) {
	p.unread(fmt.Sprintf("%s at line %d", why, p.frame.site.Line))
}

// run plans a body in a frame that enter has made, with its variables set.
func (p *planner) run(f *frame, language, source string) {
	p.addReads() // the calling statement locked its tables when it was parsed, before the body runs
	outer, scans := p.nesting, p.scans
	p.frame = f
	p.leaves = false
	defer func() {
		p.nesting = outer
		p.scans = scans
	}()
	p.plan.MaySetRole = p.plan.MaySetRole || p.outlines[source] == nil && setsRole.MatchString(source)
	var err error
	f.body, err = p.outline(language, source)
	if err != nil {
		p.unread(err.Error())
		return
	}
	f.forgetWritten()
	first := len(p.plan.targets)
	p.steps(f.body.Statements)
	if p.commits {
		// The body commits or rolls back, so its locks are not all held at once, and none is left when it ends.
		p.plan.targets = p.plan.targets[:first]
	}
}

// outline parses a body. The result is cached for the rest of this plan.
func (p *planner) outline(language, source string) (body *plpgsql.Body, err error) {
	switch {
	case p.bodySteps > maxBodySteps:
		return nil, errors.New(tooManySteps)
	case p.outlines[source] != nil:
		return p.outlines[source], nil
	case language == "plpgsql":
		body, err = plpgsql.Parse(source)
	case language == "sql":
		body, err = plpgsql.ParseSQL(source)
	default:
		err = errors.New("it is written in " + language)
	}
	if err != nil {
		p.bodySteps += len(source) / bytesPerStep
		return nil, err
	}
	p.outlines[source] = body
	return body, nil
}

// steps plans statements in turn, and reports whether they surely end in a RETURN or an error.
func (p *planner) steps(list []plpgsql.BodyStatement) (returns bool) {
	f := p.frame
	for i := range list {
		s := &list[i]
		f.site.Line = s.Line
		p.bodySteps++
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
			exits := p.exits
			returns = p.block(s) && p.exits == exits // an EXIT may lead past its RETURN
		case plpgsql.Exit:
			p.exits++
			f.doubt()
			p.leaves = true
		case plpgsql.Return:
			p.leaves = true
			*f.returnsValue = *f.returnsValue || !s.Null
			return true
		case plpgsql.Raise:
			return true // unlike RETURN, this casts no doubt on later statements: success means it was not reached
		}
		if returns {
			return true
		}
	}
	return false
}

// valueOf returns the expression of a bare SELECT expr, with one column and no FROM or WHERE. Otherwise it returns nil.
func valueOf(node *pg.Node) *pg.Node {
	s := node.GetSelectStmt()
	if len(s.GetTargetList()) != 1 || s.FromClause != nil || s.WhereClause != nil {
		return nil
	}
	return s.TargetList[0].GetResTarget().GetVal()
}

// step plans the SQL of one statement of a body.
func (p *planner) step(s *plpgsql.BodyStatement) {
	f := p.frame
	before := *f
	if s.Unfetched {
		defer p.leaveToFetch(len(p.plan.targets))
	}
	if s.Using != nil {
		f.variables = p.using(s.Using)
		f.body = &plpgsql.Body{}
	}
	var value term
	var st lexer.Statement
	for sql, next := []byte(s.SQL), 0; next < len(sql); {
		next = st.Scan(sql, next, lexer.Dialect{})
		switch verb := st.Command().Verb; {
		case len(st.Shape) > 0 && verb == lexer.Ordinary:
			value = p.inner(&st)
		case verb == lexer.Set:
			p.set(st.Setting())
		}
		p.followPath()
	}
	*f = before
	if s.Kind == plpgsql.Assign && f.body.Writes[s.Target] == 1 && value.kind == constantTerm {
		f.variables[s.Target] = value
	}
}

// using returns the values of $1, $2 and so on for EXECUTE ... USING. The executed SQL cannot see the body's variables.
func (p *planner) using(expressions []string) map[string]term {
	parameters := map[string]term{}
	for i, expression := range expressions {
		parameters[fmt.Sprint("$", i+1)] = p.argument(valueOf(parseText("SELECT "+expression).node), &scope{})
	}
	return parameters
}

// inner plans one SQL statement in a body. If the statement is a bare SELECT expr, it returns the term of that expression.
func (p *planner) inner(st *lexer.Statement) (value term) {
	p.bodyStatements++
	if p.bodyStatements > maxBodyStatements {
		p.unread(tooManySteps)
		return term{}
	}
	parsed := parseText(string(st.Text))
	node := parsed.node
	if node == nil {
		p.unreadLine(string(cmp.Or(GapReason(st.Flaw), NotParsed)))
		return term{}
	}
	plan, first := p.plan, len(p.plan.targets)
	outer, hidden := plan.effects, plan.Hidden
	plan.effects = effects{DDL: st.DDL()}
	p.scans = 0
	p.namesTemporary = false
	if expression := valueOf(node); expression != nil {
		value = p.term(expression, &scope{})
	} else if p.query(node, &scope{}) == nil {
		p.utility(node)
	}
	p.noteDropped(parsed)
	p.addReads()
	if plan.CreatesTemporary != "" {
		p.path = p.path.withTemporary(plan.CreatesTemporary)
		plan.TemporaryInBodies = append(plan.TemporaryInBodies, TemporaryTable{plan.CreatesTemporary, plan.UntilCommit})
	}
	// Conditional DDL may seldom run, so it does not invalidate the catalog. The catalog's periodic check finds its changes.
	if plan.DDL.Changes && !p.frame.site.May {
		p.bodyChanges = append(p.bodyChanges, changesOf(st, p.path))
	}
	plan.BodiesBlock = plan.BodiesBlock || plan.DDL.Blocks
	plan.effects = outer
	plan.Hidden = plan.Hidden || hidden
	p.placeInBody(plan.targets[first:])
	return value
}

// placeInBody records in each target where in the current body it is taken, and how certain that is. It skips the targets of
// functions that the statement calls, which have their place already.
func (p *planner) placeInBody(targets []*target) {
	f := p.frame
	sure := f.site
	sure.Reached = !sure.May
	sure.AddBranches(p.released...)
	unsure := sure
	unsure.May = true
	for _, t := range targets {
		if t.Via.InBody() {
			continue
		}
		t.Via = &sure
		found := t.Origin.Traits().Target && t.Proof != lock.Granted
		if t.Doubtful || t.NoWait || found && (!t.Exact || len(t.truths) > 0) {
			t.Via = &unsure
		}
		t.Doubtful = t.Doubtful || t.Via.May
		t.Session = t.Session && !t.Via.May // a session lock that may not be taken would seem held for ever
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
