package clients

import (
	"fmt"
	"strings"
	"testing"

	"pglockorder/internal/testbed"
	"pglockorder/internal/testbed/throwaway"
)

// With TLS on both legs and two certificates, SCRAM's channel binding cannot work. This tests each driver's way round it.
func TestDriversOverTLS(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{Settings: []string{"ssl = on"}, Files: testbed.NewIdentity(t, "database").ServerFiles()})
	testbed.NewDatabaseOn(t, server, createRole)
	tls := testbed.NewIdentity(t, "proxy").Config(true)
	for _, d := range drivers {
		t.Run(d.name, func(t *testing.T) {
			t.Parallel()
			b := bench{db: testbed.NewDatabaseOn(t, server, schema)}
			upstream := strings.Replace(b.db.DSN(), "sslmode=disable", "sslmode=require", 1)
			b.proxy = b.db.Proxy(t, fmt.Sprintf("upstream: %q\n%smode: enforce\n%s", upstream, tls, policy))
			if d.tls == unbound {
				_, err := d.connect(t, b.proxy.Endpoint, appURL(b.proxy.Endpoint, "sslmode=require"))(order{"plain", "ann", []int{1}})
				testbed.Contains(t, fmt.Sprint(err), "channel binding", "channel_binding=disable")
			}
			b.client = d.connect(t, b.proxy.Endpoint, appURL(b.proxy.Endpoint, d.tls))
			b.violation(t, "plain")
			b.db.Admin.Expect("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'app' AND datname = current_database()", "t")

			// With login: password, no driver needs a setting.
			b.proxy = b.db.Proxy(t, fmt.Sprintf("upstream: %q\n%slogin: password\nmode: enforce\n%s", upstream, tls, policy))
			b.client = d.connect(t, b.proxy.Endpoint, appURL(b.proxy.Endpoint, strings.TrimSuffix(d.tls, "&channel_binding=disable")))
			b.violation(t, "plain")
		})
	}
}
