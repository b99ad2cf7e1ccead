package relay

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// maxEvents bounds the sockets that a loop serves in one round, and maxParcels its sends that wait for the round's end.
	maxEvents  = 128
	maxParcels = 128
	// maxParcel is the size past which copying a send into the batch costs more than batching saves.
	maxParcel = 4 << 10
)

// A parcel is one send, with its outcome.
type parcel struct {
	to    *side
	fd    int
	data  []byte
	sent  int
	errno unix.Errno
}

// A batch collects a round's small sends, at most one for each socket.
type batch struct {
	ring    *ring // nil if sends are made one by one
	parcels []parcel
	bytes   []byte
}

// send writes what is pending and then data, now or at the next flush.
func (b *batch) send(s *side, data []byte) {
	if s.batched || len(b.parcels) == maxParcels || len(b.bytes)+maxParcel > readSize {
		b.flush()
	}
	switch {
	case s.broken || len(data)+len(s.pending) == 0:
		s.pending = nil
	case len(s.pending) > 0:
		p := parcel{to: s, fd: s.fd, data: append(s.pending, data...)}
		p.transmit()
		s.pending = p.rest()
	case b.ring != nil && len(data) <= maxParcel:
		b.bytes = append(b.bytes, data...)
		b.parcels = append(b.parcels, parcel{to: s, fd: s.fd, data: b.bytes[len(b.bytes)-len(data):]})
		s.batched = true
	default:
		p := parcel{to: s, fd: s.fd, data: data}
		p.transmit()
		s.pending = append([]byte(nil), p.rest()...)
	}
}

func (b *batch) flush() {
	tried := 0
	if len(b.parcels) > 1 {
		tried = b.ring.send(b.parcels)
	}
	for i := range b.parcels {
		p := &b.parcels[i]
		if i >= tried {
			p.transmit()
		}
		p.to.pending = append([]byte(nil), p.rest()...)
		p.to.batched = false
	}
	clear(b.parcels)
	b.parcels = b.parcels[:0]
	b.bytes = b.bytes[:0]
}

// transmit skips the scheduler's bookkeeping, since the sockets never block.
func (p *parcel) transmit() {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(p.fd), uintptr(unsafe.Pointer(&p.data[0])), uintptr(len(p.data)), unix.MSG_NOSIGNAL, 0, 0)
	p.errno = errno
	if errno == 0 {
		p.sent = int(n)
	}
}

// rest returns what the socket may take later, and marks a socket that never will.
func (p *parcel) rest() []byte {
	p.to.broken = p.to.broken || p.errno != 0 && p.errno != unix.EAGAIN && p.errno != unix.EINTR
	if p.to.broken || p.sent == len(p.data) {
		return nil
	}
	return p.data[p.sent:]
}
