package lexer

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
)

// MaxShown bounds the text kept of one statement, apart from a few hundred bytes of trailing comments.
const MaxShown = 4096

// Redact appends sql with each literal replaced by a numbered placeholder. Comments keep their plain text and their call site
// tags. Text past MaxShown is replaced by "...", but comments after that point are kept while there is room.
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
		if kind == comment {
			token = withoutPrivateTags(token)
		}
		if kind == comment && token == nil {
			// Drop the comment and the space before it, but keep the tokens on either side apart.
			if len(out) > 0 && stop < len(sql) && class[sql[stop]]&isSpace == 0 && !cut {
				out = append(out, ' ')
			}
			continue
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

// Unambiguous prepares SQL for redaction when the proxy has not tracked it, and so does not know its dialect. It cuts the SQL
// at the first string whose end is uncertain: one whose end depends on standard_conforming_strings, or that runs straight into
// a word, as in 'O'Brien'.
func Unambiguous(sql []byte) []byte {
	standard, escaping := Dialect{}, Dialect{BackslashEscapes: true}
	for from := 0; ; {
		kind, start, stop := standard.next(sql, from)
		if kind == end {
			return sql
		}
		_, _, otherStop := escaping.next(sql, from)
		runsOn := kind >= String && kind <= OtherString && class[at(sql, stop)]&isNamePart != 0
		if otherStop != stop || runsOn {
			return slices.Concat(sql[:start], []byte("..."))
		}
		from = stop
	}
}

// leadingKeywords are those that can say what kind of statement it is.
var leadingKeywords = strings.Fields(`select insert into update delete from merge with values table copy call do execute explain
	create or replace alter drop truncate lock grant revoke comment on refresh reindex cluster vacuum analyze declare
	unique index materialized view function procedure trigger policy sequence schema type role user database extension subscription`)

// LeadingKeywords gives all that is safe to keep of SQL with a syntax error, such as "INSERT INTO ...".
// Any other word may be part of a value whose quotes have gone wrong.
func LeadingKeywords(sql []byte) string {
	const most = 4
	var d Dialect
	var kept []string
	for kind, start, stop := d.next(sql, 0); kind != end && len(kept) < most; kind, start, stop = d.next(sql, stop) {
		if kind == comment {
			continue
		}
		if kind != word || !slices.Contains(leadingKeywords, strings.ToLower(string(sql[start:stop]))) {
			break
		}
		kept = append(kept, strings.ToUpper(string(sql[start:stop])))
	}
	return strings.Join(append(kept, "..."), " ")
}
