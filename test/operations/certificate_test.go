package operations

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"testing"
	"time"

	"pglockorder/internal/testbed"
)

// An identity is a self-signed certificate and its key, in PEM and in files.
type identity struct {
	cert, key         []byte
	certFile, keyFile string
}

// newIdentity makes a certificate with a common name, which is good for 127.0.0.1 and not for localhost.
func newIdentity(t *testing.T, name string) identity {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testbed.Must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames:  []string{"127.0.0.1"}, // libpq 14 reads no IP addresses
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	testbed.Must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	testbed.Must(t, err)
	id := identity{cert: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), key: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})}
	id.certFile, id.keyFile = testbed.WriteFile(t, "tls.crt", string(id.cert)), testbed.WriteFile(t, "tls.key", string(id.key))
	return id
}

// config makes a proxy show the certificate to its clients.
func (id identity) config(required bool) string {
	return fmt.Sprintf("tls: {cert: %q, key: %q, required: %t}\n", id.certFile, id.keyFile, required)
}

// trusted gives the DSN options that accept no other certificate.
func (id identity) trusted() string { return "sslmode=verify-full&sslrootcert=" + id.certFile }
