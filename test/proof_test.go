package test

import (
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"pglockorder/config"
	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/prove"
	"pglockorder/internal/audit/store"
	"pglockorder/internal/testbed"
	"pglockorder/internal/ui/report"
)

// An ending says how far proving got with a scenario that deadlocks.
type ending string

const (
	notPredicted ending = "not predicted"
	notProved    ending = "not proved"
	notMended    ending = "proved, but no fix was made by machine"
	mended       ending = "proved and mended"
)

// TestScenariosAreProvedAndMended proves each scenario that deadlocks, from clients that never overlap. It then plays the
// scripts without the product: the proof has to deadlock, and its fixed form has to commit wherever a party is interrupted.
func TestScenariosAreProvedAndMended(t *testing.T) {
	var mu sync.Mutex
	endings := map[ending][]string{}
	total := 0
	t.Run("each", func(t *testing.T) {
		for n, path := range scenarioPaths(t) {
			s := loadScenario(t, path)
			if !s.Deadlocks {
				continue
			}
			t.Run(scenarioName(path), func(t *testing.T) {
				t.Parallel()
				s.skipUnlessMet(t)
				reached := s.proveAndMend(t, s.style(n))
				mu.Lock()
				defer mu.Unlock()
				endings[reached] = append(endings[reached], scenarioName(path))
				total++
			})
		}
	})
	for reached, names := range endings {
		t.Logf("%d of %d %s: %s", len(names), total, reached, strings.Join(slices.Sorted(slices.Values(names)), " "))
	}
	if left := total - len(endings[mended]); left > max(1, total/5) {
		t.Errorf("%d of %d scenarios were not mended by machine, which is more than one in five", left, total)
	}
}

func (s *scenario) proveAndMend(t *testing.T, how style) ending {
	template := testbed.NewDatabase(t, s.Schema)
	upstream, err := config.ParseDSN(template.DSN())
	testbed.Must(t, err)
	recording, err := prove.Record(t.Context(), upstream)
	testbed.Must(t, err)
	defer func() { testbed.Must(t, recording.Close()) }()
	p := s.playAloneOn(t, template, how, recording)
	_, text := p.Get("/api/state")
	p.Stop()
	state, err := store.Read(strings.NewReader(text))
	testbed.Must(t, err)

	directory := t.TempDir()
	state.Proofs, err = recording.Prove(t.Context(), prove.Job{Report: predict.Analyse(state), Directory: directory, Progress: io.Discard})
	testbed.Must(t, err)
	reached := notPredicted
	for _, f := range predict.Analyse(state).Findings {
		t.Log(report.Finding(f))
		switch {
		case f.Proof == nil:
		case f.Evidence != predict.Proved && reached == notPredicted:
			reached = notProved
		case f.Evidence == predict.Proved:
			proof := readScript(t, filepath.Join(directory, f.ID+".sql"))
			if _, failures := proof.play(t, template, proof.steps); !slices.Contains(failures, "40P01") {
				t.Errorf("the proof does not deadlock: %v", proof.steps)
			}
			if !f.Proof.FixVerified {
				return notMended
			}
			expectMended(t, template, proof, readScript(t, filepath.Join(directory, f.ID+".fixed.sql")))
			reached = mended
		}
	}
	return reached
}

// expectMended commits a fixed script with each party interrupted after each statement. It has to end with the rows that the
// original parties leave when they run one after another, in some order.
func expectMended(t *testing.T, template *testbed.Database, proof, fixed script) {
	bySession := map[int][]scriptStep{}
	for _, step := range without(proof.steps, func(s scriptStep) bool { return s.isPacer }) {
		bySession[step.session] = append(bySession[step.session], step)
	}
	serial := map[string]bool{}
	var serialFailures []string // as when one party drops a table that the other reads
	for _, order := range permutations(slices.Collect(maps.Values(bySession))) {
		rows, failures := proof.play(t, template, committing(slices.Concat(order...)))
		serialFailures = append(serialFailures, failures...)
		serial[rows] = true
	}
	steps := slices.DeleteFunc(fixed.steps, func(s scriptStep) bool { return s.isPacer })
	for i, last := range steps {
		if last.sql == "BEGIN;" {
			continue
		}
		isOther := func(s scriptStep) bool { return s.session != last.session }
		isOwn := func(s scriptStep) bool { return s.session == last.session }
		order := slices.Concat(without(steps[:i+1], isOther), without(steps, isOwn), without(steps[i+1:], isOther))
		rows, failures := fixed.play(t, template, committing(order))
		isInvalid := func(code string) bool {
			return code == "40P01" || strings.HasPrefix(code, "42") && !slices.Contains(serialFailures, code)
		}
		if slices.ContainsFunc(failures, isInvalid) || !serial[rows] && !slices.Contains(failures, "40001") {
			t.Fatalf("%v\ngave %v, and the rows\n%s\nwhere a serial run gives\n%s", order, failures, rows, strings.Join(slices.Collect(maps.Keys(serial)), "\nor\n"))
		}
	}
}

