package proxy

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/wire"
)

// A server that has been connected to is reached by its address from then on, wherever its name has moved.
func TestTheConnectedAddressOutlivesItsName(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	dsn, err := pgconn.ParseConfig(fmt.Sprintf("host=gone.invalid port=%d sslmode=disable", listener.Addr().(*net.TCPAddr).Port))
	if err != nil {
		t.Fatal(err)
	}
	h := hostsOf(dsn)[0][0]
	h.connected = listener.Addr().String()

	u := upstream{cancels: make(chan struct{}, 1)}
	go u.cancel(t.Context(), dsn, []host{h}, wire.CancelRequest(make([]byte, 8)))
	go pgconn.ConnectConfig(t.Context(), pinned(dsn, h)) //nolint:errcheck // nobody answers
	for range 2 {
		_ = listener.(*net.TCPListener).SetDeadline(time.Now().Add(time.Minute)) // Accept would fail too
		conn, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
	}
}
