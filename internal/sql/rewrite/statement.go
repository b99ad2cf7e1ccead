// Package rewrite changes the text of a statement, and keeps the rest of it as its author wrote it. It works on tokens, so
// that it takes SQL with its values or with placeholders for them. Each function reports false for a form that it cannot change.
package rewrite

import (
	"slices"
	"strings"

	"pglockorder/internal/sql/lexer"
)

// A statement is SQL with its tokens.
type statement struct {
	sql    string
	tokens []lexer.Token
	depths []int // of brackets, for each token; a bracket itself counts as outside
}

func read(sql string) (s statement, ok bool) {
	s.sql = sql
	s.tokens, ok = lexer.Tokens([]byte(sql))
	if n := len(s.tokens); n > 0 && s.tokens[n-1].Word == ";" {
		s.tokens = s.tokens[:n-1]
	}
	depth := 0
	for i, t := range s.tokens {
		if t.Word == ")" || t.Word == "]" {
			depth--
		}
		s.depths = append(s.depths, depth)
		if t.Word == "(" || t.Word == "[" {
			depth++
		}
		ok = ok && depth >= 0 && !s.has(i, ".", ".", ".") // a long statement is stored without its middle
	}
	return s, ok && depth == 0 && len(s.tokens) > 0
}

// has reports whether some words come at an index.
func (s statement) has(at int, words ...string) bool {
	for i, word := range words {
		if at+i < 0 || at+i >= len(s.tokens) || s.tokens[at+i].Word != word {
			return false
		}
	}
	return true
}

// find returns the index of the first of some phrases that comes outside brackets, at or after from. It returns the number
// of tokens if there is none.
func (s statement) find(from int, phrases ...string) int {
	for i := from; i < len(s.tokens); i++ {
		// Neither a column after a dot nor the FROM of IS DISTINCT FROM starts a clause.
		if s.depths[i] > 0 || s.has(i-1, ".") || s.has(i-1, "distinct", "from") {
			continue
		}
		if slices.ContainsFunc(phrases, func(phrase string) bool { return s.has(i, strings.Fields(phrase)...) }) {
			return i
		}
	}
	return len(s.tokens)
}

func (s statement) lacks(phrases ...string) bool { return s.find(0, phrases...) == len(s.tokens) }

// text returns the SQL of the tokens from one index up to another.
func (s statement) text(from, to int) string {
	if from >= to {
		return ""
	}
	return s.sql[s.tokens[from].Start:s.tokens[to-1].End]
}

// splice returns the SQL with a text in place of the tokens from one index up to another. If the two are equal, it inserts
// the text after the token before them.
func (s statement) splice(from, to int, text string) string {
	if from == to {
		at := s.tokens[from-1].End
		return s.sql[:at] + " " + text + s.sql[at:]
	}
	return s.sql[:s.tokens[from].Start] + text + s.sql[s.tokens[to-1].End:]
}

// items splits the tokens from one index up to another at the commas between them, and returns the bounds of each item.
func (s statement) items(from, to int) (bounds [][2]int) {
	start := from
	for i := from; i < to; i++ {
		if s.has(i, ",") && s.depths[i] == s.depths[from] {
			bounds = append(bounds, [2]int{start, i})
			start = i + 1
		}
	}
	return append(bounds, [2]int{start, to})
}

// closing returns the index of the bracket that closes the one at an index.
func (s statement) closing(open int) int {
	return open + 1 + slices.Index(s.depths[open+1:], s.depths[open])
}

// nameEnd returns the index after a name, with its schema if it has one, that starts at an index.
func (s statement) nameEnd(at int) int {
	for s.has(at+1, ".") {
		at += 2
	}
	return min(at+1, len(s.tokens))
}

// verb returns the index of the keyword that says what the statement does, which comes after any WITH clause.
func (s statement) verb() int { return s.find(0, "select", "insert", "update", "delete", "merge") }

// Mentions reports whether a statement has a phrase, such as "skip locked", at any depth.
func Mentions(sql, phrase string) bool {
	s, _ := read(sql)
	words := strings.Fields(phrase)
	for i := range s.tokens {
		if s.has(i, words...) {
			return true
		}
	}
	return false
}

// Terminated returns a statement with a semicolon after it, and before any comment that follows it.
func Terminated(sql string) string {
	s, _ := read(sql)
	if len(s.tokens) == 0 || strings.HasPrefix(strings.TrimSpace(sql[s.tokens[len(s.tokens)-1].End:]), ";") {
		return sql
	}
	end := s.tokens[len(s.tokens)-1].End
	return sql[:end] + ";" + sql[end:]
}

// WithoutComments leaves out the comments of some SQL, since one that starts with -- would swallow the rest of a line.
func WithoutComments(sql string) string {
	tokens, ok := lexer.Tokens([]byte(sql))
	if !ok {
		return sql
	}
	var text strings.Builder
	for i, t := range tokens {
		if i > 0 && tokens[i-1].End < t.Start {
			text.WriteByte(' ')
		}
		text.WriteString(sql[t.Start:t.End])
	}
	return text.String()
}
