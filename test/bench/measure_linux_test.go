package bench

import (
	"cmp"
	"fmt"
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

func processTime(pid int) (time.Duration, error) {
	const processClock = 2 // as clock_getcpuclockid makes it
	var used unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|processClock), &used)
	return time.Duration(used.Nano()), err
}

func (r route) cpu(b *testing.B) time.Duration {
	if r.pid == 0 {
		return 0
	}
	used, err := processTime(r.pid)
	testbed.Must(b, err)
	return used
}

// A sample is one measurement of a route. Times are in microseconds.
type sample struct{ perSecond, p99, cpu float64 }

// A transaction is a line of pgbench's log. Times are in microseconds.
type transaction struct {
	client         int
	latency, ended float64
}

// A run is what one pgbench did: its own figure for throughput, its commits in order of time, and the relay's CPU time.
type run struct {
	perSecond float64
	commits   []transaction
	cpu       time.Duration
}

var tpsLine = regexp.MustCompile(`tps = ([\d.]+)`)

func (r route) pgbench(b *testing.B, env []string, args ...string) (result run) {
	dir := b.TempDir()
	command := r.Program(b, "pgbench", append([]string{"-n", "--log", "--log-prefix", filepath.Join(dir, "log")}, args...)...)
	command.Env = append(command.Env, env...)
	before := r.cpu(b)
	output, err := command.CombinedOutput()
	result.cpu = r.cpu(b) - before
	if err != nil {
		b.Fatalf("pgbench %q: %v\n%s", args, err, output)
	}
	logs, err := filepath.Glob(filepath.Join(dir, "log*"))
	testbed.Must(b, err)
	for _, path := range logs {
		text, err := os.ReadFile(path)
		testbed.Must(b, err)
		for line := range strings.Lines(string(text)) {
			var t transaction
			var number, script, second, microsecond int
			if _, err := fmt.Sscan(line, &t.client, &number, &t.latency, &script, &second, &microsecond); err == nil { // a failed one has no latency
				t.ended = float64(second*1e6 + microsecond)
				result.commits = append(result.commits, t)
			}
		}
	}
	testbed.Must(b, os.RemoveAll(dir))
	slices.SortFunc(result.commits, func(x, y transaction) int { return cmp.Compare(x.ended, y.ended) })
	result.perSecond, err = strconv.ParseFloat(string(tpsLine.FindSubmatch(output)[1]), 64)
	testbed.Must(b, err)
	return result
}

func sortedLatencies(commits []transaction) []float64 {
	latencies := make([]float64, len(commits))
	for i, t := range commits {
		latencies[i] = t.latency
	}
	slices.Sort(latencies)
	return latencies
}

// settled measures from the moment when every client has committed once. PgBouncer starts a backend only at a client's
// first query, so pgbench's own figure would charge that to PgBouncer alone.
func (r run) settled(b *testing.B) sample {
	from, seen := 0, map[int]bool{}
	for i, t := range r.commits {
		if !seen[t.client] {
			from, seen[t.client] = i, true
		}
	}
	counted := r.commits[from+1:]
	if len(counted) == 0 {
		b.Fatal("the run ended before every client had committed: raise RUN_SECONDS")
	}
	return sample{
		perSecond: 1e6 * float64(len(counted)) / (counted[len(counted)-1].ended - r.commits[from].ended),
		p99:       sortedLatencies(counted)[len(counted)*99/100],
		cpu:       float64(r.cpu.Microseconds()) / float64(len(r.commits)),
	}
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
