//go:build tools

// Package deploy checks the files in deploy/ against the program.
package deploy

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"pglockorder/config"
	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const root = "../../.."

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(filepath.Join(root, path))
	testbed.Must(t, err)
	return string(text)
}

func promtool(t *testing.T, input string, args ...string) {
	t.Helper()
	command := exec.Command("promtool", args...)
	command.Dir, command.Stdin = root+"/deploy/prometheus", strings.NewReader(input)
	if output, err := command.CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", args, err, output)
	}
}

func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestEveryAlertFiresInAUnitTest(t *testing.T) {
	promtool(t, "", "check", "rules", "alerts.yaml")
	promtool(t, "", "test", "rules", "alerts_test.yaml")
	tests := read(t, "deploy/prometheus/alerts_test.yaml")
	for _, alert := range matches(`- alert: (\w+)`, read(t, "deploy/prometheus/alerts.yaml")) {
		testbed.Contains(t, tests, "alertname: "+alert+"\n        exp_alerts:")
	}
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testbed.Must(t, json.Unmarshal([]byte(read(t, "deploy/grafana/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	if len(queries) == 0 {
		t.Fatal("the dashboard has no queries")
	}
	return queries
}

func TestDashboardQueriesAreValid(t *testing.T) {
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, query := range dashboardQueries(t) {
		rules += fmt.Sprintf("  - {record: query%d, expr: %q}\n", i, query)
	}
	promtool(t, "", "check", "rules", testbed.WriteFile(t, "rules.yaml", rules))
}

func TestNamedMetricsAreServedAndServedOnesDocumented(t *testing.T) {
	p := testbed.NewDatabase(t, "CREATE TABLE seats (id int PRIMARY KEY)").Proxy(t, "mode: enforce\norder: [seats]")
	p.Connect(t).Fails("LK001", "INSERT INTO seats VALUES (2), (1) ON CONFLICT (id) DO UPDATE SET id = excluded.id")
	var served string
	testbed.Eventually(t, "the server answers a scrape", func() bool {
		_, served = p.Get("/metrics")
		return strings.Contains(served, "\npglockorder_upstream_up 1")
	})
	promtool(t, served, "check", "metrics")

	for _, query := range append(dashboardQueries(t), strings.Split(read(t, "deploy/prometheus/alerts.yaml"), "- alert:")...) {
		for _, name := range matches(`\b((?:pglockorder|process)_\w+)`, query) {
			series := strings.Join(matches(`(?m)^`+name+`\b(.*)`, served), "\n")
			if series == "" {
				t.Errorf("%s is not served", name)
			}
			for _, label := range strings.Split(strings.Join(matches(`by \((.*?)\)`, query), ", "), ", ") {
				if label != "" && label != "job" && label != "instance" {
					testbed.Contains(t, series, label+`="`)
				}
			}
			for _, selector := range matches(name+`\{(\w+=~?"[\w|]+")`, query) {
				label, values, _ := strings.Cut(strings.NewReplacer("~", "", `"`, "").Replace(selector), "=")
				for value := range strings.SplitSeq(values, "|") {
					testbed.Contains(t, series, label+"="+strconv.Quote(value))
				}
			}
		}
	}
	manual := read(t, "docs/operations.md")
	for _, name := range matches(`# TYPE pglockorder_(\w+)`, served) {
		if !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("docs/operations.md lacks `%s`", name)
		}
	}
}

// load reads a config whose token would be mounted at tokenPath.
func load(t *testing.T, text, tokenPath string, flags config.Flags) *config.Config {
	t.Helper()
	if tokenPath != "" {
		testbed.Contains(t, text, "admin_token_file: "+tokenPath+"\n")
		text = strings.Replace(text, tokenPath, testbed.WriteFile(t, "token", "token"), 1)
	}
	flags.Config = testbed.WriteFile(t, "pglockorder.yaml", text)
	cfg, err := config.Load(flags)
	testbed.Must(t, err)
	return cfg
}

// outlasts checks that a supervisor waits longer than the proxy takes to stop.
func outlasts(t *testing.T, cfg *config.Config, seconds ...[]string) {
	t.Helper()
	grace, err := time.ParseDuration(seconds[0][0] + "s")
	testbed.Must(t, err)
	for _, spent := range seconds[1:] {
		d, err := time.ParseDuration(spent[0] + "s")
		testbed.Must(t, err)
		grace -= d
	}
	if grace <= cfg.Limits.ShutdownTimeout {
		t.Errorf("it is killed after %s, and may take %s", grace, cfg.Limits.ShutdownTimeout)
	}
}

func TestSystemdConfigLoads(t *testing.T) {
	cfg, unit := load(t, read(t, "deploy/systemd/pglockorder.yaml"), "/etc/pglockorder/token", config.Flags{}), read(t, "deploy/systemd/pglockorder.service")
	outlasts(t, cfg, matches(`TimeoutStopSec=(\d+)`, unit))
	testbed.Contains(t, unit, "StateDirectory="+strings.TrimPrefix(filepath.Dir(cfg.State), "/var/lib/")+"\n")
	if files, _ := strconv.Atoi(matches(`LimitNOFILE=(\d+)`, unit)[0]); files <= 2*cfg.Limits.Connections {
		t.Errorf("%d files are too few for %d connections", files, cfg.Limits.Connections)
	}
}

func TestComposeConfigLoads(t *testing.T) {
	compose := read(t, "deploy/compose/compose.yaml")
	testbed.Must(t, yaml.Unmarshal([]byte(compose), new(any)))
	cfg := load(t, read(t, "deploy/compose/config/pglockorder.yaml"), "/run/secrets/"+matches(`secrets: \[(\w+)\]`, compose)[0],
		config.Flags{Listen: matches(`defaultListen=(:\d+)`, read(t, "Dockerfile"))[0]})
	outlasts(t, cfg, matches(`stop_grace_period: (\d+)s`, compose))
	testbed.Contains(t, compose, "state:"+filepath.Dir(cfg.State)+"\n", "\n  "+cfg.Upstream.Host+":\n", cfg.Listen+"\n")
}

func TestKubernetesConfigLoads(t *testing.T) {
	manifests := read(t, "deploy/kubernetes/pglockorder.yaml")
	var embedded, headless string
	for decoder := yaml.NewDecoder(strings.NewReader(manifests)); ; {
		var object struct {
			Metadata struct{ Name string }
			Data     map[string]string
			Spec     struct {
				ClusterIP string `yaml:"clusterIP"`
			}
		}
		err := decoder.Decode(&object)
		if errors.Is(err, io.EOF) {
			break
		}
		testbed.Must(t, err)
		if embedded += object.Data["pglockorder.yaml"]; object.Spec.ClusterIP == "None" {
			headless = object.Metadata.Name
		}
	}
	tokenPath := matches(`name: token, mountPath: ([\w/]+)`, manifests)[0] + "/" + matches(`key: admin-token, path: ([\w-]+)`, manifests)[0]
	tlsFolder, id := matches(`name: tls, mountPath: ([\w/-]+)`, manifests)[0], testbed.NewIdentity(t, "proxy")
	embedded = strings.NewReplacer(tlsFolder+"/tls.crt", id.CertFile, tlsFolder+"/tls.key", id.KeyFile).Replace(embedded)
	cfg := load(t, embedded, tokenPath, config.Flags{Upstream: "host=db.invalid"})
	outlasts(t, cfg, matches(`terminationGracePeriodSeconds: (\d+)`, manifests), matches(`sleep, "(\d+)"`, manifests))
	testbed.Contains(t, manifests, "postgres, containerPort: "+cfg.Listen[1:], "admin, containerPort: "+cfg.Admin[1:], "mountPath: "+filepath.Dir(cfg.State)+"}")
	if len(cfg.Peers) != 1 || cfg.Peers[0] != headless+cfg.Admin {
		t.Errorf("peers is %v, and the headless Service %q", cfg.Peers, headless)
	}
}

func TestImageIsBuiltWithTheModulesGo(t *testing.T) {
	testbed.Contains(t, read(t, "Dockerfile"), "FROM golang:"+matches(`(?m)^go (\d+\.\d+)`, read(t, "go.mod"))[0]+"-")
}
