package config

import (
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Flags are the settings that the command line and the environment give. They override the file.
// An empty field is not set.
type Flags struct {
	Upstream       string `placeholder:"DSN" help:"PostgreSQL, as a libpq URL or keyword string. Its credentials only read the catalog."`
	Config         string `placeholder:"FILE" help:"The YAML config file."`
	Listen         string `placeholder:"ADDR" help:"Where clients connect: HOST:PORT, or the folder of a Unix socket (default 127.0.0.1:6433)."`
	Admin          string `placeholder:"ADDR" help:"Where metrics and the admin page are served, or off (default 127.0.0.1:9433)."`
	Mode           string `placeholder:"MODE" help:"shadow, guard or enforce (default shadow)."`
	DDLLockTimeout string `placeholder:"2s" name:"ddl-lock-timeout" help:"How long DDL may wait for a lock; 0 for no limit."`
	State          string `placeholder:"FILE" help:"Keep the audit in this file across restarts."`
	Driver         string `placeholder:"NAME" help:"auto, epoll or portable (default auto)."`
}

// Load reads the file that f names, if any, and applies f over it. A mistake is an *Error.
func Load(f Flags) (*Config, error) {
	c := &Config{
		Listen: defaultListen, Admin: "127.0.0.1:9433", Driver: Auto, Values: KeyValues, Annotate: true, Login: RelayLogin,
		Limits: Limits{Connections: 10_000, LoginTimeout: time.Minute, ShutdownTimeout: 25 * time.Second},
		base:   layer{mode: Shadow},
	}
	if f.Config != "" {
		if err := c.readFile(f.Config); err != nil {
			return nil, err
		}
	}
	written := c.base.mode
	if err := c.apply(f); err != nil {
		return nil, err
	}
	if c.modeInFile && written != c.base.mode {
		c.Warnings = append(c.Warnings, fmt.Sprintf("the file says mode: %s, but %s beats it with %s", written, sourceOf("mode", f.Mode), c.base.mode))
	}
	if c.Upstream == nil {
		return nil, &Error{"upstream", "not set; pass --upstream postgres://USER@HOST:5432/DATABASE, or set it in the config file"}
	}
	if c.Login == PasswordLogin && c.TLS.Certificate == nil {
		return nil, &Error{"login", "password needs tls.cert and tls.key, since a password is never asked for in plaintext"}
	}
	if c.loops() {
		return nil, &Error{"upstream", "it is the proxy's own address; name PostgreSQL's host and port, or choose another --listen"}
	}
	if c.Admin != AdminOff && c.AdminToken == "" && !OnLoopback(c.Admin) {
		return nil, &Error{c.adminAt, c.Admin + " is not a loopback address, and the admin pages show SQL; set admin_token_file"}
	}
	return c, nil
}

// A setter reads one setting from its text.
type setter func(text string) error

func (c *Config) apply(f Flags) error {
	for _, flag := range []struct {
		name, value string
		set         setter
	}{
		{"upstream", f.Upstream, c.setUpstream},
		{"listen", f.Listen, c.setListen},
		{"admin", f.Admin, c.setAdmin},
		{"mode", f.Mode, c.base.setMode},
		{"ddl-lock-timeout", f.DDLLockTimeout, optionalDuration(&c.base.lockTimeout)},
		{"state", f.State, text(&c.State)},
		{"driver", f.Driver, oneOf(&c.Driver, Auto, Epoll, Portable)},
	} {
		if flag.value == "" {
			continue
		}
		if err := flag.set(flag.value); err != nil {
			return &Error{sourceOf(flag.name, flag.value), err.Error()}
		}
	}
	if f.Admin != "" {
		c.adminAt = sourceOf("admin", f.Admin)
	}
	return nil
}

// sourceOf names the flag or the variable that gave a value.
func sourceOf(flag, value string) string {
	if variable := "PGLOCKORDER_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_")); os.Getenv(variable) == value {
		return variable
	}
	return "--" + flag
}

func (c *Config) setListen(value string) error {
	if filepath.IsAbs(value) {
		c.Listen = filepath.Clean(value)
		return nil
	}
	return address(&c.Listen)(value)
}

// ListensInFolder reports whether Listen is the folder of a Unix socket.
func (c *Config) ListensInFolder() bool { return filepath.IsAbs(c.Listen) }

func (c *Config) setAdmin(value string) error {
	if isOff(value) {
		c.Admin = AdminOff
		return nil
	}
	return address(&c.Admin)(value)
}

// isOff accepts false too, which is what YAML 1.1 tools such as Helm and Ansible make of off.
func isOff(value string) bool {
	return strings.EqualFold(value, "off") || strings.EqualFold(value, "false")
}

func (l *layer) setMode(value string) error { return oneOf(&l.mode, Shadow, Guard, Enforce)(value) }

// OnLoopback reports whether an address, with or without a port, can be reached only from this machine.
func OnLoopback(addr string) bool {
	host := (&url.URL{Host: addr}).Hostname()
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && ip.IsLoopback()
}

func text(to *string) setter {
	return func(value string) error {
		*to = value
		return nil
	}
}

func address(to *string) setter {
	return func(value string) error {
		host, port, err := net.SplitHostPort(value)
		if _, badPort := strconv.ParseUint(port, 10, 16); err != nil || badPort != nil || strings.ContainsAny(host, " ,/") {
			return fmt.Errorf("%q is not an address; write HOST:PORT, such as 127.0.0.1:6433", value)
		}
		*to = value
		return nil
	}
}

func oneOf[T any](to *T, choices ...T) setter {
	return func(value string) error {
		names := make([]string, len(choices))
		for i, choice := range choices {
			names[i] = fmt.Sprint(choice)
			if strings.EqualFold(value, names[i]) {
				*to = choice
				return nil
			}
		}
		return fmt.Errorf("%q is not a choice; use one of %s", value, strings.Join(names, ", "))
	}
}

const (
	// maxDuration is the most that PostgreSQL's timeouts hold.
	maxDuration    = 24 * 24 * time.Hour
	maxForgetAfter = 100_000 * time.Hour
)

func duration(to *time.Duration) setter { return durationUpTo(maxDuration, to) }

func durationUpTo(most time.Duration, to *time.Duration) setter {
	return func(value string) error {
		// PostgreSQL's own spellings, "5 min" and "2 s", are what a DBA will type.
		d, err := time.ParseDuration(strings.NewReplacer(" min", "m", "min", "m", " m", "m", " s", "s", " h", "h").Replace(strings.ToLower(value)))
		if err != nil || d != 0 && d < time.Millisecond || d > most {
			return fmt.Errorf("%q is not a duration from 1ms to %.0fh; write a number with a unit, such as 500ms, 2s or 5m, or 0", value, most.Hours())
		}
		*to = d
		return nil
	}
}

func optionalDuration(to **time.Duration) setter {
	return func(value string) error {
		*to = new(time.Duration)
		return duration(*to)(value)
	}
}

func positive(to *int) setter {
	return func(value string) error {
		n, err := strconv.Atoi(value)
		if err != nil || n < 1 {
			return fmt.Errorf("%q is not a count; write a whole number from 1 up", value)
		}
		*to = n
		return nil
	}
}

// defaultListen is a variable so that the container image can be built with another.
var defaultListen = "127.0.0.1:6433"
