package store

import "pglockorder/policy/lock"

// MaxVariants is how many different advisory lock keys are tracked separately for one sequence or edge. Further keys are
// merged, and then count as matching any key.
const MaxVariants = 8

// A RowTag is a 16-bit hash of a row's key. It shows whether a step always locks the same row, without storing the key's
// value.
type RowTag uint16

// Varied is the tag of a step that has locked different or unknown rows.
const Varied RowTag = 0

// TagOf tags the row of a request.
func TagOf(r *lock.Request) RowTag {
	if !r.Named || len(r.Rows) != 1 {
		return Varied
	}
	return TagOfRow(r.Rows[0])
}

// TagOfRow tags a row, which may be nil.
func TagOfRow(row lock.RowKey) RowTag {
	if row == nil {
		return Varied
	}
	hash := uint32(2166136261)
	for _, c := range row {
		hash = (hash ^ uint32(c)) * 16777619
	}
	return max(1, RowTag(hash^hash>>16))
}

// With merges two tags: the result is the same tag if they are equal, and Varied otherwise.
func (t RowTag) With(other RowTag) RowTag {
	if t != other {
		return Varied
	}
	return t
}

// Overlaps reports whether the two may stand for the same row.
func (t RowTag) Overlaps(other RowTag) bool { return t == other || t == Varied || other == Varied }
