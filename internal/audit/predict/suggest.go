package predict

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
)

// maxChanges bounds the pairs of statements that a suggestion lists for one table.
const maxChanges = 10

// The marks of the pairs of statements that break the order.
const (
	changeMark = "# CHANGE: "
	checkMark  = "# CHECK, since it is rejected once its first statement matches a row: "
)

// Suggest returns a config file with the lock order that the findings use. Comments in it list the statements that would
// have to change.
func Suggest(s *store.State) string {
	applications, dropped := s.Applications, s.Dropped
	configured := newConfiguredOrder(s.Order)
	s = prepare(s, Families(s))
	byPair := pairsOf(s)
	order := byPair.order(s)
	into := map[string][]*store.Edge{}
	for _, e := range s.Edges {
		if IsRejected(e) {
			into[e.Wants.Table] = append(into[e.Wants.Table], e)
		}
	}
	var transactions int64
	for _, t := range applications {
		transactions += t.Transactions
	}

	var entries strings.Builder
	changes := 0
	lastOfEntry := map[int]string{}
	for _, name := range order.Tables {
		lastOfEntry[configured.find(s.Tables[name])] = name
	}
	deadlocked := deadlockedTables(s)
	for _, name := range order.Tables {
		listed := configured.find(s.Tables[name])
		var entry entry
		if listed < 0 || !isExempt(configured.listings[listed]) {
			entry = suggestEntry(order, name, byPair.within(name))
		}
		if deadlocked[name] {
			entry.guardedBy = ""
		}
		configured.writeBefore(&entries, listed)
		against := slices.DeleteFunc(into[name], func(e *store.Edge) bool {
			return !order.IsAgainst(e) || e.Key != "" && entry.guardedBy != ""
		})
		isIfMatched := func(e *store.Edge) bool { return e.Has(store.IfMatched) }
		changes += writeChanges(s, &entries, changeMark, slices.DeleteFunc(slices.Clone(against), isIfMatched))
		writeChanges(s, &entries, checkMark, slices.DeleteFunc(against, func(e *store.Edge) bool { return !isIfMatched(e) }))
		if listed >= 0 {
			configured.writeFor(&entries, s.Tables[name], lastOfEntry[listed] == name, entry.guardedBy)
		} else {
			entry.write(&entries)
		}
	}
	configured.writeBefore(&entries, len(configured.listings))
	var out strings.Builder
	fmt.Fprintf(&out, "# Suggested by pglockorder (transactions seen: %d): parents first, unless nearly all traffic goes the other way.\n", transactions)
	if changes == 0 {
		out.WriteString("# Everything seen so far keeps it.\n")
		if cycles, _ := byPair.cycles(order); len(cycles) > 0 && cycles[0].assumption() == noAssumption {
			out.WriteString("# Yet `pglockorder report` lists potential deadlocks, through locks that enforce does not order.\n")
		}
	} else {
		fmt.Fprintf(&out, "# First change the statements marked CHANGE (pairs: %d), or accept them in a baseline: enforce would reject them.\n", changes)
	}
	if dropped > 0 {
		out.WriteString("# The audit reached one of its limits, so some transactions were left out.\n")
	}
	out.WriteString("# Run it in shadow until `pglockorder report` shows nothing to reject, then add `mode: enforce`.\n")
	if entries.Len() == 0 {
		return out.String() + "# No transaction has taken two locks yet.\norder: []\n"
	}
	return out.String() + "order:\n" + entries.String()
}

// deadlockedTables returns the tables whose rows have deadlocked with each other, which shows that no gate guards them all.
func deadlockedTables(s *store.State) map[string]bool {
	tables := map[string]bool{}
	for _, o := range s.Observations {
		if o.Kind == store.Deadlock && len(o.Tables) == 1 {
			tables[o.Tables[0]] = true
		}
	}
	return tables
}

// IsSuggestionComment reports whether a line is a comment that Suggest has put above an entry.
func IsSuggestionComment(line string) bool {
	isStart := func(start string) bool { return strings.HasPrefix(strings.TrimSpace(line), start) }
	return slices.ContainsFunc([]string{changeMark, checkMark, "#   first: ", "#   then:  "}, isStart)
}

type entry struct {
	table     string
	falling   FallingKey
	guardedBy string
}

// suggestEntry makes the config entry for a table. It proposes guarded_by, which exempts the table from row order, if its
// rows are locked out of order but always while the same gate in another table is held.
func suggestEntry(order *Order, name string, edges []*store.Edge) entry {
	e := entry{table: name, falling: order.Falling[name]}
	directed := slices.DeleteFunc(slices.Clone(edges), func(edge *store.Edge) bool { return edge.Key == "" || !IsRejected(edge) })
	if !slices.ContainsFunc(directed, order.IsAgainst) {
		return e
	}
	gate := OwnGate(directed[0])
	lacksGate := func(edge *store.Edge) bool {
		locksSeveral := edge.Wants.Origin.Traits().Target && !onOneRow(edge.Direction)
		return locksSeveral && (commonGate(edge, directed[0]) != gate || OwnGate(edge) != gate)
	}
	if gate != name && !slices.ContainsFunc(edges, lacksGate) {
		e.guardedBy = gate
	}
	return e
}

// String spells the key as the config does.
func (k FallingKey) String() string {
	columns := strings.Split(k.Key, store.KeySeparator)
	for i, name := range columns {
		name = fix.Identifier(name)
		if slices.Contains(k.Columns, min(i, store.KeyColumns-1)) {
			name += " desc"
		}
		columns[i] = scalar(name)
	}
	return strings.Join(columns, ", ")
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
	if len(e.falling.Columns) == 0 && e.guardedBy == "" {
		fmt.Fprintf(out, "  - %s\n", scalar(e.table))
		return
	}
	fmt.Fprintf(out, "  - table: %s\n", scalar(e.table))
	if e.guardedBy != "" {
		writeGuess(out, e.guardedBy)
		return
	}
	fmt.Fprintf(out, "    key: [%s]  # nearly all transactions lock in this direction\n", e.falling)
}

func writeGuess(out *strings.Builder, guardedBy string) {
	fmt.Fprintf(out, "    guarded_by: %s  # its rows go in any order, but always under that lock: check that it is the same one\n", scalar(guardedBy))
}

func writeChanges(s *store.State, out *strings.Builder, mark string, against []*store.Edge) (count int) {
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
				fmt.Fprintf(out, "  %s%s (seen %d)\n  #   first: %s\n  #   then:  %s\n",
					mark, event.OneLine(problem), use.Count, event.OneLine(s.Text(use.Held)), event.OneLine(s.Text(use.Wants)))
			}
		}
	}
	if count > maxChanges {
		fmt.Fprintf(out, "  %sand %d rarer pairs\n", mark, count-maxChanges)
	}
	return count
}
