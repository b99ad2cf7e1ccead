package session

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/config"
	"pglockorder/internal/audit/record"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/connection/relay"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/event"
	"pglockorder/internal/limit/panics"
	"pglockorder/internal/pool"
	"pglockorder/internal/sql/planner"
	"pglockorder/internal/telemetry"
	"pglockorder/internal/testbed/offline"
	"pglockorder/internal/waits/monitor"
)

// An offlineHost has no server to reach, and the catalog of package offline.
type offlineHost struct {
	Host   // what needs a server is not there
	shared Shared
	schema *planner.Schema
}

func offlineServer(t testing.TB) *offlineHost {
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte("order: [t, u, v, w]\noverrides: [{match: {role: enforced}, mode: enforce, ddl: {retry_for: 1s}}]"), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg, err := config.Load(config.Flags{Upstream: "dbname=d", Config: path})
	if err != nil {
		t.Fatal(err)
	}
	log := telemetry.NewLog(io.Discard)
	h := &offlineHost{schema: offline.Schema(cfg.Order)}
	h.shared.Config.Store(cfg)
	h.shared.Reporter = telemetry.NewReporter(log, telemetry.Sources{})
	h.shared.Auditor = record.New(store.NewState(), panics.None, func() {})
	h.shared.Container = panics.None
	h.shared.Plans = planner.NewCache()
	t.Cleanup(log.Close)
	t.Cleanup(h.shared.Plans.Close)
	return h
}

func (*offlineHost) Started(*Session)                        {}
func (*offlineHost) Admitted(*Session, event.Client, []byte) {}
func (*offlineHost) Left(*Session)                           {}
func (h *offlineHost) Database(event.Client) SchemaSource    { return h }
func (h *offlineHost) Schema() *planner.Schema               { return h.schema }
func (*offlineHost) Counters() *Counters                     { return nil }
func (*offlineHost) MakeWay([]string) func()                 { return func() {} }
func (*offlineHost) Blockers(*monitor.Poll) []event.Blocker  { return nil }
func (*offlineHost) UseDatabase(context.Context, func(context.Context, *pool.Conn) error) error {
	return io.EOF
}

// A driven session is one that a test is the driver of.
type driven struct {
	*Session
	output relay.Output
}

func drive(h *offlineHost, role string) *driven {
	ready := &pgproto3.ReadyForQuery{TxStatus: 'I'}
	greeting := encode(&pgproto3.AuthenticationOk{}, ready)
	d := &driven{Session: New(&h.shared, h, map[string]string{"user": role, "database": "d"}, greeting, Login{Trusted: true})}
	d.Start(func() {})
	d.Resume(true, &d.output)
	for _, value := range (track.Defaults{track.SearchPath: "public"}) {
		d.feed(encode(&pgproto3.DataRow{Values: [][]byte{[]byte(value)}}, &pgproto3.CommandComplete{CommandTag: []byte("SHOW")}), false)
	}
	d.feed(encode(ready), false)
	d.output = relay.Output{}
	return d
}

func (d *driven) feed(data []byte, fromClient bool) {
	if fromClient {
		d.FromClient(data, &d.output)
	} else {
		d.FromServer(data, &d.output)
	}
	for d.output.Slow {
		d.Resume(true, &d.output)
	}
}
