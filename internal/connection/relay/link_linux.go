package relay

import (
	"errors"
	"io"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// A link is one proxied connection in the event-loop driver. Only the loop that has adopted it touches its non-atomic
// fields.
type link struct {
	id             uint32
	client, server side
	machine        Machine
	state          Needs
	slowOutput     Output
	started        bool
	hungUp         bool
	// served is set while it is on its loop's list for the present round.
	served bool

	owner   atomic.Pointer[loop]
	dropped atomic.Bool
}

type side struct {
	Leg
	link      *link
	fd        int
	watched   uint32
	pending   []byte // bytes that the socket would not take yet
	batched   bool   // it has a send in the loop's batch
	streaming bool   // its last read was large, so the next is not batched
	ended     bool   // nothing more can be read
	broken    bool   // nothing more can be written
}

// newLink duplicates both sockets and closes the originals, which removes them from the Go runtime's poller; that would
// otherwise wake up for them too. If the process has run out of file descriptors, it leaves them alone and returns nil.
func newLink(client, server Leg, m Machine) *link {
	k := &link{machine: m}
	k.client = side{Leg: client, link: k, fd: duplicate(client.Socket)}
	k.server = side{Leg: server, link: k, fd: duplicate(server.Socket)}
	if k.client.fd < 0 || k.server.fd < 0 {
		closeAll(k.client.fd, k.server.fd)
		return nil
	}
	for _, s := range k.both() {
		_ = s.Socket.Close() // the duplicate keeps the socket open
		s.Socket.detached = true
	}
	return k
}

// duplicate gives -1 on failure.
func duplicate(s *Socket) (fd int) {
	fd = -1
	if raw, err := s.Conn.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(original uintptr) { fd, _ = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) })
	}
	return fd
}

func (k *link) both() [2]*side { return [2]*side{&k.client, &k.server} }

func (k *link) wake() { k.owner.Load().post(k, wake) }

func (k *link) release() {
	if k.client.broken {
		// Reset the connection. A normal close would queue behind data that the server has not read, and the server would go
		// on holding the client's locks.
		_ = unix.SetsockoptLinger(k.server.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	closeAll(k.client.fd, k.server.fd)
	k.machine.Close()
}

func (s *side) wants(reading bool) (events uint32) {
	if reading && !s.ended && !s.link.state.Done {
		events = unix.EPOLLIN
	}
	if len(s.pending) > 0 {
		events |= unix.EPOLLOUT
	}
	if s == &s.link.client {
		events |= unix.EPOLLERR // a reset must be seen even while the client is not being read
	}
	return events
}

// write sends and empties one of the loop's output buffers.
func (l *loop) write(s *side, buffer *[]byte) {
	if len(*buffer) == 0 {
		return
	}
	if s.TLS == nil {
		l.batch.add(s, *buffer)
	} else {
		s.Socket.written = &l.encrypted
		_, err := s.TLS.Write(*buffer)
		s.broken = s.broken || err != nil
		l.sendEncrypted(s)
	}
	*buffer = emptied(*buffer)
}

func (l *loop) sendEncrypted(s *side) {
	if len(l.encrypted) > 0 {
		l.batch.add(s, l.encrypted)
		l.encrypted = emptied(l.encrypted)
	}
}

func emptied(buffer []byte) []byte {
	if cap(buffer) > 4*readSize {
		return nil
	}
	return buffer[:0]
}

// deliver gives received bytes to the machine. With TLS it reads until crypto/tls has nothing left, since epoll does not
// report bytes that are buffered there.
func (l *loop) deliver(s *side, data []byte) {
	if s.TLS == nil {
		l.feed(s, data)
		return
	}
	s.Socket.unread = data
	s.Socket.written = &l.encrypted
	var err error
	for err == nil {
		filled := 0
		for err == nil && filled < len(l.decrypted) {
			var n int
			n, err = s.TLS.Read(l.decrypted[filled:])
			filled += n
		}
		l.feed(s, l.decrypted[:filled])
	}
	s.Socket.unread = nil
	l.sendEncrypted(s) // the answer to a key update, or an alert
	if !errors.Is(err, wouldBlock{}) {
		l.ended(s, errors.Is(err, io.EOF))
	}
}

func (l *loop) feed(s *side, data []byte) {
	switch k := s.link; {
	case len(data) == 0:
	case s == &k.client:
		k.machine.FromClient(data, &l.out)
	default:
		k.machine.FromServer(data, &l.out)
	}
}

func (l *loop) ended(s *side, cleanly bool) {
	s.ended = true
	if k := s.link; s == &k.client && cleanly {
		k.machine.ClientClosed(&l.out)
	} else if s == &k.client {
		s.broken = true
	}
}
