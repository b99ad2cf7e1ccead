package check

import (
	"cmp"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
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

// environment returns the environment variables that point the command at the proxy. If a name appears twice, os/exec uses
// the last entry.
func environment(upstream *pgconn.Config, address string) []string {
	host, port, _ := net.SplitHostPort(address) // it is a bound address
	if net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	// Prefer the database and login from the suite's own variables, so that no part of the suite ends up in the upstream's
	// database.
	login := suiteConfig(upstream)
	database := cmp.Or(os.Getenv("PGDATABASE"), login.Database)
	dsn := &url.URL{Scheme: "postgres", User: url.User(login.User), Path: "/" + database}
	defaults := []string{"PGUSER=" + login.User}
	if database != "" {
		defaults = append(defaults, "PGDATABASE="+database)
	}
	if login.Password != "" {
		dsn.User = url.UserPassword(login.User, login.Password)
		defaults = append(defaults, "PGPASSWORD="+login.Password)
	}
	dsn = cmp.Or(suiteURL(), dsn)
	dsn.Host = net.JoinHostPort(host, port)
	dsn.RawQuery = strings.Join(append(without(dsn.RawQuery, routing.MatchString), "sslmode=disable"), "&")
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		// libpq would prefer PGHOSTADDR to PGHOST, and so bypass the proxy. Channel binding cannot work on the suite's plain
		// connection to the proxy, which handles that requirement itself.
		return strings.HasPrefix(entry, "PGHOSTADDR=") || strings.HasPrefix(entry, "PGCHANNELBINDING=")
	})
	return slices.Concat(defaults, inherited, []string{"PGHOST=" + host, "PGPORT=" + port, "PGSSLMODE=disable", "DATABASE_URL=" + dsn.String()})
}
