package lexer

import (
	"bytes"
	"hash/fnv"
)

// A Token is a piece of SQL, for readers of what the SQL parser does not take, such as PL/pgSQL.
type Token struct {
	Start, End int
	// Word is a keyword or a bare name in lower case, or else an operator or punctuation. It is empty for the rest.
	Word string
	// Name is set for a bare or quoted name, and for a parameter such as $1.
	Name string
	// Value is the text of a string literal. It is nil for other tokens, and for a string that cannot be decoded.
	Value *string
}

// Tokens splits SQL, without its comments. It reports false if a quote or a comment does not end.
func Tokens(sql []byte) (tokens []Token, ok bool) {
	var d Dialect
	for kind, start, stop := d.next(sql, 0); kind != end; kind, start, stop = d.next(sql, stop) {
		t, text := Token{Start: start, End: stop}, sql[start:stop]
		switch kind {
		case broken:
			return nil, false
		case comment:
			continue
		case word:
			t.Word = Names(string(text), 0)[0]
			t.Name = t.Word
		case quotedName:
			t.Name = unquote(text)
		case Parameter:
			t.Name = string(text)
		case operator, punctuation:
			t.Word = string(text)
		case String, EscapeString, DollarString:
			if value, known := literal(kind, text, new([]byte)); known {
				t.Value = new(string(value))
			}
		}
		tokens = append(tokens, t)
	}
	return tokens, true
}

// IsBlock reports whether the statement is a DO block. Its code is a string literal, so its shape does not determine its locks.
func (s *Statement) IsBlock() bool { return bytes.HasPrefix(s.Shape, []byte("do ")) }

// Fingerprint is a hash of the statement's shape. Users' files hold fingerprints, so the computation must never change.
func (s *Statement) Fingerprint() uint64 {
	h := fnv.New64a()
	h.Write(s.Shape)
	return h.Sum64()
}
