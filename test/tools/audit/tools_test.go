//go:build tools

// Package audit_test tries the audit and doctor with programs other than PostgreSQL's own.
package audit_test

import (
	"os"
	"os/exec"
	"testing"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

func fails(t *testing.T, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), testbed.Binary(t), args...)
	output, err := command.CombinedOutput()
	if command.ProcessState.ExitCode() != 1 {
		t.Fatalf("%v, want status 1:\n%s", err, output)
	}
	return string(output)
}

// Sysbench picks its rows at random. One thread never deadlocks, so what is found is a prediction.
func TestSysbenchFailsCheck(t *testing.T) {
	db := testbed.NewDatabase(t, "")
	const sysbench = `sysbench oltp_read_write --db-driver=pgsql --pgsql-host=$PGHOST --pgsql-port=$PGPORT --pgsql-user=$PGUSER --pgsql-db=$PGDATABASE \
		--table-size=1000 --rand-seed=1 --threads=1 --events=100 --time=0 `
	db.Run(t, "/bin/sh", "-c", sysbench+"prepare")
	output := fails(t, "check", "--upstream", db.DSN(), "--", "sh", "-c", sysbench+"run")
	testbed.Contains(t, output, "sbtest1 is locked in both rising and falling order of id", "1 new error", "100.0% of")
}

func TestDoctorFindsAPoolerUpstream(t *testing.T) {
	db := testbed.NewDatabase(t, "")
	pooler, _ := db.PgBouncer(t, "")
	output := fails(t, "doctor", "--upstream", pooler.DSN())
	testbed.Contains(t, output, "FAIL  pooler", "put the pooler in front")
}
