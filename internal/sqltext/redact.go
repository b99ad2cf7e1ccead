package sqltext

import (
	"bytes"
	"slices"
	"strconv"
)

// MaxShown bounds the text kept of one statement, apart from a few hundred bytes of trailing comments.
const MaxShown = 4096

// Redact appends sql with each literal replaced by a numbered placeholder. Comments are kept, since
// they often carry the call site. Long text loses its middle.
func Redact(out, sql []byte, d Dialect) []byte {
	const commentRoom = 512
	next := 1
	for kind, start, stop := d.next(sql, 0); kind != end; kind, start, stop = d.next(sql, stop) {
		if kind == Parameter {
			next = max(next, parameterNumber(sql[start:stop])+1)
		}
	}
	limit := len(out) + MaxShown
	cut := false
	previous := 0
	tested := false
	for kind, start, stop := d.next(sql, 0); kind != end; kind, start, stop = d.next(sql, stop) {
		gap := sql[previous:start]
		token := sql[start:stop]
		previous = stop
		secret := kind == broken || kind >= Number && kind < Parameter || !tested && isWord(token, "true", "false")
		tested = isWord(token, "is", "not")
		if secret {
			token = nil
		}
		if size := len(out) + len(gap) + len(token); cut || size > limit {
			if !cut {
				out = append(out, " ..."...)
				cut = true
			}
			if kind == comment && len(out)+len(token) <= limit+commentRoom {
				out = append(append(append(out, ' '), token...), '\n')
			}
			continue
		}
		out = append(append(out, gap...), token...)
		if secret {
			out = strconv.AppendInt(append(out, '$'), int64(next), 10)
			next++
		}
	}
	return out
}

func isWord(token []byte, a, b string) bool {
	return bytes.EqualFold(token, []byte(a)) || bytes.EqualFold(token, []byte(b))
}

// Redacted is Redact for text that is about to be shown.
func Redacted(sql []byte, d Dialect) string { return string(Redact(nil, sql, d)) }

// Unambiguous cuts SQL of an unknown dialect at the first quote whose end depends on the dialect. What is left can be redacted.
func Unambiguous(sql []byte) []byte {
	standard, escaping := Dialect{}, Dialect{BackslashEscapes: true}
	for at := 0; ; {
		kind, start, stop := standard.next(sql, at)
		if kind == end {
			return sql
		}
		if _, _, otherStop := escaping.next(sql, at); otherStop != stop {
			return slices.Concat(sql[:start], []byte("..."))
		}
		at = stop
	}
}
