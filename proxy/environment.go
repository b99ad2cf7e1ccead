package proxy

import (
	"cmp"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // containers often lack the zone files

	"github.com/maypok86/otter/v2"

	"pglockorder/internal/keyvalue"
	"pglockorder/internal/sqltext"
	"pglockorder/internal/statement"
	"pglockorder/wire"
)

// A variable is a setting that the server does not report, and that is followed through SET and rollback.
type variable uint8

const (
	searchPath variable = iota
	currentRole
	sessionUser
	lockTimeout
	statementTimeout
	defaultIsolation
	replicationRole
	variables
)

var variableNames = [variables]string{
	"search_path", "role", "session_authorization", "lock_timeout", "statement_timeout",
	"default_transaction_isolation", "session_replication_role",
}

// maxTemporary bounds the temporary tables that are remembered, the latest first.
const maxTemporary = 256

// overrides holds what a session has changed. It is copied on change, so that a savepoint can keep the old one. Nil is empty.
type overrides struct {
	values    [variables]*string
	temporary []string
}

func (o *overrides) with(change func(*overrides)) *overrides {
	var next overrides
	if o != nil {
		next = *o
	}
	change(&next)
	return &next
}

// settings is the overrides in force, and those that will outlast the transaction.
type settings struct{ local, lasting *overrides }

// environment is what decides how a session's SQL and values are read.
type environment struct {
	settings
	asked, defaults [variables]string // at start-up; by role, database or server
	hasDefaults     bool

	values         keyvalue.Settings
	encoding       string
	unsafeEncoding bool // bytes of a character can look like quotes
	serverASCII    bool

	path    *statement.Path
	pathFor *overrides
}

func variableNamed(name string) (variable, bool) {
	i := slices.Index(variableNames[:], strings.ReplaceAll(strings.ToLower(name), "-", "_"))
	return variable(i), i >= 0
}

