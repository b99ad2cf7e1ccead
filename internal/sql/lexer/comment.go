package lexer

import (
	"bytes"
	"regexp"
	"slices"
	"strings"
)

// Comments returns the text inside each comment of some SQL.
func Comments(sql string) (comments []string) {
	var d Dialect
	text := []byte(sql)
	for kind, start, stop := d.next(text, 0); kind != end; kind, start, stop = d.next(text, stop) {
		if kind == comment {
			comments = append(comments, inside(sql[start:stop]))
		}
	}
	return comments
}

func inside(comment string) string {
	return strings.TrimSpace(strings.TrimSuffix(comment[len("/*"):], "*/"))
}

var (
	// tagPattern matches name='value', name:value, "name": "value" and the like. An unquoted value ends at a comma or a space.
	tagPattern = regexp.MustCompile(`["']?([\pL\d_./@-]+)["']?\s*[=:]\s*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s]*)`)
	// placePattern matches a file and a line, which may be percent-encoded or followed by a column or a method.
	placePattern = regexp.MustCompile(`^["']?[\w./%@-]+\.[a-zA-Z]+(:|%+3A)\d+(:\w*)?["']?$`)
	// These two only look like tags: a name such as Billing::Refund, and the header that sqlc gives each query.
	scopedName = regexp.MustCompile(`^\w+(::\w+)+`)
	sqlcHeader = regexp.MustCompile(`^name: \w+ :\w+$`)

	callSiteTags = []string{"job", "namespaced_controller", "controller", "action", "route", "file", "line", "source_location"}
	// placeTags are kept only if their value is a file and a line.
	placeTags = []string{"caller", "source", "src", "location", "code", "at", "from", "origin", "site", "call_site", "callsite"}
)

// withoutPrivateTags returns a comment with only its plain text and the tags that name a call site, or nil if nothing is left.
// Other tags carry users' addresses, tenants and trace ids.
func withoutPrivateTags(comment []byte) []byte {
	if !bytes.ContainsAny(comment, ":=") {
		return comment // no tags; this test is much faster than the patterns
	}
	text := inside(string(comment))
	if sqlcHeader.MatchString(text) {
		return comment
	}
	var kept []string
	firstPrivate := -1
	for _, at := range tagPattern.FindAllStringSubmatchIndex(text, -1) {
		tag, name, value := text[at[0]:at[1]], text[at[2]:at[3]], text[at[4]:at[5]]
		switch isPrivate := !namesCallSite(tag, name, value); {
		case isPrivate && firstPrivate < 0:
			firstPrivate = at[0]
		case !isPrivate && firstPrivate >= 0:
			kept = append(kept, tag)
		}
	}
	if firstPrivate < 0 {
		return comment
	}
	// After a private tag, what looks like plain text may be the rest of its value.
	if before := strings.TrimRight(text[:firstPrivate], "{,; \t\r\n"); before != "" {
		kept = slices.Insert(kept, 0, before)
	}
	if len(kept) == 0 {
		return nil
	}
	// Remove stars and a trailing slash, so that the text can neither open nor close a comment.
	text = strings.TrimRight(strings.ReplaceAll(strings.Join(kept, ","), "*", ""), "/")
	return []byte("/*" + text + "*/")
}

func namesCallSite(tag, name, value string) bool {
	name = strings.ToLower(name)
	return slices.Contains(callSiteTags, name) ||
		slices.Contains(placeTags, name) && placePattern.MatchString(value) ||
		placePattern.MatchString(strings.TrimRight(tag, ");")) ||
		scopedName.MatchString(tag)
}
