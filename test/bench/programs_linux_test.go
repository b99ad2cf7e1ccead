package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	pg "github.com/pganalyze/pg_query_go/v5"

	"pglockorder/internal/sql/plpgsql"
	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// fromNpm installs a package, and returns the folder of modules.
func fromNpm(b *testing.B, name string) string {
	folder := b.TempDir()
	mustRun(b, exec.Command("npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund", name))
	return filepath.Join(folder, "node_modules")
}

func mustRun(b *testing.B, command *exec.Cmd) {
	if output, err := command.CombinedOutput(); err != nil {
		b.Fatalf("%q: %v\n%s", command.Args, err, output)
	}
}

// BenchmarkQueues times pg-boss, which makes, fills and drops tables all the time.
func BenchmarkQueues(b *testing.B) {
	modules := fromNpm(b, "pg-boss@10.4.2")
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), "")
	suite := []string{"node", "testdata/queues.cjs"}
	ways := []struct {
		dsn     string
		command []string
	}{
		{db.DSN(), suite},
		{db.Serve(b, "").DSN(), suite},
		{db.DSN(), append([]string{testbed.Binary(b), "check", "--fail-on", "observed", "--"}, suite...)},
	}
	table := alternate(len(ways), func(i int) sample {
		command := exec.Command(ways[i].command[0], ways[i].command[1:]...)
		command.Env = append(os.Environ(), "NODE_PATH="+modules, "DATABASE_URL="+ways[i].dsn)
		began := time.Now()
		mustRun(b, command)
		return sample{perSecond: 1 / time.Since(began).Seconds()}
	})
	b.ReportMetric(median(table, func(r []sample) float64 { return r[0].perSecond / r[1].perSecond }), "shadow/direct")
	b.ReportMetric(median(table, func(r []sample) float64 { return r[0].perSecond / r[2].perSecond }), "check/direct")
}

// BenchmarkBodies gives the share of real functions that is read. It needs Debian's PostgreSQL with its packages of
// pg_partman, pgq3 and periods.
func BenchmarkBodies(b *testing.B) {
	db := testbed.NewDatabaseOn(b, testbed.OwnPostgres(b, throwaway.Options{}), "")
	if db.Admin.Value("SELECT count(*) FROM pg_available_extensions WHERE name IN ('pg_partman', 'pgq', 'periods')") != "3" {
		b.Skip("the extensions are not installed")
	}
	db.Admin.Must("CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman; CREATE EXTENSION pgq; CREATE EXTENSION periods CASCADE")
	mustRun(b, exec.Command("node", fromNpm(b, "graphile-worker@0.17.3")+"/graphile-worker/dist/cli.js", "--schema-only", "-c", db.DSN()))
	fmt.Println("| Functions of | In SQL or PL/pgSQL | Read | Of those, with computed SQL |\n|---|--:|--:|--:|")
	for _, schema := range []string{"partman", "pgq", "periods", "graphile_worker"} {
		var functions []struct{ Lanname, Prosrc string }
		testbed.Must(b, json.Unmarshal([]byte(db.Admin.Value(`SELECT json_agg(f) FROM (SELECT lanname, prosrc FROM pg_proc JOIN pg_language l ON l.oid = prolang
			WHERE pronamespace = $1::regnamespace AND lanname IN ('sql', 'plpgsql')) f`, schema)), &functions))
		var read, computed int
		for _, f := range functions {
			parse := map[string]func(string) (*plpgsql.Body, error){"sql": plpgsql.ParseSQL, "plpgsql": plpgsql.Parse}[f.Lanname]
			var t tally
			body, err := parse(f.Prosrc)
			if err == nil {
				err = t.walk(body.Statements)
			}
			if err != nil {
				b.Log(err)
				continue
			}
			read++
			computed += min(1, t.computed)
		}
		fmt.Printf("| %s | %d | %d | %d |\n", schema, len(functions), read, computed)
	}
}

type tally struct{ computed int }

// walk fails unless PostgreSQL's parser takes all the SQL that the reader has found.
func (t *tally) walk(statements []plpgsql.BodyStatement) (err error) {
	parse := func(sql string) {
		if _, failure := pg.Parse(sql); failure != nil {
			err = fmt.Errorf("%w: %s", failure, sql)
		}
	}
	for _, s := range statements {
		if s.Kind == plpgsql.Computed {
			t.computed++
		}
		parse(s.SQL)
		for _, arm := range s.Arms {
			parse("SELECT " + arm.Condition)
			err = errors.Join(err, t.walk(arm.Body))
		}
		for _, handler := range s.Handlers {
			err = errors.Join(err, t.walk(handler.Body))
		}
		err = errors.Join(err, t.walk(s.Body))
	}
	return err
}
