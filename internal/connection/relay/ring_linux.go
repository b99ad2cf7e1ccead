package relay

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The parts of linux/io_uring.h that sending and receiving need.
const (
	enterGetEvents   = 1
	featureSingleMap = 1
	entriesOffset    = 0x10000000
)

type opcode uint8

const (
	opSend    opcode = 26
	opReceive opcode = 27
)

type ringParameters struct {
	submissions, completions, _, _, _, features uint32
	_                                           [4]uint32
	submission                                  struct {
		_, tail, _, _, _, _, array uint32
		_                          [3]uint32
	}
	completion struct {
		head, tail, _, _, _, entries uint32
		_                            [4]uint32
	}
}

type submission struct {
	opcode        opcode
	fd            int32
	_, address    uint64
	length, flags uint32
	id            uint64
	_             [3]uint64
}

type completion struct {
	id     uint64
	result int32
	_      uint32
}

// A ring is an io_uring that makes several transfers in one system call. Each send wakes a process, which may take the
// core as soon as the call returns, so this saves context switches as well as calls. Its transfers never wait.
type ring struct {
	fd                         int
	maps                       [2][]byte
	submitted, seen, completed *atomic.Uint32
	submissions                []submission
	completions                []completion
}

// newRing fails where the kernel is too old, or a container forbids it.
func newRing(size int) (r *ring, err error) {
	var p ringParameters
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(size), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, errno
	}
	r = &ring{fd: int(fd)}
	lengths := [...]uint32{
		max(p.submission.array+4*p.submissions, p.completion.entries+p.completions*uint32(unsafe.Sizeof(completion{}))),
		p.submissions * uint32(unsafe.Sizeof(submission{})),
	}
	for i, offset := range [...]int64{0, entriesOffset} {
		if err == nil {
			r.maps[i], err = unix.Mmap(r.fd, offset, int(lengths[i]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
		}
	}
	if err != nil || p.features&featureSingleMap == 0 {
		r.close()
		return nil, errors.Join(errors.ErrUnsupported, err)
	}
	at := func(offset uint32) unsafe.Pointer { return unsafe.Pointer(&r.maps[0][offset]) }
	r.submitted = (*atomic.Uint32)(at(p.submission.tail))
	r.seen = (*atomic.Uint32)(at(p.completion.head))
	r.completed = (*atomic.Uint32)(at(p.completion.tail))
	r.submissions = unsafe.Slice((*submission)(unsafe.Pointer(&r.maps[1][0])), p.submissions)
	r.completions = unsafe.Slice((*completion)(at(p.completion.entries)), p.completions)
	for i, order := uint32(0), unsafe.Slice((*uint32)(at(p.submission.array)), p.submissions); i < p.submissions; i++ {
		order[i] = i
	}

	trial := []transfer{{fd: -1, data: []byte{0}}}
	if r.submit(opSend, trial) != 1 || trial[0].errno != unix.EBADF {
		r.close()
		return nil, fmt.Errorf("io_uring cannot send: %w", errors.ErrUnsupported)
	}
	return r, nil
}

func (r *ring) close() {
	for _, mapped := range r.maps {
		if mapped != nil {
			_ = unix.Munmap(mapped) // it fails only for a bad argument
		}
	}
	closeAll(r.fd)
}

// submit runs transfers, of which there must be no more than the ring's size. On return, transfers[:tried] have their
// outcome and the rest have not been attempted.
func (r *ring) submit(op opcode, transfers []transfer) (tried int) {
	first := r.submitted.Load()
	for i, t := range transfers {
		r.submissions[(first+uint32(i))%uint32(len(r.submissions))] = submission{
			opcode: op, fd: int32(t.fd), address: uint64(uintptr(unsafe.Pointer(&t.data[0]))), length: uint32(len(t.data)),
			flags: unix.MSG_NOSIGNAL | unix.MSG_DONTWAIT, id: uint64(i),
		}
	}
	r.submitted.Store(first + uint32(len(transfers)))
	if n, _, errno := unix.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(len(transfers)), 0, 0, 0, 0); errno == 0 {
		tried = int(n)
	}
	r.submitted.Store(first + uint32(tried)) // the rest are withdrawn

	seen := r.seen.Load()
	for range tried {
		for r.completed.Load() == seen {
			_, _, _ = unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), 0, 1, enterGetEvents, 0, 0) // the loop looks again
		}
		c := r.completions[seen%uint32(len(r.completions))]
		// The result is a count of bytes, or a negated errno.
		transfers[c.id].moved = int(max(c.result, 0))
		transfers[c.id].errno = unix.Errno(max(-c.result, 0))
		seen++
		r.seen.Store(seen)
	}
	runtime.KeepAlive(transfers)
	return tried
}
