// Package testbed gives tests a real PostgreSQL, proxies in front of it, and clients.
package testbed

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pglockorder/internal/testbed/throwaway"
)

// Timeout is how long a test waits for something that should happen.
const Timeout = time.Minute

var shared struct {
	once   sync.Once
	server *throwaway.Server
	err    error
}

// Main runs a package's tests, and then removes the server that they shared.
func Main(m *testing.M) int {
	// A developer's own settings must not lead the tests' clients elsewhere.
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(name, "PG") && name != "PG_BIN" && name != driverVariable || name == "DATABASE_URL" {
			_ = os.Unsetenv(name) // the name is valid
		}
	}
	code := m.Run()
	if shared.server != nil {
		shared.server.Remove()
	}
	return code
}

// Postgres returns the server that a package's tests share. It trusts the role postgres, and asks others for a password.
func Postgres(t testing.TB) *throwaway.Server {
	t.Helper()
	skipIfShort(t)
	shared.once.Do(func() {
		shared.server, shared.err = throwaway.Start(context.Background(), throwaway.Options{
			Settings: []string{"max_connections = 300", "max_prepared_transactions = 10", "wal_level = logical", "deadlock_timeout = 100ms", "autovacuum = off"},
			Access:   []string{"host all,replication postgres 127.0.0.0/8 trust", "local all postgres trust"},
		})
	})
	Must(t, shared.err)
	return shared.server
}

func skipIfShort(t testing.TB) {
	if testing.Short() {
		t.Skip("it needs PostgreSQL")
	}
}

// OwnPostgres starts a server for one test.
func OwnPostgres(t testing.TB, options throwaway.Options) *throwaway.Server {
	t.Helper()
	skipIfShort(t)
	server, err := throwaway.Start(context.Background(), options)
	Must(t, err)
	t.Cleanup(server.Remove)
	return server
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Contains fails the test for each part that text lacks.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// Lacks fails the test for each part that text has.
func Lacks(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q must not be in:\n%s", part, text)
		}
	}
}

// WriteFile puts a file in a folder that lasts as long as the test, and returns its path.
func WriteFile(t testing.TB, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// An Endpoint is a database at an address: the server's, or a proxy's.
type Endpoint struct {
	Server     *throwaway.Server
	Addr, Name string
}

// DSN is the superuser's URL. It ends with a query, so that "&name=value" can be added.
func (e Endpoint) DSN() string { return e.Server.DSN(e.Addr, e.Name) }

// Program prepares one of PostgreSQL's client programs, or any other with a path, to use the endpoint.
func (e Endpoint) Program(t testing.TB, program string, args ...string) *exec.Cmd {
	if !strings.Contains(program, "/") {
		program = filepath.Join(e.Server.Bin, program)
	}
	host, port, _ := strings.Cut(e.Addr, ":")
	command := exec.CommandContext(t.Context(), program, args...)
	command.Env = append(os.Environ(), "PGHOST="+host, "PGPORT="+port, "PGUSER=postgres", "PGPASSWORD="+e.Server.Password,
		"PGDATABASE="+e.Name, "PGSSLMODE=disable", "DATABASE_URL="+e.DSN())
	return command
}

// Run runs a program that must succeed, and returns its output.
func (e Endpoint) Run(t testing.TB, program string, args ...string) string {
	t.Helper()
	output, err := e.Program(t, program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, output)
	}
	return string(output)
}

// A Database belongs to one test.
type Database struct {
	Endpoint
	Admin *Conn // a direct connection
}

var databases atomic.Int64

// NewDatabase makes a database on the shared server, and runs SQL in it.
func NewDatabase(t testing.TB, schema string) *Database {
	t.Helper()
	return NewDatabaseOn(t, Postgres(t), schema)
}

// NewDatabaseOn is NewDatabase for any server.
func NewDatabaseOn(t testing.TB, server *throwaway.Server, schema string) *Database {
	t.Helper()
	db := &Database{Endpoint: Endpoint{server, server.Addr(), fmt.Sprint("test", databases.Add(1))}}
	maintenance := Endpoint{server, server.Addr(), "postgres"}.Connect(t)
	maintenance.Must("CREATE DATABASE " + db.Name)
	maintenance.Close()
	db.Admin = db.Connect(t)
	db.Admin.Must(schema)
	return db
}

// Version is the server's major version.
func (db *Database) Version() int {
	number, _ := strconv.Atoi(db.Admin.Value("SHOW server_version_num"))
	return number / 10000
}

// AwaitBlocked waits until a connection waits for a lock.
func (db *Database) AwaitBlocked(c *Conn) {
	c.t.Helper()
	// Guard goes by waitstart, which is set a moment after the wait begins.
	const sql = "SELECT count(*) FROM pg_locks WHERE pid = $1 AND NOT granted AND waitstart IS NOT NULL"
	Eventually(c.t, "a statement waits for a lock", func() bool { return db.Admin.Value(sql, c.Process()) != "0" })
}
