// Package redact takes users' data out of the locks and statements that logs and errors show.
package redact

import (
	"strings"
	"time"

	"pglockorder/config"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/keys"
	"pglockorder/internal/sql/lexer"
	"pglockorder/policy/lock"
)

// maxKeyText bounds what is shown of one column of a key.
const maxKeyText = 200

// A View formats a connection's locks and SQL for logs and errors, showing only as much data as the `values` setting allows.
type View struct {
	Values  config.Values
	Dialect lexer.Dialect
}

// Lock describes a lock for display. The row is nil if the lock is not on a known row.
func (v View) Lock(c event.LockKind, row lock.RowKey, s event.ShownStatement) event.ShownLock {
	l := event.ShownLock{Table: c.Table(), Mode: c.Mode, Via: c.Via, ShownStatement: s, Claim: c}
	if values := keys.Format(row); v.Values != config.NoValues && len(values) > 0 && len(values) == len(c.Key) {
		l.Key = map[string]string{}
		for i, value := range values {
			l.Key[c.Key[i].Name] = event.Clip(value, maxKeyText)
		}
	}
	return l
}

// Statement describes a statement of a ledger at a given time.
func (v View) Statement(s *lock.LedgerStatement, now time.Duration) event.ShownStatement {
	shown := event.ShownStatement{Fingerprint: event.Fingerprint(s.Fingerprint), Number: s.Number, Age: (now - s.At).Round(time.Microsecond).Seconds()}
	shown.Redacted = s.Shape
	if len(s.Text) > 0 {
		shown.Redacted = strings.ToValidUTF8(lexer.Redacted(s.Text, v.Dialect), "?")
	}
	shown.Text = shown.Redacted
	if v.Values == config.AllValues && len(s.Text) > 0 {
		shown.Text = event.Clip(string(s.Text), 2*lexer.MaxShown)
	}
	return shown
}
