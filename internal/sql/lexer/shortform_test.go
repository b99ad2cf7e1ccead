package lexer

import "testing"

// These are in users' baselines.
func TestShortFormsNeverChange(t *testing.T) {
	for sql, want := range map[string]string{
		`UPDATE "shop"."seats" SET "holder" = $1, "n" = 2 WHERE "seats"."id" = $2 RETURNING *`: "update seats set ... where id = ?",
		"update seats set n = (select 1 from t where x) where id = 7 /* pay.rb:1 */":           "update seats set ... where id = ?",
		"SELECT a, b FROM seats WHERE id = 1 FOR UPDATE":                                       "select ... from seats where id = ? for update",
		"INSERT INTO seats (a, b) VALUES (1, 2), (3, 4) ON CONFLICT (a) DO UPDATE SET b = 1":   "insert into seats ... on conflict (a) do update set ...",
		"DELETE FROM seats":                "delete from seats",
		"SELECT pg_advisory_xact_lock($1)": "select pg_advisory_xact_lock (?)",
	} {
		if got := ShortFormOf([]byte(sql), Dialect{}); got != want {
			t.Errorf("%s: got %q, want %q", sql, got, want)
		}
	}
}
