package operations

import (
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

const isEncrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"

// A secured server offers TLS. The role ann may use either way, only_tls and only_plain one, and watcher needs its certificate.
type secured struct {
	*testbed.Database
	own, watcher, proxy testbed.Identity
}

func TestTLS(t *testing.T) {
	s := secured{own: testbed.NewIdentity(t, "database"), watcher: testbed.NewIdentity(t, "watcher"), proxy: testbed.NewIdentity(t, "proxy")}
	s.Database = testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{
		Settings: []string{"ssl = on", "ssl_ca_file = 'clients.crt'"},
		Files:    map[string][]byte{"server.crt": s.own.Cert, "server.key": s.own.Key, "clients.crt": s.watcher.Cert},
		Access: []string{"hostssl all watcher 127.0.0.1/32 cert", "hostnossl all only_tls,watcher 127.0.0.1/32 reject", "hostssl all only_plain 127.0.0.1/32 reject",
			"hostssl all in_clear 127.0.0.1/32 password", "hostssl all with_md5 127.0.0.1/32 md5"},
	}), "CREATE USER watcher; CREATE USER in_clear PASSWORD 'pw'; CREATE USER ann PASSWORD 'pw'; CREATE USER only_tls PASSWORD 'pw'; CREATE USER only_plain PASSWORD 'pw'")
	t.Run("each pairing with SCRAM", s.pairings)
	t.Run("channel binding", s.binding)
	t.Run("login by password", s.passwordLogin)
	t.Run("serve and doctor say if clients cannot log in", s.loginIsCheckedAhead)
	t.Run("sslmode toward the server", s.sslmodes)
	t.Run("client certificate in upstream", s.clientCertificate)
	t.Run("clients on other hosts", s.otherHosts)
	t.Run("check under channel_binding=require", s.checkUnderChannelBinding)
}

func (s secured) start(t *testing.T, options, more string) *testbed.Proxy {
	return s.Proxy(t, upstream(as("ann:pw", s.Addr, options))+more)
}

func (s secured) pairings(t *testing.T) {
	toServer := map[string]string{"sslmode=disable": "f", s.own.Trusted(): "t"}
	if s.Version() >= 17 {
		toServer[s.own.Trusted()+"&sslnegotiation=direct"] = "t"
	}
	for options, encrypted := range toServer {
		p := s.start(t, options, s.proxy.Config(false))
		secure := s.proxy.Trusted()
		if encrypted == "t" {
			secure += "&channel_binding=disable"
		}
		for _, client := range []string{"sslmode=disable", secure, secure + "&sslnegotiation=direct"} {
			c := dial(t, as("ann:pw", p.Addr, client+"&require_auth=scram-sha-256"))
			c.Expect(isEncrypted, encrypted)
			if large := strings.Repeat("x", 300_000); c.Value("SELECT $1::text", large) != large {
				t.Errorf("%s to %s: a large value changed", client, options)
			}
			cancelsItself(t, s.Admin, c)
		}
		// libpq is stricter than pgx about an offer of binding.
		for _, client := range []string{"sslmode=disable", secure} {
			testbed.Contains(t, p.Run(t, "psql", "-XAtc", "SELECT 6 * 7", as("ann:pw", p.Addr, client)), "42")
		}
	}
}

func (s secured) binding(t *testing.T) {
	p := s.start(t, s.own.Trusted(), s.proxy.Config(false))
	refused(t, as("ann:pw", p.Addr, s.proxy.Trusted()), "28000", "channel_binding=disable")
	output, _ := p.Program(t, "psql", "-Xc", "SELECT 1", as("ann:pw", p.Addr, "sslmode=require")).CombinedOutput()
	testbed.Contains(t, string(output), "channel_binding=disable", "the database's own certificate")

	p = s.start(t, s.own.Trusted(), s.own.Config(false))
	bound := as("ann:pw", p.Addr, s.own.Trusted()+"&channel_binding=require")
	dial(t, bound).Expect(isEncrypted, "t")
	testbed.Contains(t, p.Run(t, "psql", "-XAtc", "SELECT 6 * 7", bound), "42")
}

