package planner

import (
	"slices"
	"strings"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/catalog"
	"pglockorder/internal/sql/lexer"
)

// A tree is one parsed statement. Its node is nil if the statement cannot be parsed.
type tree struct {
	node   *pg.Node
	slotAt map[int32]int // from the location of each constant in the tree to its slot
	// respelling says what was left out so that the parser would take the statement.
	respelling lexer.Respelling
}

// parse returns the tree of a statement's shape.
func parse(st *lexer.Statement) tree {
	switch {
	case st.Flaw != "":
		return tree{}
	case st.IsBlock():
		return parseText(string(st.Text))
	}
	return parseChecked(st.Sample())
}

// parseText returns the tree of one statement with its literals.
func parseText(sql string) tree {
	var st lexer.Statement
	if st.Scan([]byte(sql), 0, lexer.Dialect{}) < len(strings.TrimRight(sql, "; \t\r\n")) || st.Flaw != "" {
		return tree{}
	}
	return parseChecked(sql, nil)
}

// parseChecked parses SQL that the lexer has found to be safe for the parser, in an older spelling if need be.
func parseChecked(sql string, slotAt map[int32]int) tree {
	if node := parseOne(sql); node != nil {
		return tree{node: node, slotAt: slotAt}
	}
	older := lexer.Respell(sql)
	if older.SQL == sql {
		return tree{}
	}
	return tree{node: parseOne(older.SQL), slotAt: older.Moved(slotAt), respelling: older}
}

func parseOne(sql string) *pg.Node {
	parsed, err := pg.Parse(sql)
	if err != nil || len(parsed.Stmts) != 1 {
		return nil
	}
	return parsed.Stmts[0].Stmt
}

// noteDropped marks the plan as hiding locks if a part that was left out of a tree may take some.
func (p *planner) noteDropped(t tree) {
	mayLock := func(function string) bool {
		return strings.Contains(function, "advisory") || p.definition(catalog.EntryKey{Kind: catalog.Function, Name: function}).Exists
	}
	if t.respelling.DropsQuery || slices.ContainsFunc(t.respelling.DroppedCalls, mayLock) {
		p.miss(NotParsed)
	}
}
