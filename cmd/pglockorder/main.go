// Command pglockorder is a PostgreSQL proxy that prevents, explains and predicts deadlocks.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"

	"pglockorder/config"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

type commandLine struct {
	Serve   serveCommand   `cmd:"" help:"Run the proxy."`
	Demo    demoCommand    `cmd:"" help:"Show what it does, on a throwaway PostgreSQL."`
	Check   checkCommand   `cmd:"" help:"Run a test suite through the proxy, and fail on potential deadlocks."`
	Report  reportCommand  `cmd:"" help:"Print the findings of state files and running proxies."`
	Suggest suggestCommand `cmd:"" help:"Print a config with the order that the least traffic breaks."`
	Doctor  doctorCommand  `cmd:"" help:"Check the config and the server's settings."`
	Version versionCommand `cmd:"" help:"Print the version."`
}

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	// The first signal asks for an orderly end, and a second has its usual effect.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)

	parser := kong.Must(&commandLine{}, kong.Name("pglockorder"), kong.DefaultEnvars("PGLOCKORDER"), kong.BindTo(ctx, (*context.Context)(nil)),
		kong.Description("A PostgreSQL proxy that prevents, explains and predicts deadlocks."), kong.ConfigureHelp(kong.HelpOptions{Compact: true}))
	command, err := parser.Parse(args)
	if err != nil {
		fmt.Fprintf(os.Stderr, "pglockorder: %v\nRun pglockorder --help for usage.\n", err)
		return exitUsage
	}
	if command.Command() == "serve" && os.Getenv("GOGC") == "" {
		go limitGarbage(ctx)
	}
	err = command.Run()
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "pglockorder:", err)
	if _, mistake := errors.AsType[*config.Error](err); mistake {
		return exitUsage
	}
	return exitFailure
}
