package lexer

import (
	"bytes"
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"
)

// An ORM's statement opens with a long list of columns, which is the same every time. So the scanner remembers its state
// at the last comma before the first literal or comment, and goes on from there. No token reaches across a comma.
const (
	minOpening = 256 // bytes; they are also what an opening is found by
	maxOpening = 8 << 10
	// Of two statements that want one place, the newcomer takes it only once in so many times, so that they do not take turns.
	replaceOneIn = 1000
)

var (
	// openings hold statements that have been read up to such a comma. They never change.
	openings    [512]atomic.Pointer[Statement]
	openingSeed = maphash.MakeSeed()
)

// skipOpening moves a statement that has just been reset past its opening, and reports whether it has one.
func (s *Statement) skipOpening(d Dialect) bool {
	if len(s.sql) < minOpening {
		return false
	}
	place := &openings[maphash.Bytes(openingSeed, s.sql[:minOpening])%uint64(len(openings))]
	known := place.Load()
	if known == nil || !bytes.HasPrefix(s.sql, known.sql) {
		if known != nil && rand.IntN(replaceOneIn) > 0 {
			return false
		}
		if known = readOpening(s.sql, d); known == nil {
			return false
		}
		place.Store(known)
	}
	s.End = known.End
	s.Shape = append(s.Shape, known.Shape...)
	s.Slots = append(s.Slots, known.Slots...)
	s.values = append(s.values, known.values...)
	s.frames = append(s.frames[:0], known.frames...)
	return true
}

// readOpening returns nil if the SQL has no opening that is worth remembering.
func readOpening(sql []byte, d Dialect) *Statement {
	length := 0
	for kind, start, stop := d.next(sql, 0); stop <= maxOpening; kind, start, stop = d.next(sql, stop) {
		isConstant := kind == word || kind == quotedName || kind == operator || kind == Parameter || kind == punctuation && sql[start] != ';'
		if !isConstant {
			break
		}
		if sql[start] == ',' {
			length = stop
		}
	}
	if length < minOpening {
		return nil
	}
	opening := &Statement{}
	opening.reset(bytes.Clone(sql[:length]), 0)
	opening.read(afterOther, d)
	if opening.Flaw != "" {
		return nil
	}
	return opening
}
