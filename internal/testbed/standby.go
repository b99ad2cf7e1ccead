package testbed

import (
	"context"
	"testing"
)

// Standby starts a streaming standby of the database's server, which must be the test's own, and returns the database there.
func (db *Database) Standby(t testing.TB) *Database {
	t.Helper()
	server, err := db.Server.StartStandby(context.Background())
	Must(t, err)
	t.Cleanup(server.Remove)
	standby := &Database{Endpoint: Endpoint{server, server.Addr(), db.Name}}
	standby.Admin = standby.Connect(t)
	return standby
}

// SynchronousStandby is Standby for one that has applied each commit before the primary acknowledges it.
func (db *Database) SynchronousStandby(t testing.TB) *Database {
	t.Helper()
	standby := db.Standby(t)
	db.Admin.Must("ALTER SYSTEM SET synchronous_commit = remote_apply")
	db.AwaitStandbys(t)
	Eventually(t, "the standby is synchronous", func() bool { return db.Admin.Value("SELECT sync_state FROM pg_stat_replication") == "sync" })
	return standby
}

// AwaitStandbys makes every commit wait for a standby, whether or not there is one.
func (db *Database) AwaitStandbys(t testing.TB) {
	t.Helper()
	db.Admin.Must("ALTER SYSTEM SET synchronous_standby_names = '*'")
	db.Admin.Must("SELECT pg_reload_conf()")
	Eventually(t, "the server has read its config", func() bool { return db.Admin.Value("SHOW synchronous_standby_names") == "*" })
}
