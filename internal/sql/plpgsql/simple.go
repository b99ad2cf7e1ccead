package plpgsql

import (
	"slices"

	"pglockorder/internal/sql/lexer"
)

// simple reads a statement that contains no other statements, up to its semicolon.
func (p *parser) simple(line int) []BodyStatement {
	switch {
	case p.seesAssignment():
		target := p.target()
		if !p.take(":=", "=") { // an array element, as in a[1] := x
			p.body.Writes[target]++
			p.until(":=", "=")
			p.next()
		}
		return p.assignment(line, target)
	case p.take("perform"):
		return []BodyStatement{{Line: line, SQL: "SELECT " + p.text(p.until())}}
	case p.take("execute"):
		return p.execute(line)
	case p.take("return"):
		return p.returning(line)
	case p.take("exit", "continue"):
		p.until("when")
		p.take("when")
		return append(p.expression(line, p.until()), BodyStatement{Kind: Exit, Line: line})
	case p.take("raise"):
		return p.raise(line)
	case p.take("assert"):
		return p.expression(line, p.until())
	case p.take("open"):
		return p.open(line)
	case p.take("get"):
		p.until("diagnostics")
		for p.take("diagnostics", ",") {
			p.targets()
			p.until(",")
		}
	case p.take("fetch"):
		fetched := p.fetch()
		p.into()
		return fetched
	case p.take("move"):
		return p.fetch()
	case p.take("commit", "rollback"):
		return []BodyStatement{{Kind: Commit, Line: line}}
	case p.take("null", "close"):
	default:
		return []BodyStatement{{Line: line, SQL: p.sql()}}
	}
	return nil
}

// expression wraps an expression in a SELECT. It returns nil if the expression can neither call a function nor read a table.
func (p *parser) expression(line int, tokens []lexer.Token) []BodyStatement {
	if !slices.ContainsFunc(tokens, func(t lexer.Token) bool { return t.Word == "(" || t.Word == "from" }) {
		return nil
	}
	return []BodyStatement{{Line: line, SQL: "SELECT " + p.text(tokens)}}
}

func (p *parser) raise(line int) (list []BodyStatement) {
	isError := !p.sees("debug", "log", "info", "notice", "warning")
	p.until(",", "using")
	if p.take(",") {
		list = p.expression(line, p.until("using"))
	}
	if isError {
		list = append(list, BodyStatement{Kind: Raise, Line: line})
	}
	return list
}

func (p *parser) returning(line int) []BodyStatement {
	switch {
	case p.sees("null") && p.token(1).Word == ";":
		return []BodyStatement{{Kind: Return, Line: line, Null: true}}
	case p.take("next"):
		return p.expression(line, p.until())
	case !p.take("query"):
		value := p.until()
		p.body.ReturnsOther = p.body.ReturnsOther || len(value) != 1 || value[0].Name != "new" && value[0].Name != "old"
		return append(p.expression(line, value), BodyStatement{Kind: Return, Line: line})
	case p.take("execute"):
		return p.execute(line)
	}
	return []BodyStatement{{Line: line, SQL: p.text(p.until())}}
}

// open reads what follows OPEN. A cursor locks rows as they are fetched, so its query is left for the first FETCH. If the body
// has none, it hands the cursor to its caller, who may fetch at any time.
func (p *parser) open(line int) []BodyStatement {
	name := p.token(0).Name
	p.until("for")
	if p.take("for") {
		if p.take("execute") {
			p.queries[name] = p.execute(line)
		} else {
			p.queries[name] = []BodyStatement{{Line: line, SQL: p.text(p.until())}}
		}
	}
	if p.fetched[name] {
		return nil
	}
	query := slices.Clone(p.queries[name])
	for i := range query {
		query[i].Unfetched = true
	}
	return query
}

// fetch reads what follows FETCH or MOVE, and returns the query of its cursor.
func (p *parser) fetch() []BodyStatement {
	words := p.until("into")
	if len(words) == 0 {
		return nil
	}
	return p.queries[words[len(words)-1].Name]
}

// fetchedCursors finds the names of the cursors that a body fetches from or moves.
func fetchedCursors(tokens []lexer.Token) map[string]bool {
	names := map[string]bool{}
	inFetch := false
	for i, t := range tokens {
		if inFetch && (t.Word == "into" || t.Word == ";") {
			names[tokens[i-1].Name] = true
			inFetch = false
		}
		inFetch = inFetch || t.Word == "fetch" || t.Word == "move"
	}
	return names
}

// execute reads what follows EXECUTE. Only a string, or strings joined by ||, is constant.
func (p *parser) execute(line int) []BodyStatement {
	statement := BodyStatement{Line: line, Using: []string{}}
	for i, t := range p.until("into", "using", "loop") {
		if i%2 == 0 && t.Value != nil {
			statement.SQL += *t.Value
		} else if i%2 == 0 || t.Word != "||" {
			statement.Kind = Computed
		}
	}
	if statement.Kind == Computed {
		statement.SQL = ""
	}
	for p.sees("into", "using") {
		p.into()
		for p.take("using", ",") {
			statement.Using = append(statement.Using, p.text(p.until(",", "into", "loop")))
		}
	}
	return []BodyStatement{statement}
}

// sql reads a statement of SQL, and takes out the INTO that belongs to PL/pgSQL.
func (p *parser) sql() string {
	first := p.at
	if p.sees("call") {
		// A procedure may write to any variable that it is given.
		for _, t := range p.until() {
			if _, declared := p.body.Writes[t.Name]; declared {
				p.body.Writes[t.Name]++
			}
		}
	}
	for p.until("into"); p.sees("into"); p.until("into") {
		if p.at > first && slices.Contains([]string{"insert", "merge"}, p.tokens[p.at-1].Word) || p.tokens[first].Word == "import" {
			p.at++
			continue
		}
		before := p.text(p.tokens[first:p.at])
		p.into()
		return before + " " + p.text(p.until())
	}
	return p.text(p.tokens[first:p.at])
}

func (p *parser) into() {
	if p.take("into") {
		p.take("strict")
		p.targets()
	}
}

// targets reads a list of variables that get values which are not known.
func (p *parser) targets() {
	for more := true; more; more = p.take(",") {
		p.body.Writes[p.target()] += 2
	}
}

func (p *parser) target() string {
	name := p.next().Name
	for p.take(".") {
		name += "." + p.next().Name
	}
	return name
}
