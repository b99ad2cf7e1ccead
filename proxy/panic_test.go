package proxy_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"pglockorder/config"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/testbed"
	"pglockorder/proxy"
)

func TestPanicInAnalysisCostsOnlyInsight(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	cfg, err := config.Load(config.Flags{
		Upstream: db.DSN(), Listen: "127.0.0.1:0", Admin: "127.0.0.1:0", Driver: os.Getenv("PGLOCKORDER_DRIVER"),
		Config: testbed.WriteFile(t, "config.yaml", "mode: enforce\norder: [seats]"),
	})
	testbed.Must(t, err)
	var log testbed.Log
	server, err := proxy.Start(cfg, &log)
	testbed.Must(t, err)
	through := testbed.Endpoint{Server: db.Server, Addr: server.Addr(), Name: db.Name}
	const crossed = "UPDATE seats SET n = 1 WHERE id = 2; " + bump

	struck, other := through.Connect(t), through.Connect(t)
	struck.Must("BEGIN")
	server.Sabotage(struck.PID())
	struck.Must(crossed)
	struck.Must("COMMIT")
	other.Fails("LK001", crossed)
	db.Admin.Expect("SELECT sum(n) FROM seats", "2")
	testbed.Contains(t, testbed.Scrape(t, server.AdminAddr()), "pglockorder_analysis_panics_total 1\n")
	struck.Close()
	testbed.Must(t, server.Shutdown(context.Background()))
	testbed.Contains(t, log.String(), "analysis panicked")
}

func TestPanicElsewhereCostsOnlyThatWork(t *testing.T) {
	t.Parallel()
	for _, work := range panics.All {
		t.Run(string(work), func(t *testing.T) {
			t.Parallel()
			db := testbed.NewDatabase(t, shop)
			state := filepath.Join(t.TempDir(), "state.json")
			cfg, err := config.Load(config.Flags{
				Upstream: db.DSN(), Listen: "127.0.0.1:0", Admin: "127.0.0.1:0", Driver: os.Getenv("PGLOCKORDER_DRIVER"), State: state,
				Config: testbed.WriteFile(t, "config.yaml", "mode: enforce\norder: [seats, late]"),
			})
			testbed.Must(t, err)
			var log testbed.Log
			var sabotaged atomic.Bool
			server, err := proxy.StartSabotaged(cfg, &log, work, &sabotaged)
			testbed.Must(t, err)
			through := testbed.Endpoint{Server: db.Server, Addr: server.Addr(), Name: db.Name}
			c := through.Connect(t)

			sabotaged.Store(true)
			c.Must("CREATE TABLE late (id int PRIMARY KEY)")
			testbed.Eventually(t, "the work panics", func() bool {
				c.Must(bump + "; DELETE FROM late; SELECT pg_sleep(0.05)")
				if other, err := testbed.Dial(t, through.DSN()); err == nil {
					other.Close()
				}
				testbed.Scrape(t, server.AdminAddr())
				return strings.Contains(log.String(), `"work panicked","work":"`+string(work))
			})
			c.Must(bump)
			sabotaged.Store(false)

			testbed.Eventually(t, "all works again", func() bool {
				return testbed.Code(through.Connect(t).Start("DELETE FROM late WHERE id = 1; "+bump).Wait()) == "LK001"
			})
			testbed.Lacks(t, testbed.Scrape(t, server.AdminAddr()), `pglockorder_panics_total{work="`+string(work)+`"} 0`)
			testbed.Must(t, server.Shutdown(context.Background()))
			if logged := strings.Count(log.String(), "work panicked"); logged > 2 {
				t.Errorf("the panic was logged %d times", logged)
			}
			_, err = store.Load(state)
			testbed.Must(t, err)
		})
	}
}
