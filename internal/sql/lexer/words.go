package lexer

import (
	"bytes"
	"strings"
)

// words reads the tokens of a shape from the left.
type words []byte

func (w words) peek() []byte {
	quoted := false
	for i, c := range w {
		if c == '"' {
			quoted = !quoted
		} else if c == ' ' && !quoted {
			return w[:i]
		}
	}
	return w
}

func (w *words) next() []byte {
	token := w.peek()
	*w = (*w)[min(len(token)+1, len(*w)):]
	return token
}

// take consumes the next tokens if they match one of the phrases, and reports whether they did. The first match wins.
func (w *words) take(phrases ...string) bool {
	for _, p := range phrases {
		if len(*w) > len(p) && (*w)[len(p)] == ' ' && string((*w)[:len(p)]) == p {
			*w = (*w)[len(p)+1:]
			return true
		}
	}
	return false
}

// has reports whether one of the phrases comes anywhere, outside quoted names.
func (w words) has(phrases ...string) bool {
	for ; len(w) > 0; w.next() {
		if w.take(phrases...) {
			return true
		}
	}
	return false
}

// enables reports whether an option is given, and not turned off.
func (w words) enables(option string) bool {
	return w.has(option) && !w.has(option+" false", option+" off", option+" 0")
}

// bare strips a name's quotes, leaving doubled ones as they are.
func bare(name []byte) []byte {
	if len(name) >= 2 && name[0] == '"' {
		return name[1 : len(name)-1]
	}
	return name
}

func unquote(name []byte) string { return strings.ReplaceAll(string(bare(name)), `""`, `"`) }

// QuoteName spells a name so that SQL reads it back unchanged.
func QuoteName(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

// Names splits a list of SQL names at sep, folding unquoted ones to lower case.
func Names(list string, sep byte) []string {
	var names []string
	var name []byte
	quoted := false
	for i := 0; i < len(list); i++ {
		switch c := list[i]; {
		case c == '"' && quoted && i+1 < len(list) && list[i+1] == '"':
			name = append(name, c)
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
			name = append(name, c)
		case c == sep:
			names = append(names, string(name))
			name = nil
		case class[c]&isSpace == 0:
			name = append(name, lower[c])
		}
	}
	return append(names, string(name))
}

// ShapeText formats a shape for display, with ? for each placeholder.
func ShapeText(shape []byte) string {
	shape = bytes.TrimSpace(shape[:min(len(shape), MaxShown)])
	return strings.NewReplacer("\x00", "?", " . ", ".", " , ", ", ", "( ", "(", " )", ")", " :: ", "::").Replace(string(shape))
}
