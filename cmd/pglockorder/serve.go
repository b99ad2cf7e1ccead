package main

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"pglockorder/config"
	"pglockorder/proxy"
)

// serveFlags are doctor's too.
type serveFlags struct {
	config.Flags
	Baseline string `placeholder:"FILE" help:"The steps that enforce logs instead of rejecting."`
}

func (f *serveFlags) load() (*config.Config, error) {
	cfg, err := config.Load(f.Flags)
	if err == nil {
		cfg.Baseline = cmp.Or(f.Baseline, cfg.Baseline)
	}
	return cfg, err
}

type serveCommand struct{ serveFlags }

func (serveCommand) Help() string {
	return "SIGHUP reloads the config. SIGTERM closes each connection as it becomes idle, and exits.\n\n" +
		"  pglockorder serve --upstream postgres://watcher@db.internal/shop --state audit.json"
}

func (c *serveCommand) Run(ctx context.Context) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	// A log reader that goes away must not take the proxy with it.
	signal.Ignore(syscall.SIGPIPE)

	cfg, err := c.load()
	if err != nil {
		return err
	}
	// The event loops leave one processor to the rest of the program, so this gives them one per core.
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1)
	server, err := proxy.Start(cfg, os.Stderr)
	if err != nil {
		return err
	}
	for {
		select {
		case <-hangups:
			_ = server.Reload(c.load) // it logs a failure
		case <-ctx.Done():
			return server.Shutdown(context.Background())
		}
	}
}
