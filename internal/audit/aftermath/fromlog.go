package aftermath

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/callsite"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

// maxEarlier bounds the earlier statements that are kept of one party, and maxEarlierLength each of them.
const (
	maxEarlier       = 30
	maxEarlierLength = 300
)

// whatWouldExplain is the fix of a deadlock whose earlier statements are not known.
const whatWouldExplain = "The log has only the statements that waited, and the cause is an earlier one. " +
	"To see it, add the state of a test run that has these statements (check --state FILE), or set log_statement = 'all' for a while."

func mayLock(sql string) bool {
	tokens, _ := lexer.Tokens([]byte(sql))
	return slices.ContainsFunc(tokens, func(t lexer.Token) bool {
		return strings.Contains(t.Word, "advisory") || slices.Contains([]string{"insert", "update", "delete", "merge", "share", "lock", "alter", "truncate", "call"}, t.Word)
	})
}

// lockingStatements returns those of some statements that may lock something, each once and without its literals.
func lockingStatements(statements []string) (kept []string) {
	for _, sql := range statements {
		if len(kept) < maxEarlier && mayLock(sql) {
			kept = store.Union(kept, []string{store.ShortenTo(redacted(sql), maxEarlierLength)}, maxEarlier)
		}
	}
	return kept
}

// agreesWith reports whether a match's held statements are in the parties' own lines, as far as the log has those.
func (g *group) agreesWith(o store.Observation) bool {
	for i, p := range g.parties {
		held := rewrite.FirstTable(o.Interleaving[i].Takes.Statement)
		isOnIt := func(sql string) bool { return rewrite.FirstTable(sql) == held }
		if len(p.earlier) > 0 && len(p.earlier) < maxEarlier && !slices.ContainsFunc(p.earlier, isOnIt) && !isOnIt(p.Statement) {
			return false
		}
	}
	return true
}

func (p party) wantedTable() string { return cmp.Or(p.Table, rewrite.FirstTable(p.Statement)) }

// fromLog describes a group by what the log says of it, and returns the id of its finding. Without a catalog, the statement that
// took a lock is a guess: the party's first that names the table.
func (g *group) fromLog() (o store.Observation, id string) {
	o = store.Observation{Kind: store.Deadlock, Severity: store.Error}
	var shapes []string
	isExplained := true
	for i, p := range g.parties {
		held := g.parties[(i+len(g.parties)-1)%len(g.parties)].wantedTable()
		column := store.Participant{Name: callsite.Of(p.Statement).Name, Applications: []string{""}, Transaction: strings.Join(oneLineEach(p.earlier), "\n")}
		column.WaitsFor = store.NewMove(p.wantedTable(), lockIn(p.wantedTable()), p.Statement)
		column.Takes = store.NewMove(held, lockIn(held)+", in a statement that the log does not show", "")
		if at := slices.IndexFunc(p.earlier, func(sql string) bool { return rewrite.FirstTable(sql) == held }); at >= 0 {
			column.Takes = store.NewMove(held, lockIn(held)+" (a guess, by its table)", p.earlier[at])
			o.Statements = store.Union(o.Statements, []string{p.earlier[at]}, 2*len(g.parties))
		} else {
			isExplained = false
		}
		o.Interleaving = append(o.Interleaving, column)
		o.Statements = store.Union(o.Statements, []string{p.Statement}, 2*len(g.parties))
		if held != "" {
			o.Tables = store.Union(o.Tables, []string{held}, len(g.parties))
		}
		shapes = append(shapes, lexer.ShortFormOf([]byte(p.Statement), lexer.Dialect{}))
	}
	o.Remedy = g.remedy(o.Tables, isExplained)
	return o, store.Hash(append([]string{string(event.ServerLog)}, slices.Compact(slices.Sorted(slices.Values(shapes)))...)...).String()
}

func (g *group) remedy(tables []string, isExplained bool) event.Remedy {
	hasLines := slices.ContainsFunc(g.parties, func(p party) bool { return len(p.earlier) > 0 })
	switch {
	case !isExplained && hasLines:
		return event.Remedy{Fix: "A foreign key, a trigger or the waiting statement itself may have taken the lock. " +
			"To see which, add the state of a test run that has these statements (check --state FILE)."}
	case !isExplained || len(tables) == 0:
		return event.Remedy{Fix: whatWouldExplain}
	case len(tables) == 1:
		return event.Remedy{Fix: fmt.Sprintf("Have these transactions lock their rows of %s first, in key order and in the strongest mode that they need.", tables[0])}
	}
	return event.Remedy{Fix: "Have these transactions lock their tables in one order, such as " + strings.Join(slices.Sorted(slices.Values(tables)), ", then ") + "."}
}

func lockIn(table string) string {
	if table == "" {
		return "a lock"
	}
	return "a lock in " + table
}

func oneLineEach(statements []string) (lines []string) {
	for _, sql := range statements {
		lines = append(lines, event.OneLine(sql))
	}
	return lines
}
