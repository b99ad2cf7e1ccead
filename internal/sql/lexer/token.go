// Package lexer reads SQL without parsing it: it splits a Query message into statements, reduces each to its shape and
// literals, and recognises statements by their keywords.
//
// A shape is a statement in lower case (but for quoted names), without its comments, with a placeholder for each literal or
// parameter, and with repeated list items folded into one. For example:
//
//	SELECT * FROM seats WHERE id IN (1, 2, 3)
//	select * from seats where id in (?)
//
// Each placeholder is a slot, which here holds three values.
package lexer

import "bytes"

// A TokenKind is a kind of token.
type TokenKind uint8

// The kinds. Those from Number on are values.
const (
	end TokenKind = iota
	broken
	comment
	word
	quotedName
	operator
	punctuation
	Number
	String       // '...'
	EscapeString // E'...', or '...' without standard_conforming_strings
	DollarString
	OtherString // bit strings, Unicode escapes and strings continued over lines
	Parameter
	Null
	True
	False
	Default
)

const (
	isSpace = 1 << iota
	isDigit
	isLetter
	isOperator
	isNamePart
)

var class, lower = func() (class, lower [256]byte) {
	for c := range 256 {
		lower[c] = byte(c)
		switch {
		case c >= 'A' && c <= 'Z':
			lower[c] += 'a' - 'A'
			fallthrough
		case c >= 'a' && c <= 'z' || c == '_' || c >= 0x80:
			class[c] = isLetter | isNamePart
		case c >= '0' && c <= '9':
			class[c] = isDigit | isNamePart
		case c == '$':
			class[c] = isNamePart
		case bytes.IndexByte([]byte(" \t\n\r\f\v"), byte(c)) >= 0:
			class[c] = isSpace
		case bytes.IndexByte([]byte("+-*/<>=~!@#%^&|`?"), byte(c)) >= 0:
			class[c] = isOperator
		}
	}
	return class, lower
}()

// Dialect holds the session settings that change how SQL is read.
type Dialect struct {
	BackslashEscapes bool // standard_conforming_strings is off
}

func at(sql []byte, i int) byte {
	if i < len(sql) {
		return sql[i]
	}
	return 0
}

func skip(sql []byte, i int, set byte) int {
	for i < len(sql) && class[sql[i]]&set != 0 {
		i++
	}
	return i
}

// next finds the first token at or after i.
func (d Dialect) next(sql []byte, i int) (kind TokenKind, start, stop int) {
	i = skip(sql, i, isSpace)
	if i == len(sql) {
		return end, i, i
	}
	c := sql[i]
	switch {
	case class[c]&isLetter != 0:
		stop = skip(sql, i+1, isNamePart)
		kind = word
		if stop == i+1 {
			kind, stop = d.prefixed(sql, i)
		}
	case c == ',':
		return punctuation, i, i + 1
	case class[c]&isOperator != 0 && class[at(sql, i+1)]&isOperator == 0:
		return operator, i, i + 1
	case class[c]&isOperator != 0:
		kind, stop = operatorOrComment(sql, i)
	case startsNumber(sql, i):
		kind = Number
		stop = number(sql, i)
	case c == '\'':
		kind, stop = d.plainString(sql, i)
	case c == '"':
		kind, stop = name(sql, i)
	case c == '$':
		kind, stop = dollar(sql, i)
	case c == ':' && (at(sql, i+1) == ':' || at(sql, i+1) == '='):
		kind = operator
		stop = i + 2
	case c == 0:
		kind = broken
		stop = len(sql)
	default:
		kind = punctuation
		stop = i + 1
	}
	return kind, i, stop
}

// prefixed reads what starts with a lone letter, which may be the prefix of a string.
func (d Dialect) prefixed(sql []byte, i int) (TokenKind, int) {
	switch letter, second := lower[sql[i]], at(sql, i+1); {
	case second == '\'' && letter == 'e':
		return quoted(sql, i+1, EscapeString)
	case second == '\'' && letter == 'n':
		return d.plainString(sql, i+1)
	case second == '\'' && (letter == 'b' || letter == 'x'):
		return quoted(sql, i+1, OtherString)
	case second == '&' && letter == 'u' && at(sql, i+2) == '\'':
		return quoted(sql, i+2, OtherString)
	case second == '&' && letter == 'u' && at(sql, i+2) == '"':
		return name(sql, i+2)
	}
	return word, i + 1
}

func (d Dialect) plainString(sql []byte, i int) (TokenKind, int) {
	if d.BackslashEscapes {
		return quoted(sql, i, EscapeString)
	}
	return quoted(sql, i, String)
}

