package model

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"pglockorder/internal/sql/keys"
	"pglockorder/internal/testbed"
	"pglockorder/policy/lock"
)

func TestConflictsAreTheServers(t *testing.T) {
	t.Parallel()
	db := testbed.NewDatabase(t, "CREATE TABLE t (id int); INSERT INTO t VALUES (1)")
	holder, asker := db.Connect(t), db.Connect(t)
	asker.Must("SET lock_timeout = '1ms'")
	families := []struct {
		first, last lock.Mode
		sql         func(lock.Mode) string
	}{
		{lock.ForKeyShare, lock.ForUpdate, func(m lock.Mode) string { return "SELECT FROM t " + m.String() + " NOWAIT" }},
		{lock.AccessShare, lock.AccessExclusive, func(m lock.Mode) string { return "LOCK t IN " + m.String() + " MODE NOWAIT" }},
		{lock.AdvisoryShared, lock.AdvisoryExclusive, func(m lock.Mode) string {
			return map[lock.Mode]string{lock.AdvisoryShared: "SELECT pg_advisory_xact_lock_shared(1)", lock.AdvisoryExclusive: "SELECT pg_advisory_xact_lock(1)"}[m]
		}},
	}
	for _, family := range families {
		for held := family.first; held <= family.last; held++ {
			holder.Must("BEGIN; " + family.sql(held))
			for asked := lock.ForKeyShare; asked <= lock.AdvisoryExclusive; asked++ {
				waits := false
				if asked >= family.first && asked <= family.last {
					waits = testbed.Code(asker.Start("BEGIN; "+family.sql(asked)).Wait()) == "55P03"
					asker.Must("ROLLBACK")
				}
				if held.Conflicts(asked) != waits {
					t.Errorf("%s then %s: the server waits: %v", held, asked, waits)
				}
			}
			holder.Must("ROLLBACK")
		}
	}
}

// moments spells times of the years 1 to 9999 in one of the layouts, at any offset.
func moments(layouts ...string) *rapid.Generator[string] {
	return rapid.OneOf(rapid.SampledFrom([]string{"infinity", "-infinity"}), rapid.Custom(func(t *rapid.T) string {
		at := time.UnixMicro(rapid.OneOf(rapid.Int64Range(-62e15, 253e15), rapid.Int64Range(1.7e15, 1.70001e15)).Draw(t, "at"))
		zone := time.FixedZone("", 900*rapid.IntRange(-48, 56).Draw(t, "offset"))
		return at.In(zone).Format(rapid.SampledFrom(layouts).Draw(t, "layout"))
	}))
}

// TestKeysSortAsOnTheServer reads each value as the client spelled it, as the server spells it, and in binary.
func TestKeysSortAsOnTheServer(t *testing.T) {
	t.Parallel()
	testbed.Must(t, flag.Set("rapid.seed", "1"))
	testbed.Must(t, flag.Set("rapid.nofailfile", "true"))
	db := testbed.NewDatabase(t, "CREATE TYPE mood AS ENUM ('sad', 'ok', 'happy'); SET TimeZone = 'Asia/Kolkata'")
	_, types := keys.Builtins()
	types["mood"] = keys.Type{Kind: keys.Enum, Labels: map[string]int64{"sad": 0, "ok": 1, "happy": 2}}
	texts := rapid.StringMatching(`[ aAb9é€😀\\"',{}]{0,4}`)
	const zoned, local = "2006-01-02T15:04:05.999999Z07:00", "2006-01-02 15:04:05.000"
	values := map[string]*rapid.Generator[string]{
		"int2":        rapid.Map(rapid.Int16(), func(n int16) string { return fmt.Sprintf(" %+04d", n) }),
		"int4":        rapid.Map(rapid.Int32(), func(n int32) string { return fmt.Sprint(n) }),
		"int8":        rapid.Map(rapid.Int64(), func(n int64) string { return fmt.Sprint(n) }),
		"numeric":     rapid.StringMatching(`[-+]?([019]{1,25}\.?|[019]{0,6}\.[019]{1,12})(e-?[0-9]{1,2})?`),
		"text":        texts,
		"varchar":     texts,
		"bpchar":      texts,
		"uuid":        rapid.StringMatching(`[08aF]{8}(-?[08aF]{4}){6}`),
		"bytea":       rapid.OneOf(rapid.StringMatching(`(a|\\\\|\\000|\\377){0,4}`), rapid.StringMatching(`\\x(00|01|7f|FF){0,4}`)),
		"date":        moments(time.DateOnly, zoned),
		"timestamp":   moments(time.DateOnly, local, zoned),
		"timestamptz": moments(zoned, "2006-01-02 15:04 -0700", local+"-07"),
		"bool":        rapid.SampledFrom([]string{"t", "TRUE", "yes", "on", "1", "f", "False", " no", "off", "0"}),
		"mood":        rapid.SampledFrom([]string{"sad", "ok", "happy"}),
	}
	for name, element := range values {
		typ := types[name]
		collation := map[bool]string{true: ` COLLATE "C"`}[typ.Kind == keys.Text]
		t.Run(name, func(t *testing.T) { checkOrder(t, db.Admin, name+collation, typ, element) })
		typ.Array = true
		arrays := rapid.Map(rapid.SliceOfN(element, 0, 3), func(items []string) string {
			quoted := make([]string, len(items))
			for i, item := range items {
				quoted[i] = `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(item) + `"`
			}
			return "{" + strings.Join(quoted, ",") + "}"
		})
		t.Run(name+"[]", func(t *testing.T) { checkOrder(t, db.Admin, name+"[]"+collation, typ, arrays) })
	}
}

func checkOrder(t *testing.T, c *testbed.Conn, sqlType string, typ keys.Type, values *rapid.Generator[string]) {
	const batch = 5
	var rows []string
	for i := range batch {
		rows = append(rows, fmt.Sprintf("(%d, $%d::%s)", i, i+1, sqlType))
	}
	sql := "SELECT i, dense_rank() OVER (ORDER BY v), v, v FROM (VALUES " + strings.Join(rows, ", ") + ") t(i, v) ORDER BY i"
	ctx := t.Context()
	rapid.Check(t, func(t *rapid.T) {
		var sent, read [batch][]byte
		var ranks [batch]int
		for i := range sent {
			sent[i] = append([]byte{}, values.Draw(t, "value")...)
		}
		result := c.ExecParams(ctx, sql, sent[:], nil, nil, []int16{0, 0, 0, 1}).Read()
		if result.Err != nil {
			t.Fatal(result.Err)
		}
		for i, row := range result.Rows {
			ranks[i], _ = strconv.Atoi(string(row[1]))
			for form, data := range [][]byte{sent[i], row[2], row[3]} {
				key, ok := keys.TextSettings{}.Append(nil, typ, keys.Datum{Data: data, Binary: form == 2, As: typ.Kind})
				if !ok || form > 0 && !bytes.Equal(key, read[i]) {
					t.Fatalf("%q, as %q, reads as %q (%v), not %q", sent[i], data, keys.Format(key), ok, keys.Format(read[i]))
				}
				read[i] = key
			}
			for j := range i {
				a, b := bytes.Clone(read[i]), bytes.Clone(read[j])
				keys.Invert(a)
				keys.Invert(b)
				if want := cmp.Compare(ranks[i], ranks[j]); bytes.Compare(read[i], read[j]) != want || bytes.Compare(b, a) != want {
					t.Fatalf("the server compares %q with %q as %d", sent[i], sent[j], want)
				}
			}
		}
	})
}
