package proxy_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/goleak"

	"pglockorder/internal/testbed"
)

func TestMain(m *testing.M) {
	code := testbed.Main(m)
	// A fuzzing run leaves the signal handler of package testing.
	if err := goleak.Find(goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1")); code == 0 && err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// A script is what a client sends, in one write unless it awaits a reply in between.
type script []pgproto3.FrontendMessage

// await makes the client read up to a reply before it goes on.
type await struct {
	pgproto3.Flush
	prefix string
}

var (
	sync     = script{&pgproto3.Sync{}}
	flush    = script{&pgproto3.Flush{}}
	copyDone = script{&pgproto3.CopyDone{}}
	copyFail = script{&pgproto3.CopyFail{Message: "no more"}}
)

func join(parts ...script) script   { return slices.Concat(parts...) }
func until(prefix string) script    { return script{&await{prefix: prefix}} }
func parse(name, sql string) script { return script{&pgproto3.Parse{Name: name, Query: sql}} }
func copyData(text string) script   { return script{&pgproto3.CopyData{Data: []byte(text)}} }

func query(sqls ...string) (s script) {
	for _, sql := range sqls {
		s = append(s, &pgproto3.Query{String: sql})
	}
	return s
}

func bind(portal, statement string, values ...string) script {
	m := &pgproto3.Bind{DestinationPortal: portal, PreparedStatement: statement}
	for _, value := range values {
		m.Parameters = append(m.Parameters, []byte(value))
	}
	return script{m}
}

func execute(portal string, rows uint32) script {
	return script{&pgproto3.Execute{Portal: portal, MaxRows: rows}}
}
func describe(kind byte, name string) script {
	return script{&pgproto3.Describe{ObjectType: kind, Name: name}}
}
func closeIt(kind byte, name string) script {
	return script{&pgproto3.Close{ObjectType: kind, Name: name}}
}

// run is statements by the extended protocol, without a Sync.
func run(sqls ...string) (s script) {
	for _, sql := range sqls {
		s = join(s, parse("", sql), bind("", ""), describe('P', ""), execute("", 0))
	}
	return s
}

// synced is statements by the extended protocol, each with a Sync.
func synced(sqls ...string) (s script) {
	for _, sql := range sqls {
		s = join(s, run(sql), sync)
	}
	return s
}

func (s script) String() string {
	var text strings.Builder
	for _, m := range s {
		fmt.Fprintf(&text, "%.150s ", strings.TrimPrefix(fmt.Sprintf("%T%q", m, m), "*pgproto3."))
	}
	return text.String()
}

// play sends the script and ends the connection, and returns all replies.
func (s script) play(c *testbed.Raw) (replies []string) {
	s = join(s, script{&pgproto3.Terminate{}})
	for {
		pause := slices.IndexFunc(s, func(m pgproto3.FrontendMessage) bool { _, is := m.(*await); return is })
		if pause < 0 {
			c.Send(s...)
			return append(replies, c.Until("")...)
		}
		c.Send(s[:pause]...)
		replies, s = append(replies, c.Until(s[pause].(*await).prefix)...), s[pause+1:]
	}
}

// Twins are two equal databases: one reached directly, and one through a proxy that gets its input in pieces.
type twins struct {
	direct, behind *testbed.Database
	proxy          *testbed.Proxy
	played         int
}

func newTwins(t *testing.T, schema, config string) *twins {
	tw := &twins{direct: testbed.NewDatabase(t, schema), behind: testbed.NewDatabase(t, schema)}
	tw.proxy = tw.behind.Proxy(t, config)
	tw.proxy.InProcess.Chop(1)
	return tw
}

// compare plays a script to both, and returns the replies, which must be the same.
func (tw *twins) compare(t *testing.T, s script) []string {
	t.Helper()
	// The name's length seeds the chopping.
	tw.played++
	name := "application_name=" + strings.Repeat("x", tw.played%60)
	want := s.play(tw.direct.Raw(t, name))
	if difference := cmp.Diff(want, s.play(tw.proxy.Raw(t, name))); difference != "" {
		t.Fatalf("replies differ (-direct +proxied):\n%s\nto this script:\n%s", difference, s)
	}
	return want
}
