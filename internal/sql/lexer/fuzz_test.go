package lexer

import (
	"bytes"
	"strings"
	"testing"
)

func FuzzScan(f *testing.F) {
	for _, sql := range []string{
		"UPDATE t SET a = -1.5e3, b = E'\\x41\\u00e9' WHERE id IN (1, 2, $3) /* a /* b */ */; -- c",
		"INSERT INTO \"T\"\"\" VALUES (1, 'a''b'), (2, $x$;$x$), (DEFAULT, U&'\\00e9') ON CONFLICT DO NOTHING",
		"PREPARE p (int[], numeric(3, 1)) AS SELECT CASE WHEN true THEN ARRAY[1, 2] END ORDER BY 1, 2",
		"SET LOCAL search_path TO a, 'b'; RESET ALL; ROLLBACK TO SAVEPOINT s; DEALLOCATE PREPARE p",
		"DO $$BEGIN EXECUTE 'ALTER TABLE t ADD x int'; END$$; CREATE FUNCTION f() BEGIN ATOMIC SELECT 'a'\n'b'; END",
	} {
		f.Add([]byte(sql), false)
	}
	f.Fuzz(func(t *testing.T, sql []byte, backslashes bool) {
		d := Dialect{BackslashEscapes: backslashes}
		var st Statement
		for at := 0; at < len(sql); {
			next := st.Scan(sql, at, d)
			if next <= at || st.Start < at || st.End > next {
				t.Fatalf("from %d, the statement is %d to %d and the next starts at %d", at, st.Start, st.End, next)
			}
			at = next
			st.Command()
			st.Setting()
			st.Object()
			st.Prepared(d)
			st.DDL()
			st.Block(d)
			checkSlots(t, &st)
		}
		redacted := Redact(nil, sql, d)
		for kind, start, stop := d.next(redacted, 0); kind != end && len(sql) < MaxShown/8; kind, start, stop = d.next(redacted, stop) {
			if kind == String || kind == EscapeString || kind == OtherString {
				t.Fatalf("%q keeps the literal %q", redacted, redacted[start:stop])
			}
		}
	})
}

// checkSlots checks that each placeholder has a slot, and that the slots share out all the values.
func checkSlots(t *testing.T, st *Statement) {
	if _, slotAt := st.Sample(); len(slotAt) != len(st.Slots) || bytes.Count(st.Shape, []byte{placeholder}) != len(st.Slots) {
		t.Fatalf("%q has %d slots", st.Shape, len(st.Slots))
	}
	var scratch []byte
	values := 0
	for i := range st.Slots {
		for v, more := st.First(i), true; more; v, more = st.Next(v) {
			st.Literal(v, &scratch)
			values++
		}
	}
	if values != len(st.values) {
		t.Fatalf("the slots of %q have %d of %d values", st.Shape, values, len(st.values))
	}
}

// FuzzRespell checks that the offset of each value that is kept still leads to that value.
func FuzzRespell(f *testing.F) {
	f.Add("MERGE INTO t USING JSON_TABLE($1, '$' COLUMNS (a int)) s ON a = 1 WHEN NOT MATCHED BY SOURCE AND b = 2 THEN DELETE RETURNING 3")
	f.Add("INSERT INTO t VALUES (1) ON CONFLICT DO SELECT FOR UPDATE WHERE a = 2 RETURNING WITH (OLD AS o) 3")
	f.Add("ALTER TABLE t ALTER CONSTRAINT c NOT ENFORCED, ADD NOT NULL")
	f.Add("REPACK (")
	f.Fuzz(func(t *testing.T, sql string) {
		tokens, _ := Tokens([]byte(sql))
		starts := map[int32]int{}
		for i, token := range tokens {
			starts[int32(token.Start)] = i
		}
		older := Respell(sql)
		for offset, i := range older.Moved(starts) {
			if text := sql[tokens[i].Start:tokens[i].End]; !strings.HasPrefix(older.SQL[offset:], text) {
				t.Errorf("%q is not at %d in %q", text, offset, older.SQL)
			}
		}
	})
}

func TestRepackIsRecognisedByItsKeywords(t *testing.T) {
	for sql, want := range map[string]DDL{
		"REPACK t":                      {Blocks: true, MayCommit: true},
		"REPACK (VERBOSE) USING INDEX":  {Blocks: true, Commits: true, MayCommit: true},
		"REPACK (CONCURRENTLY) t":       {Commits: true, MayCommit: true, RewritesFirst: true},
		"REPACK (CONCURRENTLY false) t": {Blocks: true, MayCommit: true},
	} {
		var st Statement
		st.Scan([]byte(sql), 0, Dialect{})
		if got := st.DDL(); got != want {
			t.Errorf("%s: got %+v, want %+v", sql, got, want)
		}
	}
}
