package osuser

import (
	"io"
	"net"
	"testing"
)

func connect(t *testing.T, listen, dial string) (callers Identifier, client, accepted net.Conn) {
	t.Helper()
	listener, err := net.Listen("tcp", listen+":0")
	if err != nil {
		t.Skip("this machine lacks the address:", err)
	}
	defer listener.Close()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	client, err = net.Dial("tcp", dial+":"+port)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	accepted, err = listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { accepted.Close() })
	return NewIdentifier(listener), client, accepted
}

func TestOwnUserIsKnownOnEveryKindOfListener(t *testing.T) {
	for listen, dial := range map[string]string{"127.0.0.1": "127.0.0.1", "": "127.0.0.1", "0.0.0.0": "127.0.0.2", "[::1]": "[::1]"} {
		t.Run(listen, func(t *testing.T) {
			callers, _, accepted := connect(t, listen, dial)
			if got := callers.Identify(accepted); got != OwnUser {
				t.Errorf("got caller %d", got)
			}
		})
	}
}

// Anyone could otherwise send a login and a query, close the socket, and pass for root.
func TestClosedSocketIsNobodysOwn(t *testing.T) {
	callers, client, accepted := connect(t, "127.0.0.1", "127.0.0.1")
	client.Close()
	_, _ = io.ReadAll(accepted) // it returns once the close has arrived
	if got := callers.Identify(accepted); got != OtherUser {
		t.Errorf("got caller %d", got)
	}
}
