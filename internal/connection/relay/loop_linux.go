package relay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A loop serves its links from one goroutine. They borrow its buffers for the length of one event.
type loop struct {
	driver  *loops
	epoll   int
	eventFD int     // wakes the loop when its inbox has something
	sides   []*side // by descriptor

	received, decrypted []byte
	encrypted           []byte
	out                 Output
	batch               batch
	readBatch           readBatch
	served              []*link // those served in this round

	mu      sync.Mutex
	inbox   []message
	stopped bool
}

// A command is what another goroutine asks of a loop.
type command uint8

const (
	adopt command = iota // the link is new, or comes from another loop or from slow work
	wake
	quit
)

type message struct {
	link    *link
	command command
}

func newLoop(d *loops, batching bool) (*loop, error) {
	l := &loop{driver: d}
	var epollErr, eventErr error
	l.epoll, epollErr = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	l.eventFD, eventErr = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	err := errors.Join(epollErr, eventErr)
	if err == nil {
		err = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, l.eventFD, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(l.eventFD)})
	}
	if err != nil {
		closeAll(l.epoll, l.eventFD)
		return nil, fmt.Errorf("starting an event loop: %w; try --driver portable", err)
	}
	if batching {
		l.batch.ring, _ = newRing(maxBatchedSends) // without io_uring, each transfer takes its own system call
	}
	return l, nil
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd) // Linux frees it even on failure
		}
	}
}

func (l *loop) post(k *link, e command) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inbox = append(l.inbox, message{k, e})
	if len(l.inbox) == 1 && !l.stopped {
		_, _ = unix.Write(l.eventFD, binary.NativeEndian.AppendUint64(nil, 1)) // it fails only when its count overflows
	}
}

// yieldEvery is how often a loop calls runtime.Gosched. After 10 ms without yielding, the Go runtime treats a goroutine as
// long-running and keeps trying to preempt it, which is expensive.
const yieldEvery = 8 * time.Millisecond

// run serves rounds: it reads each socket that is ready once, sends what the machines gave, and then reads its inbox.
func (l *loop) run() {
	events := make([]unix.EpollEvent, maxEvents)
	for yielded := time.Now(); ; {
		n, err := unix.EpollWait(l.epoll, events, -1)
		if err != nil {
			continue // EINTR
		}
		signalled := false
		for _, e := range events[:n] {
			if s := l.sideOf(int(e.Fd)); s != nil {
				l.serve(s, e.Events)
			} else {
				signalled = signalled || int(e.Fd) == l.eventFD
			}
		}
		l.readBatched()
		// The inbox is read last, so that an event of this round cannot be applied to a new link that reuses the same
		// descriptor.
		l.endRound()
		if signalled && !l.readInbox() {
			return
		}
		if time.Since(yielded) > yieldEvery {
			runtime.Gosched()
			yielded = time.Now()
		}
	}
}

// endRound sends the round's batch, then updates what each link waits for, which depends on how much its sockets accepted.
func (l *loop) endRound() {
	l.batch.flush()
	for _, k := range l.served {
		k.served = false
		l.settle(k)
	}
	clear(l.served)
	l.served = l.served[:0]
}

func (l *loop) readInbox() (running bool) {
	var count [8]byte
	_, _ = unix.Read(l.eventFD, count[:]) // the inbox says what there is to do
	l.mu.Lock()
	messages := l.inbox
	l.inbox = nil
	l.mu.Unlock()
	for _, message := range messages {
		switch k := message.link; {
		case message.command == quit:
			l.mu.Lock()
			l.stopped = true
			l.mu.Unlock()
			closeAll(l.epoll, l.eventFD)
			if l.batch.ring != nil {
				l.batch.ring.close()
			}
			return false
		case message.command == adopt:
			l.adopt(k)
		case l.owns(k):
			// A wake for a link that this loop is not serving can be dropped: adopt resumes the link anyway.
			l.resume(k)
		}
	}
	return true
}

func (l *loop) owns(k *link) bool { return l.sideOf(k.client.fd) == &k.client }

// sideOf returns nil for a descriptor that the loop does not serve.
func (l *loop) sideOf(fd int) *side {
	if fd >= len(l.sides) {
		return nil
	}
	return l.sides[fd]
}

