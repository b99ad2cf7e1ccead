package dialogue

import (
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/wire"
	"pglockorder/wire/message"
)

// A ForcedError is a reason, in plain ASCII, for which the server is made to fail in a statement's place. The transaction
// then really ends, as after any error, and the server's log shows the reason.
type ForcedError string

func (r ForcedError) text() string { return OwnName + ": " + string(r) }

// SQL returns a statement of a Query that fails.
func (r ForcedError) SQL() string { return "SELECT '" + r.text() + "'::pg_catalog.int4" }

// Execute returns an Execute that fails, since it names no portal that exists.
func (r ForcedError) Execute() *pgproto3.Execute { return &pgproto3.Execute{Portal: r.text()} }

// Caused reports whether an error is the one that the refusal asked for.
func (r ForcedError) Caused(failure *wire.ErrorFields) bool {
	code := message.CodeOf(failure)
	return (code == message.NoSuchPortal || code == message.InvalidText) && strings.Contains(failure.Get(wire.Message), r.text())
}
