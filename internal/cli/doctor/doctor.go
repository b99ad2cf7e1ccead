// Package doctor checks a config against its database, and the server's settings that bear on deadlocks.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"pglockorder/config"
	"pglockorder/internal/audit/baseline"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/event"
	"pglockorder/internal/pool"
	"pglockorder/internal/ui/report"
	"pglockorder/internal/waits/monitor"
)

const (
	timeLimit = 30 * time.Second
	// shownNames bounds the names that one line lists.
	shownNames = 10
)

type grade string

const (
	passed grade = "ok"
	warned grade = "warn"
	failed grade = "FAIL"
)

type examination struct {
	out      io.Writer
	failures int
}

// Run prints a line for each check, with a remedy where one is needed. Only failures, not warnings, give an error.
func Run(ctx context.Context, cfg *config.Config, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	e := &examination{out: out}
	if err := e.examine(ctx, cfg); err != nil {
		e.say(failed, "connection", err.Error(), "Check the host, port, database, sslmode and credentials in upstream, and that pg_hba.conf admits this machine.")
	} else {
		e.login(ctx, cfg)
	}
	e.settings(cfg)
	if e.failures > 0 {
		return fmt.Errorf("%s failed", report.Count(e.failures, "check"))
	}
	return nil
}

func (e *examination) examine(ctx context.Context, cfg *config.Config) error {
	conn, err := pool.Connect(ctx, cfg.Upstream, "")
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := e.server(ctx, conn); err != nil {
		return err
	}
	return e.tables(ctx, conn, cfg.OrderOf(pool.DefaultDatabase(cfg.Upstream)))
}

// settings runs the checks that need no connection to the server.
func (e *examination) settings(cfg *config.Config) {
	if cfg.State != "" {
		_, err := store.Load(cfg.State)
		if errors.Is(err, fs.ErrNotExist) {
			_, err = os.Stat(filepath.Dir(cfg.State))
		}
		if err != nil {
			e.say(failed, "state", err.Error(), "serve will not start like this. Name a state file, or a new one in a folder that exists.")
		} else if err := store.CanSave(cfg.State); err != nil {
			e.say(failed, "state", "it cannot be saved: "+err.Error(), "Let the proxy's user write to the file's folder. In a container, mount the folder and not the file.")
		}
	}
	if cfg.Baseline != "" {
		if _, err := baseline.LoadToEnforce(cfg.Baseline); err != nil {
			e.say(failed, "baseline", err.Error(), "serve will not start like this. Make the file with pglockorder check --baseline FILE --update-baseline.")
		}
	}
	if ddl := cfg.For(config.ClientNames{}).DDL; ddl.RetryFor > 0 && ddl.LockTimeout == 0 {
		e.say(warned, "ddl", "retry_for is set, but no lock_timeout applies", "Set ddl.lock_timeout, or use guard or enforce, where it is 2s by default.")
	}
}

func (e *examination) say(g grade, topic, finding, remedy string) {
	fmt.Fprintf(e.out, "%-4s  %s: %s\n", g, topic, event.OneLine(finding))
	if g != passed && remedy != "" {
		fmt.Fprintf(e.out, "      Remedy: %s\n", remedy)
	}
	if g == failed {
		e.failures++
	}
}

// expect prints a check as passed if holds is true, and otherwise as a warning.
func (e *examination) expect(holds bool, topic, finding, remedy string) {
	g := warned
	if holds {
		g = passed
	}
	e.say(g, topic, finding, remedy)
}

// expectNone warns of the names in a list, if there are any.
func (e *examination) expectNone(names []string, topic, what, remedy string) {
	finding := "no " + what
	if len(names) > 0 {
		finding = what + ": " + strings.Join(names[:min(len(names), shownNames)], ", ")
	}
	if more := len(names) - shownNames; more > 0 {
		finding += fmt.Sprintf(" and %d more", more)
	}
	e.expect(len(names) == 0, topic, finding, remedy)
}

