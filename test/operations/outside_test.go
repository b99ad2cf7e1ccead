package operations

import (
	"crypto/x509"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestLibpqSeesThatTheServerIsDownAndFailsOver(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	down := db.Proxy(t, upstream(as("postgres", deadAddress(t), "")))
	answer, _ := down.Program(t, "pg_isready").CombinedOutput()
	testbed.Contains(t, string(answer), "rejecting connections")
	testbed.Contains(t, db.Run(t, "psql", "-XAtc", "SELECT 6 * 7", db.Server.DSN(down.Addr+","+db.Addr, db.Name)), "42")
}

func TestVariablesThatWouldNotBeObeyedAreRefused(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	for name, value := range map[string]string{"PGSSLCRL": "revoked.pem", "PGHOSTADDR": "127.0.0.2", "PGGSSENCMODE": "require"} {
		command := exec.Command(testbed.Binary(t), "doctor", "--upstream", db.DSN())
		command.Env = append(os.Environ(), name+"="+value)
		output, _ := command.CombinedOutput()
		if testbed.Contains(t, string(output), name); command.ProcessState.ExitCode() != 2 {
			t.Errorf("%s: status %d", name, command.ProcessState.ExitCode())
		}
	}
}

func TestThePassfileIsReadAtEachConnection(t *testing.T) {
	t.Parallel()
	db, other := testbed.NewDatabase(t, ""), testbed.NewDatabase(t, seats)
	role, passfile := "token_"+db.Name, filepath.Join(t.TempDir(), "passfile")
	db.Admin.Must("CREATE ROLE " + role + " LOGIN")
	rotate := func(token string) {
		db.Admin.Must(fmt.Sprintf("ALTER ROLE %s PASSWORD '%s'", role, token))
		testbed.Must(t, os.WriteFile(passfile, []byte("*:*:*:*:"+token+"\n"), 0o600))
	}
	rotate("first")
	p := db.Proxy(t, upstream(fmt.Sprintf("postgres://%s@%s/%s?passfile=%s", role, db.Addr, db.Name, passfile))+"mode: enforce\norder: [seats]")
	rotate("second")
	c := testbed.Endpoint{Server: db.Server, Addr: p.Addr, Name: other.Name}.Connect(t)
	c.Fails("LK001", "SELECT FROM seats WHERE id = 2 FOR UPDATE; SELECT FROM seats WHERE id = 1 FOR UPDATE")
}

func TestALabelThatIsNotUTF8CostsNoOtherTable(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "")
	name := db.Name + "_ascii"
	db.Admin.Must("CREATE DATABASE " + name + " ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
	p := db.Proxy(t, "mode: enforce\norder: [seats]")
	c := testbed.Endpoint{Server: db.Server, Addr: p.Addr, Name: name}.Connect(t, "client_encoding=SQL_ASCII")
	c.Must("CREATE TYPE mood AS ENUM ('caf\xe9'); CREATE TABLE seats (id int PRIMARY KEY, m mood); INSERT INTO seats VALUES (1), (2)")
	c.Fails("LK001", "SELECT FROM seats WHERE id = 2 FOR UPDATE; SELECT FROM seats WHERE id = 1 FOR UPDATE")
}

func TestACertificateWithOnlyACommonNameIsNamedAsTheCause(t *testing.T) {
	t.Parallel()
	own := testbed.NewIdentity(t, "127.0.0.1", func(c *x509.Certificate) { c.DNSNames, c.IPAddresses = nil, nil })
	db := testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"ssl = on"}, Files: own.ServerFiles()}), "")
	refused(t, db.Proxy(t, upstream(as("postgres", db.Addr, own.Trusted()))).DSN(), "57P03", "only a Common Name", "subjectAltName")
}
