package plpgsql

import (
	"errors"
	"slices"
	"strings"

	"pglockorder/internal/sql/lexer"
)

type parser struct {
	cursor
	body  *Body
	depth int
	// queries holds each cursor's query, from its declaration or its latest OPEN. fetched names those that the body fetches from.
	queries map[string][]BodyStatement
	fetched map[string]bool
}

func parse(source string, read func(*parser) []BodyStatement) (*Body, error) {
	if len(source) > MaxSize {
		return nil, errors.New("it is too long")
	}
	tokens, ok := lexer.Tokens([]byte(source))
	if !ok {
		return nil, errors.New("a quote or a comment does not end")
	}
	p := &parser{cursor: cursor{source: source, tokens: tokens}, body: &Body{Writes: map[string]int{}}, queries: map[string][]BodyStatement{}}
	p.fetched = fetchedCursors(tokens)
	p.body.Statements = read(p)
	if !p.done() {
		p.fail("text follows the end")
	}
	return p.body, p.err
}

// Parse reads PL/pgSQL.
func Parse(source string) (*Body, error) {
	return parse(source, func(p *parser) []BodyStatement {
		for p.take("#") {
			p.next()
			p.body.PrefersVariables = p.next().Word == "use_variable" || p.body.PrefersVariables
		}
		p.skipLabel()
		return []BodyStatement{p.block()}
	})
}

// ParseSQL reads the body of a LANGUAGE sql function: either plain statements, or the SQL standard's BEGIN ATOMIC or RETURN.
func ParseSQL(source string) (*Body, error) {
	return parse(source, func(p *parser) (statements []BodyStatement) {
		if p.token(1).Word == "atomic" {
			p.at += 2
		}
		for !p.done() {
			line := p.line()
			if p.take("return") {
				statements = append(statements, p.expression(line, p.until())...)
			} else if !p.take(";", "end") {
				statements = append(statements, BodyStatement{Line: line, SQL: p.text(p.until())})
			}
		}
		return statements
	})
}

func (p *parser) skipLabel() {
	if p.take("<<") {
		p.until(">>")
		p.expect(">>")
	}
}

func (p *parser) block() BodyStatement {
	block := BodyStatement{Kind: Block, Line: p.line()}
	var declarations []BodyStatement
	for p.take("declare") {
		for !p.done() && !p.sees("begin", "declare") {
			declarations = append(declarations, p.declaration()...)
		}
	}
	p.expect("begin")
	block.Body = append(declarations, p.statements()...)
	if p.take("exception") {
		for p.take("when") {
			block.Handlers = append(block.Handlers, p.handler())
		}
	}
	p.expect("end")
	p.skipStatement()
	return block
}

func (p *parser) handler() (h Handler) {
	for _, t := range p.until("then") {
		condition := t.Name
		if t.Value != nil {
			condition = *t.Value
		}
		h.Conditions = append(h.Conditions, strings.ToLower(condition))
	}
	p.expect("then")
	h.Body = p.statements()
	return h
}

func (p *parser) declaration() []BodyStatement {
	defer p.take(";")
	line, name := p.line(), p.next().Name
	// A second declaration shadows the first. Scopes are not tracked, so count it as a write of an unknown value.
	if _, again := p.body.Writes[name]; again {
		p.body.Writes[name] += 2
	}
	p.body.Writes[name] += 0
	head := p.until(":=", "=", "default", "for", "is")
	isCursor := slices.ContainsFunc(head, func(t lexer.Token) bool { return t.Word == "cursor" })
	switch {
	case !p.take(":=", "=", "default", "for", "is"):
		return nil
	case isCursor:
		p.queries[name] = []BodyStatement{{Line: line, SQL: p.text(p.until())}}
		return nil
	}
	p.body.ReturnsOther = p.body.ReturnsOther || len(head) > 0 && head[0].Word == "alias" && p.sees("new")
	return p.assignment(line, name) // ALIAS FOR is treated as an assignment too
}

