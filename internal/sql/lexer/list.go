package lexer

import "bytes"

// separator stands between two items of a list, in a shape.
const separator = int32(len(", "))

// endItem folds a list item into the one before it, if they have the same shape.
func (s *Statement) endItem(f *frame) {
	width := int32(len(s.Slots)) - f.itemSlot
	if f.previous < 0 || width == 0 || f.itemSlot-f.previousSlot != width || len(s.Shape) > MaxShape ||
		f.item-separator < f.previous || !bytes.Equal(s.Shape[f.previous:f.item-separator], s.Shape[f.item:]) {
		f.previous = f.item
		f.previousSlot = f.itemSlot
		return
	}
	for i, added := range s.Slots[f.itemSlot:] {
		slot := &s.Slots[int(f.previousSlot)+i]
		s.values[slot.last].next = added.first
		slot.last = added.last
		slot.Count += added.Count
	}
	s.Shape = s.Shape[:f.item-separator]
	s.Slots = s.Slots[:f.itemSlot]
}

// foldPlainItems is a fast path for lists such as IN (1, 2, 3), which can have thousands of items. It is called after a comma.
// If the previous item was a single value, it adds each following "value," to that item's slot. It returns the offset where it
// stopped, which is again just after a comma.
func (s *Statement) foldPlainItems(f *frame, i int, d Dialect) int {
	const loneValue = string(rune(placeholder)) + " , "
	if f.ordinal || f.rows || len(s.Shape)+len(loneValue) > MaxShape || string(s.Shape[f.previous:]) != loneValue {
		return i
	}
	slot := &s.Slots[f.previousSlot]
	for len(s.values) < MaxValues {
		kind, start, stop := d.next(s.sql, i)
		if kind < Number || at(s.sql, stop) != ',' {
			break
		}
		s.values[slot.last].next = int32(len(s.values))
		slot.last = int32(len(s.values))
		slot.Count++
		s.values = append(s.values, Value{int32(start), int32(stop), -1, kind})
		i = stop + 1
	}
	return i
}