func (s secured) sslmodes(t *testing.T) {
	plain := testbed.NewDatabase(t, seats)
	byName := strings.Replace(s.Addr, "127.0.0.1", "localhost", 1)
	for _, c := range []struct{ address, options, role, want string }{
		{s.Addr, "sslmode=disable", "ann", "f"},
		{s.Addr, "sslmode=allow", "ann", "f"},
		{s.Addr, "sslmode=allow", "only_tls", "t"},
		{s.Addr, "sslmode=prefer", "ann", "t"},
		{s.Addr, "sslmode=prefer", "only_plain", "f"},
		{s.Addr, "sslmode=require", "ann", "t"},
		{s.Addr, "sslmode=require", "only_plain", "28000 pg_hba.conf"},
		{byName, "sslmode=verify-ca&sslrootcert=" + s.own.CertFile, "ann", "t"},
		{s.Addr, "sslmode=verify-ca&sslrootcert=" + s.proxy.CertFile, "ann", "57P03 unknown authority"},
		{s.Addr, s.own.Trusted(), "ann", "t"},
		{byName, s.own.Trusted(), "ann", "57P03 localhost"},
		{plain.Addr, "sslmode=prefer", "postgres", "f"},
		{plain.Addr, "sslmode=require", "postgres", "57P03 does not offer TLS"},
	} {
		t.Run(fmt.Sprintf("%.19s as %s", c.options, c.role), func(t *testing.T) {
			p := s.Proxy(t, upstream(as(c.role+":pw", c.address, c.options)))
			// An older server answers 3.2 with a message of its own, ahead of any refusal.
			for _, version := range []string{"3.0", "3.2"} {
				dsn := as(c.role+":pw", p.Addr, "sslmode=disable&max_protocol_version="+version)
				if code, words, fails := strings.Cut(c.want, " "); fails {
					refused(t, dsn, code, words)
				} else {
					dial(t, dsn).Expect(isEncrypted, c.want)
				}
			}
		})
	}
}

func (s secured) clientCertificate(t *testing.T) {
	p := s.Proxy(t, upstream(as("watcher", s.Addr, s.own.Trusted()+"&sslcert="+s.watcher.CertFile+"&sslkey="+s.watcher.KeyFile)))
	testbed.Eventually(t, "the proxy itself is admitted", func() bool { return p.Metric("pglockorder_upstream_up") == 1 })
	refused(t, as("watcher", p.Addr, "sslmode=disable"), "28000", "client certificate")
}

func TestRequiredTLSRefusesPlaintextLoginsOnly(t *testing.T) {
	db, id := testbed.NewDatabase(t, seats), testbed.NewIdentity(t, "proxy")
	p := db.Proxy(t, id.Config(true))
	refused(t, p.DSN(), "28000", "requires TLS")
	c := dial(t, as("postgres", p.Addr, id.Trusted()))
	// Before version 17, libpq sends cancel requests in plaintext.
	cancels(t, db.Admin, c, func() {
		send(t, socket(t, p.Addr), &pgproto3.CancelRequest{ProcessID: c.PID(), SecretKey: c.SecretKey()})
	})
}

// A forked process that shares its parent's connection sends such records.
func TestBadTLSRecordFreesTheClientsLocks(t *testing.T) {
	db, id := testbed.NewDatabase(t, seats), testbed.NewIdentity(t, "proxy")
	c := dial(t, as("postgres", db.Proxy(t, id.Config(true)).Addr, id.Trusted()+"&dbname="+db.Name))
	c.Must("BEGIN; LOCK seats")
	_, err := c.Conn().(*tls.Conn).NetConn().Write(append([]byte{23, 3, 3, 0, 32}, make([]byte, 32)...))
	testbed.Must(t, err)
	db.Admin.Must("SELECT FROM seats")
}

