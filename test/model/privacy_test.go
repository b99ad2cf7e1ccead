package model

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/internal/testbed"
)

// oneLogin is how PostgREST works: one login role, and a role for each kind of caller.
// They are superusers only so that a script can set deadlock_timeout.
func oneLogin(db *testbed.Database) (login []string, anon, staff string) {
	name, login := newRole(db, "authenticator")
	anon, staff = name+"_anon", name+"_staff"
	db.Admin.Must(fmt.Sprintf(`CREATE ROLE %[1]s SUPERUSER; CREATE ROLE %[2]s SUPERUSER; GRANT %[1]s, %[2]s TO %[3]s;
		CREATE FUNCTION become(name text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE format('SET ROLE %%I', name); END $$`, anon, staff, name))
	return login, anon, staff
}

var idPattern = regexp.MustCompile(`under the id (\w+)`)

// expectRestUnderID checks that the log and the page have what an error lacks, under the id that it gives.
func expectRestUnderID(t *testing.T, p *testbed.Proxy, failure *pgconn.PgError, msg, rest string) {
	t.Helper()
	id := idPattern.FindStringSubmatch(failure.Detail)
	if id == nil {
		t.Fatalf("there is no id in:\n%s", failure.Detail)
	}
	testbed.Eventually(t, "the log has the rest", func() bool {
		return slices.ContainsFunc(strings.Split(p.Log.String(), "\n"), func(line string) bool {
			return strings.Contains(line, id[1]) && strings.Contains(line, msg) && strings.Contains(line, rest)
		})
	})
	_, page := p.Get("/live")
	_, view, _ := strings.Cut(page, "/"+id[1]+`" tabindex`)
	view, _, _ = strings.Cut(view, "</section>")
	testbed.Contains(t, view, rest)
}

func TestSessionsThatChangeTheirRoleSeeNothingOfEachOther(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	login, anon, staff := oneLogin(db)
	const secret = "UPDATE users SET n = 1 WHERE id = 11 /* fire them all */ /*user_email='boss@example.org'*/"
	for name, c := range map[string]struct{ viewer, other, option string }{
		"both":           {viewer: "SET ROLE " + anon, other: "SET ROLE " + staff},
		"the viewer":     {viewer: "SET ROLE " + anon},
		"the other":      {other: "SET SESSION ROLE " + staff},
		"by set_config":  {viewer: "SELECT set_config('role', '" + anon + "', false)"},
		"by a variable":  {viewer: "SELECT set_config(lower('ROLE'), '" + anon + "', false)"},
		"in a function":  {viewer: "SELECT become('" + anon + "')"},
		"in its options": {option: "options=-crole%3D" + anon},
		"neither":        {viewer: "RESET ROLE; SET ROLE NONE", other: "DISCARD ALL"},
	} {
		t.Run(name, func(t *testing.T) {
			p := db.Proxy(t, "")
			viewer, other := p.Connect(t, append(login[:len(login):len(login)], cmp.Or(c.option, "jit=off"))...), p.Connect(t, login...)
			viewer.Must(c.viewer)
			other.Must(c.other)

			other.Must("BEGIN; " + secret)
			timeout := viewer.Fails("55P03", "SET LOCAL lock_timeout = '1s'; UPDATE users SET n = 2 WHERE id = 11")
			other.Must("ROLLBACK")
			cycle := script{"a: " + secret, "b: users#12", "a… users#12", "b: users#11"}.play(t, db, p, cast{'a': other, 'b': viewer})

			for msg, failure := range map[string]*pgconn.PgError{"lock timeout": timeout, "deadlock": cycle} {
				testbed.Contains(t, failure.Detail, "Process "+other.Process())
				if name == "neither" {
					testbed.Contains(t, failure.Detail, "fire them all")
				} else {
					testbed.Lacks(t, failure.Detail, "fire them all", "idle in transaction", "open for")
				}
				expectRestUnderID(t, p, failure, msg, "fire them all")
			}
			testbed.Lacks(t, timeout.Detail+cycle.Detail+p.Log.String(), "boss")
		})
	}
}

func TestAnErrorShowsNoKeyOrTableThatOnlyABodyNamed(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop+`
		CREATE TABLE vault (id int PRIMARY KEY, n int); INSERT INTO vault VALUES (987654321, 0); ALTER TABLE vault ENABLE ROW LEVEL SECURITY;
		CREATE FUNCTION touch() RETURNS void SECURITY DEFINER LANGUAGE sql AS 'UPDATE vault SET n = 1 WHERE id = 987654321';
		GRANT ALL ON users TO PUBLIC`)
	_, tenant := newRole(db, "tenant")
	p := db.Proxy(t, "order: [users, vault]\nrules: {table_order: warn}")
	for _, otherLogin := range [][]string{nil, tenant} {
		viewer, other := p.Connect(t, tenant...), p.Connect(t, otherLogin...)
		failure := script{"a: users#11", "b: SELECT touch()", "a… SELECT touch()", "b: users#11"}.play(t, db, p, cast{'a': other, 'b': viewer})
		testbed.Contains(t, failure.Detail, "users(id=11)", "SELECT touch()", "by way of function touch")
		expectRestUnderID(t, p, failure, "deadlock", "987654321")
		seen := failure.Detail + failure.Hint

		other.Must("BEGIN; SELECT touch()")
		seen += viewer.Fails("55P03", "SET LOCAL lock_timeout = '1s'; SELECT touch()").Detail
		other.Must("ROLLBACK")
		for _, notice := range viewer.Notices() {
			seen += fmt.Sprint(*notice)
		}
		testbed.Lacks(t, seen, "987654321", "vault")
	}
}

func TestValuesInBadSQLAndTagsAreKeptNowhere(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, shop)
	p := db.Proxy(t, "")
	c := p.Connect(t)
	for _, sql := range []string{
		"INSERT INTO users VALUES (1, 'O'Brien', 'ann@example.org')",
		"INSERT INTO users VALUES (1, 'O'Brien', 'd'Arcy', 'ann@example.org')",
		`ALTER ROLE r PASSWORD "secret"`,
		"ALTER TABLE users ADD nick text DEFAULT 'O'Brien' || 'd'Arcy'",
		"SELECT 'O'Brien; SELECT FROM secret; SELECT 'x'",
		"DO $$ BEGIN PERFORM 'O'Brien', 'ann@example.org'; END $$",
	} {
		c.Fails("42601", sql+"; (")
		c.Fails("42601", sql+" $1 (", "1")
		if !strings.HasPrefix(sql, "SELECT") {
			c.Fails("42601", sql)
		}
	}
	for _, order := range [][2]string{{"users", "seats"}, {"seats", "users"}} {
		c.Must(fmt.Sprintf("UPDATE %s SET n = 1 WHERE id = 11 /*action='pay',user_email='ann%%40example.org'*/; UPDATE %s SET n = 1 WHERE id = 11", order[0], order[1]))
	}
	var everything string
	for _, path := range []string{"/api/state", "/api/findings", "/"} {
		_, body := p.Get(path)
		everything += body
	}
	p.Stop()
	testbed.Contains(t, everything, "INSERT INTO ...", "ALTER ROLE ...", "syntax error", "action='pay'")
	testbed.Lacks(t, strings.ToLower(everything+p.Log.String()), "brien", "arcy", "example", "secret")
}
