package main

import (
	"cmp"
	"context"
	"io"
	"os"
	"slices"

	"github.com/alecthomas/kong"

	"pglockorder/config"
	"pglockorder/internal/cli/check"
)

type checkCommand struct {
	config.Flags
	check.Criteria
	Prove                    bool     `help:"Make each predicted deadlock happen on a copy of the database, and try its fix. It needs CREATEDB."`
	Proofs                   string   `placeholder:"DIR" help:"With --prove, write an SQL script for each proof. They contain the suite's data."`
	SARIF                    string   `name:"sarif" placeholder:"FILE" help:"Also write the findings as SARIF."`
	JUnit                    string   `name:"junit" placeholder:"FILE" help:"Also write them as JUnit XML."`
	Log                      bool     `help:"Show the proxy's log among the suite's output."`
	SavepointsAsTransactions bool     `help:"For suites that wrap each test in a transaction: treat outermost savepoints as transactions."`
	SavepointDepth           uint8    `placeholder:"N" help:"The same for savepoints N deep. Django's TestCase needs 2."`
	Command                  []string `arg:"" help:"The suite, after --."`
}

func (checkCommand) Help() string {
	return "The command gets PGHOST, PGPORT and DATABASE_URL that lead through the proxy. " +
		"Without --upstream, the suite's own variables name the server; a config file never does. " +
		"Unless their flags are given, the proxy listens on a free port and has no admin page.\n\n" +
		"  pglockorder check --baseline deadlocks.json -- make test"
}

func (c *checkCommand) Run(ctx context.Context, commandLine *kong.Context) error {
	isUpstream := func(word *kong.Path) bool { return word.Flag != nil && word.Flag.Name == "upstream" && !word.Resolved }
	target, err := check.ChooseTarget(c.Upstream, c.Upstream != "" && slices.ContainsFunc(commandLine.Path, isUpstream))
	if err != nil {
		return err
	}
	// The config file may be production's. Its server, addresses, peers and state are not for a test run.
	c.Upstream = target.DSN
	c.Listen = cmp.Or(c.Listen, "127.0.0.1:0")
	c.Admin = cmp.Or(c.Admin, config.AdminOff)
	cfg, err := config.Load(c.Flags)
	if err != nil {
		return err
	}
	if cfg.ListensInFolder() {
		return &config.Error{Where: "--listen", Problem: "check needs HOST:PORT, which it puts in the suite's variables"}
	}
	cfg.State = ""
	cfg.Peers = nil
	if cfg.TLS.IsRequiredOfAll() {
		cfg.TLS.Required = nil // the suite is on this host
	}
	cfg.Checking = true
	cfg.SavepointDepth = int(c.SavepointDepth)
	if c.SavepointsAsTransactions {
		cfg.SavepointDepth = max(cfg.SavepointDepth, 1)
	}
	cfg.ForgetAfter = 0
	suite := check.Suite{Criteria: c.Criteria, Config: cfg, Target: target, Command: c.Command, State: c.State, SARIF: c.SARIF, JUnit: c.JUnit, Log: io.Discard}
	suite.Prove = c.Prove
	suite.Proofs = c.Proofs
	if c.Log {
		suite.Log = os.Stderr
	}
	return suite.Run(ctx)
}
