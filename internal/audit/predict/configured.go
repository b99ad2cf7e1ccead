package predict

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/event/fix"
	"pglockorder/internal/sql/lexer"
)

// configuredOrder copies the entries of the existing config's `order` into a suggestion. They cannot all be derived from
// traffic again: a listed table may never have been locked, and the audit does not compare the rows of a table that is
// exempt from row order.
type configuredOrder struct {
	listings []store.Listing
	written  map[int]bool
}

func isExempt(l store.Listing) bool { return l.AnyOrder || l.GuardedBy != "" }

// find returns the entry that stands for a table, or -1.
func (c configuredOrder) find(t store.TableInfo) int {
	for _, name := range [][]string{{t.Schema, t.Name}, {t.Name}} {
		means := func(l store.Listing) bool {
			return l.Table == strings.Join(name, ".") || slices.Equal(lexer.Names(l.Table, '.'), name)
		}
		if at := slices.IndexFunc(c.listings, means); at >= 0 {
			return at
		}
	}
	return -1
}

// writeBefore writes those entries before index end that have not been written yet.
func (c configuredOrder) writeBefore(out *strings.Builder, end int) {
	for i := range end {
		c.write(out, i, "")
	}
}

// write writes entry i, unless it has been written already. guess is the guarded_by table that traffic suggests, or "".
func (c configuredOrder) write(out *strings.Builder, i int, guess string) {
	if c.written[i] {
		return
	}
	c.written[i] = true
	writeListing(out, c.listings[i], guess)
}

// writeFor writes the entry for tables[0]. If the entry has no schema and also matches a later table, tables[0] gets a
// schema-qualified copy, and the original is left for the later one.
func (c configuredOrder) writeFor(out *strings.Builder, s *store.State, tables []string, guess string) {
	t := s.Tables[tables[0]]
	i := c.find(t)
	sharesEntry := func(name string) bool { return s.Tables[name].Name == t.Name && c.find(s.Tables[name]) == i }
	if !slices.ContainsFunc(tables[1:], sharesEntry) {
		c.write(out, i, guess)
		return
	}
	own := c.listings[i]
	own.Table = fix.Identifier(t.Schema) + "." + fix.Identifier(t.Name)
	writeListing(out, own, guess)
}

func writeListing(out *strings.Builder, l store.Listing, guess string) {
	if len(l.Key) == 0 && !isExempt(l) && guess == "" {
		fmt.Fprintf(out, "  - %s\n", scalar(l.Table))
		return
	}
	fmt.Fprintf(out, "  - table: %s\n", scalar(l.Table))
	var columns []string
	for _, column := range l.Key {
		name := column.Name // as it was typed
		if column.Descending {
			name += " desc"
		}
		columns = append(columns, scalar(name))
	}
	if l.AnyOrder {
		out.WriteString("    key: none\n")
	} else if len(columns) > 0 {
		fmt.Fprintf(out, "    key: [%s]\n", strings.Join(columns, ", "))
	}
	if l.GuardedBy != "" {
		fmt.Fprintf(out, "    guarded_by: %s\n", scalar(l.GuardedBy))
	} else if guess != "" {
		writeGuess(out, guess)
	}
}
