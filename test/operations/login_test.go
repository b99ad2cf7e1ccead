package operations

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestEveryPasswordMethodIsRelayed(t *testing.T) {
	server := testbed.OwnPostgres(t, throwaway.Options{Access: []string{"host all hashed 127.0.0.1/32 md5", "host all clear 127.0.0.1/32 password"}})
	db := testbed.NewDatabaseOn(t, server, `CREATE USER salted PASSWORD 'right'; CREATE USER clear PASSWORD 'right';
		SET password_encryption = md5; CREATE USER hashed PASSWORD 'right'`)
	overSocket := fmt.Sprintf("host=%s port=%d user=postgres password=%s", server.Dir, server.Port, server.Password)
	p := db.Proxy(t, "")
	for role, method := range map[string]string{"salted": "scram-sha-256", "hashed": "md5", "clear": "password"} {
		options := "sslmode=disable&require_auth=" + method
		dial(t, as(role+":right", p.Addr, options)).Expect("SELECT current_user", role)
		refused(t, as(role+":wrong", p.Addr, options), "28P01", role)
	}
	// The proxy knows this role's password, and the client does not.
	refused(t, as("postgres:wrong", p.Addr, "sslmode=disable"), "28P01")
	refused(t, strings.Replace(p.DSN(), db.Name, "nowhere", 1), "3D000")

	c := db.Proxy(t, upstream(overSocket)).Connect(t)
	c.Expect("SELECT inet_client_addr() IS NULL", "t")
	cancelsItself(t, db.Admin, c)
}

func TestProtocolVersionsAndTheirCancelRequests(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p, other := db.Proxy(t, ""), db.Proxy(t, "")
	for _, version := range []string{"3.0", "3.2"} {
		c := p.Connect(t, "max_protocol_version="+version)
		if long := len(c.SecretKey()) > 4; long != (version == "3.2" && db.Version() >= 18) {
			t.Errorf("protocol %s gave a key of %d bytes", version, len(c.SecretKey()))
		}
		cancelsItself(t, db.Admin, c)
		cancels(t, db.Admin, c, func() {
			conn := socket(t, other.Addr)
			send(t, conn, &pgproto3.CancelRequest{ProcessID: c.PID(), SecretKey: c.SecretKey()})
			lastWords(t, conn)
		})
	}
}

func TestCancelWithTheWrongKeyDoesNothing(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, "")
	c := p.Connect(t)
	db.Admin.Must("BEGIN; UPDATE seats SET holder = 'first'")
	waiting := c.Start("UPDATE seats SET holder = 'second'")
	db.AwaitBlocked(c)
	conn := socket(t, p.Addr)
	send(t, conn, &pgproto3.CancelRequest{ProcessID: c.PID(), SecretKey: append([]byte{^c.SecretKey()[0]}, c.SecretKey()[1:]...)})
	lastWords(t, conn)
	db.Admin.Must("COMMIT")
	waiting.Must()
}

func TestGSSIsDeclinedAndTheLoginGoesOn(t *testing.T) {
	conn := socket(t, testbed.NewDatabase(t, seats).Proxy(t, "").Addr)
	for _, request := range []pgproto3.FrontendMessage{&pgproto3.GSSEncRequest{}, &pgproto3.SSLRequest{}} {
		send(t, conn, request)
		if answer, err := io.ReadAll(io.LimitReader(conn, 1)); string(answer) != "N" {
			t.Fatalf("%T was answered %q, %v", request, answer, err)
		}
	}
	send(t, conn, startup("postgres"), &pgproto3.Query{String: "SELECT 'early' || ' bird'"}, &pgproto3.Terminate{})
	testbed.Contains(t, lastWords(t, conn), "early bird")
}

func TestStartupPacketIsLimited(t *testing.T) {
	p := testbed.NewDatabase(t, seats).Proxy(t, "")
	for size, want := range map[int]string{9_900: "server_version", 10_000: "the limit is 10000 bytes"} {
		conn := socket(t, p.Addr)
		send(t, conn, startup("postgres", "app.padding", strings.Repeat("x", size)), &pgproto3.Terminate{})
		testbed.Contains(t, lastWords(t, conn), want)
	}
}

func TestConnectionLimitSparesCancelRequests(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, "limits: {connections: 2}")
	a, b := p.Connect(t), p.Connect(t)
	refused(t, p.DSN(), "53300", "limits.connections is 2")
	cancelsItself(t, db.Admin, a)
	b.Close()
	testbed.Eventually(t, "the place is free", func() bool { return p.Metric("pglockorder_client_connections") == 1 })
	p.Connect(t).Expect("SELECT 1", "1")

	p.Reload("limits: {connections: 1}")
	a.Expect("SELECT 1", "1")
	refused(t, p.DSN(), "53300")
	if n := refusals(p, "limit"); n != 2 {
		t.Errorf("%v refusals were counted", n)
	}
}

func TestLoginTimeoutEndsOnlyLogins(t *testing.T) {
	p := testbed.NewDatabase(t, seats).Proxy(t, "limits: {login_timeout: 2s}")
	c := p.Connect(t)
	mute, stuck := socket(t, p.Addr), socket(t, p.Addr)
	send(t, stuck, startup("someone"))
	testbed.Contains(t, lastWords(t, stuck), "57014", "limits.login_timeout")
	lastWords(t, mute)
	testbed.Eventually(t, "both are counted", func() bool { return refusals(p, "login_timeout") == 2 })
	c.Expect("SELECT 1", "1")
}

func TestUpstreamCredentialsStayOutOfSight(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	db.Admin.Must("CREATE USER secret_watcher PASSWORD 'right' CONNECTION LIMIT 5")
	t.Cleanup(func() { db.Admin.Must("DROP USER secret_watcher") })
	p := db.Proxy(t, upstream(as("secret_watcher:hunter2", db.Addr, "sslmode=disable&target_session_attrs=read-write")))
	p.Await("cannot read the catalog")
	p.Connect(t).Expect("SELECT count(*) FROM seats", "20")
	p.Reload(upstream(as("secret_watcher:hunter2", db.Addr, "sslmode=sometimes")))
	_, page := p.Get("/")
	_, transactions := p.Get("/api/transactions")
	p.Stop()
	testbed.Contains(t, p.Log.String(), "28P01", "sslmode is invalid")
	testbed.Lacks(t, p.Log.String()+page+transactions, "hunter2", "secret_watcher")
}

func TestAdminTokenGuardsAllButHealthAndMetrics(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	withToken := func(token string) string { return "admin_token_file: " + testbed.WriteFile(t, "token", token+"\n") }
	p := db.Proxy(t, withToken("old"))
	p.Reload(withToken("new"))
	for _, p.Token = range []string{"", "old", "new"} {
		for path, open := range map[string]bool{
			"/metrics": true, "/healthz": true, "/readyz": true,
			"/": false, "/api/findings": false, "/api/deadlocks": false, "/api/transactions": false, "/api/state": false, "/api/parties": false,
		} {
			want := http.StatusUnauthorized
			if open || p.Token == "new" {
				want = http.StatusOK
			}
			if status, _ := p.Get(path); status != want {
				t.Errorf("%s with the token %q: got %d, want %d", path, p.Token, status, want)
			}
		}
	}
}
