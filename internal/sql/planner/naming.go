package planner

import (
	"bytes"
	"hash/maphash"
	"slices"
	"strings"

	"pglockorder/internal/sql/keys"
	"pglockorder/policy/lock"
)

// This file turns the values of one execution into the keys of rows.

// nameRows gives a request its rows, in the order in which they are locked if that is known, and else in key order.
func (b *Binder) nameRows(t *target, r *lock.Request) {
	first := len(b.rows)
	if t.expression != nil {
		r.Named = b.spell(t.expression)
	} else {
		r.Named = len(t.parts) > 0 && b.name(t)
	}
	if !r.Named {
		b.rows = b.rows[:first]
	}
	r.Rows = b.rows[first:]
	if r.Sequence == lock.Listed && t.Via.InBody() {
		r.Rows = firstOfEach(r.Rows)
	}
	if r.Sequence == lock.Listed || len(r.Rows) < 2 {
		return
	}
	slices.SortFunc(r.Rows, func(a, b lock.RowKey) int { return bytes.Compare(a, b) })
	r.Rows = slices.CompactFunc(r.Rows, func(a, b lock.RowKey) bool { return bytes.Equal(a, b) })
	if r.Sequence == lock.Reversed {
		slices.Reverse(r.Rows)
	}
}

// firstOfEach drops the repeats from a list of rows, as when several new rows lead a trigger to one parent.
func firstOfEach(rows []lock.RowKey) []lock.RowKey {
	const fewRows = 32
	kept := rows[:0]
	if len(rows) <= fewRows {
		for _, row := range rows {
			if !slices.ContainsFunc(kept, func(earlier lock.RowKey) bool { return bytes.Equal(earlier, row) }) {
				kept = append(kept, row)
			}
		}
		return kept
	}
	seen := make(map[uint64]bool, len(rows))
	for _, row := range rows {
		if hash := maphash.Bytes(seed, row); !seen[hash] {
			seen[hash] = true
			kept = append(kept, row)
		}
	}
	return kept
}

// rises reports whether sources are integers in rising order.
func (b *Binder) rises(sources []source) bool {
	first := len(b.spans)
	ok := b.read(column{sources, keys.Type{Kind: keys.Integer}})
	for i := first + 1; ok && i < len(b.spans); i++ {
		ok = bytes.Compare(b.bytes(b.spans[i-1]), b.bytes(b.spans[i])) < 0
	}
	b.spans = b.spans[:first]
	return ok
}

// read appends the values of a column to spans.
func (b *Binder) read(c column) bool {
	st := b.args.Statement
	for _, s := range c.sources {
		if !s.keeps(c.typ.Kind) {
			return false
		}
		if s.slot <= firstConstant {
			if d, ok := b.constant(s, c.typ.Kind); !ok || !b.cellsOf(s, c.typ, d) {
				return false
			}
			continue
		}
		for v, more := st.First(s.slot), true; more; v, more = st.Next(v) {
			b.unescaped = b.unescaped[:0]
			if d, ok := b.datum(v, s, c.typ.Kind); !ok || !b.cellsOf(s, c.typ, d) {
				return false
			}
		}
	}
	return true
}

func (b *Binder) cellsOf(s source, typ keys.Type, d keys.Datum) bool {
	if s.spread {
		return b.spread(typ, d)
	}
	return b.cell(typ, d)
}

func (b *Binder) spread(typ keys.Type, array keys.Datum) bool {
	elements := keys.Elements(array)
	for d, more := elements.Next(); more; d, more = elements.Next() {
		if !b.cell(typ, d) {
			return false
		}
	}
	return elements.Complete()
}

func (b *Binder) cell(typ keys.Type, d keys.Datum) bool {
	start, ok := len(b.cells), true
	if !d.Null {
		b.cells, ok = b.args.Settings.Append(b.cells, typ, d)
	}
	b.spans = append(b.spans, span{int32(start), int32(len(b.cells))})
	return ok && len(b.spans) <= 4*maxRows
}

func (b *Binder) bytes(s span) []byte { return b.cells[s.start:s.end] }

// name appends to b.rows every combination of the values of a target's key columns. It reports false if a value is unknown or
// there are too many rows.
func (b *Binder) name(t *target) bool {
	b.columns = b.columns[:0]
	b.position = b.position[:0]
	total := 1
	for _, part := range t.parts {
		start := int32(len(b.spans))
		if !b.read(part.column) {
			return false
		}
		count := int32(len(b.spans)) - start
		b.columns = append(b.columns, span{start, start + count})
		if part.list == len(b.position) {
			b.position = append(b.position, span{0, count})
			total = total * int(count)
		}
		if b.position[part.list].end != count || total > maxRows {
			return false
		}
	}
	const maxKeyBytes = 16 << 20
	for range total {
		b.appendRow(t)
		if len(b.keys) > maxKeyBytes {
			return false
		}
		for i := len(b.position) - 1; i >= 0; i-- {
			b.position[i].start++
			if b.position[i].start < b.position[i].end {
				break
			}
			b.position[i].start = 0
		}
	}
	return true
}

// appendRow appends the key at b.position to b.rows. A key with a NULL in it matches no row, and is skipped.
func (b *Binder) appendRow(t *target) {
	start := len(b.keys)
	for i := range t.parts {
		cell := b.bytes(b.spans[b.columns[i].start+b.position[t.parts[i].list].start])
		if len(cell) == 0 {
			b.keys = b.keys[:start]
			return
		}
		b.keys = append(b.keys, cell...)
		if t.parts[i].descending {
			keys.Invert(b.keys[len(b.keys)-len(cell):])
		}
	}
	b.rows = append(b.rows, b.keys[start:])
}

// spell names a computed advisory key by its expression, with the values filled in.
func (b *Binder) spell(e *expression) (ok bool) {
	var text strings.Builder
	for i, s := range e.sources {
		value, ok := b.text(s)
		if !ok {
			return false
		}
		text.WriteString(e.pieces[i] + "'" + strings.ReplaceAll(value, "'", "''") + "'")
	}
	text.WriteString(e.pieces[len(e.sources)])
	start := len(b.keys)
	b.keys, ok = b.args.Settings.Append(b.keys, keys.Type{Kind: keys.Text}, keys.Datum{Data: []byte(text.String()), As: keys.Text})
	b.rows = append(b.rows, b.keys[start:])
	return ok
}
