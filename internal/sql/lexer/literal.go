package lexer

import (
	"bytes"
	"strconv"
	"unicode/utf8"
)

// Parameter returns the number of a Parameter value, or 0 if it is out of range.
func (s *Statement) Parameter(v Value) int { return parameterNumber(s.sql[v.start:v.end]) }

func parameterNumber(token []byte) (n int) {
	for _, c := range token[1:] {
		n = n*10 + int(c-'0')
		if n > 1<<16 {
			return 0
		}
	}
	return n
}

// Literal returns the text that a literal stands for. It may append to scratch to unescape it.
func (s *Statement) Literal(v Value, scratch *[]byte) ([]byte, bool) {
	return literal(v.Kind, s.sql[v.start:v.end], scratch)
}

func literal(kind TokenKind, token []byte, scratch *[]byte) ([]byte, bool) {
	switch kind {
	case Number, True, False:
		return token, true
	case DollarString:
		tag := bytes.IndexByte(token[1:], '$') + 2
		return token[tag : len(token)-tag], true
	case String, EscapeString:
		body := token[bytes.IndexByte(token, '\'')+1 : len(token)-1]
		if bytes.IndexByte(body, '\'') < 0 && (kind == String || bytes.IndexByte(body, '\\') < 0) {
			return body, true
		}
		start := len(*scratch)
		out, ok := unescape(*scratch, body, kind == EscapeString)
		*scratch = out
		return out[start:], ok
	}
	return nil, false
}

func unescape(out, body []byte, backslashes bool) ([]byte, bool) {
	for i := 0; i < len(body); i++ {
		c := body[i]
		if c == '\'' {
			i++
		}
		if c != '\\' || !backslashes {
			out = append(out, c)
			continue
		}
		i++
		c = at(body, i)
		switch {
		case c >= '0' && c <= '7':
			n, size := digits(body[i:], 8, 3)
			out = append(out, byte(n))
			i = i + size - 1
		case c == 'x':
			n, size := digits(body[i+1:], 16, 2)
			if size == 0 {
				n = 'x'
			}
			out = append(out, byte(n))
			i = i + size
		case c == 'u' || c == 'U':
			width := 4
			if c == 'U' {
				width = 8
			}
			n, size := digits(body[i+1:], 16, width)
			if size != width || !utf8.ValidRune(rune(n)) {
				return out, false
			}
			out = utf8.AppendRune(out, rune(n))
			i = i + size
		case c == 'v':
			return out, false // its meaning depends on the server's version
		default:
			if n := bytes.IndexByte([]byte("bfnrt"), c); n >= 0 {
				c = "\b\f\n\r\t"[n]
			}
			out = append(out, c)
		}
	}
	return out, true
}

func digits(text []byte, base, most int) (n uint32, size int) {
	for ; size < most && size < len(text); size++ {
		digit, err := strconv.ParseUint(string(text[size:size+1]), base, 8)
		if err != nil {
			break
		}
		n = n*uint32(base) + uint32(digit)
	}
	return n, size
}
