package testbed

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"pglockorder/internal/testbed/throwaway"
)

// Front runs a relay for the length of the test. Its config is made for a free port, and is its last argument.
func (e Endpoint) Front(t testing.TB, config func(port int) string, program string, args ...string) (front Endpoint, pid int) {
	t.Helper()
	port, err := throwaway.FreePort()
	Must(t, err)
	command := exec.CommandContext(t.Context(), program, append(args, WriteFile(t, "config", config(port)))...)
	log := &Log{}
	command.Stdout = log
	command.Stderr = log
	Must(t, command.Start())
	t.Cleanup(func() {
		_ = command.Wait()
		if t.Failed() { // the test's end has killed it
			t.Logf("%s:\n%s", program, log)
		}
	})
	e.Addr = fmt.Sprint("127.0.0.1:", port)
	Eventually(t, program+" listens", func() bool {
		conn, err := net.Dial("tcp", e.Addr)
		return err == nil && conn.Close() == nil
	})
	return e, command.Process.Pid
}

// PgBouncer puts one in front of the endpoint, with some lines of its [pgbouncer] section.
func (e Endpoint) PgBouncer(t testing.TB, settings string) (front Endpoint, pid int) {
	t.Helper()
	var asUser []string
	if os.Geteuid() == 0 {
		asUser = []string{"-u", "nobody"}
	}
	return e.Front(t, func(port int) string {
		return fmt.Sprintf("[databases]\n%s = host=%s user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %d\nunix_socket_dir =\nauth_type = any\n%s\n",
			e.Name, strings.Replace(e.Addr, ":", " port=", 1), port, settings)
	}, "pgbouncer", asUser...)
}
