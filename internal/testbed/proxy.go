package testbed

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/event"
	"pglockorder/proxy"
)

// driverVariable picks the driver of every proxy that the tests start.
const driverVariable = "PGLOCKORDER_DRIVER"

// A Proxy is a running proxy in front of a test's database: InProcess, or else a Process.
type Proxy struct {
	Endpoint
	Admin, ConfigFile string
	Token             string // sent with admin requests
	Log               *Log
	InProcess         *proxy.Server
	Process           *exec.Cmd

	t      testing.TB
	reload func()
	stop   func()
}

// Proxy starts a proxy in this process. The config is YAML, and may set its own upstream. Hooks set what YAML cannot.
func (db *Database) Proxy(t testing.TB, yaml string, hooks ...func(*config.Config)) *Proxy {
	t.Helper()
	p, flags := db.newProxy(t, yaml)
	load := func() (*config.Config, error) { return config.Load(flags) }
	cfg, err := load()
	Must(t, err)
	cfg.Checking = true // on a busy machine, a first read of the catalog can take longer than a statement waits for it
	for _, hook := range hooks {
		hook(cfg)
	}
	server, err := proxy.Start(cfg, p.Log)
	Must(t, err)
	p.InProcess = server
	p.Addr = server.Addr()
	p.Admin = server.AdminAddr()
	p.reload = func() { _ = server.Reload(load) } // the log says how it went
	p.stopWith(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
		defer cancel()
		if err := server.Shutdown(ctx); err != nil {
			t.Error(err)
		}
	})
	return p
}

// Serve starts the built program. Stop sends it SIGTERM, and waits.
func (db *Database) Serve(t testing.TB, yaml string, args ...string) *Proxy {
	t.Helper()
	p, flags := db.newProxy(t, yaml)
	p.Process = exec.Command(Binary(t), append([]string{
		"serve", "--upstream=" + flags.Upstream, "--config", flags.Config, "--listen", flags.Listen, "--admin", flags.Admin,
	}, args...)...)
	p.Process.Stderr = p.Log
	Must(t, p.Process.Start())
	p.reload = func() { Must(t, p.Process.Process.Signal(syscall.SIGHUP)) }
	p.stopWith(func() {
		_ = p.Process.Process.Signal(syscall.SIGTERM) // the test may have ended it
		_ = p.Process.Wait()                          // ProcessState has the outcome
	})
	listening := p.Await("listening")
	p.Addr = listening.Listen
	p.Admin = listening.Admin
	return p
}

// Watch collects the log of a proxy that the test is about to start in its own way.
func Watch(t testing.TB, command *exec.Cmd) *Proxy {
	p := &Proxy{t: t, Log: &Log{}, Process: command}
	command.Stderr = p.Log
	return p
}

func (db *Database) newProxy(t testing.TB, yaml string) (*Proxy, config.Flags) {
	p := &Proxy{Endpoint: db.Endpoint, t: t, Log: &Log{}, ConfigFile: WriteFile(t, "pglockorder.yaml", yaml)}
	flags := config.Flags{Config: p.ConfigFile, Listen: "127.0.0.1:0", Admin: "127.0.0.1:0", Driver: os.Getenv(driverVariable)}
	if !strings.Contains(yaml, "upstream:") {
		flags.Upstream = db.DSN()
	}
	return p, flags
}

func (p *Proxy) stopWith(stop func()) {
	p.stop = sync.OnceFunc(stop)
	p.t.Cleanup(func() {
		p.stop()
		if log := p.Log.String(); strings.Contains(log, "panic") || strings.Contains(log, "DATA RACE") || p.t.Failed() {
			p.t.Errorf("the proxy's log:\n%.8000s", log)
		}
	})
}

// Stop ends the proxy, after which its log is complete.
func (p *Proxy) Stop() { p.stop() }

// Reload replaces the config file, and returns once the proxy has read it, for better or worse.
func (p *Proxy) Reload(yaml string) {
	p.t.Helper()
	outcomes := func() int {
		return len(p.Events("config reloaded")) + len(p.Events("reload failed, keeping the old config"))
	}
	before := outcomes()
	Must(p.t, os.WriteFile(p.ConfigFile, []byte(yaml), 0o600))
	p.reload()
	Eventually(p.t, "the config is read again", func() bool { return outcomes() > before })
}

var built struct {
	once sync.Once
	path string
	err  error
}

// Binary builds the program, without the race detector, and returns its path. It goes when the shared server does.
func Binary(t testing.TB) string {
	t.Helper()
	dir := Postgres(t).Dir
	if path := os.Getenv("TEST_PROGRAM"); path != "" {
		return path // make has built it, once for all packages
	}
	built.once.Do(func() {
		built.path = filepath.Join(dir, "pglockorder")
		build := exec.Command("go", "build", "-buildvcs=false", "-o", built.path, "pglockorder/cmd/pglockorder")
		build.Stderr = os.Stderr
		built.err = build.Run()
	})
	Must(t, built.err)
	return built.path
}

// A Log collects what a proxy writes.
type Log struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *Log) Write(text []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(text)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// An Event is a line of the log, with the fields of all kinds of line.
type Event struct {
	event.Client
	ID                                   event.ID
	Msg, Listen, Admin, Error, Problem   string
	Rule, Action, Fix, Source, Statement string
	Requested, Held                      event.ShownLock
	Victim                               uint32
	Cycle                                []event.Party
	Attempt                              int
	Wants                                event.ShownLock
	Waited                               float64
	Root                                 event.RootBlocker
	Blockers                             []event.Blocker
}

// Events returns the lines written so far that have a msg.
func (p *Proxy) Events(msg string) (events []Event) {
	for line := range strings.Lines(p.Log.String()) {
		var e Event
		if strings.Contains(line, msg) && json.Unmarshal([]byte(line), &e) == nil && e.Msg == msg {
			events = append(events, e)
		}
	}
	return events
}

// Await returns the first line with a msg, once there is one.
func (p *Proxy) Await(msg string) Event {
	p.t.Helper()
	Eventually(p.t, "the log has "+msg, func() bool { return len(p.Events(msg)) > 0 })
	return p.Events(msg)[0]
}

// Get asks the admin server, and returns the status and the body.
func (p *Proxy) Get(path string) (int, string) {
	p.t.Helper()
	request, err := http.NewRequest(http.MethodGet, "http://"+p.Admin+path, nil)
	Must(p.t, err)
	request.Close = true
	if p.Token != "" {
		request.Header.Set("Authorization", "Bearer "+p.Token)
	}
	response, err := (&http.Client{Timeout: Timeout}).Do(request)
	Must(p.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	Must(p.t, err)
	return response.StatusCode, string(body)
}

// Metric sums the series whose name and labels begin with a prefix, such as `pglockorder_deadlocks_total{source="proxy"`.
func (p *Proxy) Metric(prefix string) (sum float64) {
	p.t.Helper()
	_, body := p.Get("/metrics")
	for line := range strings.Lines(body) {
		if strings.HasPrefix(line, prefix) {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			Must(p.t, err)
			sum += value
		}
	}
	return sum
}

// Report returns /api/findings.
func (p *Proxy) Report() (r predict.Report) {
	p.t.Helper()
	_, body := p.Get("/api/findings")
	Must(p.t, json.Unmarshal([]byte(body), &r))
	return r
}

// Scrape returns the metrics of any admin address.
func Scrape(t testing.TB, admin string) string {
	t.Helper()
	_, body := (&Proxy{Admin: admin, t: t}).Get("/metrics")
	return body
}
