// Package migrate turns what an older release wrote into today's formats. No other package knows the old layouts.
//
// A state file holds each edge as a row of numbers:
//
//	14 numbers   its database, its two ends, its direction and so on
//	a list       its gates: a count, then 5 numbers each in version 1 and 6 since
//	3 numbers    how often it was seen, and when first and last
//	a list       its applications, 1 number each
//	a list       its uses: 7 numbers each in version 1 and 9 since. Each begins with the ids of two statements, 2 numbers each
//	6 numbers    since version 2: the id of its statement's short form, its traits, and three tags
//	2 numbers    since version 3: the foreign keys that its cascades go through
//	a list       since version 3: the fingerprint of each use's first statement, 2 numbers each
package migrate

import (
	"errors"
	"slices"
)

// errMalformed means that a row is too short for its own counts.
var errMalformed = errors.New("an edge makes no sense")

// EdgeRow upgrades one edge of a state file to the current format. The shortForm callback takes a statement's text id, and
// returns the id of that statement's short form.
func EdgeRow(version int, row []int64, shortForm func(statement uint64) uint64) (_ []int64, err error) {
	if version == 1 {
		row, err = edgeRowFromVersionOne(row, shortForm)
	}
	if version <= 2 && err == nil {
		row = edgeRowFromVersionTwo(row)
	}
	return row, err
}

func edgeRowFromVersionTwo(row []int64) []int64 {
	// Some files set a trait bit on the edges that version 1 could not record. Clear it, or edges that are otherwise equal
	// would not be merged.
	const traitsFromEnd, retiredTrait = 4, 1 << 5
	if len(row) >= traitsFromEnd && row[len(row)-traitsFromEnd] > 0 {
		row[len(row)-traitsFromEnd] &^= retiredTrait
	}
	return append(row, 0, 0, 0)
}

func edgeRowFromVersionOne(old []int64, shortForm func(uint64) uint64) ([]int64, error) {
	c := copier{from: old}
	c.copy(14)
	c.copyList(5, 1)
	c.copy(3)
	c.copyList(1, 0)
	firstUse := len(c.to) + 1
	c.copyList(7, 2)
	if c.short || len(c.to) == firstUse {
		return nil, errMalformed
	}
	wanting := c.to[firstUse+2:]
	id := shortForm(uint64(wanting[0])<<32 | uint64(uint32(wanting[1])))
	return slices.Concat(c.to, []int64{int64(id >> 32), int64(uint32(id)), 0, 0, 0, 0}, c.from), nil
}

// A copier moves numbers from an old row to a new one.
type copier struct {
	from, to []int64
	short    bool // the old row has run out
}

func (c *copier) copy(count int) {
	if c.short = c.short || len(c.from) < count; !c.short {
		c.to = append(c.to, c.from[:count]...)
		c.from = c.from[count:]
	}
}

// copyList copies a list: its length, and then its items of itemSize numbers each. It pads each item with `zeros` zeros.
func (c *copier) copyList(itemSize, zeros int) {
	c.copy(1)
	if c.short {
		return
	}
	for left := c.to[len(c.to)-1]; left > 0 && !c.short; left-- {
		c.copy(itemSize)
		c.to = append(c.to, make([]int64, zeros)...)
	}
}

// BaselineAcceptsErrorsByID reports whether a baseline of this format version accepts errors by their finding ids. Version 1
// does, because it has no steps. Later versions list ids only for advice, and mark any id that was carried over from version
// 1.
func BaselineAcceptsErrorsByID(version int) bool { return version == 1 }
