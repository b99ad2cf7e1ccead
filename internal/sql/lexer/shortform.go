package lexer

import (
	"slices"
	"strings"
)

// ShortForm spells what a statement does and to which rows, and leaves out what an ORM varies from call to call:
// the columns that it selects, sets, inserts or returns, and the qualifiers of names.
//
//	UPDATE "shop"."seats" SET "holder" = $1, "n" = 2 WHERE "seats"."id" = $2 RETURNING *
//	update seats set ... where id = ?
//
// Baseline files identify statements by their short form, so the output for a given statement must never change.
func (s *Statement) ShortForm() string {
	var shortForm []string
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
			shortForm = append(shortForm, "?")
		default:
			shortForm = append(shortForm, strings.Trim(token, `"`))
			skipTo = endsOfList(shortForm, w)
			skipDepth = depth
			if skipTo != nil && token != "returning" {
				shortForm = append(shortForm, "...")
			} else if skipTo != nil {
				shortForm = shortForm[:len(shortForm)-1]
			}
		}
	}
	return strings.NewReplacer(" ,", ",", "( ", "(", " )", ")", " :: ", "::").Replace(strings.Join(shortForm, " "))
}

// endsOfList returns the words that can end a list of columns, if one follows the words so far.
func endsOfList(shortForm []string, rest words) []string {
	last := len(shortForm) - 1
	switch {
	case shortForm[last] == "set" && slices.Contains(shortForm, "update"):
		return []string{"from", "where", "returning", "when"}
	case shortForm[last] == "select" && rest.has("from"):
		return []string{"from"}
	case shortForm[last] == "returning":
		return []string{}
	case last >= 2 && shortForm[last-2] == "insert" && shortForm[last-1] == "into":
		return []string{"select", "on"}
	}
	return nil
}

// ShortFormOf is ShortForm for SQL that has not been scanned.
func ShortFormOf(sql []byte, d Dialect) string {
	var st Statement
	st.ScanFirst(sql, d)
	return st.ShortForm()
}
