package check

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/config"
)

// A Target is the server that a suite is to run against.
type Target struct {
	DSN    string
	Source string // the flag or the variables that name it
}

const upstreamVariable = "PGLOCKORDER_UPSTREAM"

// ChooseTarget picks the test server: --upstream if it is on the command line, or else the server that the environment
// variables agree on. The config file's upstream is ignored, since it may be production. upstream is the value of the flag,
// if isFlag is set, or else of PGLOCKORDER_UPSTREAM.
func ChooseTarget(upstream string, isFlag bool) (Target, error) {
	if isFlag {
		return Target{upstream, "--upstream"}, nil
	}
	var named []Target
	for _, t := range []Target{{upstream, upstreamVariable}, {suiteDSN(), "DATABASE_URL"}} {
		if t.DSN != "" {
			named = append(named, t)
		}
	}
	if variables := libpqVariables(); variables != "" {
		named = append(named, Target{"postgres://", variables}) // they fill in all that a DSN leaves out
	}
	if len(named) == 0 {
		return Target{}, &config.Error{Where: "--upstream", Problem: "name the test server with it, or with DATABASE_URL or PGHOST; " +
			"check ignores the upstream of a config file, which may be production's"}
	}
	for _, other := range named[1:] {
		if err := named[0].agreeWith(other); err != nil {
			return Target{}, err
		}
	}
	return named[0], nil
}

// libpqVariables lists which of PGHOST, PGPORT and PGSERVICE are set, for use in a message.
func libpqVariables() string {
	isUnset := func(name string) bool { return os.Getenv(name) == "" }
	return strings.Join(slices.DeleteFunc([]string{"PGHOST", "PGPORT", "PGSERVICE"}, isUnset), " and ")
}

func (t Target) agreeWith(other Target) error {
	var addresses [2]string
	for i, each := range []Target{t, other} {
		dsn, err := config.ParseDSN(each.DSN)
		if err != nil {
			return &config.Error{Where: each.Source, Problem: err.Error()}
		}
		addresses[i] = serverOf(dsn)
	}
	if addresses[0] == addresses[1] {
		return nil
	}
	return &config.Error{Where: t.Source, Problem: fmt.Sprintf("it names the server %s, but by %s the suite would use %s; unset one, or choose with --upstream",
		addresses[0], other.Source, addresses[1])}
}

// serverOf returns a server's host and port. Unix sockets and loopback addresses all become localhost, so that they compare
// equal.
func serverOf(dsn *pgconn.Config) string {
	host := strings.ToLower(dsn.Host)
	if strings.HasPrefix(host, "/") || host == "127.0.0.1" || host == "::1" {
		host = "localhost"
	}
	return net.JoinHostPort(host, fmt.Sprint(dsn.Port))
}

// suiteDSN gives the server that DATABASE_URL names, without the parameters that are meant for the suite's driver.
func suiteDSN() string {
	given := suiteURL()
	if given == nil {
		// It may be a libpq keyword string, or the URL of another kind of database.
		if value := os.Getenv("DATABASE_URL"); strings.Contains(value, "=") && !strings.Contains(value, ":/") {
			return value
		}
		return ""
	}
	needed := without(given.RawQuery, func(parameter string) bool {
		name, _, _ := strings.Cut(parameter, "=")
		return !routing.MatchString(parameter) && !slices.Contains([]string{"user", "password", "dbname", "options", "target_session_attrs", "require_auth"}, name)
	})
	given.Scheme = "postgres"
	given.RawQuery = strings.Join(needed, "&")
	return given.String()
}

// suiteConfig gives the suite's own DSN, or else the upstream.
func suiteConfig(upstream *pgconn.Config) *pgconn.Config {
	if dsn := suiteDSN(); dsn != "" {
		if parsed, err := config.ParseDSN(dsn); err == nil {
			return parsed
		}
	}
	return upstream
}
