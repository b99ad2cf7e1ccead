package doctor

import (
	"context"
	"crypto/tls"
	"io"
	"net/netip"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/config"
	"pglockorder/proxy"
)

// login starts a proxy of its own, and logs in through it as a client with default settings would, with upstream's credentials.
func (e *examination) login(ctx context.Context, cfg *config.Config) {
	if cfg.Upstream.Password == "" {
		return // a certificate or a trust line would say nothing of how applications log in
	}
	trial := *cfg
	trial.Listen = "127.0.0.1:0"
	trial.Admin = config.AdminOff
	trial.State = ""
	trial.Baseline = ""
	trial.Peers = nil
	server, err := proxy.Start(&trial, io.Discard)
	if err != nil {
		e.say(failed, "login", err.Error(), "")
		return
	}
	defer func() { _ = server.Shutdown(ctx) }() // it has no state to save

	address := netip.MustParseAddrPort(server.Addr())
	client := cfg.Upstream.Copy()
	client.Host = address.Addr().String()
	client.Port = address.Port()
	client.Fallbacks = nil
	client.ValidateConnect = nil
	client.ChannelBinding = "prefer"
	client.RequireAuth = ""
	client.SSLNegotiation = ""
	client.TLSConfig = nil
	if cfg.TLS.Certificate != nil {
		client.TLSConfig = &tls.Config{InsecureSkipVerify: true} // the proxy is this process
	}
	conn, err := pgconn.ConnectConfig(ctx, client)
	if err != nil {
		e.say(failed, "login", "a client with default settings cannot log in through the proxy: "+err.Error(), "If that is about channel binding, set login: password.")
		return
	}
	_ = conn.Close(ctx) // it has served its purpose
	e.say(passed, "login", "a client with default settings logs in through the proxy", "")
}
