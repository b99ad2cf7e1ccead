package sqltext

import (
	"slices"
	"strings"
)

// Gist spells what a statement does and to which rows, and leaves out what an ORM varies from call to call:
// the columns that it selects, sets, inserts or returns, and the qualifiers of names.
//
//	UPDATE "shop"."seats" SET "holder" = $1, "n" = 2 WHERE "seats"."id" = $2 RETURNING *
//	update seats set ... where id = ?
//
// Baselines name statements by it, so what it gives must never change.
func (s *Statement) Gist() string {
	var gist []string
	skipTo := []string(nil) // the words that end the part that is being left out
	depth, skipDepth := 0, 0
	for w := words(s.Shape); len(w) > 0; {
		token := string(w.next())
		if token == ")" || token == "]" {
			depth--
		}
		if skipTo != nil && (depth < skipDepth || depth == skipDepth && slices.Contains(skipTo, token)) {
			skipTo = nil
		}
		if token == "(" || token == "[" {
			depth++
		}
		switch {
		case skipTo != nil:
		case string(w.peek()) == ".":
			w.next()
		case token == "\x00":
			gist = append(gist, "?")
		default:
			gist = append(gist, strings.Trim(token, `"`))
			skipTo = endsOfList(gist, w)
			skipDepth = depth
			if skipTo != nil && token != "returning" {
				gist = append(gist, "...")
			} else if skipTo != nil {
				gist = gist[:len(gist)-1]
			}
		}
	}
	return strings.NewReplacer(" ,", ",", "( ", "(", " )", ")", " :: ", "::").Replace(strings.Join(gist, " "))
}

// endsOfList returns the words that can end a list of columns, if one follows the words so far.
func endsOfList(gist []string, rest words) []string {
	last := len(gist) - 1
	switch {
	case gist[last] == "set" && slices.Contains(gist, "update"):
		return []string{"from", "where", "returning", "when"}
	case gist[last] == "select" && rest.has("from"):
		return []string{"from"}
	case gist[last] == "returning":
		return []string{}
	case last >= 2 && gist[last-2] == "insert" && gist[last-1] == "into":
		return []string{"select", "on"}
	}
	return nil
}

// GistOf is Gist for SQL that has not been scanned.
func GistOf(sql []byte, d Dialect) string {
	var st Statement
	st.ScanFirst(sql, d)
	return st.Gist()
}
