package record

import (
	"hash/maphash"
	"strings"
)

// Steps is a set of a recorder's steps. Only one with members past the first 64 allocates.
type Steps struct {
	low  uint64
	high string // the further bits, with no zero byte at the end
}

const lowBits = 64

// only returns the set of one step.
func only(i int) Steps {
	if i < lowBits {
		return Steps{low: 1 << i}
	}
	i -= lowBits
	return Steps{high: string(append(make([]byte, i/8), 1<<(i%8)))}
}

func (s Steps) has(i int) bool {
	if i < lowBits {
		return s.low&(1<<i) != 0
	}
	i -= lowBits
	return i/8 < len(s.high) && s.high[i/8]&(1<<(i%8)) != 0
}

func (s Steps) isEmpty() bool { return s.low == 0 && s.high == "" }

// add makes s the union.
func (s *Steps) add(other Steps) {
	s.low |= other.low
	if other.high != "" {
		s.high = combine(s.high, other.high, func(a, b byte) byte { return a | b })
	}
}

// keep makes s the intersection.
func (s *Steps) keep(other Steps) {
	s.low &= other.low
	if s.high != "" {
		s.high = combine(s.high, other.high, func(a, b byte) byte { return a & b })
	}
}

// remove makes s the difference.
func (s *Steps) remove(other Steps) {
	s.low &^= other.low
	if s.high != "" {
		s.high = combine(s.high, other.high, func(a, b byte) byte { return a &^ b })
	}
}

func combine(a, b string, operation func(a, b byte) byte) string {
	result := make([]byte, max(len(a), len(b)))
	copy(result, a)
	for i := range result {
		var other byte
		if i < len(b) {
			other = b[i]
		}
		result[i] = operation(result[i], other)
	}
	return strings.TrimRight(string(result), "\x00")
}

var seed = maphash.MakeSeed()

func (s Steps) hash() uint64 {
	if s.high == "" {
		return s.low
	}
	return s.low ^ maphash.String(seed, s.high)
}
