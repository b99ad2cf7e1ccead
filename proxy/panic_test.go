package proxy_test

import (
	"context"
	"os"
	"testing"

	"pglockorder/config"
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
