package scratch

import "testing"

func TestReachesOutside(t *testing.T) {
	for sql, want := range map[string]bool{
		"create /* a */ ROLE x":                             true,
		`ALTER DATABASE "shop" SET work_mem = 1`:            true,
		"GRANT admins TO ann":                               true,
		"GRANT CONNECT ON DATABASE shop TO ann":             true,
		"COPY t TO '/tmp/t'":                                true,
		"COPY t FROM PROGRAM 'ls'":                          true,
		"DO $$ BEGIN EXECUTE 'DROP ROLE ' || x; END $$":     true,
		`SELECT "pg_terminate_backend"(1)`:                  true,
		"SELECT * FROM public.dblink('', '') t(a int)":      true,
		"CREATE EXTENSION IF NOT EXISTS postgres_fdw":       true,
		"PREPARE TRANSACTION 'x'":                           true,
		"GRANT SELECT ON t TO ann":                          false,
		"COPY t FROM stdin":                                 false,
		"INSERT INTO pg_notes VALUES ('create role admin')": false,
		"CREATE TABLE users (role text, http_status int)":   false,
		"SELECT FROM a JOIN role ON role.id = a.role":       false,
	} {
		if ReachesOutside(sql) != want {
			t.Errorf("%s: want %v", sql, want)
		}
	}
}
