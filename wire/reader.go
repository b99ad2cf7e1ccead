// Package wire speaks PostgreSQL's protocol as a relay needs to: it frames messages without holding
// more of them than it is asked to, opens connections, and matches replies to requests.
package wire

import (
	"encoding/binary"
	"math"
)

// HeaderSize is the length of a message's type and length fields.
const HeaderSize = 5

// Endless, as a size, makes a Reader pass everything that follows.
const Endless = math.MaxInt

// A Reader splits one direction of a connection into messages. It uses the caller's buffer from Feed until Keep, which
// copies the bytes that have not been consumed.
type Reader struct {
	data    []byte
	owned   bool
	used    int // consumed bytes that precede data in the same allocation
	passing int // bytes still to come of a message that is being streamed
}

// Feed adds bytes that stay valid until Keep.
func (r *Reader) Feed(data []byte) {
	if len(r.data) == 0 {
		r.data = data
		r.owned = false
		r.used = 0
		return
	}
	r.Keep()
	r.data = append(r.data, data...)
}

// Keep copies any unconsumed bytes, so that the caller can reuse the buffer that it gave to Feed.
func (r *Reader) Keep() {
	if len(r.data) == 0 {
		r.data = nil
	} else if !r.owned {
		r.data = append([]byte(nil), r.data...)
		r.owned = true
	}
	r.shrink()
}

// shrink copies the remaining bytes to a new buffer after a large message, so that they do not keep its memory alive.
func (r *Reader) shrink() {
	const worthCopying = 256 << 10
	if r.used >= max(worthCopying, 4*len(r.data)) {
		r.data = append([]byte(nil), r.data...)
		r.used = 0
	}
}

// Buffered is the number of bytes not yet used.
func (r *Reader) Buffered() int { return len(r.data) }

// Streaming reports whether a message has been passed on only in part.
func (r *Reader) Streaming() bool { return r.passing > 0 }

// Next appends what has arrived of a streamed message to out, then reads the next header.
// The size includes the header. A length that no message can have gives Endless.
func (r *Reader) Next(out *[]byte) (kind byte, size int, ok bool) {
	if r.passing > 0 {
		r.Pass(out, r.passing)
	}
	return header(r.data)
}

// After reads the header of a later message, which starts skipped bytes into the buffered data. It consumes nothing.
func (r *Reader) After(skipped int) (kind byte, size int, ok bool) {
	return header(r.data[min(skipped, len(r.data)):])
}

func header(data []byte) (kind byte, size int, ok bool) {
	if len(data) < HeaderSize {
		return 0, 0, false
	}
	length := int32(binary.BigEndian.Uint32(data[1:]))
	if length < HeaderSize-1 {
		return data[0], Endless, true
	}
	return data[0], int(length) + 1, true
}

// Body returns the next message's body up to size, or false if less has arrived.
func (r *Reader) Body(size int) ([]byte, bool) {
	if len(r.data) < size {
		return nil, false
	}
	return r.data[HeaderSize:size:size], true
}

// Skip drops a message that has arrived whole.
func (r *Reader) Skip(size int) {
	r.data = r.data[size:]
	r.used += size
}

// Pass appends a message to out: what has arrived now, and the rest in later calls of Next.
func (r *Reader) Pass(out *[]byte, size int) {
	n := min(size, len(r.data))
	*out = append(*out, r.data[:n]...)
	r.Skip(n)
	r.passing = size - n
}

// PassAll passes the whole run of messages of one kind that comes next.
func (r *Reader) PassAll(out *[]byte, kind byte) {
	total := 0
	for total < len(r.data) {
		next, size, ok := header(r.data[total:])
		if !ok || next != kind || size == Endless && total > 0 {
			break
		}
		total += size
	}
	r.Pass(out, total)
}
