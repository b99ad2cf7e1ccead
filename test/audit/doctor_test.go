package audit_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

func TestDoctor(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"log_lock_waits = on", "log_line_prefix = '%m [%p] %q%a '"}})
	db := testbed.NewDatabaseOn(t, server, shop)
	doctor := func(status int, dsn, config string) string {
		t.Helper()
		return run(t, status, "doctor", "--upstream", dsn, "--config", testbed.WriteFile(t, "config", config))
	}
	// Each complaint must be followed by its remedy.
	complains := func(output string, complaints ...string) {
		t.Helper()
		for _, complaint := range complaints {
			if !regexp.MustCompile(`(?m)^` + complaint + `.*\n +Remedy: \S.{9}`).MatchString(output) {
				t.Errorf("no %q with a remedy in:\n%s", complaint, output)
			}
		}
	}
	testbed.Lacks(t, doctor(0, db.DSN(), "order: [a, pg_advisory, {table: items, guarded_by: a}]"), "warn ", "FAIL", "Remedy")
	complains(doctor(0, db.DSN(), ""), "warn  order: none")
	complains(doctor(1, db.DSN(), "state: missing/audit.json\nddl: {retry_for: 1m}"), "FAIL  state: .*missing", "warn  ddl: retry_for")
	complains(doctor(1, db.DSN(), "baseline: missing.json"), "FAIL  baseline: .*missing")
	complains(run(t, 1, "doctor", "--upstream", db.DSN(), "--baseline", "testdata/baseline-v1.json"), "FAIL  baseline: .*version 1")
	complains(doctor(1, strings.Replace(db.DSN(), db.Name+"?sslmode=disable", "none", 1), ""), `FAIL  connection: connecting: FATAL: database "none"`)
	complains(doctor(1, db.DSN(), "order: [usres, {table: a, key: [ident]}, {table: b, guarded_by: nothing}]"),
		"FAIL  order: .*usres", "FAIL  order: .*ident", "FAIL  order: .*nothing")

	db.Admin.Must(`CREATE ROLE watcher LOGIN PASSWORD 'right'; REVOKE CONNECT ON DATABASE postgres FROM public;
		CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN EXECUTE TG_ARGV[0]; RETURN NEW; END';
		CREATE TRIGGER touches AFTER UPDATE ON a FOR EACH ROW EXECUTE FUNCTION touch();
		ALTER ROLE watcher SET log_lock_waits = off; ALTER ROLE watcher SET deadlock_timeout = '30s'`)
	db.Admin.Fails("23505", "CREATE UNIQUE INDEX CONCURRENTLY broken ON a (n)")
	db.Admin.Must("ALTER SYSTEM SET log_line_prefix = '%m '")
	db.Admin.Must("SELECT pg_reload_conf()")
	testbed.Eventually(t, "the server has reloaded", func() bool { return db.Admin.Value("SHOW log_line_prefix") == "%m " })
	watcher := func(password string) string {
		return fmt.Sprintf("postgres://watcher:%s@%s/%s?sslmode=disable", password, db.Addr, db.Name)
	}
	complains(doctor(0, watcher("right"), "order: [a]"), "warn  privileges: the role cannot", "warn  privileges: .*postgres", "warn  log_lock_waits: off",
		"warn  deadlock_timeout: 30s", "warn  log_line_prefix", "warn  indexes: .*broken", "warn  triggers: .*touches on a")

	refused := doctor(1, watcher("mistyped"), "")
	complains(refused, "FAIL  connection: .*refused the credentials")
	testbed.Lacks(t, refused, "mistyped")
	doctor(2, db.DSN(), "ordre: [a]")

	collation := db.Admin.Value(`SELECT collname FROM pg_collation WHERE collname IN ('en-x-icu', 'en_US.utf8', 'en_US.UTF-8') LIMIT 1`)
	if collation == "" {
		t.Skip("this server has no linguistic collation")
	}
	db.Admin.Must(fmt.Sprintf("CREATE TABLE tags (name text COLLATE %q PRIMARY KEY)", collation))
	complains(doctor(0, db.DSN(), "order: [tags]"), `warn  collations: .*tags \(name\)`)
	testbed.Contains(t, doctor(0, db.DSN(), "order: [{table: tags, key: [name]}]"), "ok    collations")
}