func quoted(sql []byte, i int, kind TokenKind) (TokenKind, int) {
	escapes := kind == EscapeString
	for i++; i < len(sql); i++ {
		if !escapes {
			n := bytes.IndexByte(sql[i:], '\'')
			if n < 0 {
				break
			}
			i += n
		}
		switch {
		case sql[i] == '\\' || sql[i] == '\'' && at(sql, i+1) == '\'':
			i++
		case sql[i] == '\'':
			more := continuation(sql, i+1)
			if more < 0 {
				return kind, i + 1
			}
			kind = OtherString
			i = more
		}
	}
	return broken, len(sql)
}

// continuation finds the quote at which a string goes on after a line break, or -1.
func continuation(sql []byte, i int) int {
	for newline := false; i < len(sql); i++ {
		switch c := sql[i]; {
		case c == '\n' || c == '\r':
			newline = true
		case c == '-' && at(sql, i+1) == '-':
			i = lineEnd(sql, i) - 1
		case c == '\'' && newline:
			return i
		case class[c]&isSpace == 0:
			return -1
		}
	}
	return -1
}

func lineEnd(sql []byte, i int) int {
	if n := bytes.IndexAny(sql[i:], "\r\n"); n >= 0 {
		return i + n
	}
	return len(sql)
}

func name(sql []byte, i int) (TokenKind, int) {
	// A doubled quote inside a name is read as the end of one quoted part and the start of the next.
	for at(sql, i) == '"' {
		rest := sql[i+1:]
		length := bytes.IndexByte(rest, '"')
		if length < 0 || bytes.IndexByte(rest[:length], placeholder) >= 0 {
			return broken, len(sql)
		}
		i += length + len(`""`)
	}
	return quotedName, i
}

func startsNumber(sql []byte, i int) bool {
	return class[at(sql, i)]&isDigit != 0 || at(sql, i) == '.' && class[at(sql, i+1)]&isDigit != 0
}

func number(sql []byte, i int) int {
	if stop := skip(sql, i, isDigit); class[at(sql, stop)]&isNamePart == 0 && at(sql, stop) != '.' {
		return stop // most are plain integers
	}
	digits := func(i int) int {
		for class[at(sql, i)]&isDigit != 0 || at(sql, i) == '_' {
			i++
		}
		return i
	}
	if radix := lower[at(sql, i+1)]; sql[i] == '0' && (radix == 'x' || radix == 'o' || radix == 'b') {
		return skip(sql, i+2, isDigit|isLetter)
	}
	i = digits(i)
	if at(sql, i) == '.' && at(sql, i+1) != '.' {
		i = digits(i + 1)
	}
	if lower[at(sql, i)] == 'e' {
		exponent := i + 1
		if sign := at(sql, exponent); sign == '+' || sign == '-' {
			exponent++
		}
		if class[at(sql, exponent)]&isDigit != 0 {
			return digits(exponent)
		}
	}
	return i
}

func dollar(sql []byte, i int) (TokenKind, int) {
	if class[at(sql, i+1)]&isDigit != 0 {
		return Parameter, skip(sql, i+1, isDigit)
	}
	tagEnd := skip(sql, i+1, isLetter|isDigit)
	if at(sql, tagEnd) != '$' {
		return punctuation, i + 1
	}
	tag := sql[i : tagEnd+1]
	n := bytes.Index(sql[tagEnd+1:], tag)
	if n < 0 {
		return broken, len(sql)
	}
	return DollarString, tagEnd + 1 + n + len(tag)
}

func startsComment(sql []byte, i int) bool {
	return sql[i] == '-' && at(sql, i+1) == '-' || sql[i] == '/' && at(sql, i+1) == '*'
}

// maxOperator is PostgreSQL's limit. Stopping there keeps a long run of signs from costing quadratic time.
const maxOperator = 63

func operatorOrComment(sql []byte, i int) (TokenKind, int) {
	if startsComment(sql, i) {
		if sql[i] == '-' {
			return comment, lineEnd(sql, i)
		}
		return blockComment(sql, i)
	}
	stop := i + 1
	for stop < len(sql) && stop-i < maxOperator && class[sql[stop]]&isOperator != 0 && !startsComment(sql, stop) {
		stop++
	}
	// As in PostgreSQL, `=-1` is `=` and `-1`: an operator can end in + or - only if it has one of these characters.
	if stop > i+1 && !bytes.ContainsAny(sql[i:stop], "~!@#%^&|`?") {
		for stop > i+1 && (sql[stop-1] == '+' || sql[stop-1] == '-') {
			stop--
		}
	}
	return operator, stop
}

func blockComment(sql []byte, i int) (TokenKind, int) {
	// Both /* and */ contain a star, so the search jumps from star to star.
	for depth := 0; ; {
		n := bytes.IndexByte(sql[i:], '*')
		if n < 0 {
			return broken, len(sql)
		}
		i += n + 1
		switch {
		case n > 0 && sql[i-2] == '/':
			depth++
		case at(sql, i) == '/':
			i++
			depth--
			if depth == 0 {
				return comment, i
			}
		}
	}
}
