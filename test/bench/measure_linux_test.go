package bench

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

func setting(name string, fallback int) int {
	n, _ := strconv.Atoi(os.Getenv(name))
	return cmp.Or(n, fallback)
}

var rounds, seconds = setting("ROUNDS", 9), setting("RUN_SECONDS", 2)

// A route is a way to the database.
type route struct {
	testbed.Endpoint
	pid int // of what relays; 0 for the direct one
}

func (r route) cpu(b *testing.B) time.Duration {
	var used unix.Timespec
	if r.pid != 0 {
		const processClock = 2 // as clock_getcpuclockid makes it
		testbed.Must(b, unix.ClockGettime(int32(^r.pid<<3|processClock), &used))
	}
	return time.Duration(used.Nano())
}

// A sample is one run of pgbench. Times are in microseconds.
type sample struct{ perSecond, p99, worst, cpu float64 }

var tpsLine = regexp.MustCompile(`tps = ([\d.]+)`)

func (r route) pgbench(b *testing.B, env []string, args ...string) sample {
	dir := b.TempDir()
	command := r.Program(b, "pgbench", append([]string{"-n", "--log", "--log-prefix", filepath.Join(dir, "log")}, args...)...)
	command.Env = append(command.Env, env...)
	before := r.cpu(b)
	output, err := command.CombinedOutput()
	used := r.cpu(b) - before
	if err != nil {
		b.Fatalf("pgbench %q: %v\n%s", args, err, output)
	}
	var latencies []float64
	logs, err := filepath.Glob(filepath.Join(dir, "log*"))
	testbed.Must(b, err)
	for _, path := range logs {
		text, err := os.ReadFile(path)
		testbed.Must(b, err)
		for line := range strings.Lines(string(text)) {
			if latency, err := strconv.ParseFloat(strings.Fields(line)[2], 64); err == nil { // a failed transaction has none
				latencies = append(latencies, latency)
			}
		}
	}
	testbed.Must(b, os.RemoveAll(dir))
	slices.Sort(latencies)
	n := len(latencies)
	perSecond, err := strconv.ParseFloat(string(tpsLine.FindSubmatch(output)[1]), 64)
	testbed.Must(b, err)
	return sample{perSecond, latencies[n*99/100], latencies[n-1], float64(used.Microseconds()) / float64(n)}
}

// alternate measures each of several things once per round, starting each round with another.
func alternate(things int, measure func(thing int) sample) [][]sample {
	table := make([][]sample, rounds)
	for round := range table {
		table[round] = make([]sample, things)
		for i := range things {
			thing := (round + i) % things
			table[round][thing] = measure(thing)
		}
	}
	return table
}

func median(table [][]sample, of func(round []sample) float64) float64 {
	values := make([]float64, len(table))
	for i, round := range table {
		values[i] = of(round)
	}
	slices.Sort(values)
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}
