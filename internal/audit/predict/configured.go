package predict

import (
	"fmt"
	"slices"
	"strings"

	"pglockorder/internal/audit/store"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/lexer"
)

// configuredOrder copies the entries of the existing config's `order` into a suggestion. They cannot all be derived from
// traffic again: a listed table may never have been locked, and the audit does not compare the rows of a table that is
// exempt from row order.
type configuredOrder struct {
	listings []store.Listing
	written  map[int]bool
	byName   map[[2]string]int // the first entry that can be read as a schema, which may be empty, and a name
	next     int               // all entries before this index have been written
}

func newConfiguredOrder(listings []store.Listing) *configuredOrder {
	c := &configuredOrder{listings: listings, written: map[int]bool{}, byName: map[[2]string]int{}}
	for i, l := range slices.Backward(listings) {
		for _, parts := range [][]string{{l.Table}, strings.SplitN(l.Table, ".", 2), lexer.Names(l.Table, '.')} {
			if len(parts) == 1 {
				c.byName[[2]string{"", parts[0]}] = i
			} else if len(parts) == 2 {
				c.byName[[2]string(parts)] = i
			}
		}
	}
	return c
}

func isExempt(l store.Listing) bool { return l.AnyOrder || l.GuardedBy != "" }

// find returns the entry that stands for a table, or -1.
func (c *configuredOrder) find(t store.TableInfo) int {
	for _, name := range [][2]string{{t.Schema, t.Name}, {"", t.Name}} {
		if at, listed := c.byName[name]; listed {
			return at
		}
	}
	return -1
}

// writeBefore writes those entries before index end that have not been written yet.
func (c *configuredOrder) writeBefore(out *strings.Builder, end int) {
	for ; c.next < end; c.next++ {
		c.write(out, c.next, "")
	}
}

// write writes entry i, unless it has been written already. guess is the guarded_by table that traffic suggests, or "".
func (c *configuredOrder) write(out *strings.Builder, i int, guess string) {
	if c.written[i] {
		return
	}
	c.written[i] = true
	writeListing(out, c.listings[i], guess)
}

// writeFor writes the entry for a table. If that has no schema and also stands for a later table, this one gets a
// schema-qualified copy, and the original is left for the later one.
func (c *configuredOrder) writeFor(out *strings.Builder, t store.TableInfo, isLastOfEntry bool, guess string) {
	i := c.find(t)
	if isLastOfEntry {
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
