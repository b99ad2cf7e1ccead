package record

import (
	"bytes"
	"unique"
)

// StepSet is a set of a recorder's steps, as a bitmap of their indexes. Sets can be compared with ==. Only a set with an
// index of 64 or more allocates.
type StepSet struct {
	low  uint64
	high unique.Handle[string] // the further bits, with no zero byte at the end; the zero handle if there are none
}

const lowBits = 64

// only returns the set of one step.
func only(i int) StepSet {
	if i < lowBits {
		return StepSet{low: 1 << i}
	}
	i -= lowBits
	return StepSet{high: unique.Make(string(append(make([]byte, i/8), 1<<(i%8))))}
}

func (s StepSet) hasHigh() bool { return s.high != unique.Handle[string]{} }

func (s StepSet) highBits() string {
	if !s.hasHigh() {
		return ""
	}
	return s.high.Value()
}

func (s StepSet) has(i int) bool {
	if i < lowBits {
		return s.low&(1<<i) != 0
	}
	i -= lowBits
	high := s.highBits()
	return i/8 < len(high) && high[i/8]&(1<<(i%8)) != 0
}

func (s StepSet) isEmpty() bool { return s == StepSet{} }

// add makes s the union.
func (s *StepSet) add(other StepSet) {
	s.low |= other.low
	if other.hasHigh() {
		s.combineHigh(other, func(a, b byte) byte { return a | b })
	}
}

// keep makes s the intersection.
func (s *StepSet) keep(other StepSet) {
	s.low &= other.low
	if s.hasHigh() {
		s.combineHigh(other, func(a, b byte) byte { return a & b })
	}
}

// remove makes s the difference.
func (s *StepSet) remove(other StepSet) {
	s.low &^= other.low
	if s.hasHigh() && other.hasHigh() {
		s.combineHigh(other, func(a, b byte) byte { return a &^ b })
	}
}

func (s *StepSet) combineHigh(other StepSet, operation func(a, b byte) byte) {
	own, others := s.highBits(), other.highBits()
	result := make([]byte, max(len(own), len(others)))
	copy(result, own)
	for i := range result {
		var bits byte
		if i < len(others) {
			bits = others[i]
		}
		result[i] = operation(result[i], bits)
	}
	s.high = unique.Handle[string]{}
	if trimmed := bytes.TrimRight(result, "\x00"); len(trimmed) > 0 {
		s.high = unique.Make(string(trimmed))
	}
}