const serverSQL = `SELECT json_build_object(
	'Version', current_setting('server_version_num')::int / 10000, 'Database', current_database(), 'PID', pg_backend_pid(),
	'Signals', pg_has_role('pg_signal_backend', 'usage'), 'SeesAll', pg_has_role('pg_read_all_stats', 'usage'),
	'Closed', ARRAY(SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate AND NOT has_database_privilege(oid, 'connect') ORDER BY 1),
	'LogsWaits', current_setting('log_lock_waits'), 'Prefix', current_setting('log_line_prefix'),
	'DeadlockMillis', (SELECT setting::int FROM pg_settings WHERE name = 'deadlock_timeout'),
	'Invalid', ARRAY(SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid ORDER BY 1))`

type serverFacts struct {
	Version, DeadlockMillis     int
	PID                         uint32
	Database, LogsWaits, Prefix string
	Signals, SeesAll            bool
	Closed, Invalid             []string
}

func (e *examination) server(ctx context.Context, conn *pool.Conn) error {
	f, err := pool.Query[serverFacts](ctx, conn, serverSQL)
	if err != nil {
		return err
	}
	e.expect(f.Version >= pool.OldestTested && f.Version <= pool.NewestTested, "connection", fmt.Sprintf("PostgreSQL %d, database %s", f.Version, f.Database),
		fmt.Sprintf("Versions %d to %d are supported. Keep to shadow mode on this one.", pool.OldestTested, pool.NewestTested))
	if f.PID == conn.PID() {
		e.say(passed, "pooler", "none between the proxy and PostgreSQL", "")
	} else {
		e.say(failed, "pooler", "upstream is a pooler, or makes up process ids. Deadlocks are still counted and logged, but only their victims are explained; "+
			"guard leaves every cycle to PostgreSQL, and no wait's blockers are named",
			"Point upstream at PostgreSQL itself, and put the pooler in front of pglockorder.")
	}
	e.lockMonitor(ctx, conn, f)
	sight := map[bool]string{true: "can", false: "cannot"}[f.SeesAll]
	e.expect(f.SeesAll, "privileges", "the role "+sight+" see what other roles' sessions are doing",
		"GRANT pg_read_all_stats TO the role in upstream, so that blockers that bypass the proxy are described in full.")
	e.expectNone(f.Closed, "privileges", "databases whose catalog the role cannot read",
		"GRANT CONNECT ON DATABASE to the role in upstream, for each that clients reach through the proxy.")
	e.expect(f.LogsWaits == "on", "log_lock_waits", f.LogsWaits,
		setting("log_lock_waits", "on")+" The server's log then shows long waits that never become deadlocks.")
	timeout := time.Duration(f.DeadlockMillis) * time.Millisecond
	e.expect(timeout >= 100*time.Millisecond && timeout <= 2*time.Second, "deadlock_timeout", timeout.String(),
		setting("deadlock_timeout", "'1s'")+" Longer, and each deadlock stalls traffic that long; much shorter, and ordinary waits pay for the check.")
	e.expect(strings.Contains(f.Prefix, "%p") && strings.Contains(f.Prefix, "%a"), "log_line_prefix", fmt.Sprintf("%q", f.Prefix),
		setting("log_line_prefix", "'%m [%p] %q%u@%d %a '")+" The process id and application tie the server's log to the proxy's.")
	e.expectNone(f.Invalid, "indexes", "invalid indexes",
		"Unless one is being built now, a CONCURRENTLY command was interrupted. Run REINDEX INDEX CONCURRENTLY on it, or drop it.")
	return nil
}

func (e *examination) lockMonitor(ctx context.Context, conn *pool.Conn, f serverFacts) {
	if _, err := monitor.Read(ctx, conn); err != nil {
		e.say(failed, "monitor", "the lock monitor cannot run, so guard leaves cycles to PostgreSQL: "+err.Error(),
			"The role in upstream must reach PostgreSQL itself, and be allowed to read pg_locks.")
		return
	}
	finding := "it can read pg_locks, and cancel with pg_cancel_backend"
	if !f.Signals {
		finding = "it can read pg_locks, but cancels other roles' statements by the slower cancel request"
	}
	e.expect(f.Signals, "monitor", finding, "GRANT pg_signal_backend TO the role in upstream.")
}

// setting returns the advice for changing a server setting. It also covers managed servers, which forbid ALTER SYSTEM.
func setting(name, value string) string {
	return fmt.Sprintf("ALTER SYSTEM SET %s = %s; SELECT pg_reload_conf(); On a managed server, set %[1]s in its parameter group.", name, value)
}
