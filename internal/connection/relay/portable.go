package relay

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// idleReadSize is the size of the buffer that an idle connection reads into. After a read fills it, a larger one is
// borrowed.
const idleReadSize = 2 << 10

var buffers = sync.Pool{New: func() any { return new([readSize]byte) }}

// portable is the driver that needs nothing but net.Conn.
type portable struct {
	mu      sync.Mutex
	links   map[*pumpedLink]bool
	closed  bool
	closing chan struct{}
	live    sync.WaitGroup
}

// NewPortable returns a driver with two goroutines per connection.
func NewPortable() Driver {
	d := &portable{links: map[*pumpedLink]bool{}, closing: make(chan struct{})}
	d.live.Go(d.watchForResets)
	return d
}

// watchForResets ends the links whose client has reset its connection while nothing was reading from it.
func (d *portable) watchForResets() {
	tick := time.NewTicker(time.Second / 4)
	defer tick.Stop()
	for {
		select {
		case <-d.closing:
			return
		case <-tick.C:
		}
		d.mu.Lock()
		for l := range d.links {
			if l.clientPaused.Load() && hasFailed(l.client.Socket) {
				d.live.Go(l.abort)
			}
		}
		d.mu.Unlock()
	}
}

func hasFailed(s *Socket) (failed bool) {
	if conn, isSocket := s.Conn.(syscall.Conn); isSocket {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { // it fails only if the socket is closed already
				errno, _ := syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_ERROR)
				failed = errno != 0
			})
		}
	}
	return failed
}

type pumpedLink struct {
	client, server outbox
	clientPaused   atomic.Bool // its goroutine is not in a read

	mu      sync.Mutex // guards the machine, out and closed
	changed sync.Cond
	machine Machine
	out     Output
	closed  bool
}

// An outbox lets either goroutine queue bytes for a socket without waiting for the other's write.
type outbox struct {
	Leg
	pending *[]byte // in the link's Output
	writing sync.Mutex
	spare   []byte
}

func (d *portable) Relay(client, server Leg, m Machine) {
	l := &pumpedLink{machine: m}
	l.changed.L = &l.mu
	l.client.Leg = client
	l.client.pending = &l.out.ToClient
	l.server.Leg = server
	l.server.pending = &l.out.ToServer
	l.mu.Lock()
	m.Start(func() { go l.call(nil, func() { m.Resume(false, &l.out) }) })
	l.mu.Unlock()

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		l.close()
		return
	}
	d.links[l] = true
	d.live.Go(l.pumpClient)
	d.live.Go(func() {
		l.pumpServer()
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.links, l)
	})
}

func (d *portable) Close() {
	d.mu.Lock()
	if !d.closed {
		close(d.closing)
	}
	d.closed = true
	for l := range d.links {
		l.close()
	}
	d.mu.Unlock()
	d.live.Wait()
}

// abort resets the server connection after the client has reset its own. A normal close would queue behind unread data.
func (l *pumpedLink) abort() {
	if tcp, isTCP := l.server.Socket.Conn.(*net.TCPConn); isTCP {
		_ = tcp.SetLinger(0) // it is closed either way
	}
	l.close()
}

func (l *pumpedLink) close() {
	_, _ = l.client.Socket.Close(), l.server.Socket.Close() // nothing is left to do about a failure
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.closed = true
		l.machine.Close()
		l.changed.Broadcast()
	}
}

func pump(from net.Conn, handle func([]byte)) error {
	small := make([]byte, idleReadSize)
	for {
		n, err := from.Read(small)
		if n > 0 {
			handle(small[:n])
		}
		if n == len(small) {
			large := buffers.Get().(*[readSize]byte)
			for err == nil && n >= len(small) {
				n, err = from.Read(large[:])
				if n > 0 {
					handle(large[:n])
				}
			}
			buffers.Put(large)
		}
		if err != nil {
			return err
		}
	}
}

func (l *pumpedLink) pumpClient() {
	err := pump(l.client.Conn(), func(data []byte) {
		l.clientPaused.Store(true)
		defer l.clientPaused.Store(false)
		l.call(&l.server, func() { l.machine.FromClient(data, &l.out) })
		l.mu.Lock()
		defer l.mu.Unlock()
		for l.out.Full && !l.closed {
			l.changed.Wait()
		}
	})
	if !errors.Is(err, io.EOF) {
		l.abort()
		return
	}
	l.call(&l.server, func() { l.machine.ClientClosed(&l.out) })
}

func (l *pumpedLink) pumpServer() {
	l.call(&l.client, func() { l.machine.Resume(false, &l.out) })
	// However the server's side ends, the client learns it from the close.
	_ = pump(l.server.Conn(), func(data []byte) { l.call(&l.client, func() { l.machine.FromServer(data, &l.out) }) })
	l.flush(&l.client)
	l.close()
}

// call runs step, which calls the machine, and writes the output. It blocks only on writing to own. The other outbox is
// flushed on a new goroutine, since that socket's peer may be waiting for the caller to read, which would deadlock.
func (l *pumpedLink) call(own *outbox, step func()) {
	l.mu.Lock()
	for !l.closed {
		step()
		l.changed.Broadcast()
		state := l.out.Needs
		for _, o := range [...]*outbox{&l.client, &l.server} {
			ends := o == &l.client && state.Done || o == &l.server && state.Hangup
			if o != own && (len(*o.pending) > 0 || ends) {
				go l.flush(o)
			}
		}
		l.mu.Unlock()
		if own != nil {
			l.flush(own)
		}
		if !state.Slow {
			return
		}
		step = func() { l.machine.Resume(true, &l.out) }
		l.mu.Lock()
	}
	l.mu.Unlock()
}

func (l *pumpedLink) flush(o *outbox) {
	o.writing.Lock()
	defer o.writing.Unlock()
	l.mu.Lock()
	data, state := *o.pending, l.out.Needs
	*o.pending = o.spare
	l.mu.Unlock()

	var err error
	if len(data) > 0 {
		_, err = o.Conn().Write(data)
	}
	// Keep a large buffer for the next write only if this write filled at least a quarter of it, and it is not huge.
	o.spare = data[:0]
	if cap(data) > idleReadSize && (len(data) < cap(data)/4 || cap(data) > 2*readSize) {
		o.spare = nil
	}
	// A server that refuses a write may have sent a FATAL error first, which is still to be read.
	if half, ok := o.Socket.Conn.(interface{ CloseWrite() error }); o == &l.server && state.Hangup && ok {
		_ = half.CloseWrite()
	} else if o == &l.client && (err != nil || state.Done) {
		l.close()
	}
}
