package operations

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// The server and the proxy run as nobody, whom the server knows by peer authentication. The stranger is another OS user.
const proxyUser, stranger = "nobody", "daemon"

// asUser prepares a program to run as an OS user, for as long as the test does.
func asUser(t *testing.T, name, program string, args ...string) *exec.Cmd {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("only root can run programs as other OS users")
	}
	account, err := user.Lookup(name)
	testbed.Must(t, err)
	uid, err := strconv.Atoi(account.Uid)
	testbed.Must(t, err)
	command := exec.CommandContext(t.Context(), program, args...)
	command.Dir = "/"
	command.Env = []string{"PATH=" + os.Getenv("PATH")}
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(uid), Gid: uint32(uid)}}
	return command
}

func outputOf(command *exec.Cmd) string {
	output, _ := command.CombinedOutput() // it says how the program fared
	return string(output)
}

// A sharedHost has a folder that every OS user may read, with the program in it.
type sharedHost struct {
	*testbed.Database
	folder, program string
}

func newSharedHost(t *testing.T, access ...string) sharedHost {
	h := sharedHost{Database: testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{Access: access}), "CREATE USER nobody SUPERUSER")}
	var err error
	h.folder, err = os.MkdirTemp("/tmp", "pglockorder-users-")
	testbed.Must(t, err)
	t.Cleanup(func() { os.RemoveAll(h.folder) })
	h.program = filepath.Join(h.folder, "pglockorder")
	built, err := os.ReadFile(testbed.Binary(t))
	testbed.Must(t, errors.Join(err, os.Chmod(h.folder, 0o755), os.WriteFile(h.program, built, 0o755)))
	return h
}

func (h sharedHost) overSocket() string {
	return fmt.Sprintf("host=%s port=%d user=nobody dbname=postgres", h.Server.Dir, h.Server.Port)
}

// start runs serve or check as an OS user, and returns the proxy's addresses.
func (h sharedHost) start(t *testing.T, name, yaml string, args ...string) testbed.Event {
	config, err := os.CreateTemp(h.folder, "config")
	testbed.Must(t, err)
	_, err = config.WriteString(yaml)
	testbed.Must(t, errors.Join(err, config.Chmod(0o644), config.Close()))
	command := asUser(t, name, h.program, slices.Insert(args, 1, "--config", config.Name(), "--listen=127.0.0.1:0", "--admin=127.0.0.1:0")...)
	p := testbed.Watch(t, command)
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	testbed.Must(t, command.Start())
	t.Cleanup(func() { _ = command.Wait() }) // the test's end has stopped it
	return p.Await("listening")
}

func (h sharedHost) psql(t *testing.T, name, address string) string {
	const sql = "SELECT 'superuser: ' || current_setting('is_superuser')"
	return outputOf(asUser(t, name, filepath.Join(h.Server.Bin, "psql"), "-XAtwc", sql, as("nobody", address, "sslmode=disable")))
}

func TestPeerLoginIsOnlyForTheProxysOwnUser(t *testing.T) {
	h := newSharedHost(t, "local all nobody peer")
	for _, args := range [][]string{{"serve", "--upstream", h.overSocket()}, {"check", "--log", "--upstream", h.overSocket(), "--", "sleep", "600"}} {
		proxy := h.start(t, proxyUser, "", args...)
		testbed.Contains(t, h.psql(t, stranger, proxy.Listen), "FATAL", "another host or OS user", "allow_trust")
		testbed.Contains(t, h.psql(t, proxyUser, proxy.Listen), "superuser: on")
		testbed.Contains(t, h.psql(t, "root", proxy.Listen), "superuser: on")
	}
	open := h.start(t, proxyUser, "allow_trust: true", "serve", "--upstream", h.overSocket())
	testbed.Contains(t, h.psql(t, stranger, open.Listen), "superuser: on")
}

func TestAnotherUsersForwarderGetsNoTrust(t *testing.T) {
	h := newSharedHost(t, "host all nobody 127.0.0.1/32 trust")
	proxy := h.start(t, proxyUser, "", "serve", "--upstream", as("nobody", h.Addr, "sslmode=disable"))
	for name, want := range map[string]string{stranger: "allow_trust", proxyUser: "superuser: on"} {
		forwarder := h.start(t, name, "allow_trust: true", "serve", "--upstream", as("nobody", proxy.Listen, "sslmode=disable"))
		testbed.Contains(t, h.psql(t, "root", forwarder.Listen), want)
	}
}

func TestAdminWithoutATokenIsOnlyForTheProxysOwnUser(t *testing.T) {
	h := newSharedHost(t, "local all nobody peer")
	proxy := h.start(t, proxyUser, "", "serve", "--upstream", h.overSocket())
	status := func(name, path string) string {
		const script = `exec 3<>/dev/tcp/${0/://}; printf 'GET %s HTTP/1.0\r\nHost: %s\r\n\r\n' $1 $0 >&3; head -1 <&3`
		return outputOf(asUser(t, name, "bash", "-c", script, proxy.Admin, path))
	}
	for _, path := range []string{"/", "/live", "/api/transactions", "/api/waits", "/api/deadlocks", "/api/findings", "/api/state", "/api/parties"} {
		testbed.Contains(t, status(stranger, path), "403")
		testbed.Contains(t, status(proxyUser, path), "200")
		testbed.Contains(t, status("root", path), "200")
	}
	for _, path := range []string{"/healthz", "/readyz", "/metrics"} {
		testbed.Contains(t, status(stranger, path), "200")
	}
	testbed.Contains(t, outputOf(asUser(t, stranger, h.program, "report", "http://"+proxy.Admin)), "admin_token_file")
}
