// Package check runs a test suite through a proxy, and judges what the audit saw of it.
package check

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/report"
	"pglockorder/proxy"
)

const (
	// stragglers is how long connections that outlive the command get to finish.
	stragglers = 2 * time.Second
	// stopTime is how long an interrupted command gets before it is killed.
	stopTime = 10 * time.Second
)

// A Suite is a command to run, and what to do with its findings.
type Suite struct {
	Gate
	Config  *config.Config
	Command []string
	State   string // a file that the run is added to, or empty. What it held before is not judged.
	SARIF   string // these two are files to write, or empty
	JUnit   string
	Log     io.Writer // the proxy's
}

// Run prints the report, and returns why the check fails.
func (s *Suite) Run(ctx context.Context) error {
	s.Baseline = cmp.Or(s.Baseline, s.Config.Baseline)
	if err := s.Load(); err != nil {
		return err
	}
	s.Config.Baseline = ""
	if s.loaded != nil && !s.loaded.IsVersionOne() {
		s.Config.Baseline = s.Baseline
	}
	kept, err := store.Open(s.State)
	if err != nil {
		return &config.Error{Where: "--state", Problem: err.Error()}
	}
	seen, commandErr, err := s.observe(ctx)
	if err != nil {
		return err
	}
	if s.State != "" {
		kept.Widen()
		kept.Merge(seen)
		if err := kept.Save(s.State); err != nil {
			return err
		}
	}
	r := predict.Analyse(seen)
	verdict := s.Judge(r)
	if err := s.present(r, verdict); err != nil {
		return err
	}
	switch {
	case commandErr != nil:
		return fmt.Errorf("the command failed: %w", commandErr)
	case r.Coverage.Total() == 0:
		return errors.New("no SQL came through the proxy; have the suite use PGHOST and PGPORT or DATABASE_URL, or pass its fixed address as --listen")
	case seen.Uncatalogued():
		return errors.New("the catalog could not be read, so locks went unseen; check the credentials in upstream with pglockorder doctor")
	}
	return s.Conclude(os.Stdout, r, verdict)
}

func (s *Suite) present(r *predict.Report, verdict baseline.Verdict) error {
	fmt.Print("\npglockorder check: ")
	if err := report.Text(os.Stdout, r, report.Detail{Advice: s.Advice}); err != nil {
		return err
	}
	if wrappers := r.Original.Wrappers; wrappers > 0 && s.Config.SavepointDepth == 0 {
		fmt.Printf("\nHint: %s used savepoints and then rolled back, as when a suite wraps each test in a transaction. That makes all of a test's\n"+
			"locks seem held at once, which both invents cycles and hides them.\nIf so, pass --savepoints-as-transactions (Rails), or --savepoint-depth 2 (Django's TestCase).\n",
			report.Count(wrappers, "transaction"))
	}
	return errors.Join(
		writeFile(s.SARIF, func(w io.Writer) error { return report.SARIF(w, r, cmp.Or(s.Baseline, "README.md")) }),
		writeFile(s.JUnit, func(w io.Writer) error { return report.JUnit(w, r, verdict.Failures) }))
}

func writeFile(path string, write func(io.Writer) error) error {
	if path == "" {
		return nil
	}
	var text bytes.Buffer
	if err := write(&text); err != nil {
		return err
	}
	return os.WriteFile(path, text.Bytes(), 0o644)
}

func (s *Suite) observe(ctx context.Context) (seen *store.State, commandErr, err error) {
	server, err := proxy.Start(s.Config, s.Log)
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
