package wire

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
)

// MaxStartup is the longest start-up packet that PostgreSQL accepts.
const MaxStartup = 10_000

const (
	cancelCode   = 80877102
	sslCode      = 80877103
	gssCode      = 80877104
	tlsHandshake = 0x16
	alpn         = "postgresql"
)

// A PushbackConn is a connection that can put back bytes that were read too early.
type PushbackConn interface {
	net.Conn
	Unread(data []byte)
}

// A StartupError is a mistake in a client's start-up, to be sent to it as a FATAL error.
type StartupError string

func (r StartupError) Error() string { return string(r) }

func violation(format string, args ...any) error {
	return StartupError(fmt.Sprintf(format, args...))
}

// A Startup is a client's first packet, once encryption is settled.
type Startup struct {
	Packet     []byte
	Cancel     bool // Packet is a CancelRequest
	Parameters map[string]string
	TLS        *tls.Conn // nil for plaintext
}

// CancelPID is the process that a CancelRequest is meant for.
func (s *Startup) CancelPID() uint32 {
	c := Read(s.Packet[8:])
	return c.Uint32()
}

// CancelKey is a CancelRequest's process id and secret, as BackendKeyData gave them.
func (s *Startup) CancelKey() []byte { return s.Packet[8:] }

// CancelRequest builds the packet that cancels the session with this BackendKeyData.
func CancelRequest(key []byte) []byte { return packet(cancelCode, key) }

func packet(code uint32, body []byte) []byte {
	out := binary.BigEndian.AppendUint32(nil, uint32(8+len(body)))
	return append(binary.BigEndian.AppendUint32(out, code), body...)
}

// Accept reads a client's start-up. With a certificate it offers TLS, by SSLRequest or directly.
// The Startup is never nil, so that a StartupError can be sent over its TLS connection.
func Accept(ctx context.Context, socket PushbackConn, certificate *tls.Certificate) (*Startup, error) {
	s := &Startup{}
	asked := map[uint32]bool{}
	for {
		var conn net.Conn = socket
		if s.TLS != nil {
			conn = s.TLS
		}
		// An SSLRequest or GSSENCRequest has 8 bytes. Reading 9 shows whether the client sent unencrypted data after it.
		head := make([]byte, 9)
		n, err := io.ReadAtLeast(conn, head, 8)
		if err != nil {
			return s, err
		}
		length := binary.BigEndian.Uint32(head)
		code := binary.BigEndian.Uint32(head[4:])
		switch encrypts := code == sslCode || code == gssCode; {
		case head[0] == tlsHandshake && s.TLS == nil && len(asked) == 0:
			socket.Unread(head[:n])
			err = s.startDirectTLS(ctx, socket, certificate)
		case length < uint32(n) && !encrypts || length > MaxStartup:
			err = violation("invalid length of startup packet: the limit is %d bytes", MaxStartup)
		case !encrypts:
			return s, s.readPacket(conn, head[:n], int(length))
		case n > 8 || length != 8:
			err = violation("received unencrypted data after the request for encryption")
		case asked[code] || s.TLS != nil:
			err = violation("encryption was requested twice")
		case code == gssCode || certificate == nil:
			_, err = conn.Write([]byte{'N'})
		default:
			_, err = conn.Write([]byte{'S'})
			if err == nil {
				err = s.startTLS(ctx, socket, certificate)
			}
		}
		asked[code] = true
		if err != nil {
			return s, err
		}
	}
}

func (s *Startup) startTLS(ctx context.Context, socket net.Conn, certificate *tls.Certificate) error {
	s.TLS = tls.Server(socket, &tls.Config{
		Certificates: []tls.Certificate{*certificate}, NextProtos: []string{alpn}, MinVersion: tls.VersionTLS12,
		SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	})
	return s.TLS.HandshakeContext(ctx)
}

func (s *Startup) startDirectTLS(ctx context.Context, socket net.Conn, certificate *tls.Certificate) error {
	if certificate == nil {
		return errors.New("the client began with TLS, and no certificate is configured")
	}
	if err := s.startTLS(ctx, socket, certificate); err != nil {
		return err
	}
	if s.TLS.ConnectionState().NegotiatedProtocol != alpn {
		return errors.New("the client began with TLS, without the ALPN protocol " + alpn)
	}
	return nil
}

// readPacket reads the rest of a start-up packet. It does not check the protocol version: the server negotiates or refuses
// that.
func (s *Startup) readPacket(conn io.Reader, head []byte, length int) error {
	s.Packet = append(head, make([]byte, length-len(head))...)
	if _, err := io.ReadFull(conn, s.Packet[len(head):]); err != nil {
		return err
	}
	c := Read(s.Packet[4:])
	s.Cancel = c.Uint32() == cancelCode
	if s.Cancel {
		return nil
	}
	s.Parameters = map[string]string{}
	for len(c.Rest()) > 1 {
		name := c.Text()
		s.Parameters[string(name)] = string(c.Text())
	}
	return nil
}

// ErrNoTLS means that the server declined TLS. The connection can go on in plaintext.
var ErrNoTLS = errors.New("the server does not offer TLS")

// RequestTLS encrypts a new connection to a server.
func RequestTLS(ctx context.Context, conn net.Conn, config *tls.Config, direct bool) (*tls.Conn, error) {
	if !direct {
		answer := []byte{0}
		if _, err := conn.Write(packet(sslCode, nil)); err != nil {
			return nil, err
		}
		if _, err := io.ReadFull(conn, answer); err != nil {
			return nil, err
		}
		if answer[0] == 'N' {
			return nil, ErrNoTLS
		}
		if answer[0] != 'S' {
			return nil, errors.New("the server answered the request for TLS with an error")
		}
	}
	encrypted := tls.Client(conn, config)
	return encrypted, encrypted.HandshakeContext(ctx)
}

// ReadMessage reads one whole message of at most limit bytes from a blocking connection.
func ReadMessage(conn io.Reader, limit int) ([]byte, error) {
	message := make([]byte, HeaderSize)
	if _, err := io.ReadFull(conn, message); err != nil {
		return nil, err
	}
	_, size, _ := header(message)
	if size > limit {
		return nil, errors.New("the reply is not in PostgreSQL's protocol")
	}
	message = append(message, make([]byte, size-HeaderSize)...)
	_, err := io.ReadFull(conn, message[HeaderSize:])
	return message, err
}
