// Package relay moves bytes between two sockets and a state machine. It has a portable driver, with two
// goroutines per connection, and on Linux one with event loops.
package relay

import (
	"crypto/tls"
	"net"
)

// readSize is the most bytes that one read takes. Little more than that is buffered per direction when the receiver is slow.
const readSize = 64 << 10

// A Machine is the logic of one connection. A driver makes one call at a time.
// Bytes given to it are valid only during the call.
type Machine interface {
	// Start comes first. The machine may call wake from any goroutine, to have Resume called.
	Start(wake func())
	FromClient(data []byte, out *Output)
	FromServer(data []byte, out *Output)
	// ClientClosed says that the client will send no more. It may still be reading.
	ClientClosed(out *Output)
	// Resume is called after a wake, and with mayBlock set after an Output with Slow. It is also called once before the
	// server's socket is first read, so that the machine's initial output is sent even if the server has already
	// disconnected.
	Resume(mayBlock bool, out *Output)
	// Close comes last.
	Close()
}

// An Output is what a call of a machine leads to. The driver lends the buffers, and the machine appends to them.
type Output struct {
	ToClient, ToServer []byte
	Needs
}

// Needs is what a machine needs of its driver until its next call.
type Needs struct {
	Slow   bool // send the output, then call Resume where blocking delays no other connection
	Full   bool // stop reading from the client
	Hangup bool // nothing more will go to the server
	Done   bool // close the connection once the client has its output
}

// A Leg is one side of a connection.
type Leg struct {
	Socket *Socket
	TLS    *tls.Conn // over Socket; nil for plaintext
}

// Conn returns what carries the leg's plain bytes.
func (l Leg) Conn() net.Conn {
	if l.TLS != nil {
		return l.TLS
	}
	return l.Socket
}

// A Driver runs machines.
type Driver interface {
	// Relay takes over both legs and the machine, and closes all three in the end.
	Relay(client, server Leg, m Machine)
	// Close drops every connection and waits for the machines to be closed.
	Close()
}

// A Socket is a connection that an event loop can take over, underneath any TLS.
type Socket struct {
	net.Conn
	unread   []byte
	detached bool    // an event loop reads and writes for it
	written  *[]byte // where Write appends while it is detached
}

// NewSocket wraps a TCP or Unix connection.
func NewSocket(conn net.Conn) *Socket { return &Socket{Conn: conn} }

// Unread makes data the next thing to be read.
func (s *Socket) Unread(data []byte) { s.unread = append(data[:len(data):len(data)], s.unread...) }

// wouldBlock is the error from reading a detached Socket that has no data. It is a temporary net.Error, so crypto/tls keeps
// its state and can be called again.
type wouldBlock struct{}

func (wouldBlock) Error() string   { return "no more bytes have arrived" }
func (wouldBlock) Timeout() bool   { return true }
func (wouldBlock) Temporary() bool { return true }

func (s *Socket) Read(p []byte) (int, error) {
	if len(s.unread) > 0 {
		n := copy(p, s.unread)
		s.unread = s.unread[n:]
		return n, nil
	}
	if s.detached {
		return 0, wouldBlock{}
	}
	return s.Conn.Read(p)
}

func (s *Socket) Write(p []byte) (int, error) {
	if s.detached {
		*s.written = append(*s.written, p...)
		return len(p), nil
	}
	return s.Conn.Write(p)
}
