package dialogue

import (
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/wire"
	"pglockorder/wire/message"
)

// A ForcedError is the reason, in plain ASCII, why the proxy replaces a statement with one that is sure to fail. The server
// then really aborts the transaction, as after any error, and its log shows the reason.
type ForcedError string

func (r ForcedError) text() string { return OwnName + ": " + string(r) }

// SQL returns a statement for a simple Query that fails, by casting the reason to an integer.
func (r ForcedError) SQL() string { return "SELECT '" + r.text() + "'::pg_catalog.int4" }

// Execute returns an Execute that fails, since it names no portal that exists.
func (r ForcedError) Execute() *pgproto3.Execute { return &pgproto3.Execute{Portal: r.text()} }

// Caused reports whether a server error is the one that r.SQL or r.Execute provokes.
func (r ForcedError) Caused(failure *wire.ErrorFields) bool {
	code := message.CodeOf(failure)
	return (code == message.NoSuchPortal || code == message.InvalidText) && strings.Contains(failure.Get(wire.Message), r.text())
}
