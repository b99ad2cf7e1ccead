//go:build tools

// Package audit_test tries the audit and doctor with programs other than PostgreSQL's own.
package audit_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/throwaway"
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
	port, err := throwaway.FreePort()
	testbed.Must(t, err)
	config := fmt.Sprintf("[databases]\n* = host=127.0.0.1 port=%d user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %d\nunix_socket_dir =\nauth_type = any\n", db.Server.Port, port)
	if os.Geteuid() == 0 {
		config += "user = nobody\n"
	}
	pooler := exec.CommandContext(t.Context(), "pgbouncer", testbed.WriteFile(t, "pgbouncer.ini", config))
	testbed.Must(t, pooler.Start())
	t.Cleanup(func() { _ = pooler.Wait() }) // the end of the test kills it
	address := fmt.Sprint("127.0.0.1:", port)
	testbed.Eventually(t, "PgBouncer listens", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	output := fails(t, "doctor", "--upstream", strings.Replace(db.DSN(), db.Addr, address, 1))
	testbed.Contains(t, output, "FAIL  pooler", "put the pooler in front")
}
