package track

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unique"

	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/planner"
)

// A Variable is a setting that the server does not report, and that is followed through SET and rollback.
type Variable uint8

// The variables.
const (
	SearchPath Variable = iota
	Role
	SessionUser
	LockTimeout
	StatementTimeout
	ReplicationRole
	DeadlockTimeout
	VariableCount
)

var variableNames = [VariableCount]string{
	SearchPath:       "search_path",
	Role:             "role",
	SessionUser:      "session_authorization",
	LockTimeout:      "lock_timeout",
	StatementTimeout: "statement_timeout",
	ReplicationRole:  "session_replication_role",
	DeadlockTimeout:  "deadlock_timeout",
}

func (v Variable) String() string { return variableNames[v] }

// Defaults is the values that a session starts with, and that RESET goes back to. An empty one is unknown.
type Defaults [VariableCount]string

// maxTemporary bounds the temporary tables that are remembered. Past it the oldest is forgotten.
const maxTemporary = 256

// overrides holds what a session has changed. It is copied on change, so that a savepoint can keep the old one. Nil is empty.
type overrides struct {
	values    [VariableCount]*string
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

// Settings is what a session has changed, at one moment.
type Settings struct {
	local   *overrides // in force
	lasting *overrides // without SET LOCAL: in force once the transaction has committed
}

type variables struct {
	Settings
	defaults unique.Handle[Defaults] // nearly all sessions have the same

	path    *planner.Path
	pathFor *overrides // the settings from which path was computed

	lockTimeout     time.Duration
	lockTimeoutText string // the text from which lockTimeout was parsed
}

// change applies a change as SET LOCAL or as SET does.
func (v *variables) change(local bool, change func(*overrides)) {
	shared := v.local == v.lasting
	v.local = v.local.with(change)
	switch {
	case local:
	case shared:
		v.lasting = v.local
	default:
		v.lasting = v.lasting.with(change)
	}
}

// SetDefaults gives the values that the session started with.
func (t *Tracker) SetDefaults(defaults Defaults) {
	t.variables.defaults = unique.Make(defaults)
	t.variables.path = nil
	t.noteRole(defaults[Role])
}

// noteRole sets Client.ChangedRole if name, a new value of role or session_authorization, differs from the login role.
func (t *Tracker) noteRole(name string) {
	if name != "" && name != "none" && name != t.Client.Role {
		t.Client.ChangedRole = true
	}
}

// Settings returns the session's changes so far.
func (t *Tracker) Settings() Settings { return t.variables.Settings }

// RestoreSettings forgets the changes since a call of Settings.
func (t *Tracker) RestoreSettings(earlier Settings) { t.variables.Settings = earlier }

// IsSet reports whether the session has given a variable a value of its own.
func (t *Tracker) IsSet(v Variable) bool {
	return t.variables.local != nil && t.variables.local.values[v] != nil
}

// Value returns a variable's present value, or "" if that is unknown.
func (t *Tracker) Value(v Variable) string {
	if t.IsSet(v) {
		return *t.variables.local.values[v]
	}
	return t.variables.defaults.Value()[v]
}

// Timeout returns the value of a variable that is a timeout.
func (t *Tracker) Timeout(v Variable) time.Duration { return ParseTimeout(t.Value(v)) }

// A Provenance says who has chosen the value that a setting has at login.
type Provenance uint8

// The kinds of Provenance.
const (
	NotAsked  Provenance = iota
	Inherited            // from the server or the database
	Chosen               // in the start-up packet, or for the role
)

// HasOwnLockTimeout reports whether the client has chosen its lock_timeout, even if that is 0: by SET, or as it connected.
func (t *Tracker) HasOwnLockTimeout() bool {
	return t.IsSet(LockTimeout) || t.LoginLockTimeout == Chosen
}

// LockTimeout is Timeout(LockTimeout), cheap enough for every statement.
func (t *Tracker) LockTimeout() time.Duration {
	v := &t.variables
	if text := t.Value(LockTimeout); text != v.lockTimeoutText {
		v.lockTimeoutText = text
		v.lockTimeout = ParseTimeout(text)
	}
	return v.lockTimeout
}

// awaitedSettings says which settings have been sent and not yet reported back. The server reports them only with its next
// ReadyForQuery, and until then the proxy may read values or SQL wrongly.
type awaitedSettings struct{ zone, dialect bool }

func (a *awaitedSettings) note(name string) {
	a.zone = a.zone || name == "timezone" || name == "all"
	a.dialect = a.dialect || name == "standard_conforming_strings" || name == "client_encoding"
}

// Set records the effect of a SET, a RESET or a call of set_config.
func (t *Tracker) Set(to lexer.Setting) {
	t.awaited.note(to.Name)
	if to.Reset && to.Name == "all" {
		t.variables.change(false, func(o *overrides) {
			o.values = [VariableCount]*string{Role: o.values[Role], SessionUser: o.values[SessionUser]}
		})
		return
	}
	at := slices.Index(variableNames[:], to.Name)
	if at < 0 {
		return
	}
	v := Variable(at)
	value := new(to.Value)
	switch {
	case to.Reset:
		value = nil
	case to.Current:
		value = new(t.Value(v))
	case to.Unknown:
		value = new("")
	}
	if (v == Role || v == SessionUser) && value != nil {
		t.noteRole(*value)
		t.Client.ChangedRole = t.Client.ChangedRole || to.Unknown
	}
	t.variables.change(to.Local, func(o *overrides) {
		o.values[v] = value
		if v == SessionUser {
			o.values[Role] = nil
		}
	})
}

// CorrectPath adopts the search_path that the server has reported, which includes changes made inside functions.
func (t *Tracker) CorrectPath(reported string) {
	if !slices.Equal(lexer.Names(reported, ','), lexer.Names(t.Value(SearchPath), ',')) {
		t.Set(lexer.Setting{Name: SearchPath.String(), Value: reported, Local: t.Sending().Explicit})
	}
}

// Path returns the search path against which the next statement's unqualified names are resolved.
func (t *Tracker) Path() *planner.Path {
	v := &t.variables
	if v.path != nil && v.pathFor == v.local {
		return v.path
	}
	role := t.Value(Role)
	if role == "none" {
		role = ""
	}
	var temporary []string
	if v.local != nil {
		temporary = v.local.temporary
	}
	v.path = planner.NewPath(t.Value(SearchPath), cmp.Or(role, t.Value(SessionUser), t.Client.Role), temporary)
	v.pathFor = v.local
	return v.path
}

// Describe fills in the fields of args that depend on the session's settings and on the open transaction.
func (t *Tracker) Describe(args *planner.Args) {
	args.NoForeignKeys = strings.EqualFold(t.Value(ReplicationRole), "replica")
	if t.awaited.zone {
		args.Settings.Zone = nil
	}
	args.Deferring = false
	args.WantFilter = false
	args.Held = nil
	if txn := t.sending; txn != nil {
		args.Deferring = txn.deferring
		args.WantFilter = txn.scope.HasSearches()
		args.Held = &txn.scope.Ledger
	}
}

// followTemporary notes that some temporary tables are dropped, and that one is created unless its name is empty.
func (t *Tracker) followTemporary(created planner.TemporaryTable, dropped []string) {
	t.variables.change(created.UntilCommit, func(o *overrides) {
		o.temporary = slices.DeleteFunc(slices.Clone(o.temporary), func(name string) bool {
			return name == created.Name || slices.Contains(dropped, name)
		})
		if created.Name != "" {
			oldest := max(0, len(o.temporary)-maxTemporary+1)
			o.temporary = append(o.temporary[oldest:], created.Name)
		}
	})
}

// ParseTimeout parses a timeout in the syntax of SET, such as "500", "5s" or "1min". It returns 0, no timeout, if it cannot.
func ParseTimeout(value string) time.Duration {
	value = strings.NewReplacer(" ", "", "min", "m").Replace(value)
	if days, inDays := strings.CutSuffix(value, "d"); inDays {
		return 24 * ParseTimeout(days+"h")
	}
	if strings.Trim(value, "0123456789.") == "" {
		value += "ms"
	}
	d, _ := time.ParseDuration(value)
	return d
}
