package operations

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/config"
	"pglockorder/internal/testbed"
)

func TestBadConfigExitsWithItsPlaceAndRemedy(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	for text, words := range map[string][]string{
		"mode: guard\noder: [seats]":    {"bad.yaml:2", `unknown key "oder"`, "order"},
		"ddl:\n  lock_timeout: 2":       {"bad.yaml:2", "such as 500ms"},
		"order:\n  - seats\n  - seats":  {"bad.yaml:3", "already listed on line 2", "keep one"},
		"admin_token_file: not-present": {"bad.yaml:1", "not-present"},
	} {
		serve := exec.CommandContext(t.Context(), testbed.Binary(t), "serve", "--upstream", db.DSN(), "--config", testbed.WriteFile(t, "bad.yaml", text))
		if output, _ := serve.CombinedOutput(); serve.ProcessState.ExitCode() == 2 {
			testbed.Contains(t, string(output), words...)
		} else {
			t.Errorf("%q: %v\n%s", text, serve.ProcessState, output)
		}
	}
}

func TestMissingTableIsOnlyAWarning(t *testing.T) {
	p := testbed.NewDatabase(t, seats).Serve(t, "mode: enforce\norder: [saets, seats]")
	testbed.Contains(t, p.Await("config does not fit the database").Problem, "saets")
	p.Connect(t).Fails("LK001", backwards)
}

func TestProxysRoleNeedsNoRightToAnyTable(t *testing.T) {
	db := testbed.NewDatabase(t, seats+"CREATE USER bare PASSWORD 'pw'")
	t.Cleanup(func() { db.Admin.Must("DROP USER bare") })
	db.Proxy(t, upstream(as("bare:pw", db.Addr, ""))+"mode: enforce\norder: [seats]").Connect(t).Fails("LK001", backwards)
}

func TestFlagsBeatVariablesBeatTheFile(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	const file = "mode: guard\norder: [seats]"
	testbed.Contains(t, db.Serve(t, file).Log.String(), `"mode":"guard"`)
	t.Setenv("PGLOCKORDER_MODE", "enforce")
	p := db.Serve(t, file)
	testbed.Contains(t, p.Await("config is overridden").Problem, "PGLOCKORDER_MODE")
	p.Connect(t).Fails("LK001", backwards)
	db.Serve(t, file, "--mode", "shadow").Connect(t).Must(backwards)
}

func TestOverridesPickTheModeOfEachConnection(t *testing.T) {
	db := testbed.NewDatabase(t, seats)
	p := db.Proxy(t, `order: [seats]
overrides:
  - {match: {application: legacy}, rules: {row_order: warn}}
  - {match: {role: someone_else}, mode: shadow}
  - {match: {role: postgres, database: `+db.Name+`}, mode: enforce}`)
	c, legacy := p.Connect(t), p.Connect(t, "application_name=legacy")
	c.Fails("LK001", backwards)
	if legacy.Must(backwards); len(legacy.Notices()) != 1 {
		t.Errorf("got the notices %v", legacy.Notices())
	}
	c.Must("SET application_name = legacy")
	c.Must(backwards)
}

func TestManualsExampleLoads(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	testbed.Must(t, err)
	_, example, _ := strings.Cut(string(page), "```yaml\n")
	example, _, _ = strings.Cut(example, "```")
	file, id := testbed.WriteFile(t, "pglockorder.yaml", example), testbed.NewIdentity(t, "proxy")
	for name, content := range map[string][]byte{"server.crt": id.Cert, "server.key": id.Key, "token": []byte("sesame")} {
		testbed.Must(t, os.WriteFile(filepath.Join(filepath.Dir(file), name), content, 0o600))
	}
	cfg, err := config.Load(config.Flags{Config: file})
	testbed.Must(t, err)
	if cfg.For(config.ClientNames{Application: "checkout"}).Mode != config.Enforce || cfg.State != filepath.Join(filepath.Dir(file), "audit.json") {
		t.Errorf("the example was read as %+v", cfg)
	}
}