func without(steps []scriptStep, drop func(scriptStep) bool) []scriptStep {
	return slices.DeleteFunc(slices.Clone(steps), drop)
}

func permutations(parties [][]scriptStep) (orders [][][]scriptStep) {
	if len(parties) < 2 {
		return [][][]scriptStep{parties}
	}
	for i, first := range parties {
		for _, rest := range permutations(slices.Concat(parties[:i], parties[i+1:])) {
			orders = append(orders, append([][]scriptStep{first}, rest...))
		}
	}
	return orders
}

// committing makes the sessions commit, where a script has them roll back.
func committing(steps []scriptStep) []scriptStep {
	steps = slices.Clone(steps)
	for i := range steps {
		if steps[i].sql == "ROLLBACK;" {
			steps[i].sql = "COMMIT;"
		}
	}
	return steps
}

// A script is a file that --proofs has written.
type script struct {
	setup []string
	steps []scriptStep
}

type scriptStep struct {
	session int
	sql     string
	isPacer bool
}

var sessionLine = regexp.MustCompile(`(?m)^-- session (\d+)(.*)\n`)

func readScript(t *testing.T, path string) (s script) {
	text, err := os.ReadFile(path)
	testbed.Must(t, err)
	blocks := sessionLine.Split(string(text), -1)[1:]
	for i, line := range sessionLine.FindAllStringSubmatch(string(text), -1) {
		session, _ := strconv.Atoi(line[1])
		if session == 0 {
			s.setup = append(s.setup, blocks[i])
		} else {
			s.steps = append(s.steps, scriptStep{session, strings.TrimSpace(blocks[i]), strings.Contains(line[2], "halfway")})
		}
	}
	return s
}

// allRows has every row of every table, without the columns that the server fills from a clock or a sequence.
const allRows = `SELECT coalesce(string_agg(query_to_xml(format('SELECT to_jsonb(t) - %L::text[] r FROM %s t ORDER BY 1', ARRAY(
		SELECT attname FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
		WHERE attrelid = c.oid AND (attidentity <> '' OR pg_get_expr(adbin, adrelid) ~ 'nextval|uuid' OR atttypid IN (1114, 1184))
	), oid::regclass), false, true, '')::text, '' ORDER BY relname), '') FROM pg_class c WHERE relkind = 'r' AND oid >= 16384`

// play sends some steps to a new copy of a database, and returns its rows afterwards and the SQLSTATE of each step that failed.
func (s script) play(t *testing.T, template *testbed.Database, steps []scriptStep) (rows string, failures []string) {
	maintenance := testbed.Endpoint{Server: template.Server, Addr: template.Addr, Name: "postgres"}.Connect(t)
	defer maintenance.Close()
	db := &testbed.Database{Endpoint: template.Endpoint}
	db.Name += "_script"
	maintenance.Must(fmt.Sprintf("CREATE DATABASE %s TEMPLATE %s", db.Name, template.Name))
	defer maintenance.Must("DROP DATABASE " + db.Name + " WITH (FORCE)")
	maintenance.Must("ALTER DATABASE " + db.Name + " SET deadlock_timeout = '20ms'")
	db.Admin = db.Connect(t)
	defer db.Admin.Close()
	for _, sql := range s.setup {
		db.Admin.Must(sql)
	}
	db.Admin.Must("RESET ROLE")
	var moves []move
	for _, step := range steps {
		moves = append(moves, says(step.session, step.sql))
	}
	for _, failure := range interleave(t, db, db.Endpoint, moves) {
		if failure != nil {
			failures = append(failures, failure.Code)
		}
	}
	return strings.NewReplacer("\n", "", "<row xmlns:xsi=\"http://www.w3.org/2001/XMLSchema-instance\">", "", "</row>", "").Replace(db.Admin.Value(allRows)), failures
}
