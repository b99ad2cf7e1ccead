package plpgsql

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/sql/lexer"
)

// A cursor walks over the tokens of a body. After an error it stands at the end, so that every loop stops.
type cursor struct {
	source string
	tokens []lexer.Token
	at     int
	err    error

	lineOf, lineCount int // lineCount is the number of line breaks before the offset lineOf
}

func (c *cursor) done() bool { return c.at >= len(c.tokens) }

// token returns the token that is ahead places after the current one, or the zero Token past the end.
func (c *cursor) token(ahead int) lexer.Token {
	if c.at+ahead >= len(c.tokens) {
		return lexer.Token{}
	}
	return c.tokens[c.at+ahead]
}

func (c *cursor) next() lexer.Token {
	t := c.token(0)
	c.at = min(c.at+1, len(c.tokens))
	return t
}

func (c *cursor) sees(words ...string) bool { return slices.Contains(words, c.token(0).Word) }

func (c *cursor) take(words ...string) bool {
	if !c.sees(words...) {
		return false
	}
	c.at++
	return true
}

func (c *cursor) expect(word string) {
	if !c.take(word) {
		c.fail(strings.ToUpper(word) + " is missing")
	}
}

func (c *cursor) fail(problem string) {
	if c.err == nil {
		c.err = fmt.Errorf("%s at line %d", problem, c.line())
	}
	c.at = len(c.tokens)
}

// line is that of the next token, as PostgreSQL counts them.
func (c *cursor) line() int {
	if start := c.token(0).Start; start > c.lineOf {
		c.lineCount += strings.Count(c.source[c.lineOf:start], "\n")
		c.lineOf = start
	}
	return c.lineCount + 1
}

// until takes the tokens before the first of some words outside brackets, or before a semicolon.
func (c *cursor) until(words ...string) []lexer.Token {
	first, depth := c.at, 0
	for ; !c.done() && (depth > 0 || !c.sees(";") && !c.sees(words...)); c.at++ {
		if c.sees("(", "[") {
			depth++
		} else if c.sees(")", "]") {
			depth--
		}
	}
	return c.tokens[first:c.at]
}

// skipStatement goes past the next semicolon.
func (c *cursor) skipStatement() {
	c.until()
	c.take(";")
}

func (c *cursor) text(tokens []lexer.Token) string {
	if len(tokens) == 0 {
		return ""
	}
	return c.source[tokens[0].Start:tokens[len(tokens)-1].End]
}
