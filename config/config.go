// Package config loads and validates pglockorder's settings, and resolves them for one connection.
package config

import (
	"crypto/tls"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"pglockorder/policy"
	"pglockorder/policy/lock"
)

// ProxyMode says how far the proxy intervenes.
type ProxyMode string

// The modes.
const (
	Shadow  ProxyMode = "shadow"
	Guard   ProxyMode = "guard"
	Enforce ProxyMode = "enforce"
)

// Values says how much of users' data logs and errors show.
type Values string

// The levels of Values.
const (
	NoValues  Values = "none"
	KeyValues Values = "keys"
	AllValues Values = "all"
)

// DriverName selects the I/O mechanism that relays bytes between clients and the server.
type DriverName string

// The drivers. On Linux, Epoll is event loops, and Auto adds io_uring where that is allowed. Elsewhere all are Portable.
const (
	Auto     DriverName = "auto"
	Epoll    DriverName = "epoll"
	Portable DriverName = "portable"
)

// LoginMethod says how a client's password gets to the server.
type LoginMethod string

// The methods. RelayLogin passes the exchange through. PasswordLogin takes a TLS client's password and logs in with it, where
// the server offers SCRAM with channel binding, which cannot cross a proxy.
const (
	RelayLogin    LoginMethod = "relay"
	PasswordLogin LoginMethod = "password"
)

// AdminOff, as the admin address, turns the HTTP server off.
const AdminOff = "off"

// defaultLockTimeout applies to DDL in guard and enforce.
const defaultLockTimeout = 2 * time.Second

// Config is a validated configuration. It is not changed once loaded.
type Config struct {
	Upstream    *pgconn.Config
	Listen      string
	Admin       string
	AdminToken  string
	State       string
	Baseline    string        // path of the baseline file: accepted lock orders that enforce does not reject
	ForgetAfter time.Duration // how long the audit keeps what it no longer sees; 0 for ever
	Driver      DriverName
	Order       []OrderEntry
	Values      Values
	Annotate    bool
	Ignore      map[uint64]bool // statement fingerprints
	TLS         TLS
	Login       LoginMethod
	AllowTrust  bool
	Peers       []string
	Limits      Limits

	// SavepointDepth, if not 0, makes savepoints at that depth count as transactions.
	SavepointDepth int

	// Checking is set when the proxy serves a test suite, where seeing every statement matters more than latency.
	Checking bool

	// RequiresSCRAM admits clients only by SCRAM, and only if the server offers channel binding. It replaces a test suite's
	// channel_binding=require, which cannot be met because the suite's connection to the proxy has no TLS.
	RequiresSCRAM bool

	// Warnings lists settings that are valid, and may not do what their author expects.
	Warnings []string

	base       layer
	overrides  []override
	modeInFile bool
	dsn        string // the text that Upstream was parsed from
	adminAt    string // where Admin was set
}

// An OrderEntry is one item of `order`.
type OrderEntry struct {
	Table     string
	Key       []lock.KeyColumn
	AnyOrder  bool // key: none
	GuardedBy string
}

// TLS holds the settings toward clients.
type TLS struct {
	Certificate *tls.Certificate // nil turns TLS off
	Required    *bool            // nil if the file does not say
}

// IsRequiredOfAll reports whether even clients on this host need TLS.
func (t TLS) IsRequiredOfAll() bool { return t.Required != nil && *t.Required }

// IsWaived reports whether the file says tls.required: false. Clients on other hosts may then connect without TLS even when
// the proxy's connection to the server uses it.
func (t TLS) IsWaived() bool { return t.Required != nil && !*t.Required }

// Limits bounds connections in number and time.
type Limits struct {
	Connections     int
	LoginTimeout    time.Duration
	ShutdownTimeout time.Duration
}

// A ClientNames identifies a connection to `overrides`.
type ClientNames struct {
	Database, Role, Application string
}

// Behaviour is what applies to one connection.
type Behaviour struct {
	Mode   ProxyMode
	Policy policy.Policy
	DDL    DDLLimits
}

// DDLLimits holds the limits on DDL. Zero means none.
type DDLLimits struct {
	LockTimeout, StatementTimeout, RetryFor time.Duration
	// IsDefault is set if LockTimeout is the built-in default rather than configured. It then only stops a migration from
	// blocking other queries, and fails no other statement.
	IsDefault bool
}

// A layer is the settings that an override can change; nil and empty mean not set.
type layer struct {
	mode                                    ProxyMode
	rules                                   map[policy.Rule]policy.Action
	lockTimeout, statementTimeout, retryFor *time.Duration
}

type override struct {
	match ClientNames
	layer
	order *[]OrderEntry // nil if it sets none
}

func (o override) matches(c ClientNames) bool {
	is := func(want, got string) bool { return want == "" || want == got }
	return is(o.match.Database, c.Database) && is(o.match.Role, c.Role) && is(o.match.Application, c.Application)
}

// Mode is the mode of connections that no override matches.
func (c *Config) Mode() ProxyMode { return c.base.mode }

// For resolves the settings of one connection.
func (c *Config) For(client ClientNames) Behaviour {
	var over override
	for _, o := range c.overrides {
		if o.matches(client) {
			over = o
			break
		}
	}
	b := Behaviour{Mode: c.base.mode, Policy: policy.Default()}
	if over.mode != "" {
		b.Mode = over.mode
	}
	b.Policy.Enforce = b.Mode == Enforce
	if b.Mode != Shadow {
		b.DDL.LockTimeout = defaultLockTimeout
		b.DDL.IsDefault = c.base.lockTimeout == nil && over.lockTimeout == nil
	}
	set := func(to, from *time.Duration) {
		if from != nil {
			*to = *from
		}
	}
	for _, l := range []layer{c.base, over.layer} {
		for rule, action := range l.rules {
			b.Policy.Set(rule, action)
		}
		set(&b.DDL.LockTimeout, l.lockTimeout)
		set(&b.DDL.StatementTimeout, l.statementTimeout)
		set(&b.DDL.RetryFor, l.retryFor)
	}
	if client.Application == pgRestore && over.match.Application != pgRestore {
		b.DDL = DDLLimits{}
	}
	return b
}

// pgRestore is pg_restore's application_name. It gets no DDL limits unless an override names it: pg_restore carries on after
// an error, so a timeout would leave its work half done, with a foreign key missing or rows loaded twice.
const pgRestore = "pg_restore"

// An Error is a mistake in the configuration, with its place and remedy.
type Error struct {
	Where   string // file:line, a flag or a variable
	Problem string
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s", e.Where, e.Problem) }
