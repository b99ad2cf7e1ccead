// Package logs has real servers write their logs in each format, and gives those to the report command.
package logs

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/serverlog"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const schema = `CREATE TABLE orders (id int PRIMARY KEY, note text); INSERT INTO orders VALUES (1);
	CREATE TABLE payments (LIKE orders INCLUDING ALL); INSERT INTO payments VALUES (1)`

// The two transactions. The second has a statement of several lines, and one that the log cuts.
var (
	checkout = [2]string{"UPDATE orders SET note = 'hunter2' WHERE id = 1 /* checkout.rb:41 */", "UPDATE payments\n   SET note = 'a \"b\", c'\n WHERE id = 1"}
	refund   = [2]string{"DELETE FROM payments WHERE id = 1 /* refund.go:17 */", "UPDATE orders SET note = 'x' WHERE id = 1" + strings.Repeat(" AND note IS DISTINCT FROM 'y'", 50)}
)

// deadlock has checkout lose to refund.
func deadlock(t testing.TB, db *testbed.Database, through testbed.Endpoint) {
	winner, victim := through.Connect(t), through.Connect(t)
	for _, sql := range []string{"SET deadlock_timeout = '1min'", "BEGIN", refund[0]} {
		winner.Must(sql)
	}
	for _, sql := range []string{"SET deadlock_timeout = '10ms'", "BEGIN", checkout[0]} {
		victim.Must(sql)
	}
	waiting := winner.Start(refund[1])
	db.AwaitBlocked(winner)
	victim.Fails("40P01", checkout[1])
	waiting.Must()
	winner.Must("ROLLBACK")
	victim.Must("ROLLBACK")
}

// A loggingServer writes its log to files.
type loggingServer struct{ *testbed.Database }

func startLogging(t testing.TB, settings ...string) loggingServer {
	settings = append(settings, "logging_collector = on", "log_filename = 'server.log'", "log_timezone = 'UTC'")
	return loggingServer{testbed.NewDatabaseOn(t, testbed.OwnPostgres(t, throwaway.Options{Settings: settings}), schema)}
}

// text returns a log file, once it has all that has happened.
func (s loggingServer) text(t testing.TB, extension string) (text string) {
	s.Admin.Fails("42703", "SELECT the_end")
	testbed.Eventually(t, "the log is written", func() bool {
		content, _ := os.ReadFile(filepath.Join(s.Server.Dir, "data", "log", "server."+extension))
		text = string(content)
		return strings.Contains(text, "the_end")
	})
	return text
}

func run(t testing.TB, stdin string, args ...string) (string, error) {
	command := exec.Command(testbed.Binary(t), args...)
	command.Stdin = strings.NewReader(stdin)
	out, err := command.CombinedOutput()
	return string(out), err
}

func reportOf(t *testing.T, log string, others ...string) (r predict.Report) {
	t.Helper()
	out, err := run(t, log, append([]string{"report", "--format", "json", "-"}, others...)...)
	if err != nil || json.Unmarshal([]byte(out), &r) != nil {
		t.Fatalf("%v: %s\nfrom the log\n%s", err, out, log)
	}
	testbed.Lacks(t, out, "hunter2")
	return r
}

// expectExplained checks that a report has one finding, with both transactions' earlier statements.
func expectExplained(t *testing.T, r predict.Report, deadlocks int64) {
	t.Helper()
	if len(r.Findings) == 0 || r.Findings[0].Evidence != predict.Observed || r.Findings[0].Deadlocks != deadlocks || len(r.Findings) > 1 && r.Findings[1].Deadlocks > 0 {
		t.Fatalf("want one finding of %d deadlocks, got %+v", deadlocks, r.Findings)
	}
	parties := r.Findings[0].Interleaving
	testbed.Contains(t, parties[0].Takes.Statement, "checkout.rb:41")
	testbed.Contains(t, parties[1].Takes.Statement, "refund.go:17")
}

// stateOfTests runs the two transactions one after the other, and returns the state file.
func stateOfTests(t *testing.T) string {
	db, state := testbed.NewDatabase(t, schema), filepath.Join(t.TempDir(), "state")
	p := db.Proxy(t, "state: "+state)
	c := p.Connect(t)
	for _, sql := range []string{"BEGIN", checkout[0], checkout[1], "ROLLBACK", "BEGIN", refund[0], refund[1], "ROLLBACK"} {
		c.Must(sql)
	}
	p.Stop()
	return state
}

func TestEachFormatOfTheServer(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string][]string{
		"Debian":      {"log_line_prefix = '%m [%p] %q%u@%d '", "log_statement = 'all'"},
		"RDS":         {"log_line_prefix = '%t:%r:%u@%d:[%p]:'", "log_min_duration_statement = 0"},
		"pgBadger":    {"log_line_prefix = '%t [%p]: [%l-1] user=%u,db=%d,app=%a,client=%h '", "log_statement = 'all'", "log_error_verbosity = verbose"},
		"no brackets": {"log_line_prefix = '%m %p %e '", "log_statement = 'all'"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startLogging(t, settings...)
			files := map[string]string{"stderr": "log", "csvlog": "csv", "jsonlog": "json"}
			destinations := "stderr,csvlog,jsonlog"
			if s.Version() < 15 {
				delete(files, "jsonlog")
				destinations = "stderr,csvlog"
			}
			s.Admin.Must("ALTER SYSTEM SET log_destination = '" + destinations + "'")
			s.Admin.Must("SELECT pg_reload_conf()")
			testbed.Eventually(t, "the setting is in force", func() bool { return s.Connect(t).Value("SHOW log_destination") == destinations })
			deadlock(t, s.Database, s.Endpoint)
			deadlock(t, s.Database, s.Endpoint)
			var all []string
			for format, extension := range files {
				text := s.text(t, extension)
				t.Run(format, func(t *testing.T) { expectExplained(t, reportOf(t, text), 2) })
				all = append(all, testbed.WriteFile(t, format, text))
			}
			expectExplained(t, reportOf(t, s.text(t, "log"), all...), 2) // the same deadlocks in several files count once
		})
	}
}

func eachLine(text string, change func(number int, line string) string) string {
	var changed strings.Builder
	for i, line := range strings.Split(strings.TrimSuffix(text, "\n"), "\n") {
		changed.WriteString(change(i, line) + "\n")
	}
	return changed.String()
}

func quoted(text string) string {
	encoded, _ := json.Marshal(text)
	return string(encoded)
}

// carriers do to a log what the programs and people between the server and its reader do.
var carriers = map[string]func(string) string{
	"as it is": func(log string) string { return log },
	"CRLF and a byte order mark": func(log string) string {
		return "\ufeff" + strings.ReplaceAll(log, "\n", "\r\n")
	},
	"UTF-16": func(log string) string {
		encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(log)
		return encoded
	},
	"gzip": func(log string) string {
		var zipped bytes.Buffer
		w := gzip.NewWriter(&zipped)
		_, _ = w.Write([]byte(log))
		_ = w.Close()
		return zipped.String()
	},
	"cut at both ends": func(log string) string {
		return log[strings.Index(log, "deadlock detected")+5 : strings.LastIndex(log, "HINT")+2]
	},
	"Compose, among another service's lines": func(log string) string {
		return eachLine(log, func(_ int, line string) string { return "db-1   | " + line + "\nweb-1  | GET /orders 200" })
	},
	"Docker's json-file": func(log string) string {
		return eachLine(log, func(_ int, line string) string { return `{"log":` + quoted(line+"\n") + `,"stream":"stderr"}` })
	},
	"journald": func(log string) string {
		return eachLine(log, func(_ int, line string) string {
			return "Dec 30 07:00:00 db postgres[77]: " + strings.Replace(line, "\t", "        ", 1)
		})
	},
	"syslog": func(log string) string {
		return eachLine(log, func(n int, line string) string {
			return fmt.Sprintf("2026-12-30T07:00:00.1+00:00 db postgres[77]: [5-%d] %s", n+1, strings.ReplaceAll(line, "\t", "#011"))
		})
	},
	"Cloud SQL's export": func(log string) string {
		var entries []string
		for entry := range strings.Lines(strings.ReplaceAll(log, "\n\t", "\x00")) {
			entries = append(entries, "  {\n    \"insertId\": \"s\",\n    \"textPayload\": "+quoted(strings.ReplaceAll(entry, "\x00", "\n"))+"\n  }")
		}
		return "[\n" + strings.Join(entries, ",\n") + "\n]\n"
	},
	"pasted into an issue": func(log string) string {
		fragment := log[strings.Index(log, "ERROR:  deadlock"):]
		fragment = regexp.MustCompile(`(?m)^\d{4}.*?\] |^\t`).ReplaceAllString(fragment, "")
		return "We get this:\n```\n" + strings.ReplaceAll(fragment, ":  ", ": ") + "```\n"
	},
	"German": strings.NewReplacer("ERROR:  deadlock detected", "FEHLER:  Verklemmung (Deadlock) entdeckt", "Process ", "Prozess ", "waits for ShareLock on transaction",
		"wartet auf ShareLock-Sperre auf Transaktion", "blocked by process", "blockiert von Prozess", "HINT:", "TIPP:", "CONTEXT:", "ZUSAMMENHANG:", "STATEMENT:", "ANWEISUNG:").Replace,
}

func TestALogAndTheStateOfTests(t *testing.T) {
	t.Parallel()
	s, state := startLogging(t), stateOfTests(t)
	deadlock(t, s.Database, s.Endpoint)
	log := s.text(t, "log")
	for name, carry := range carriers {
		t.Run(name, func(t *testing.T) {
			r := reportOf(t, carry(log), state)
			expectExplained(t, r, 1)
			testbed.Contains(t, r.Findings[0].Fix, "SELECT 1 FROM")
		})
	}
	alone := reportOf(t, log).Findings[0]
	testbed.Contains(t, alone.Summary+alone.Fix, "orders, payments", "check --state", "log_statement")
}

func TestWhatCannotBeRead(t *testing.T) {
	t.Parallel()
	for log, says := range map[string]string{
		"GET /orders 200\n":                     "no line of it has a message of PostgreSQL's",
		"LOG:  a\rLOG:  b\r":                    "bare carriage return",
		"\x28\xb5\x2f\xfd...":                   "compressed with zstd",
		"ERROR:  deadlock detected\nLOG:  next": "DETAIL is missing or cut, as with log_error_verbosity = terse: 1",
		"LOG:  statement: " + strings.Repeat("x", serverlog.MaxEntry) + "\nERROR:  canceling statement due to lock timeout": "1 lock timeout. Entries of over 1 MiB that were skipped: 1",
	} {
		out, _ := run(t, log, "report", "-")
		testbed.Contains(t, out, says)
	}
}

func TestADeadlockThatTheProxySawCountsOnceAndOutlivesIt(t *testing.T) {
	t.Parallel()
	s, state := startLogging(t), filepath.Join(t.TempDir(), "state")
	p := s.Proxy(t, "state: "+state)
	deadlock(t, s.Database, p.Endpoint)
	id := regexp.MustCompile(`"msg":"deadlock".*?"id":"(\w{12})"`)
	p.Await("deadlock")
	p.Stop()
	deadlock(t, s.Database, s.Endpoint)
	r := reportOf(t, s.text(t, "log"), state)
	expectExplained(t, r, 2)
	if r.Logged.Deadlocks != 2 || r.Logged.SeenByProxy != 1 || len(r.Incidents) != 2 {
		t.Errorf("got %+v and %d incidents", r.Logged, len(r.Incidents))
	}
	out, err := run(t, "", "report", "--finding", id.FindStringSubmatch(p.Log.String())[1], state)
	testbed.Must(t, err)
	testbed.Contains(t, out, "a deadlock on orders, payments", "checkout.rb:41")
}
