package clients

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"pglockorder/internal/testbed"
	"pglockorder/internal/ui/report"
)

// snippet returns the manual's code in some language.
func snippet(t *testing.T, language string) string {
	page, err := os.ReadFile("../../docs/call-sites.md")
	testbed.Must(t, err)
	_, rest, _ := strings.Cut(string(page), "```"+language+"\n")
	code, _, _ := strings.Cut(rest, "```")
	return code
}

const backward = "UPDATE seats SET holder = 'x' WHERE id = 2; UPDATE seats SET holder = 'x' WHERE id = 1"

func expectPlace(t *testing.T, p *testbed.Proxy, want string) {
	t.Helper()
	testbed.Eventually(t, "there is a finding", func() bool { return len(p.Report().Findings) > 0 })
	if got := report.PlaceOf(p.Report().Findings[0]).Place(); !strings.HasSuffix(got, want) {
		t.Errorf("the finding is at %q, want %s", got, want)
	}
}

func TestTheManualsCallSites(t *testing.T) {
	t.Parallel()
	role.Do(func() { testbed.NewDatabase(t, createRole) })
	modules, err := filepath.Abs("node_modules")
	testbed.Must(t, err)
	// Each program sends its SQL on its third line.
	for _, c := range []struct {
		language, helper, file, program string
		command                         []string
	}{
		{"ruby", "call_sites.rb", "app.rb", `require "active_record"; require "./call_sites"
			ActiveRecord::Base.establish_connection(ENV["URL"]); class Seat < ActiveRecord::Base; end
			Seat.transaction { [2, 1].each { |id| Seat.find(id).update!(holder: "x") } }`, []string{installed(t, "RUBY")}},
		{"python", "call_sites.py", "app.py", `import os, call_sites; from django.conf import settings; from django.db import connection
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}})
connection.cursor().execute(os.environ["SQL"])`, []string{installed(t, "PYTHON")}},
		{"js", "call_sites.js", "app.js", `require('./call_sites'); const client = new (require('pg').Client)(process.env.URL);
			client.connect().then(async () => {
			await client.query(process.env.SQL); await client.end() })`, []string{"node"}},
		{"java", "", "App.java", `public class App { public static void main(String[] args) throws Exception {
			var connection = java.sql.DriverManager.getConnection(System.getenv("JDBC_URL"), "app", "app-password");
			connection.prepareStatement(CallSite.here(System.getenv("SQL"))).execute(); } }`, []string{"java", "-cp", installed(t, "JDBC_JAR")}},
	} {
		t.Run(c.language, func(t *testing.T) {
			p, folder := testbed.NewDatabase(t, schema).Proxy(t, policy), t.TempDir()
			if c.helper == "" {
				c.program += "\n" + snippet(t, c.language)
			} else {
				testbed.Must(t, os.WriteFile(filepath.Join(folder, c.helper), []byte(snippet(t, c.language)), 0o600))
			}
			testbed.Must(t, os.WriteFile(filepath.Join(folder, c.file), []byte(c.program), 0o600))
			command := exec.Command(c.command[0], append(c.command[1:], c.file)...)
			command.Dir = folder
			command.Env = append(p.Program(t, "psql").Env, "URL="+appURL(p.Endpoint, "sslmode=disable"),
				"JDBC_URL=jdbc:postgresql://"+p.Addr+"/"+p.Name, "SQL="+backward, "NODE_PATH="+modules)
			if output, err := command.CombinedOutput(); err != nil {
				t.Fatalf("%v:\n%s", err, output)
			}
			expectPlace(t, p, c.file+":3")
		})
	}
	t.Run("go", func(t *testing.T) {
		own, err := os.ReadFile("callsites_test.go")
		testbed.Must(t, err)
		testbed.Contains(t, string(own), snippet(t, "go"))
		p := testbed.NewDatabase(t, schema).Proxy(t, policy)
		conn, err := pgx.Connect(t.Context(), p.DSN())
		testbed.Must(t, err)
		_, _, line, _ := runtime.Caller(0)
		_, err = conn.Exec(t.Context(), here(backward))
		testbed.Must(t, err)
		testbed.Must(t, conn.Close(t.Context()))
		expectPlace(t, p, fmt.Sprint("callsites_test.go:", line+1))
	})
}

func here(sql string) string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s /* %s:%d */", sql, file, line)
}
