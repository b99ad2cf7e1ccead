package proxy

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"pglockorder/config"
	"pglockorder/internal/catalog"
	"pglockorder/internal/relay"
	"pglockorder/internal/statement"
	"pglockorder/wire"
)

// offlineServer has no server to reach, and a catalog of the tables t, u, v and w, each with the key id.
func offlineServer(t testing.TB) *Server {
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte("order: [t, u, v, w]\noverrides: [{match: {role: enforced}, mode: enforce, ddl: {retry_for: 1s}}]"), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg, err := config.Load(config.Flags{Upstream: "dbname=d host=" + filepath.Dir(path), Config: path, Listen: "127.0.0.1:0", Admin: "off"})
	if err != nil {
		t.Fatal(err)
	}
	s, err := Start(cfg, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Shutdown(context.Background()) })
	d := s.acquire("d")
	snapshot := &catalog.Snapshot{Defaults: []catalog.Default{{Setting: "search_path=public"}}}
	for i, name := range []string{"t", "u", "v", "w"} {
		snapshot.Relations = append(snapshot.Relations, &catalog.Relation{
			OID: uint32(i + 1), Root: uint32(i + 1), Schema: "public", Name: name, Kind: catalog.PlainTable,
			Columns: []catalog.Column{{Name: "id", Type: pgtype.Int4OID}, {Name: "n", Type: pgtype.Int4OID}},
			Keys:    []catalog.UniqueKey{{Name: name + "_pkey", Primary: true, Columns: []string{"id"}}},
		})
	}
	d.schema.Store(statement.NewSchema(snapshot, cfg.Order, 1, &d.turns))
	return s
}

// A driven session is one that a test is the driver of.
type driven struct {
	*session
	output relay.Output
}

func drive(s *Server, role string) *driven {
	greeting := wire.Append(wire.Append(nil, wire.Authentication, "\x00\x00\x00\x00"), wire.ReadyForQuery, "I")
	s.admit(s.epoch.Load())
	server := &backend{host: hostsOf(s.epoch.Load().Upstream)[0][0], greeting: greeting}
	d := &driven{session: s.newSession(&wire.Startup{Parameters: map[string]string{"user": role, "database": "d"}}, server, login{local: true})}
	d.Start(func() {})
	d.Resume(true, &d.output)
	d.output.ToClient = nil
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