func (e *environment) startWith(parameters map[string]string) {
	ask := func(name, value string) {
		if v, followed := variableNamed(name); followed {
			e.asked[v] = cmp.Or(value, `""`)
		}
	}
	for _, option := range strings.Fields(strings.NewReplacer(`\\`, `\`, `\ `, "\x00").Replace(parameters["options"])) {
		option = strings.TrimPrefix(strings.TrimPrefix(option, "--"), "-c")
		if name, value, sets := strings.Cut(strings.ReplaceAll(option, "\x00", " "), "="); sets {
			ask(name, value)
		}
	}
	for name, value := range parameters {
		ask(name, value)
	}
}

func (e *environment) overridden(v variable) bool { return e.local != nil && e.local.values[v] != nil }

func (e *environment) value(v variable) string {
	if e.overridden(v) {
		return *e.local.values[v]
	}
	return cmp.Or(e.asked[v], e.defaults[v])
}

func (e *environment) change(local bool, change func(*overrides)) {
	shared := e.local == e.lasting
	e.local = e.local.with(change)
	if !local && shared {
		e.lasting = e.local
	} else if !local {
		e.lasting = e.lasting.with(change)
	}
}

func (e *environment) set(to sqltext.Setting) {
	if to.Reset && to.Name == "all" {
		e.change(false, func(o *overrides) {
			o.values = [variables]*string{currentRole: o.values[currentRole], sessionUser: o.values[sessionUser]}
		})
	}
	if v, followed := variableNamed(to.Name); followed {
		e.change(to.Local, func(o *overrides) {
			o.values[v] = &to.Value
			if to.Reset {
				o.values[v] = nil
			}
			if v == sessionUser {
				o.values[currentRole] = nil
			}
		})
	}
}

func (e *environment) followTemporary(plan *statement.Plan) {
	e.change(plan.UntilCommit, func(o *overrides) {
		o.temporary = slices.DeleteFunc(slices.Clone(o.temporary), func(name string) bool {
			return name == plan.CreatesTemporary || slices.Contains(plan.DropsTemporary, name)
		})
		if plan.CreatesTemporary != "" {
			o.temporary = append(o.temporary[max(0, len(o.temporary)-maxTemporary+1):], plan.CreatesTemporary)
		}
	})
}

// schema returns the database's present schema, which may be nil, and the session's path in it.
func (s *session) schema() (*statement.Schema, *statement.Path) {
	schema := s.db.schema.Load()
	if schema != nil && !s.hasDefaults {
		s.hasDefaults = true
		s.path = nil
		schema.Snapshot.DefaultsFor(s.Role, func(name, value string) {
			if v, followed := variableNamed(name); followed {
				s.defaults[v] = value
			}
		})
	}
	if s.path == nil || s.pathFor != s.local {
		role := s.value(currentRole)
		if strings.EqualFold(role, "none") {
			role = ""
		}
		var temporary []string
		if s.local != nil {
			temporary = s.local.temporary
		}
		s.path = statement.NewPath(s.value(searchPath), cmp.Or(role, s.value(sessionUser), s.Role), temporary)
		s.pathFor = s.local
	}
	return schema, s.path
}

func isFixedSnapshot(level string) bool {
	return strings.EqualFold(level, "repeatable read") || strings.EqualFold(level, "serializable")
}

// parseTimeout reads a timeout as SET takes it. What it cannot read counts as none.
func parseTimeout(value string) time.Duration {
	value = strings.NewReplacer(" ", "", "min", "m").Replace(value)
	if days, inDays := strings.CutSuffix(value, "d"); inDays {
		return 24 * parseTimeout(days+"h")
	}
	if strings.Trim(value, "0123456789.") == "" {
		value += "ms"
	}
	d, _ := time.ParseDuration(value)
	return d
}

var zones = otter.Must(&otter.Options[string, *time.Location]{MaximumSize: 1000})

func zoneNamed(name string) *time.Location {
	zone, _ := zones.ComputeIfAbsent(name, func() (*time.Location, bool) {
		zone, _ := time.LoadLocation(name) // nil makes local times unknown
		return zone, false
	})
	return zone
}

func (s *session) parameterStatus(body []byte) {
	c := wire.Read(body)
	name := string(c.Text())
	value := string(c.Text())
	switch name {
	case "application_name":
		s.Application = value
		s.configure(s.epoch)
	case "search_path":
		s.correctPath(value)
	case "TimeZone":
		s.values.Zone = zoneNamed(value)
	case "standard_conforming_strings":
		s.View.Dialect.BackslashEscapes = value == "off"
	case "server_encoding":
		s.serverASCII = value == "SQL_ASCII"
	case "client_encoding":
		s.encoding = value
		s.values.ASCIIOnly = value != "UTF8"
		s.unsafeEncoding = slices.Contains([]string{"SJIS", "SHIFT_JIS_2004", "BIG5", "GBK", "GB18030", "UHC", "JOHAB"}, value)
	}
}

// correctPath takes PostgreSQL 18's word for the search_path, which also shows what functions did to it.
// With more statements in flight, the report may be behind what has been followed.
func (s *session) correctPath(reported string) {
	switch {
	case s.begun == 0:
		s.asked[searchPath] = cmp.Or(reported, `""`)
		s.path = nil
	case s.queue.Len() <= 1 && !slices.Equal(sqltext.Names(reported, ','), sqltext.Names(s.value(searchPath), ',')):
		s.set(sqltext.Setting{Name: "search_path", Value: reported, Local: s.sending != nil && s.sending.explicit})
	}
}

func (e *environment) readable(sql []byte) bool { return !e.unsafeEncoding || keyvalue.IsASCII(sql) }

// encodable makes the proxy's own UTF-8 text valid in the client's encoding.
func (e *environment) encodable(text string) string {
	if !e.values.ASCIIOnly {
		return strings.ToValidUTF8(text, "?")
	}
	return strings.Map(func(r rune) rune {
		if r >= 0x80 {
			return '?'
		}
		return r
	}, text)
}
