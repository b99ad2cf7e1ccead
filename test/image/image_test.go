//go:build image

// Package image builds the container image, and runs it.
package image

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// serve runs the image until the test ends, and returns its log once it listens.
func serve(t *testing.T, store string, args ...string) *testbed.Log {
	log := &testbed.Log{}
	command := exec.Command("podman", append([]string{
		"--root", store + "/root", "--runroot", store + "/run", "--storage-driver", "vfs", "--runtime", "runc",
		"--events-backend", "none", "--cgroup-manager", "cgroupfs",
		"run", "--rm", "--pull", "never", "--cap-drop", "ALL", "--ulimit", "nofile=1024", "--ulimit", "nproc=1024",
	}, args...)...)
	command.Stdout = log
	command.Stderr = log
	testbed.Must(t, command.Start())
	t.Cleanup(func() {
		testbed.Must(t, command.Process.Signal(os.Interrupt))
		if err := command.Wait(); err != nil {
			t.Errorf("%v:\n%s", err, log)
		}
	})
	testbed.Eventually(t, "it listens", func() bool { return strings.Contains(log.String(), `"listening"`) })
	return log
}

func TestImage(t *testing.T) {
	store := t.TempDir()
	if output, err := exec.Command("../../scripts/image", store).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	const image = "localhost/pglockorder"
	alone := serve(t, store, "--network", "none", image, "serve", "--upstream", "host=/none")
	testbed.Contains(t, alone.String(), `:6433"`)
	testbed.Lacks(t, alone.String(), "127.0.0.1:6433")

	db := testbed.NewDatabase(t, "CREATE TABLE seats (id int PRIMARY KEY); INSERT INTO seats VALUES (1), (2)")
	port, err := throwaway.FreePort()
	testbed.Must(t, err)
	proxy := db.Endpoint
	proxy.Addr = fmt.Sprint("127.0.0.1:", port)
	config := filepath.Join(t.TempDir(), "config")
	testbed.Must(t, os.WriteFile(config, fmt.Appendf(nil, "{upstream: %q, listen: %q, admin: off, mode: guard, state: /var/lib/pglockorder/audit.json}", db.DSN(), proxy.Addr), 0o644))
	log := serve(t, store, "--network", "host", "--volume", config+":/etc/pglockorder.yaml:ro", image, "serve", "--config", "/etc/pglockorder.yaml")
	testbed.Contains(t, log.String(), proxy.Addr)

	first, second := proxy.Connect(t, "deadlock_timeout=1min"), proxy.Connect(t, "deadlock_timeout=1min")
	first.Must("BEGIN; DELETE FROM seats WHERE id = 1")
	second.Must("BEGIN; DELETE FROM seats WHERE id = 2")
	waiting := first.Start("DELETE FROM seats WHERE id = 2")
	db.AwaitBlocked(first)
	failure := second.Fails("40P01", "DELETE FROM seats WHERE id = 1")
	waiting.Must()
	testbed.Contains(t, failure.Routine+failure.Detail, "pglockorder", "holds  seats(id=2)")
}
