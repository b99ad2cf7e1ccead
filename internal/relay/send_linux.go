package relay

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// maxEvents bounds the sockets that a loop serves in one round, and maxBatchedSends its sends that wait for the round's end.
	maxEvents       = 128
	maxBatchedSends = 128
	// maxBatchedSize is the size past which copying a send into the batch costs more than batching saves.
	maxBatchedSize = 4 << 10
)

// A send is one write to a socket, with its outcome.
type send struct {
	to    *side
	fd    int
	data  []byte
	sent  int
	errno unix.Errno
}

// A batch collects a round's small sends, at most one for each socket.
type batch struct {
	ring  *ring // nil if sends are made one by one
	sends []send
	bytes []byte
}

// add writes what is pending and then data, now or at the next flush.
func (b *batch) add(s *side, data []byte) {
	if s.batched || len(b.sends) == maxBatchedSends || len(b.bytes)+maxBatchedSize > readSize {
		b.flush()
	}
	switch {
	case s.broken || len(data)+len(s.pending) == 0:
		s.pending = nil
	case len(s.pending) > 0:
		p := send{to: s, fd: s.fd, data: append(s.pending, data...)}
		p.transmit()
		s.pending = p.rest()
	case b.ring != nil && len(data) <= maxBatchedSize:
		b.bytes = append(b.bytes, data...)
		b.sends = append(b.sends, send{to: s, fd: s.fd, data: b.bytes[len(b.bytes)-len(data):]})
		s.batched = true
	default:
		p := send{to: s, fd: s.fd, data: data}
		p.transmit()
		s.pending = append([]byte(nil), p.rest()...)
	}
}

func (b *batch) flush() {
	tried := 0
	if len(b.sends) > 1 {
		tried = b.ring.submit(b.sends)
	}
	for i := range b.sends {
		p := &b.sends[i]
		if i >= tried {
			p.transmit()
		}
		p.to.pending = append([]byte(nil), p.rest()...)
		p.to.batched = false
	}
	clear(b.sends)
	b.sends = b.sends[:0]
	b.bytes = b.bytes[:0]
}

// transmit skips the scheduler's bookkeeping, since the sockets never block.
func (p *send) transmit() {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(p.fd), uintptr(unsafe.Pointer(&p.data[0])), uintptr(len(p.data)), unix.MSG_NOSIGNAL, 0, 0)
	p.errno = errno
	if errno == 0 {
		p.sent = int(n)
	}
}

// rest returns what the socket may take later, and marks a socket that never will.
func (p *send) rest() []byte {
	p.to.broken = p.to.broken || p.errno != 0 && p.errno != unix.EAGAIN && p.errno != unix.EINTR
	if p.to.broken || p.sent == len(p.data) {
		return nil
	}
	return p.data[p.sent:]
}
