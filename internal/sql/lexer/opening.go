package lexer

import (
	"bytes"
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"
)

// A statement from an ORM often starts with a long list of columns, which is the same every time. That prefix, up to the last
// comma before the first literal or comment, is called its opening. The scanner caches its state at the end of an opening, and
// resumes from there when it sees the same text again. That is safe because no token spans such a comma.
const (
	minOpening = 256 // bytes; the hash of that many leading bytes picks the cache entry
	maxOpening = 8 << 10
	// When two openings hash to one cache entry, the new one replaces the old only once in this many tries, so that they do not
	// keep evicting each other.
	replaceOneIn = 1000
)

var (
	// openings is the cache. Each Statement in it has been scanned to the end of its opening, and is never modified.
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
