package clients

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// These tests look up a foreign host name, or dial a port or a socket that is not the suite's own.
const dialsElsewhere = "^(TestConnectFailsWithResolveFailureAndFailedConnectionAttempts|TestConnectWithConnectionRefused|" +
	"TestConnectWithFallback|TestTraceConnect|TestLogConnect|TestLogAcquire)$"

// The other packages of pgx never connect.
var pgxPackages = []string{".", "./pgconn", "./pgproto3", "./pgtype", "./pgtype/zeronull", "./pgxpool", "./stdlib", "./tracelog"}

// tempDir matches the random part of a temporary folder, which some subtests have in their names.
var tempDir = regexp.MustCompile(`(/Test\D+)\d+/\d{3}/`)

// An outcome is "pass", "fail" or "skip", with what the test printed.
type outcome struct{ action, output string }

func TestPgxSuite(t *testing.T) {
	source, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/jackc/pgx/v5").Output()
	testbed.Must(t, err)
	dir := t.TempDir()
	testbed.Must(t, os.CopyFS(dir, os.DirFS(strings.TrimSpace(string(source)))))

	server := testbed.OwnPostgres(t, throwaway.Options{
		Settings: []string{"max_connections = 300"},
		Access:   []string{"host all pgx_md5 127.0.0.1/32 md5", "host all pgx_pw 127.0.0.1/32 password"},
	})
	db := testbed.NewDatabaseOn(t, server, "")
	db.Run(t, "psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", filepath.Join(dir, "testsetup/postgresql_setup.sql"))
	proxy := db.Proxy(t, "mode: shadow")

	direct, proxied := runPgxSuite(t, dir, db.Endpoint), runPgxSuite(t, dir, proxy.Endpoint)
	names := maps.Clone(direct)
	maps.Copy(names, proxied)
	counts := map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		d, p := direct[name], proxied[name]
		counts[d.action]++
		if d.action != p.action {
			t.Errorf("%s: %q directly, %q through the proxy\n%.2000s%.2000s", name, d.action, p.action, d.output, p.output)
		} else if d.action == "fail" {
			t.Logf("%s fails both ways\n%.1000s", name, d.output)
		}
	}
	statements := proxy.Metric("pglockorder_statements_total")
	t.Logf("%d tests and subtests: %v; %.0f statements went through the proxy", len(names), counts, statements)
	if counts["pass"] < len(names)*9/10 || statements < float64(len(names)) {
		t.Error("too little of the suite ran for the comparison to mean anything")
	}
}

func runPgxSuite(t *testing.T, dir string, at testbed.Endpoint) map[string]outcome {
	goTool, err := exec.LookPath("go")
	testbed.Must(t, err)
	// The packages share one database, so they take turns.
	suite := at.Program(t, goTool, append([]string{"test", "-json", "-count=1", "-p=1", "-vet=off", "-parallel=8", "-skip", dialsElsewhere}, pgxPackages...)...)
	host, port, _ := strings.Cut(at.Addr, ":")
	login := func(variable, user, password string) string {
		return fmt.Sprintf("PGX_TEST_%s=host=%s port=%s dbname=%s user=%s password=%s", variable, host, port, at.Name, user, password)
	}
	// The suite tests pgx's defaults, which libpq's variables would change.
	suite.Env = append(os.Environ(),
		login("DATABASE", "postgres", at.Server.Password), login("TCP_CONN_STRING", "pgx_md5", "secret"),
		login("MD5_PASSWORD_CONN_STRING", "pgx_md5", "secret"), login("PLAIN_PASSWORD_CONN_STRING", "pgx_pw", "secret"),
		login("SCRAM_PASSWORD_CONN_STRING", "pgx_scram", "secret"))
	suite.Dir, suite.Stderr = dir, os.Stderr
	events, err := suite.Output()
	outcomes := map[string]outcome{}
	for line := range bytes.Lines(events) {
		var e struct{ Action, Package, Test, Output string }
		testbed.Must(t, json.Unmarshal(line, &e))
		if e.Action == "build-fail" {
			t.Fatalf("the suite does not build:\n%.4000s", events)
		}
		name := filepath.Base(e.Package) + "." + tempDir.ReplaceAllString(e.Test, "$1")
		o := outcomes[name]
		if o.output += e.Output; e.Action == "pass" || e.Action == "fail" || e.Action == "skip" {
			o.action = e.Action
		}
		if e.Test != "" {
			outcomes[name] = o
		}
	}
	if len(outcomes) == 0 {
		t.Fatalf("the suite did not run: %v", err)
	}
	return outcomes
}
