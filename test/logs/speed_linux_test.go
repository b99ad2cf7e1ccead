package logs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

// BenchmarkServerLog gives pgBadger and the report command the same log of 250 MB: pgbench's statements, with deadlocks among them.
func BenchmarkServerLog(b *testing.B) {
	const size = 250 << 20
	s := startLogging(b, "log_line_prefix = '%m [%p] %q%u@%d '", "log_min_duration_statement = 0")
	s.Run(b, "pgbench", "-i", "-q")
	s.Run(b, "pgbench", "-c", "4", "-t", "500")
	deadlock(b, s.Database, s.Endpoint)
	part, path := s.text(b, "log"), filepath.Join(b.TempDir(), "postgresql.log")
	file, err := os.Create(path)
	testbed.Must(b, err)
	copies := size/len(part) + 1
	for n := range copies {
		_, err := file.WriteString(strings.ReplaceAll(part, " on transaction ", fmt.Sprint(" on transaction ", n+1)))
		testbed.Must(b, err)
	}
	testbed.Must(b, file.Close())

	measure := func(says string, program string, args ...string) (elapsed time.Duration, megabytes float64) {
		command, began := exec.Command(program, args...), time.Now()
		out, err := command.CombinedOutput()
		testbed.Must(b, err)
		testbed.Contains(b, string(out), says)
		return time.Since(began), float64(command.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) / 1024
	}
	own, memory := measure(fmt.Sprint("has ", copies, " deadlocks"), testbed.Binary(b), "report", path)
	peer, _ := measure("deadlock detected", "pgbadger", "-q", "-f", "stderr", "-p", "%m [%p] %q%u@%d ", "-x", "text", "-o", "-", path)
	b.ReportMetric(float64(peer)/float64(own), "x-pgbadger's-speed")
	b.ReportMetric(memory, "peak-MB")
}
