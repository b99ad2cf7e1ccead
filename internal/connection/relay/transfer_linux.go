package relay

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// A transfer is one read or write of a socket, with its outcome.
type transfer struct {
	side  *side
	fd    int
	data  []byte
	moved int
	errno unix.Errno
}

func (s *side) transfer(data []byte) transfer { return transfer{side: s, fd: s.fd, data: data} }

func (t *transfer) send()    { t.call(unix.SYS_SENDTO, unix.MSG_NOSIGNAL) }
func (t *transfer) receive() { t.call(unix.SYS_RECVFROM, 0) }

// call makes the system call with RawSyscall6, which skips the Go scheduler's bookkeeping. That is safe since the sockets
// never block.
func (t *transfer) call(number, flags uintptr) {
	n, _, errno := unix.RawSyscall6(number, uintptr(t.fd), uintptr(unsafe.Pointer(&t.data[0])), uintptr(len(t.data)), flags, 0, 0)
	t.errno = errno
	if errno == 0 {
		t.moved = int(n)
	}
}

// mayRetry reports whether the transfer failed only for the moment.
func (t *transfer) mayRetry() bool { return t.errno == unix.EAGAIN || t.errno == unix.EINTR }