func (p *parser) assignment(line int, target string) []BodyStatement {
	p.body.Writes[target]++
	return []BodyStatement{{Kind: Assign, Line: line, Target: target, SQL: "SELECT " + p.text(p.until())}}
}

// statements reads up to the word that ends their block, loop or arm.
func (p *parser) statements() (list []BodyStatement) {
	p.depth++
	defer func() { p.depth-- }()
	if p.depth > maxDepth {
		p.fail("it is nested too deeply")
	}
	for !p.done() && !p.sees("end", "else", "elsif", "elseif", "when", "exception") {
		p.skipLabel()
		list = append(list, p.statement()...)
	}
	return list
}

func (p *parser) statement() []BodyStatement {
	line := p.line()
	switch {
	case p.seesAssignment():
	case p.sees("declare", "begin"):
		return []BodyStatement{p.block()}
	case p.take("if"):
		return p.choice(line, "")
	case p.take("case"):
		subject := p.text(p.until("when"))
		p.expect("when")
		return p.choice(line, subject)
	case p.sees("loop", "while", "for", "foreach"):
		return p.loop(line)
	}
	defer p.skipStatement()
	return p.simple(line)
}

// seesAssignment reports whether a variable, or a part of one, comes next with := or = behind it.
func (p *parser) seesAssignment() bool {
	if p.token(0).Name == "" {
		return false
	}
	return slices.Contains([]string{":=", "=", ".", "["}, p.token(1).Word)
}

func (p *parser) choice(line int, subject string) []BodyStatement {
	choice := BodyStatement{Kind: Choice, Line: line}
	for more := true; more; more = p.take("elsif", "elseif", "when") {
		arm := Arm{Line: p.line(), Condition: p.text(p.until("then"))}
		if subject != "" {
			arm.Condition = "(" + subject + ") IN (" + arm.Condition + ")"
		}
		p.expect("then")
		arm.Body = p.statements()
		choice.Arms = append(choice.Arms, arm)
	}
	var otherwise Arm
	if p.take("else") {
		otherwise.Body = p.statements()
	}
	choice.Arms = append(choice.Arms, otherwise)
	p.expect("end")
	p.skipStatement()
	return []BodyStatement{choice}
}

// loop returns what runs before the loop, and then the loop.
func (p *parser) loop(line int) (list []BodyStatement) {
	switch p.next().Word {
	case "while":
		list = p.expression(line, p.until("loop"))
		p.expect("loop")
	case "for", "foreach":
		p.targets()
		p.until("in")
		p.expect("in")
		list = p.rowSource(line)
		p.expect("loop")
	}
	loop := BodyStatement{Kind: Loop, Line: line, Body: p.statements()}
	p.expect("end")
	p.skipStatement()
	return append(list, loop)
}

var queryWords = []string{"select", "with", "values", "table", "insert", "update", "delete", "merge"}

// rowSource reads what a FOR or a FOREACH runs over: a query, an array, a range of numbers, or a cursor.
func (p *parser) rowSource(line int) []BodyStatement {
	switch {
	case p.take("execute"):
		return p.execute(line)
	case p.sees(queryWords...) || p.sees("(") && slices.Contains(queryWords, p.token(1).Word) && !p.seesRange():
		return []BodyStatement{{Line: line, SQL: p.text(p.until("loop"))}}
	case p.take("array"):
		return p.expression(line, p.until("loop"))
	}
	if query := p.queries[p.token(0).Name]; query != nil {
		p.until("loop")
		return query
	}
	// The bounds of a range may call functions too.
	p.take("reverse")
	isRange := p.seesRange()
	bounds := p.text(p.until("loop", "by"))
	p.until("loop")
	if !isRange {
		return nil
	}
	return []BodyStatement{{Line: line, SQL: "SELECT " + strings.Replace(bounds, "..", ", ", 1)}}
}

func (p *parser) seesRange() bool {
	ahead := p.cursor
	return strings.Contains(ahead.text(ahead.until("loop")), "..")
}
