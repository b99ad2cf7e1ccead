package wire_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"testing"

	"pglockorder/wire"
)

// A scriptedClient delivers each of its packets in reads of its own, and keeps what it is sent.
type scriptedClient struct {
	net.Conn
	packets [][]byte
	answers []byte
}

func (c *scriptedClient) Read(p []byte) (int, error) {
	if c.packets = slices.DeleteFunc(c.packets, func(p []byte) bool { return len(p) == 0 }); len(c.packets) == 0 {
		return 0, io.EOF
	}
	n := copy(p, c.packets[0])
	c.packets[0] = c.packets[0][n:]
	return n, nil
}

func (c *scriptedClient) Write(p []byte) (int, error) {
	c.answers = append(c.answers, p...)
	return len(p), nil
}

func (c *scriptedClient) Unread(data []byte) { c.packets = slices.Insert(c.packets, 0, data) }

func startupPacket(code uint32, body string) []byte {
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(8+len(body))), code), body...)
}

var (
	askSSL, askGSS = startupPacket(80877103, ""), startupPacket(80877104, "")
	hello          = startupPacket(3<<16, "user\x00ann\x00options\x00\x00\x00")
)

func TestAcceptSettlesEncryptionAndRefusesNonsense(t *testing.T) {
	for name, c := range map[string]struct {
		packets          [][]byte
		answers, refusal string
	}{
		"plain":         {packets: [][]byte{hello}},
		"byte by byte":  {packets: slices.Collect(slices.Chunk(hello, 1))},
		"both declined": {packets: [][]byte{askGSS, askSSL, hello}, answers: "NN"},
		"asked twice":   {[][]byte{askSSL, askSSL}, "N", "requested twice"},
		"smuggled":      {[][]byte{slices.Concat(askSSL, hello)}, "", "unencrypted data"},
		"too long":      {[][]byte{startupPacket(3<<16, strings.Repeat("x", wire.MaxStartup-7))}, "", "10000 bytes"},
		"too short":     {[][]byte{{0, 0, 0, 4, 0, 3, 0, 0}}, "", "invalid length"},
		"HTTP":          {[][]byte{[]byte("GET / HTTP/1.1\r\n\r\n")}, "", "invalid length"},
	} {
		client := &scriptedClient{packets: c.packets}
		startup, err := wire.Accept(t.Context(), client, nil)
		right := err == nil && bytes.Equal(startup.Packet, hello) && maps.Equal(startup.Parameters, map[string]string{"user": "ann", "options": ""})
		if c.refusal != "" {
			right = errors.As(err, new(wire.StartupError)) && strings.Contains(err.Error(), c.refusal)
		}
		if !right || string(client.answers) != c.answers {
			t.Errorf("%s: answered %q, and gave %+v, %v", name, client.answers, startup, err)
		}
	}
}

// FuzzAccept checks that an accepted packet is exactly the client's, and that nothing behind it is lost.
func FuzzAccept(f *testing.F) {
	f.Add(askGSS, askSSL, append(hello[:len(hello):len(hello)], 'Q'))
	f.Add(wire.CancelRequest([]byte("pid.key.")), []byte{}, []byte{0x16, 3, 1})
	f.Fuzz(func(t *testing.T, a, b, c []byte) {
		client := &scriptedClient{packets: [][]byte{a, b, c}}
		startup, err := wire.Accept(t.Context(), client, nil)
		if err != nil {
			return
		}
		rest, _ := io.ReadAll(client)
		sent := slices.Concat(a, b, c)[8*len(client.answers):]
		if n := len(startup.Packet); n > wire.MaxStartup || int(binary.BigEndian.Uint32(sent)) != n || !bytes.Equal(slices.Concat(startup.Packet, rest), sent) {
			t.Fatalf("%q became %q and %q", sent, startup.Packet, rest)
		}
		if startup.Cancel {
			startup.CancelPID()
		}
	})
}
