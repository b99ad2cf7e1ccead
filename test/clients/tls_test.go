package clients

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
	"testing"
	"time"

	"pglockorder/internal/testbed"
	"pglockorder/internal/throwaway"
)

// selfSigned returns a certificate and its key in one PEM text.
func selfSigned(t *testing.T) []byte {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testbed.Must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(24 * time.Hour), NotBefore: time.Now()}
	template.Subject.CommonName = "localhost"
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	testbed.Must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	testbed.Must(t, err)
	return append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...)
}

// With TLS on both legs and two certificates, SCRAM's channel binding cannot work. This tests each driver's way round it.
func TestDriversOverTLS(t *testing.T) {
	t.Parallel()
	server := testbed.OwnPostgres(t, throwaway.Options{
		Settings: []string{"ssl = on", "ssl_cert_file = 'server.pem'", "ssl_key_file = 'server.pem'"},
		Files:    map[string][]byte{"server.pem": selfSigned(t)},
	})
	testbed.NewDatabaseOn(t, server, createRole)
	pair := testbed.WriteFile(t, "proxy.pem", string(selfSigned(t)))
	for _, d := range drivers {
		t.Run(d.name, func(t *testing.T) {
			t.Parallel()
			b := bench{db: testbed.NewDatabaseOn(t, server, schema)}
			upstream := strings.Replace(b.db.DSN(), "sslmode=disable", "sslmode=require", 1)
			b.proxy = b.db.Proxy(t, fmt.Sprintf("upstream: %q\ntls: {cert: %q, key: %[2]q, required: true}\nmode: enforce\n%s", upstream, pair, policy))
			if d.tls == unbound {
				_, err := d.connect(t, b.proxy.Endpoint, appURL(b.proxy.Endpoint, "sslmode=require"))(order{"plain", "ann", []int{1}})
				testbed.Contains(t, fmt.Sprint(err), "channel binding", "channel_binding=disable")
			}
			b.client = d.connect(t, b.proxy.Endpoint, appURL(b.proxy.Endpoint, d.tls))
			b.violation(t, "plain")
			b.db.Admin.Expect("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'app' AND datname = current_database()", "t")
		})
	}
}
