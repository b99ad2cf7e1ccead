package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"pglockorder/policy"
	"pglockorder/policy/lock"
)

const dsn = "postgres://watcher@db.invalid/shop?sslmode=disable"

// load reads text as the file c.yaml, which has a token file beside it.
func load(t testing.TB, text string, flags Flags) (*Config, error) {
	t.Helper()
	dir := t.TempDir()
	flags.Config = filepath.Join(dir, "c.yaml")
	if err := errors.Join(os.WriteFile(flags.Config, []byte(text), 0o600), os.WriteFile(filepath.Join(dir, "token"), []byte("\ufeffsesame\r\n"), 0o600)); err != nil {
		t.Fatal(err)
	}
	if !regexp.MustCompile(`(?i)upstream: *\w`).MatchString(text) {
		flags.Upstream = cmp.Or(flags.Upstream, dsn)
	}
	return Load(flags)
}

func mustLoad(t *testing.T, text string, flags Flags) *Config {
	t.Helper()
	c, err := load(t, text, flags)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func expect(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

const full = `# A comment.
listen: 0.0.0.0:5432
admin: 0.0.0.0:9000
admin_token_file: token
mode: enforce
driver: portable
order:
  - users
  - table: cart_items
    key: [cart_id, sku_id desc]
  - table: order_items
    guarded_by: orders
  - table: counters
    key: none
  - pg_advisory
rules:
  row_order: off
ddl:
  lock_timeout: 500ms
  retry_for: 2m
values: all
annotate: false
allow_trust: true
ignore: [0000000000000010]
peers: [replica:9433]
state: /audit.json
limits:
  connections: 7
  login_timeout: 3s
overrides:
  - match: {application: Batch, role: etl}
    mode: shadow
    rules: {table_order: warn}
  - match: {role: etl}
    ddl: {lock_timeout: 0}
`

func TestEverySpellingOfAFileReadsTheSame(t *testing.T) {
	replace := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(full) }
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(full)
	for name, text := range map[string]string{
		"plain":     full,
		"CRLF":      replace("\n", "\r\n"),
		"BOM":       "\ufeff" + full,
		"UTF-16":    utf16,
		"markers":   "---\n" + full + "---\n",
		"padded":    replace("\n", "  \n\n"),
		"case":      replace("mode:", "Mode:", "enforce", "ENFORCE", "desc", "DESC", "none", "None", "pg_advisory", "PG_Advisory", "true", "tRUE", "500ms", "500MS"),
		"quoted":    replace("true", `"true"`, "false", "'false'", ": 7", `: "7"`, "enforce", `" enforce "`),
		"YAML 1.1":  replace("off", "false", "true", "yes", "annotate: false", "annotate: off"),
		"units":     replace("500ms", "0.5 s", "2m", "2 min", "3s", "3000 ms"),
		"key as is": replace("[cart_id, sku_id desc]", "cart_id asc, sku_id desc"),
		"blanks":    full + "upstream: ''\ntls: {cert: '', key: ''}\n",
	} {
		t.Run(name, func(t *testing.T) {
			c := mustLoad(t, text, Flags{})
			expect(t, []any{c.Upstream.Host, c.Listen, c.Admin, c.AdminToken, c.Driver, c.Values, c.Annotate, c.AllowTrust, c.Ignore, c.Peers, c.State, c.Limits, c.TLS},
				[]any{"db.invalid", "0.0.0.0:5432", "0.0.0.0:9000", "sesame", Portable, AllValues, false, true, map[uint64]bool{16: true},
					[]string{"replica:9433"}, "/audit.json", Limits{7, 3 * time.Second, 25 * time.Second}, TLS{}})
			expect(t, c.Order, []OrderEntry{
				{Table: "users"}, {Table: "cart_items", Key: []lock.KeyColumn{{Name: "cart_id"}, {Name: "sku_id", Descending: true}}},
				{Table: "order_items", GuardedBy: "orders"}, {Table: "counters", AnyOrder: true}, {Table: "pg_advisory"},
			})
			b := c.For(ClientNames{})
			expect(t, []any{b.Mode, b.Policy.Action(policy.RowOrder), b.DDL}, []any{Enforce, policy.Off, DDLLimits{LockTimeout: 500 * time.Millisecond, RetryFor: 2 * time.Minute}})
		})
	}
}

func TestFirstMatchingOverrideIsLaidOverTheBase(t *testing.T) {
	c := mustLoad(t, full, Flags{})
	for client, want := range map[ClientNames]string{
		{Application: "Batch", Role: "etl"}: "shadow false warn off 500ms",
		{Application: "batch", Role: "etl"}: "enforce true reject off 0s",
		{Application: "Batch", Role: "web"}: "enforce true reject off 500ms",
	} {
		b := c.For(client)
		expect(t, fmt.Sprintf("%v %v %v %v %v", b.Mode, b.Policy.Enforce, b.Policy.Action(policy.TableOrder), b.Policy.Action(policy.RowOrder), b.DDL.LockTimeout), want)
	}
	c = mustLoad(t, "overrides: [{match: {database: shop}, mode: guard}]", Flags{})
	expect(t, []DDLLimits{c.For(ClientNames{}).DDL, c.For(ClientNames{Database: "shop"}).DDL}, []DDLLimits{{}, {LockTimeout: 2 * time.Second, IsDefault: true}})
}

func TestMistakesNameTheLineAndTheRemedy(t *testing.T) {
	for text, want := range map[string]string{
		"mode: guard\nmod: x":                        `:2: unknown key "mod"; remove it or use one of .*mode`,
		"ddl:\n  lock_timeout: 2000":                 `:2: ddl.lock_timeout: "2000" is not a duration.*such as 500ms`,
		"ddl: {retry_for: -1s}":                      `:1: ddl.retry_for: "-1s" is not a duration`,
		"ddl: {retry_for: 1 5s}":                     `:1: ddl.retry_for: "1 5s" is not a duration`,
		"order:\n- a\n- b\n- table: a":               `:4: order: a is already listed on line 2; keep one`,
		"order: a, b":                                `:1: order: expected a list; write \[a, b\]`,
		"order: [{key: id}]":                         `:1: order: .*add table: NAME`,
		"order: [{table: a, key: [id, id desc]}]":    `:1: order.key: .*name each column once`,
		"order: [{table: a, key: id down}]":          `:1: order.key: .*write NAME or NAME desc`,
		"order: [{table: a, guarded_by: a}]":         `:1: order: a cannot guard itself`,
		"mode: guard\nMODE: shadow":                  `:2: mode is already set on line 1`,
		"mode: strict":                               `:1: mode: .*use one of shadow, guard, enforce`,
		"rules: {row_order: deny}":                   `:1: rules.row_order: .*off, log, warn, reject`,
		"annotate: maybe":                            `:1: annotate: .*use true or false`,
		"listen: 6433":                               `:1: listen: .*write HOST:PORT`,
		"\nadmin: 0.0.0.0:9433":                      `:2: admin: .*set admin_token_file`,
		"admin_token_file: c.yaml":                   `:1: admin_token_file: .*must hold one token`,
		"peers: ['http://a:9433']":                   `:1: peers: .*write HOST:PORT`,
		"peers: [':9433']":                           `:1: peers: .*write HOST:PORT`,
		"ignore: [abc]":                              `:1: ignore: .*16 hex digits`,
		"limits: {connections: 0}":                   `:1: limits.connections: .*from 1 up`,
		"overrides:\n- mode: guard":                  `:2: overrides: .*add match`,
		"overrides: [{match: {role: a}, order: []}]": `:1: overrides: all clients of a database`,
		"tls: {required: true}":                      `:1: tls: set both cert and key`,
		"tls: {cert: token, key: token}":             `:1: tls: .*matching pair of PEM files`,
		"mode: guard\n---\nmode: shadow":             `:3: a second YAML document`,
		"ddl:\n\tlock_timeout: 1s":                   `:2: .*indented with spaces`,
		"#\nmode:\u00a0guard\norder: []":             `.*line 2 has a no-break space`,
		"overrides: &x [*x]":                         `:1: overrides: expected .key: value`,
	} {
		_, err := load(t, text, Flags{})
		if mistake, ok := errors.AsType[*Error](err); !ok || !regexp.MustCompile(`c\.yaml`+want).MatchString(mistake.Error()) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestBadDSNIsRefusedWithoutItsPassword(t *testing.T) {
	for dsn, want := range map[string]string{
		"postgres://u:hunter2@db:port/shop":                       "invalid port",
		"postgres://u:x@hunter2@db/shop":                          "percent-encode",
		"postgres://u:12/hunter2@db/shop":                         "percent-encode",
		"postgres://u:hunter2%zz@db/shop":                         "percent-encode",
		"postgresql+psycopg://u:hunter2@db/shop?sslmode=require":  "does not start with",
		"jdbc:postgresql://db/shop?user=u&password=hunter2":       "does not start with",
		"host=db password='hunter2":                               "malformed",
		"host=db password = 'a`: hunter2' sslmode=always":         "sslmode is invalid",
		"host=db password=hunter2 sslmod=require":                 "option sslmod is misspelt",
		"host=db password=hunter2 hostaddr=192.0.2.1":             "option hostaddr",
		"postgres://u:hunter2@db/shop?sslmode=require&sslcrl=a":   "option sslcrl",
		"postgres://u:hunter2@db/shop?gssencmode=require":         "option gssencmode",
		"postgres://u:hunter2@db/shop?target_session_attrs=first": "target_session_attrs",
	} {
		if _, err := Load(Flags{Upstream: dsn}); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %s", dsn, err, want)
		}
	}
	// The server would refuse libpq's own options as unknown settings.
	params := mustLoad(t, "", Flags{Upstream: dsn + "&keepalives_idle=5&gssencmode=disable&options=-cjit%3Doff"}).Upstream.RuntimeParams
	expect(t, []string{params["keepalives_idle"], params["gssencmode"], params["options"]}, []string{"", "", "-cjit=off"})
}

func TestFlagsBeatTheFileAndSaySo(t *testing.T) {
	c := mustLoad(t, full, Flags{Mode: "guard", Admin: "off", DDLLockTimeout: "0"})
	expect(t, []any{c.Mode(), c.Admin, c.For(ClientNames{}).DDL.LockTimeout, c.Warnings},
		[]any{Guard, AdminOff, time.Duration(0), []string{"the file says mode: enforce, but --mode beats it with guard"}})
	expect(t, len(mustLoad(t, "", Flags{Mode: "guard"}).Warnings), 0)

	t.Setenv("PGLOCKORDER_DDL_LOCK_TIMEOUT", "soon")
	for value, source := range map[string]string{"soon": "PGLOCKORDER_DDL_LOCK_TIMEOUT", "later": "--ddl-lock-timeout"} {
		_, err := load(t, "", Flags{DDLLockTimeout: value})
		expect(t, strings.HasPrefix(fmt.Sprint(err), source+": "), true)
	}
}

// keysUnder asks the reader itself for the keys of a mapping, by giving it one that it does not know.
func keysUnder(t *testing.T, format string) []string {
	_, err := load(t, fmt.Sprintf(format, "{'?': 1}"), Flags{})
	if _, known, ok := strings.Cut(fmt.Sprint(err), "remove it or use one of "); ok {
		return strings.Split(known, ", ")
	}
	return nil
}

func TestManualNamesEveryKeyAndFlag(t *testing.T) {
	page, err := os.ReadFile("../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	var walk func(path, format string)
	walk = func(path, format string) {
		for _, key := range keysUnder(t, format) {
			names = append(names, path+key)
			if path+key != "overrides[].ddl" && path+key != "overrides[].rules" { // the same as at the top
				walk(path+key+".", fmt.Sprintf(format, "{"+key+": %s}"))
				walk(path+key+"[].", fmt.Sprintf(format, "{"+key+": [%s]}"))
			}
		}
	}
	if walk("", "%s"); len(names) < 40 {
		t.Fatalf("found only the keys %v", names)
	}
	for field := range reflect.TypeFor[Flags]().Fields() {
		name, ok := field.Tag.Lookup("name")
		if !ok {
			name = strings.ToLower(field.Name)
		}
		names = append(names, "--"+name)
	}
	for _, name := range names {
		if !strings.Contains(string(page), "`"+name+"`") {
			t.Errorf("the page lacks `%s`", name)
		}
	}
}

func FuzzFile(f *testing.F) {
	f.Add(full)
	f.Add("order: &a [x, {table: y, key: *a}]\n---\n")
	f.Fuzz(func(t *testing.T, text string) {
		// These keys open whatever file they are given.
		if regexp.MustCompile(`(?i)tls|upstream|\\|token_file:[^\n]*/`).MatchString(text) {
			t.Skip()
		}
		c, err := load(t, text, Flags{})
		if mistake, ok := errors.AsType[*Error](err); err != nil && (!ok || !strings.Contains(mistake.Where, "c.yaml")) {
			t.Fatalf("the error does not name the file: %v", err)
		}
		if err == nil && c.AdminToken == "" && c.Admin != AdminOff && !OnLoopback(c.Admin) {
			t.Fatalf("%s is open to all", c.Admin)
		}
	})
}
