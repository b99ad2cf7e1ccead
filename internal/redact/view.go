// Package redact takes users' data out of the locks and statements that logs and errors show.
package redact

import (
	"strings"
	"time"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/keyvalue"
	"pglockorder/internal/sqltext"
	"pglockorder/policy/lock"
)

// maxKeyText bounds what is shown of one column of a key.
const maxKeyText = 200

// A View turns a connection's locks and SQL into what `values` lets logs and errors show.
type View struct {
	Values  config.Values
	Dialect sqltext.Dialect
}

// Lock describes a lock on a row, which may be nil.
func (v View) Lock(c event.Claim, row lock.Value, s event.Statement) event.Lock {
	l := event.Lock{Table: c.Table(), Mode: c.Mode, Via: c.Via, Statement: s, Claim: c}
	if values := keyvalue.Format(row); v.Values != config.NoValues && len(values) > 0 && len(values) == len(c.Key) {
		l.Key = map[string]string{}
		for i, value := range values {
			l.Key[c.Key[i].Name] = event.Clip(value, maxKeyText)
		}
	}
	return l
}

// Statement describes a statement of a ledger at a given time.
func (v View) Statement(s *lock.Statement, now time.Duration) event.Statement {
	shown := event.Statement{Fingerprint: event.Fingerprint(s.Fingerprint), Number: s.Number, Age: (now - s.At).Round(time.Microsecond).Seconds()}
	shown.Redacted = s.Shape
	if len(s.Text) > 0 {
		shown.Redacted = strings.ToValidUTF8(sqltext.Redacted(s.Text, v.Dialect), "?")
	}
	shown.Text = shown.Redacted
	if v.Values == config.AllValues && len(s.Text) > 0 {
		shown.Text = event.Clip(string(s.Text), 2*sqltext.MaxShown)
	}
	return shown
}
