package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// pgconn treats every keyword that it does not know as a server setting, including the libpq options that it lacks. These
// patterns pick out such options, and other mistakes in a DSN.
var (
	// harmlessOption changes neither which server is reached nor how safely, so it is dropped.
	harmlessOption = regexp.MustCompile(`^(keepalives\w*=|fallback_application_name=|sslcompression=|gssencmode=(disable|prefer)$|load_balance_hosts=disable$)`)
	// unmetOption matches the options that pgconn would not obey, so the DSN is refused. It also catches a misspelt sslmode.
	unmetOption = regexp.MustCompile(`(?i)^(ssl|gss|hostaddr$|require(peer|ssl)$|load_balance_hosts$)`)
	// foreignStart matches a driver's own kind of URL, such as jdbc:postgresql://, or a bare host:port.
	foreignStart = regexp.MustCompile(`^(jdbc:|postgres(ql)?\+\w+://|[\w.-]+:\d+(/|$))`)
	settingName  = regexp.MustCompile(`^[\w.]+$`)
)

// errMalformed says no more, because any part of a malformed DSN may be its password.
var errMalformed = errors.New("it is malformed (percent-encode any @, / or % in a password)")

func (c *Config) setUpstream(dsn string) error {
	parsed, err := ParseDSN(dsn)
	if err != nil {
		return err
	}
	if name := unmetVariable(parsed); name != "" {
		return fmt.Errorf("the variable %s is not supported, and would silently not be obeyed; unset it", name)
	}
	c.Upstream = parsed
	c.dsn = dsn
	return nil
}

// unmetVariable returns the name of a libpq environment variable that asks for an unsupported option, or "" if none does.
func unmetVariable(dsn *pgconn.Config) string {
	for _, variable := range []struct {
		name     string
		harmless []string
	}{
		{"PGHOSTADDR", []string{dsn.Host}},
		{"PGSSLCRL", nil},
		{"PGSSLCRLDIR", nil},
		{"PGREQUIREPEER", nil},
		{"PGREQUIRESSL", []string{"0"}},
		{"PGGSSENCMODE", []string{"disable", "prefer"}},
		{"PGLOADBALANCEHOSTS", []string{"disable"}},
	} {
		if value := os.Getenv(variable.name); value != "" && !slices.Contains(variable.harmless, value) {
			return variable.name
		}
	}
	return ""
}

// Password returns Upstream's password as it is now. One from a passfile may have changed since the config was loaded.
func (c *Config) Password() string {
	if again, err := pgconn.ParseConfig(c.dsn); c.dsn != "" && err == nil && again.User == c.Upstream.User {
		return cmp.Or(again.Password, c.Upstream.Password)
	}
	return c.Upstream.Password
}

// loops reports whether the proxy would plainly connect to itself.
func (c *Config) loops() bool {
	if c.ListensInFolder() {
		return c.Listen == filepath.Clean(c.Upstream.Host)
	}
	host, port, _ := net.SplitHostPort(strings.Replace(c.Listen, "localhost", "127.0.0.1", 1)) // it has been checked
	server := strings.Replace(c.Upstream.Host, "localhost", "127.0.0.1", 1)
	anywhere := host == "" || net.ParseIP(host).IsUnspecified()
	return port == fmt.Sprint(c.Upstream.Port) && (host == server || anywhere && net.ParseIP(server).IsLoopback())
}

// ParseDSN reads a libpq URL or keyword string. Its error never holds a password.
func ParseDSN(dsn string) (*pgconn.Config, error) {
	parsed, err := parseStrictly(dsn)
	if err != nil {
		return nil, fmt.Errorf("cannot use the DSN: %w; write it as postgres://USER@HOST:5432/DATABASE?sslmode=MODE", err)
	}
	if parsed.ChannelBinding == "require" && parsed.RequireAuth == "" {
		// Unlike libpq, pgconn would send the password in the clear if the server asked, and only then give up.
		parsed.RequireAuth = "scram-sha-256"
	}
	return parsed, nil
}

func parseStrictly(dsn string) (*pgconn.Config, error) {
	if foreignStart.MatchString(dsn) {
		return nil, errors.New("it does not start with postgres://")
	}
	parsed, err := pgconn.ParseConfig(dsn)
	if bad, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		bad.ConnString = ""
		if _, reason, _ := strings.Cut(bad.Error(), ": "); !strings.HasPrefix(reason, "failed to parse as") {
			return nil, errors.New(reason)
		}
	}
	// A bare @ or / in a password leaves the rest of it in the host or the database, which errors name.
	if err != nil || strings.Contains(parsed.Host, "@") && !strings.HasPrefix(parsed.Host, "/") ||
		strings.Contains(parsed.Database, "@") && strings.Contains(parsed.Database, "/") {
		return nil, errMalformed
	}
	for _, name := range slices.Sorted(maps.Keys(parsed.RuntimeParams)) {
		switch {
		case !settingName.MatchString(name):
			return nil, errMalformed
		case harmlessOption.MatchString(name + "=" + parsed.RuntimeParams[name]):
			delete(parsed.RuntimeParams, name)
		case unmetOption.MatchString(name):
			return nil, fmt.Errorf("its option %s is misspelt or not supported", name)
		}
	}
	return parsed, nil
}
