package audit

import "pglockorder/policy/lock"

// maxVariants bounds the advisory keys that are told apart in one sequence or edge. Further ones count as any key.
const maxVariants = 8

// A RowTag tells whether a step always locks the same row. It is a 16-bit hash of the key, which is not kept.
type RowTag uint16

// Varied is the tag of a step that has locked different or unknown rows.
const Varied RowTag = 0

func tagOf(r *lock.Request) RowTag {
	if !r.Named || len(r.Rows) != 1 {
		return Varied
	}
	return tagOfRow(r.Rows[0])
}

func tagOfRow(row lock.Value) RowTag {
	if row == nil {
		return Varied
	}
	hash := uint32(2166136261)
	for _, c := range row {
		hash = (hash ^ uint32(c)) * 16777619
	}
	return max(1, RowTag(hash^hash>>16))
}

func (t RowTag) with(other RowTag) RowTag {
	if t != other {
		return Varied
	}
	return t
}

// overlaps reports whether the two may stand for the same row.
func (t RowTag) overlaps(other RowTag) bool { return t == other || t == Varied || other == Varied }
