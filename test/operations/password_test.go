package operations

import (
	"os/exec"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

func (s secured) passwordLogin(t *testing.T) {
	s.Admin.Must(`CREATE USER expired PASSWORD 'pw' VALID UNTIL '2001-01-01'; CREATE USER spelled PASSWORD 'pä ﬁ';
		SET password_encryption = md5; CREATE USER with_md5 PASSWORD 'pw'`)
	p := s.start(t, s.own.Trusted(), s.proxy.Config(false)+"login: password\n")
	for _, credentials := range []string{"ann:pw", "with_md5:pw", "in_clear:pw", "spelled:p%C3%A4%20%EF%AC%81"} {
		dsn := as(credentials, p.Addr, s.proxy.Trusted())
		c := dial(t, dsn)
		c.Expect(isEncrypted, "t")
		cancelsItself(t, s.Admin, c)
		testbed.Contains(t, p.Run(t, "psql", "-XAtc", "SELECT 6 * 7", dsn), "42")
	}
	dial(t, as("ann:pw", p.Addr, s.proxy.Trusted()+"&max_protocol_version=latest")).Expect("SELECT current_user", "ann")
	for _, credentials := range []string{"ann:hunter2", "ann:", "expired:pw", "nobody:pw", "with_md5:hunter2"} {
		refused(t, as(credentials, p.Addr, s.proxy.Trusted()), "28P01")
	}
	// A client without TLS is never asked for its password.
	dial(t, as("ann:pw", p.Addr, "sslmode=disable&require_auth=scram-sha-256")).Expect("SELECT current_user", "ann")
	testbed.Lacks(t, p.Log.String(), "hunter2", "cannot log in")
}

func (s secured) loginIsCheckedAhead(t *testing.T) {
	const warning = "TLS clients with default settings cannot log in"
	p := s.start(t, s.own.Trusted(), s.proxy.Config(false))
	testbed.Eventually(t, "serve warns", func() bool { return strings.Contains(p.Log.String(), warning) })
	for login, says := range map[string]string{"relay": "FAIL  login", "password": "ok    login"} {
		config := testbed.WriteFile(t, "config.yaml", upstream(as("ann:pw", s.Addr, s.own.Trusted()))+s.proxy.Config(false)+"login: "+login)
		out, err := exec.Command(testbed.Binary(t), "doctor", "--config", config).CombinedOutput()
		testbed.Contains(t, string(out), says)
		if fails := err != nil; fails != (login == "relay") {
			t.Errorf("login: %s gave %v:\n%s", login, err, out)
		}
	}
}
