package testbed

import (
	"bytes"
	"io"
	"net"
	"testing"
)

// Rewriting forwards connections to an address, and returns its own. In what the server sends, it replaces a text by another
// of the same length.
func Rewriting(t testing.TB, server, text, replacement string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go rewrite(client, server, []byte(text), []byte(replacement))
		}
	}()
	return listener.Addr().String()
}

func rewrite(client net.Conn, server string, text, replacement []byte) {
	defer client.Close()
	upstream, err := net.Dial("tcp", server)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(upstream, client) // either side may hang up
		_ = upstream.Close()
	}()
	buffer := make([]byte, 64<<10)
	for err == nil {
		var n int
		n, err = upstream.Read(buffer)
		_, _ = client.Write(bytes.ReplaceAll(buffer[:n], text, replacement))
	}
}