// adopt starts serving a link, and sends any output that its machine produced during slow work on a goroutine.
func (l *loop) adopt(k *link) {
	if l.received == nil {
		l.received = make([]byte, readSize)
		l.decrypted = make([]byte, readSize)
		l.readBatch.buffer = make([]byte, maxBatchedReads*batchedReadSize)
	}
	for _, s := range k.both() {
		for len(l.sides) <= s.fd {
			l.sides = append(l.sides, nil)
		}
		l.sides[s.fd] = s
	}
	l.out.Needs = k.slowOutput.Needs
	l.out.ToClient = append(l.out.ToClient, k.slowOutput.ToClient...)
	l.out.ToServer = append(l.out.ToServer, k.slowOutput.ToServer...)
	k.slowOutput = Output{}
	if !k.started {
		// The handshake may have read ahead.
		k.started = true
		for _, s := range [...]*side{&k.server, &k.client} {
			l.deliver(s, s.Socket.unread)
			if s.TLS == nil {
				s.Socket = nil // the descriptor is all that is needed, and an idle connection is a fifth smaller
			}
		}
	}
	l.resume(k)
}

func (l *loop) resume(k *link) {
	k.machine.Resume(false, &l.out)
	l.collect(k)
	l.endRound()
}

// leave stops serving a link, whose sockets stay open.
func (l *loop) leave(k *link) {
	for _, s := range k.both() {
		l.watch(s, 0)
		l.sides[s.fd] = nil
	}
}

// watch sets the epoll events for a socket. With none it removes the socket, since epoll would still report its errors.
func (l *loop) watch(s *side, events uint32) {
	if events == s.watched {
		return
	}
	op := unix.EPOLL_CTL_MOD
	if s.watched == 0 {
		op = unix.EPOLL_CTL_ADD
	} else if events == 0 {
		op = unix.EPOLL_CTL_DEL
	}
	s.watched = events
	if unix.EpollCtl(l.epoll, op, s.fd, &unix.EpollEvent{Events: events, Fd: int32(s.fd)}) != nil {
		s.link.dropped.Store(true)
	}
}

// serve handles what epoll says of a socket. An error or a hang-up counts for both reading and writing.
func (l *loop) serve(s *side, events uint32) {
	if events&^unix.EPOLLOUT != 0 && s.watched&unix.EPOLLIN != 0 {
		l.read(s)
	} else if events&(unix.EPOLLERR|unix.EPOLLHUP) != 0 && s == &s.link.client {
		s.broken = true
	}
	if events&^unix.EPOLLIN != 0 {
		l.batch.add(s, nil)
		l.noteServed(s.link)
	}
}

// collect takes the machine's output.
func (l *loop) collect(k *link) {
	k.state = l.out.Needs
	l.write(&k.server, &l.out.ToServer)
	l.write(&k.client, &l.out.ToClient)
	l.noteServed(k)
}

func (l *loop) noteServed(k *link) {
	if !k.served {
		k.served = true
		l.served = append(l.served, k)
	}
}

// settle decides what a link waits for next, once its output has been tried.
func (l *loop) settle(k *link) {
	if k.state.Hangup && !k.hungUp && len(k.server.pending) == 0 {
		k.hungUp = true
		_ = unix.Shutdown(k.server.fd, unix.SHUT_WR) // if the server is gone, reading shows it
	}
	if !k.state.Slow {
		l.watch(&k.client, k.client.wants(!k.state.Full && len(k.server.pending) == 0))
		l.watch(&k.server, k.server.wants(len(k.client.pending) == 0))
	}
	finished := k.state.Done || k.server.ended && !k.state.Slow
	switch home := l.driver.home(k); {
	case k.dropped.Load() || k.client.broken || finished && len(k.client.pending) == 0:
		l.leave(k)
		go func() {
			k.release() // a machine may block as it closes
			l.driver.forget(k)
		}()
	case k.state.Slow:
		l.leave(k)
		go func() {
			k.machine.Resume(true, &k.slowOutput)
			l.post(k, adopt)
		}()
	case home != l:
		l.leave(k)
		k.owner.Store(home)
		home.post(k, adopt)
	}
}
