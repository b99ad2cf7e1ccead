package testbed

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

// A Raw is a connection that is driven message by message.
type Raw struct {
	net.Conn
	PID uint32
	Key []byte // for a cancel request

	t       testing.TB
	replies *pgproto3.Frontend
}

// Raw logs in, and leaves the protocol to the test.
func (e Endpoint) Raw(t testing.TB, parameters ...string) *Raw {
	t.Helper()
	c := e.Connect(t, parameters...)
	c.hijacked = true
	hijacked, err := c.Hijack()
	Must(t, err)
	t.Cleanup(func() { _ = hijacked.Conn.Close() }) // the test may have closed it
	Must(t, hijacked.Conn.SetDeadline(time.Now().Add(Timeout)))
	return &Raw{Conn: hijacked.Conn, PID: hijacked.PID, Key: hijacked.SecretKey, t: t, replies: hijacked.Frontend}
}

// Encode joins messages.
func Encode(t testing.TB, messages ...pgproto3.FrontendMessage) (out []byte) {
	t.Helper()
	for _, m := range messages {
		var err error
		out, err = m.Encode(out)
		Must(t, err)
	}
	return out
}

// Send writes messages at once.
func (r *Raw) Send(messages ...pgproto3.FrontendMessage) {
	r.t.Helper()
	_, err := r.Write(Encode(r.t, messages...))
	Must(r.t, err)
}

// Receive spells the next reply, without what differs between two equal databases. The end of the connection gives "".
func (r *Raw) Receive() string {
	r.t.Helper()
	reply, err := r.replies.Receive()
	if timeout, ok := err.(net.Error); ok && timeout.Timeout() { //nolint:errorlint // pgproto3 does not wrap it
		r.t.Fatal("no reply came")
	}
	switch m := reply.(type) {
	case nil:
		return ""
	case *pgproto3.RowDescription:
		for i := range m.Fields {
			m.Fields[i].TableOID = 0
		}
	case *pgproto3.DataRow:
		return fmt.Sprintf("DataRow %q", m.Values)
	case *pgproto3.CommandComplete:
		return "CommandComplete " + string(m.CommandTag)
	case *pgproto3.ReadyForQuery:
		return "ReadyForQuery " + string(m.TxStatus)
	case *pgproto3.NotificationResponse:
		m.PID = 0
	case *pgproto3.ErrorResponse:
		return fmt.Sprintf("Error %s %v", m.Code, *m)
	case *pgproto3.NoticeResponse:
		return fmt.Sprintf("Notice %s %v", m.Code, *m)
	}
	return fmt.Sprintf("%T %[1]v", reply)[len("*pgproto3."):]
}

// Until returns the replies up to and including the first that begins with a prefix, or up to the end of the connection.
func (r *Raw) Until(prefix string) (replies []string) {
	r.t.Helper()
	for reply := r.Receive(); reply != ""; reply = r.Receive() {
		replies = append(replies, reply)
		if prefix != "" && strings.HasPrefix(reply, prefix) {
			break
		}
	}
	return replies
}
