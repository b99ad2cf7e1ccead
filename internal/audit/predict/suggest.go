package predict

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sqltext"
)

// maxChanges bounds the pairs of statements that a suggestion lists for one table.
const maxChanges = 10

// Suggest writes a config with the order that the least traffic breaks, and the statements that would have to change.
func Suggest(s *store.State) string {
	byPair := pairsOf(s)
	order := arrange(byPair.arrows())
	place := places(order)
	into := map[string][]*store.Edge{}
	for _, e := range s.Edges {
		if isJudged(e) && e.Direction != store.Across {
			into[e.Wants.Table] = append(into[e.Wants.Table], e)
		}
	}
	var transactions int64
	for _, t := range s.Applications {
		transactions += t.Transactions
	}

	var entries strings.Builder
	changes := 0
	for _, name := range order {
		entry := suggestEntry(s, name, into[name])
		against := slices.DeleteFunc(into[name], func(e *store.Edge) bool {
			return place[e.Held.Table] < place[name] || e.Held.Table == name && e.Direction != store.Upgrade && !entry.brokenBy(e)
		})
		changes += writeChanges(s, &entries, against)
		entry.write(&entries)
	}
	var out strings.Builder
	fmt.Fprintf(&out, "# Suggested by pglockorder (transactions seen: %d): the order that the least traffic breaks.\n", transactions)
	if changes == 0 {
		out.WriteString("# Everything seen so far keeps it.\n")
		if cycles, _ := byPair.cycles(place); len(cycles) > 0 {
			out.WriteString("# Yet `pglockorder report` lists potential deadlocks, through locks that enforce does not order.\n")
		}
	} else {
		fmt.Fprintf(&out, "# First change the statements marked CHANGE (pairs: %d): enforce would reject them.\n", changes)
	}
	if s.Dropped > 0 {
		out.WriteString("# The audit reached one of its limits, so some transactions were left out.\n")
	}
	out.WriteString("# Run it in shadow until `pglockorder report` shows nothing to reject, then add `mode: enforce`.\n")
	if len(order) == 0 {
		return out.String() + "# No transaction has taken two locks yet.\norder: []\n"
	}
	return out.String() + "order:\n" + entries.String()
}

type entry struct {
	table     string
	key       string
	falling   map[int]bool // by column
	setKey    bool
	guardedBy string
}

func suggestEntry(s *store.State, name string, edges []*store.Edge) entry {
	e := entry{table: name, falling: map[int]bool{}}
	traffic := map[store.Way]int64{}
	byKey := map[string]int64{}
	var directed []*store.Edge
	for _, edge := range edges {
		if edge.Key != "" {
			directed = append(directed, edge)
			traffic[edge.Way] += edge.Count
			byKey[edge.Key] += edge.Count
			if e.key == "" || cmp.Or(cmp.Compare(byKey[edge.Key], byKey[e.key]), cmp.Compare(e.key, edge.Key)) > 0 {
				e.key = edge.Key
			}
		}
	}
	along := func(d store.Direction, column int) int64 {
		return traffic[store.Way{Direction: d, Key: e.key, Column: column}]
	}
	for column := range store.KeyColumns {
		e.falling[column] = along(store.Falling, column) > along(store.Rising, column)
		e.setKey = e.setKey || e.falling[column]
	}
	if s.Tables[name].Schema == "" {
		// Advisory locks have no key to set.
		e.falling = nil
		e.setKey = false
	}
	if slices.ContainsFunc(directed, e.brokenBy) {
		gate := commonGate(directed[0], directed[0])
		if gate != name && !slices.ContainsFunc(directed, func(edge *store.Edge) bool {
			return commonGate(edge, directed[0]) != gate || commonGate(edge, edge) != gate
		}) {
			e.guardedBy = gate
		}
	}
	return e
}

func (e entry) brokenBy(edge *store.Edge) bool {
	return e.guardedBy == "" && (edge.Direction == store.Falling) != (edge.Key == e.key && e.falling[edge.Column])
}

func scalar(text string) string {
	node := yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	if strings.ContainsAny(text, "\r\n,[]{}") {
		node.Style = yaml.DoubleQuotedStyle
	}
	encoded, _ := yaml.Marshal(&node) // a string always encodes
	return strings.TrimSuffix(string(encoded), "\n")
}

func (e entry) write(out *strings.Builder) {
	if !e.setKey && e.guardedBy == "" {
		fmt.Fprintf(out, "  - %s\n", scalar(e.table))
		return
	}
	fmt.Fprintf(out, "  - table: %s\n", scalar(e.table))
	if e.guardedBy != "" {
		fmt.Fprintf(out, "    guarded_by: %s  # its rows go in any order, but always under that lock: check that it is the same one\n", scalar(e.guardedBy))
		return
	}
	columns := strings.Split(e.key, store.KeySeparator)
	for i, name := range columns {
		name = sqltext.Identifier(name)
		if e.falling[min(i, store.KeyColumns-1)] {
			name += " desc"
		}
		columns[i] = scalar(name)
	}
	fmt.Fprintf(out, "    key: [%s]  # most transactions lock in this direction\n", strings.Join(columns, ", "))
}

func writeChanges(s *store.State, out *strings.Builder, against []*store.Edge) (count int) {
	slices.SortStableFunc(against, func(a, b *store.Edge) int { return cmp.Compare(b.Count, a.Count) })
	seen := map[[2]store.TextID]bool{}
	for _, e := range against {
		problem := fmt.Sprintf("locks %s after %s", e.Wants.Table, e.Held.Table)
		if e.Direction == store.Upgrade {
			problem = fmt.Sprintf("upgrades a lock in %s from %s", e.Wants.Table, e.Held.Mode)
		} else if e.Direction != "" {
			problem = fmt.Sprintf("locks %s in %s key order", e.Wants.Table, e.Direction)
		}
		for _, use := range e.Uses {
			if seen[[2]store.TextID{use.Held, use.Wants}] {
				continue
			}
			seen[[2]store.TextID{use.Held, use.Wants}] = true
			count++
			if count <= maxChanges {
				fmt.Fprintf(out, "  # CHANGE: %s (seen %d)\n  #   first: %s\n  #   then:  %s\n",
					event.OneLine(problem), use.Count, event.OneLine(s.Text(use.Held)), event.OneLine(s.Text(use.Wants)))
			}
		}
	}
	if count > maxChanges {
		fmt.Fprintf(out, "  # CHANGE: and %d rarer pairs\n", count-maxChanges)
	}
	return count
}
