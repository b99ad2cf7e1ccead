package testbed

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
)

// An Identity is a self-signed certificate and its key, in PEM and in files.
type Identity struct {
	Cert, Key         []byte
	CertFile, KeyFile string
}

// NewIdentity makes a certificate with a common name, which is good for 127.0.0.1 and not for localhost.
func NewIdentity(t testing.TB, name string, changes ...func(*x509.Certificate)) Identity {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames:  []string{"127.0.0.1"}, // libpq 14 reads no IP addresses
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	for _, change := range changes {
		change(template)
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	Must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	Must(t, err)
	id := Identity{Cert: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), Key: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})}
	id.CertFile = WriteFile(t, "tls.crt", string(id.Cert))
	id.KeyFile = WriteFile(t, "tls.key", string(id.Key))
	return id
}

// Config makes a proxy show the certificate to its clients.
func (id Identity) Config(required bool) string {
	return fmt.Sprintf("tls: {cert: %q, key: %q, required: %t}\n", id.CertFile, id.KeyFile, required)
}

// Trusted gives the DSN options that accept no other certificate.
func (id Identity) Trusted() string { return "sslmode=verify-full&sslrootcert=" + id.CertFile }

// ServerFiles makes a server with `ssl = on` show the certificate.
func (id Identity) ServerFiles() map[string][]byte {
	return map[string][]byte{"server.crt": id.Cert, "server.key": id.Key}
}