func TestUnsafeStartsOfTLSAreRefused(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, testbed.NewIdentity(t, "proxy").Config(false))
	conn := socket(t, p.Addr)
	send(t, conn, &pgproto3.SSLRequest{}, startup("postgres"))
	if answer := lastWords(t, conn); !strings.HasPrefix(answer, "E") || !strings.Contains(answer, "unencrypted data") {
		t.Errorf("plaintext behind an SSLRequest was answered %q", answer)
	}
	for name, c := range map[string]struct {
		to       *testbed.Proxy
		settings *tls.Config
	}{
		"no ALPN":        {p, &tls.Config{}},
		"another ALPN":   {p, &tls.Config{NextProtos: []string{"h2"}}},
		"TLS 1.1":        {p, &tls.Config{NextProtos: []string{"postgresql"}, MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS11}},
		"no certificate": {db.Proxy(t, ""), &tls.Config{NextProtos: []string{"postgresql"}}},
	} {
		c.settings.InsecureSkipVerify = true
		before := refusals(c.to, "startup")
		if answer := lastWords(t, tls.Client(socket(t, c.to.Addr), c.settings)); answer != "" {
			t.Errorf("%s was answered %q", name, answer)
		}
		testbed.Eventually(t, name+" is counted", func() bool { return refusals(c.to, "startup") == before+1 })
	}
}

// fromAnotherHost logs in to a proxy on loopback from an address of this machine's that is not loopback.
func fromAnotherHost(t *testing.T, dsn string) error {
	addresses, err := net.InterfaceAddrs()
	testbed.Must(t, err)
	at := slices.IndexFunc(addresses, func(a net.Addr) bool { return a.(*net.IPNet).IP.To4() != nil && !a.(*net.IPNet).IP.IsLoopback() })
	if at < 0 {
		t.Skip("this machine has only loopback")
	}
	config, err := pgconn.ParseConfig(dsn)
	testbed.Must(t, err)
	config.DialFunc = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: addresses[at].(*net.IPNet).IP}}).DialContext
	conn, err := pgconn.ConnectConfig(t.Context(), config)
	if err != nil {
		return err
	}
	return conn.Close(t.Context())
}

func (s secured) otherHosts(t *testing.T) {
	certificate := fmt.Sprintf("tls: {cert: %q, key: %q}", s.proxy.CertFile, s.proxy.KeyFile)
	for _, c := range []struct{ toServer, config, client, refusal string }{
		{"sslmode=prefer", "", "sslmode=prefer", "tls.cert and tls.key, or set tls.required: false"},
		{"sslmode=require", certificate, "sslmode=disable", "sslmode=require, or set tls.required: false"},
		{"sslmode=require", certificate, "sslmode=require&channel_binding=disable", ""},
		{"sslmode=require", "tls: {required: false}", "sslmode=disable", ""},
	} {
		p := s.start(t, c.toServer, c.config)
		err := fromAnotherHost(t, as("only_tls:pw", p.Addr, c.client))
		if (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%+v: got %v", c, err)
		}
		dial(t, as("only_tls:pw", p.Addr, "sslmode=disable")) // nothing of this host's crosses a network in plaintext
	}
	testbed.Must(t, fromAnotherHost(t, as("ann:pw", s.start(t, "sslmode=disable", "").Addr, "sslmode=disable")))
}

// The server's own leg is bound by the proxy's connection, and the suite's password must not go anywhere that libpq would not send it.
func (s secured) checkUnderChannelBinding(t *testing.T) {
	for role, want := range map[string]string{"ann": "42", "in_clear": "channel_binding=require is set"} {
		check := exec.Command(testbed.Binary(t), "check", "--", "sh", "-c", s.Server.Bin+`/psql -XAtc 'SELECT 6 * 7' "$DATABASE_URL"`)
		password := map[string]string{"ann": "pw", "in_clear": "wrong"}[role]
		check.Env = append(os.Environ(), "DATABASE_URL="+as(role+":"+password, s.Addr, "sslmode=require&channel_binding=require"))
		output, _ := check.CombinedOutput()
		testbed.Contains(t, string(output), want)
	}
	// The server would have logged a wrong password, had anyone sent one.
	testbed.Lacks(t, string(s.Server.Log()), `password authentication failed for user "in_clear"`)
}

func TestReloadNeverTurnsTLSOff(t *testing.T) {
	db, id := testbed.NewDatabase(t, seats), testbed.NewIdentity(t, "proxy")
	p := db.Proxy(t, id.Config(true))
	p.Reload("order: [seats]")
	testbed.Contains(t, p.Await("reload failed, keeping the old config").Error, "cannot turn TLS off")
	refused(t, p.DSN(), "28000", "requires TLS")
	dial(t, as("postgres", p.Addr, id.Trusted()))
}
