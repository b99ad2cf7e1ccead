package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/config"
	"pglockorder/internal/testbed/throwaway"
)

// A distantConn is a loopback connection that claims to come from another host.
type distantConn struct{ *net.TCPConn }

func (distantConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 1} }

func TestTrustedLoginFromAnotherHostNeedsAllowTrust(t *testing.T) {
	if testing.Short() {
		t.Skip("it needs PostgreSQL")
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	postgres, err := throwaway.Start(t.Context(), throwaway.Options{Access: []string{"host template1 postgres 127.0.0.1/32 trust"}})
	must(err)
	defer postgres.Remove()
	door, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(err)
	defer door.Close()

	for _, c := range []struct {
		config, database string
		distant, refused bool
	}{
		{"", "template1", true, true},
		{"", "template1", false, false},
		{"", "postgres", true, false}, // it asks for the password
		{"allow_trust: true", "template1", true, false},
	} {
		file := filepath.Join(t.TempDir(), "c.yaml")
		must(os.WriteFile(file, []byte(c.config), 0o600))
		cfg, err := config.Load(config.Flags{
			Config: file, Upstream: postgres.DSN(postgres.Addr(), "postgres"), Listen: "127.0.0.1:0", Admin: "off", Driver: os.Getenv("PGLOCKORDER_DRIVER"),
		})
		must(err)
		s, err := Start(cfg, io.Discard)
		must(err)
		address := s.Addr()
		if c.distant {
			address = door.Addr().String()
			s.open.Go(func() {
				if conn, err := door.AcceptTCP(); err == nil {
					s.greet(distantConn{conn}, true)
				}
			})
		}
		client, err := pgconn.Connect(t.Context(), postgres.DSN(address, c.database))
		if err == nil {
			err = errors.Join(client.Ping(t.Context()), client.Close(t.Context()))
		}
		refusal, ok := errors.AsType[*pgconn.PgError](err)
		if explained := ok && refusal.Code == "28000" && strings.Contains(refusal.Message, "allow_trust"); explained != c.refused || !c.refused && err != nil {
			t.Errorf("%+v: got %v", c, err)
		}
		must(s.Shutdown(context.Background()))
	}
}
