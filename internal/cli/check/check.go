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
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/config"
	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/prove"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/ui/report"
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
	Criteria
	Config  *config.Config
	Target  Target
	Command []string
	State   string // a file that the run is added to, or empty. What it held before is not judged.
	SARIF   string // these two are files to write, or empty
	JUnit   string
	Log     io.Writer // the proxy's
	Prove   bool
	Proofs  string // a directory for the scripts of proofs, or empty

	recording *prove.Recording
}

// Run prints the report, and returns why the check fails.
func (s *Suite) Run(ctx context.Context) error {
	s.Baseline = cmp.Or(s.Baseline, s.Config.Baseline)
	if err := s.Load(); err != nil {
		return err
	}
	s.Config.Baseline = ""
	if s.loaded != nil && s.loaded.HasSteps() {
		s.Config.Baseline = s.Baseline
	}
	stateFile, err := store.Share(s.State)
	if err != nil {
		return &config.Error{Where: "--state", Problem: err.Error()}
	}
	defer stateFile.Close()
	stopRecording, err := s.startRecording(ctx)
	if err != nil {
		return err
	}
	defer stopRecording()
	seen, commandErr, err := s.observe(ctx)
	if err != nil {
		return err
	}
	if err := s.prove(ctx, seen); err != nil {
		return err
	}
	if err := stateFile.Add(seen); err != nil {
		return err
	}
	r := predict.Analyse(seen)
	verdict := s.Judge(r)
	if err := s.present(r, verdict); err != nil {
		return err
	}
	if commandErr != nil {
		return fmt.Errorf("the command failed: %w", commandErr)
	}
	spots := seen.BlindSpots(time.Time{})
	for _, spot := range []store.BlindSpot{store.NoSQL, store.NoCatalog} {
		if slices.Contains(spots, spot) {
			return errors.New(describe(spot)) // such a run fails even with --no-fail-on-incomplete
		}
	}
	s.NoteBlindSpots("", spots)
	return s.Conclude(os.Stdout, r, verdict)
}

func (s *Suite) present(r *predict.Report, verdict baseline.Comparison) error {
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

// observe runs the command through a proxy, and returns what that saw and what it missed.
func (s *Suite) observe(ctx context.Context) (seen *store.State, commandErr, err error) {
	upstream := s.Config.Upstream
	_, address := pgconn.NetworkAddress(upstream.Host, upstream.Port)
	fmt.Fprintf(os.Stderr, "pglockorder check: the suite runs against %s, named by %s.\n", address, s.Target.Source)
	s.Config.RequiresSCRAM = upstream.ChannelBinding == "require" || suiteConfig(upstream).ChannelBinding == "require"

	watch, watchErr := watchForBypass(ctx, upstream)
	server, err := proxy.Start(s.Config, s.Log)
	if err != nil {
		return nil, nil, err
	}
	if s.recording != nil {
		server.Record(s.recording)
	}
	commandErr = s.runCommand(ctx, server.Addr())

	grace, cancel := context.WithTimeout(context.Background(), stragglers)
	defer cancel()
	var state bytes.Buffer
	if err := errors.Join(server.Shutdown(grace), server.WriteState(&state)); err != nil {
		return nil, nil, err
	}
	seen, err = store.Read(&state)
	if err != nil {
		return nil, nil, err
	}
	var missed []store.BlindSpot
	if watchErr == nil {
		missed, watchErr = watch.finish(ctx, server.Counters(), os.Stderr)
	}
	if watchErr != nil {
		// The suite may start and stop the server itself.
		fmt.Fprintf(os.Stderr, "pglockorder check: cannot read the server's counters, which show traffic that goes round the proxy: %v\n", watchErr)
	}
	for _, spot := range append(missed, seen.BlindSpots(time.Time{})...) {
		seen.NoteBlindSpot(spot, time.Now())
	}
	return seen, commandErr, nil
}

func (s *Suite) runCommand(ctx context.Context, proxyAddress string) error {
	command := exec.CommandContext(ctx, s.Command[0], s.Command[1:]...)
	command.Stdin = os.Stdin
	command.Stdout = os.Stdout
	command.Stderr = os.Stderr
	command.Env = environment(s.Config.Upstream, proxyAddress)
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	command.WaitDelay = stopTime
	return command.Run()
}
