package audit_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

const (
	manyTables = 1_000
	manyShapes = 50_000
)

// BenchmarkBound sends 50,000 statement shapes on 1,000 tables through the built program, in transactions of several
// lengths. One in a hundred runs backward. It reports the peak resident memory of serve, and the least CPU time of three runs of each command.
func BenchmarkBound(b *testing.B) {
	db := testbed.NewDatabase(b, "")
	for n := range manyTables {
		db.Admin.Must(fmt.Sprintf("CREATE TABLE business_table_%d (id int PRIMARY KEY, status text, updated_at timestamptz)", n))
	}
	for _, length := range []int{2, 5, 20} {
		b.Run(fmt.Sprint(length, "-statements"), func(b *testing.B) {
			for b.Loop() {
				state := filepath.Join(b.TempDir(), "state")
				// The second run starts from the first one's state.
				var peak float64
				for range 2 {
					p := db.Serve(b, "", "--state", state)
					sendShapes(p.Connect(b), length)
					for _, path := range []string{"/", "/api/findings", "/api/state"} {
						p.Get(path)
					}
					p.Stop()
					peak = max(peak, peakMegabytes(p.Process.ProcessState))
				}
				b.ReportMetric(peak, "serve-MB")
				info, err := os.Stat(state)
				testbed.Must(b, err)
				b.ReportMetric(float64(info.Size())/1e6, "file-MB")
				for name, args := range map[string][]string{"report": {"report", state}, "html": {"report", "--format=html", state}, "suggest": {"suggest", state}} {
					best := time.Hour
					for range 3 {
						command := exec.Command(testbed.Binary(b), args...)
						testbed.Must(b, command.Run())
						best = min(best, command.ProcessState.UserTime()+command.ProcessState.SystemTime())
					}
					b.ReportMetric(best.Seconds(), name+"-cpu-s")
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func sendShapes(c *testbed.Conn, length int) {
	random := rand.New(rand.NewPCG(1, 2))
	var sql strings.Builder
	for shape := 0; shape < manyShapes; {
		tables := slices.Sorted(slices.Values(random.Perm(manyTables)[:length]))
		if random.IntN(100) == 0 {
			slices.Reverse(tables)
		}
		sql.WriteString("BEGIN;")
		for _, table := range tables {
			fmt.Fprintf(&sql, "UPDATE business_table_%d AS t%d SET status = 'paid', updated_at = now() WHERE id = 1 /* app/models/order.rb:%[2]d */;", table, shape)
			shape++
		}
		if sql.WriteString("COMMIT;"); shape%100 == 0 {
			c.Must(sql.String())
			sql.Reset()
		}
	}
}

func peakMegabytes(process *os.ProcessState) float64 {
	bytes := float64(process.SysUsage().(*syscall.Rusage).Maxrss)
	if runtime.GOOS != "darwin" {
		bytes *= 1024
	}
	return bytes / 1e6
}
