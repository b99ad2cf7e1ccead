package check

import (
	"cmp"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	"pglockorder/config"
)

// routing matches the parameters of a URL that say where the server is, or how to secure the way there.
var routing = regexp.MustCompile(`^(host|hostaddr|port|channel_binding|ssl\w*)=`)

// suiteURL returns DATABASE_URL if that names a PostgreSQL database, under any scheme that an ORM has for one.
func suiteURL() *url.URL {
	given, err := url.Parse(os.Getenv("DATABASE_URL"))
	if err != nil || !strings.HasPrefix(given.Scheme, "postg") {
		return nil
	}
	return given
}

// without drops parameters from a query, and leaves the rest as they were spelled.
func without(query string, drop func(parameter string) bool) []string {
	return slices.DeleteFunc(strings.Split(query, "&"), func(parameter string) bool { return parameter == "" || drop(parameter) })
}

// Upstream gives the server that DATABASE_URL names, without the parameters that are meant for the suite's driver.
func Upstream() string {
	given := suiteURL()
	if given == nil {
		return os.Getenv("DATABASE_URL")
	}
	needed := without(given.RawQuery, func(parameter string) bool {
		name, _, _ := strings.Cut(parameter, "=")
		return !routing.MatchString(parameter) && !slices.Contains([]string{"user", "password", "dbname", "options", "target_session_attrs"}, name)
	})
	given.Scheme = "postgres"
	given.RawQuery = strings.Join(needed, "&")
	return given.String()
}

// environment leads the command to the proxy. Of entries with one name, the last counts.
func environment(cfg *config.Config, address string) []string {
	host, port, _ := net.SplitHostPort(address) // it is a bound address
	if net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	sslMode := "disable"
	upstream := cfg.Upstream
	if cfg.TLS.Required {
		sslMode = "require"
	}
	dsn := &url.URL{Scheme: "postgres", User: url.User(upstream.User), Path: "/" + upstream.Database}
	defaults := []string{"PGUSER=" + upstream.User}
	if upstream.Database != "" {
		defaults = append(defaults, "PGDATABASE="+upstream.Database)
	}
	if upstream.Password != "" {
		dsn.User = url.UserPassword(upstream.User, upstream.Password)
		defaults = append(defaults, "PGPASSWORD="+upstream.Password)
	}
	dsn = cmp.Or(suiteURL(), dsn)
	dsn.Host = net.JoinHostPort(host, port)
	dsn.RawQuery = strings.Join(append(without(dsn.RawQuery, routing.MatchString), "sslmode="+sslMode), "&")
	// libpq would prefer PGHOSTADDR to PGHOST.
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "PGHOSTADDR=") })
	return slices.Concat(defaults, inherited, []string{"PGHOST=" + host, "PGPORT=" + port, "PGSSLMODE=" + sslMode, "DATABASE_URL=" + dsn.String()})
}
