package operations

import (
	"io"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestUnreachableServerIsAFatalErrorThatSaysSo(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, upstream(db.DSN()))
	dead, silent := deadAddress(t), silentAddress(t)
	for config, words := range map[string]string{
		upstream(as("postgres", dead, "")):                                         dead,
		upstream("host=" + t.TempDir()):                                            ".s.PGSQL.5432",
		upstream(as("postgres", silent, "connect_timeout=1")):                      "no answer in time",
		upstream(as("postgres", silent, "")) + "limits: {login_timeout: 1s}":       "no answer in time",
		upstream(as("postgres", p.Admin, "sslmode=disable&connect_timeout=1")):     p.Admin,
		upstream(as("postgres", db.Addr, "target_session_attrs=standby")):          "no host meets target_session_attrs",
		upstream(as("postgres", dead+","+db.Addr, "target_session_attrs=standby")): "no host meets target_session_attrs",
	} {
		p.Reload(config)
		refused(t, p.DSN(), "57P03", "cannot reach the PostgreSQL server", words)
	}
	p.Reload(upstream(as("postgres", strings.Join([]string{dead, db.Addr}, ","), "")))
	c := p.Connect(t)
	cancelsItself(t, db.Admin, c)
	if n := p.Metric("pglockorder_client_connections"); n != 1 {
		t.Errorf("%v connections are counted", n)
	}
}

func TestClientsFollowTheWritableHost(t *testing.T) {
	options := throwaway.Options{Access: []string{"host all postgres 127.0.0.1/32 trust"}}
	first, second := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, options), ""), testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, options), "")
	setReadOnly := func(db *testbed.Database, on string) {
		db.Admin.Must("ALTER DATABASE postgres SET default_transaction_read_only = " + on)
	}
	hosts := first.Addr + "," + second.Addr
	start := func(attrs string) *testbed.Proxy {
		return first.Proxy(t, upstream(as("postgres", hosts, "target_session_attrs="+attrs)))
	}
	reaches := func(p *testbed.Proxy, db *testbed.Database) bool {
		c := dial(t, as("postgres", p.Addr, "sslmode=disable"))
		defer c.Close()
		return c.Value("SELECT inet_server_port()") == strconv.Itoa(db.Server.Port)
	}
	setReadOnly(first, "on")
	anyHost, writer := start("any"), start("read-write")
	if !reaches(anyHost, first) || !reaches(writer, second) || !reaches(start("read-only"), first) {
		t.Fatal("a client reached the wrong host")
	}
	cancelsItself(t, second.Admin, dial(t, as("postgres", writer.Addr, "sslmode=disable")))

	// A switchover, in which both stay up.
	setReadOnly(first, "off")
	setReadOnly(second, "on")
	testbed.Eventually(t, "clients follow", func() bool { return reaches(writer, first) })

	// A mistake in the proxy's own login leaves clients where they were.
	writer.Reload(upstream(as("nobody:wrong", hosts, "target_session_attrs=read-write")))
	if !reaches(writer, first) {
		t.Error("a client reached the read-only host")
	}
	writer.Reload(upstream(as("postgres", hosts, "target_session_attrs=read-write")))

	// A failover, which the very next client must not notice.
	setReadOnly(second, "off")
	reaches(writer, first)
	first.Server.Stop()
	if !reaches(writer, second) || !reaches(anyHost, second) {
		t.Error("a client did not reach the survivor")
	}
}

// Each connection costs PostgreSQL a process, and prefer is the default sslmode.
func TestDeclinedTLSNeedsNoSecondConnection(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	defer listener.Close()
	var logins atomic.Int32
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer near.Close()
				far, err := net.Dial("tcp", db.Addr)
				if err != nil {
					return
				}
				defer far.Close()
				go func() {
					defer near.Close() // pgconn waits for the server's close
					_, _ = io.Copy(near, far)
				}()
				sent, _ := io.ReadAll(io.TeeReader(near, far))
				if strings.HasPrefix(string(sent), "\x00\x00\x00\x08\x04\xd2\x16\x2f") && strings.Contains(string(sent), "shopper") {
					logins.Add(1)
				}
			}()
		}
	}()
	db.Proxy(t, upstream(as("postgres", listener.Addr().String(), "sslmode=prefer"))).Connect(t, "application_name=shopper").Close()
	testbed.Eventually(t, "the login follows an SSLRequest on one connection", func() bool { return logins.Load() == 1 })
}
