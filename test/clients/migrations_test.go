package clients

import (
	"path/filepath"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
)

const (
	unpriced = "CREATE TABLE seats (id int PRIMARY KEY, holder text); INSERT INTO seats SELECT generate_series(1, 20)"
	// Every tool creates the table prices, and gives seats an indexed column that refers to it.
	shape = `SELECT (SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'seats'::regclass AND attnum > 0),
		(SELECT confrelid::regclass FROM pg_constraint WHERE conrelid = 'seats'::regclass AND contype = 'f' AND convalidated),
		(SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('seats_by_price')), (SELECT count(*) FROM seats)`
	shapeBefore, shapeAfter = "id holder|||20", "id holder price_id|prices|t|20"
)

var tools = []struct {
	name string
	// In a command, $URL is the proxy's URL, $DUMP a dump of the migrated database, and any other variable an installed program.
	command string
	// history is a query of the tool's own records, with its value after a success and after a lock timeout.
	history, migrated, timedOut string
}{
	{name: "psql", command: "psql -X -v ON_ERROR_STOP=1 -f migrations/psql/prices.sql"},
	{name: "psql in one transaction", command: "psql -X -v ON_ERROR_STOP=1 -1 -f migrations/psql/prices.sql"},
	{name: "pg_restore", command: "pg_restore --clean --if-exists --exit-on-error -d $URL $DUMP"},
	{name: "pg_restore in one transaction", command: "pg_restore --clean --if-exists -1 -d $URL $DUMP"},
	{"goose", "$GOOSE -env none -dir migrations/goose postgres $URL up", "SELECT max(version_id) FROM goose_db_version", "2", "0"},
	{"golang-migrate", "$MIGRATE -path migrations/migrate -database $URL up", "SELECT version, dirty FROM schema_migrations", "2|f", "1|t"},
	{"golang-migrate with BEGIN", "$MIGRATE -path migrations/migrate-begin -database $URL up", "SELECT version, dirty FROM schema_migrations", "1|f", "1|t"},
	{"django", "$PYTHON migrations/django/manage.py migrate", "SELECT count(*) FROM django_migrations", "2", "0"},
	{"rails", "$RUBY migrations/rails/migrate.rb", "SELECT count(*) FROM schema_migrations", "2", "0"},
}

// A migration is a tool that runs against a table which another transaction is using.
type migration struct {
	db      *testbed.Database
	proxy   *testbed.Proxy
	blocker *testbed.Conn
	output  testbed.Log
	done    chan error
}

func startMigration(t *testing.T, command, retryFor string) *migration {
	t.Parallel()
	m := &migration{db: testbed.NewDatabase(t, unpriced), done: make(chan error, 1)}
	const alsoRestores = "overrides: [{match: {application: pg_restore}}]\n"
	m.proxy = m.db.Proxy(t, alsoRestores+"mode: enforce\norder: [seats]\nddl: {lock_timeout: 200ms, retry_for: "+retryFor+"}")
	m.blocker = m.proxy.Connect(t, "application_name=blocker")
	m.blocker.Must("BEGIN; UPDATE seats SET holder = 'ann' WHERE id = 1")

	words := strings.Fields(command)
	for i, word := range words {
		switch {
		case word == "$URL":
			words[i] = m.proxy.DSN()
		case word == "$DUMP":
			words[i] = filepath.Join(t.TempDir(), "dump")
			source := testbed.NewDatabase(t, unpriced)
			source.Run(t, "psql", "-X", "-f", "migrations/psql/prices.sql")
			source.Run(t, "pg_dump", "-Fc", "-f", words[i])
		case word[0] == '$':
			words[i] = installed(t, word[1:])
		}
	}
	process := m.proxy.Program(t, words[0], words[1:]...)
	process.Stdout, process.Stderr = &m.output, &m.output
	testbed.Must(t, process.Start())
	go func() { m.done <- process.Wait() }()
	return m
}

func (m *migration) wait(t *testing.T) error {
	testbed.Eventually(t, "the tool exits", func() bool { return len(m.done) > 0 })
	return <-m.done
}

func TestMigrationWaitsOutABlocker(t *testing.T) {
	t.Parallel()
	for _, tool := range tools {
		t.Run(tool.name, func(t *testing.T) {
			m := startMigration(t, tool.command, "5m")
			timeout := m.proxy.Await("ddl lock timeout")
			if len(timeout.Blockers) != 1 || timeout.Blockers[0].PID != m.blocker.PID() {
				t.Errorf("the blockers are %+v, want process %d", timeout.Blockers, m.blocker.PID())
			}
			testbed.Eventually(t, "the statement is tried again", func() bool { return len(m.done) > 0 || m.proxy.Metric("pglockorder_ddl_retries_total") > 0 })
			m.proxy.Connect(t).Expect("SELECT count(*) FROM seats", "20") // without the timeout, this would wait for the blocker
			m.blocker.Must("COMMIT")

			if err := m.wait(t); err != nil {
				t.Fatalf("%v\n%s", err, &m.output)
			}
			m.db.Admin.Expect(shape, shapeAfter)
			if tool.history != "" {
				m.db.Admin.Expect(tool.history, tool.migrated)
			}
			if report := m.proxy.Report(); len(report.Errors()) > 0 {
				t.Errorf("findings: %+v", report.Errors())
			}
		})
	}
}

func TestMigrationFailsWithoutRetries(t *testing.T) {
	t.Parallel()
	for _, tool := range tools {
		t.Run(tool.name, func(t *testing.T) {
			m := startMigration(t, tool.command, "0")
			if m.wait(t) == nil {
				t.Error("the tool reported success")
			}
			testbed.Contains(t, m.output.String(), "canceling statement due to lock timeout")
			m.db.Admin.Expect(shape, shapeBefore)
			if tool.history != "" {
				m.db.Admin.Expect(tool.history, tool.timedOut)
			}
		})
	}
}
