package tape

import (
	"slices"
	"strings"

	"pglockorder/internal/sql/lexer"
)

// maxTemplates bounds the databases whose templates are remembered.
const maxTemplates = 1000

// TemplateOf returns the database that the suite has made another from, if it was seen to.
func (t *Tape) TemplateOf(database string) (template string, isKnown bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	template, isKnown = t.templates[database]
	return template, isKnown
}

// noteTemplate takes note of a statement if it is CREATE DATABASE with a template.
func (t *Tape) noteTemplate(sql string) {
	if !strings.Contains(strings.ToLower(sql), "template") {
		return
	}
	tokens, _ := lexer.Tokens([]byte(sql))
	tokens = slices.DeleteFunc(tokens, func(token lexer.Token) bool { return token.Word == "=" })
	if len(tokens) < 5 || tokens[0].Word != "create" || tokens[1].Word != "database" {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := 3; i+1 < len(tokens) && len(t.templates) < maxTemplates; i++ {
		if tokens[i].Word == "template" {
			t.templates[tokens[2].Name] = tokens[i+1].Name
			return
		}
	}
}
