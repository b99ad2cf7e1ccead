// Package check runs a test suite through a proxy, and judges what the audit saw of it.
package check

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/report"
	"pglockorder/proxy"
)

const (
	// stragglers is how long connections that outlive the command get to finish.
	stragglers = 2 * time.Second
	// stopTime is how long an interrupted command gets before it is killed.
	stopTime = 10 * time.Second
)

// A Suite is a command to run, and what to compare its findings with.
type Suite struct {
	Config         *config.Config
	Command        []string
	Baseline       string // a file, or empty
	UpdateBaseline bool
	State          string // a file that the run is added to, or empty. What it held before is not judged.
}

// Run prints the report, and returns why the check fails.
func (s *Suite) Run(ctx context.Context) error {
	baseline, err := s.loadBaseline()
	if err != nil {
		return err
	}
	kept, err := store.Open(s.State)
	if err != nil {
		return &config.Error{Where: "--state", Problem: err.Error()}
	}
	seen, commandErr, err := s.observe(ctx)
	if err != nil {
		return err
	}
	kept.Merge(seen)
	if s.State != "" {
		if err := kept.Save(s.State); err != nil {
			return err
		}
	}
	r := predict.Analyse(seen)
	fmt.Print("\npglockorder check: ")
	if err := report.Text(os.Stdout, r); err != nil {
		return err
	}
	if seen.Wrappers > 0 && s.Config.SavepointDepth == 0 {
		fmt.Printf("\nHint: %s used savepoints and then rolled back, as when a suite wraps each test in a transaction. That makes all of a test's\n"+
			"locks seem held at once, which both invents cycles and hides them.\nIf so, pass --savepoints-as-transactions (Rails), or --savepoint-depth 2 (Django's TestCase).\n",
			report.Count(seen.Wrappers, "transaction"))
	}
	switch {
	case commandErr != nil:
		return fmt.Errorf("the command failed: %w", commandErr)
	case r.Coverage.Total() == 0:
		return errors.New("no SQL came through the proxy; have the suite use PGHOST and PGPORT or DATABASE_URL, or pass its fixed address as --listen")
	case seen.Uncatalogued():
		return errors.New("the catalog could not be read, so locks went unseen; check the credentials in upstream with pglockorder doctor")
	}
	return s.judge(r.Errors(), baseline)
}

func (s *Suite) loadBaseline() (*report.Baseline, error) {
	if s.Baseline == "" {
		return report.NewBaseline(nil), nil
	}
	baseline, err := report.LoadBaseline(s.Baseline)
	switch missing := errors.Is(err, fs.ErrNotExist); {
	case missing && s.UpdateBaseline:
		// A bad path is better known before the suite than after it.
		_, err = os.Stat(filepath.Dir(s.Baseline))
		if err == nil {
			return report.NewBaseline(nil), nil
		}
	case missing:
		err = fmt.Errorf("%w; create it with --update-baseline", err)
	case err == nil:
		return baseline, nil
	}
	return nil, &config.Error{Where: "--baseline", Problem: err.Error()}
}

func (s *Suite) judge(found []predict.Finding, baseline *report.Baseline) error {
	if s.UpdateBaseline {
		if err := report.NewBaseline(found).Save(s.Baseline); err != nil {
			return err
		}
		fmt.Printf("\n%s now accepts %s.\n", s.Baseline, report.Count(len(found), "error"))
		return nil
	}
	fresh := baseline.Unaccepted(found)
	accepted := len(found) - len(fresh)
	if accepted > 0 {
		fmt.Printf("\n%s accepts %s.\n", s.Baseline, report.Count(accepted, "error"))
	}
	if gone := len(baseline.Accepted) - accepted; gone > 0 {
		fmt.Printf("\n%s lists %s that this run did not show. --update-baseline drops what is fixed.\n", s.Baseline, report.Count(gone, "error"))
	}
	if len(fresh) == 0 {
		return nil
	}
	var list strings.Builder
	for _, f := range fresh {
		fmt.Fprintf(&list, "\n  %s [%s]: %s", f.Kind, f.ID, event.OneLine(f.Summary))
	}
	return fmt.Errorf("%s to fix, or to accept with --baseline FILE --update-baseline:%s", report.Count(len(fresh), "new error"), list.String())
}

func (s *Suite) observe(ctx context.Context) (seen *store.State, commandErr, err error) {
	server, err := proxy.Start(s.Config, os.Stderr)
	if err != nil {
		return nil, nil, err
	}
	command := exec.CommandContext(ctx, s.Command[0], s.Command[1:]...)
	command.Stdin = os.Stdin
	command.Stdout = os.Stdout
	command.Stderr = os.Stderr
	command.Env = environment(s.Config, server.Addr())
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	command.WaitDelay = stopTime
	commandErr = command.Run()

	grace, cancel := context.WithTimeout(context.Background(), stragglers)
	defer cancel()
	var state bytes.Buffer
	if err := errors.Join(server.Shutdown(grace), server.WriteState(&state)); err != nil {
		return nil, nil, err
	}
	seen, err = store.Read(&state)
	return seen, commandErr, err
}
