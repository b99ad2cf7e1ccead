package dialogue

import (
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
)

// OwnName names the proxy's own prepared statement, portal and savepoint.
const OwnName = "pglockorder"

// The kinds of object that Describe and Close name.
const (
	PreparedStatement = 'S'
	Portal            = 'P'
)

// An OwnStatement is a statement that the proxy itself sends. Command is set if it is transaction control.
type OwnStatement struct {
	SQL     string
	Command lexer.Command
}

// The proxy's own transaction control.
var (
	Begin      = OwnStatement{"BEGIN", lexer.Command{Verb: lexer.Begin}}
	Commit     = OwnStatement{"COMMIT", lexer.Command{Verb: lexer.Commit}}
	Rollback   = OwnStatement{"ROLLBACK", lexer.Command{Verb: lexer.Rollback}}
	Savepoint  = OwnStatement{"SAVEPOINT " + OwnName, lexer.Command{Verb: lexer.Savepoint, Savepoint: track.OwnSavepoint}}
	Release    = OwnStatement{"RELEASE " + OwnName, lexer.Command{Verb: lexer.Release, Savepoint: track.OwnSavepoint}}
	RollbackTo = OwnStatement{"ROLLBACK TO " + OwnName, lexer.Command{Verb: lexer.RollbackTo, Savepoint: track.OwnSavepoint}}
)

// Show reads a setting. Unlike any SELECT, it does not take the transaction's snapshot.
func Show(name string) OwnStatement { return OwnStatement{SQL: "SHOW " + name} }

// Send sends a hidden message that runs no statement.
func (d *Dialogue) Send(m pgproto3.FrontendMessage) { d.conn.SendHidden(m, lexer.Command{}) }

// Sync sends a Sync, and waits for all replies.
func (d *Dialogue) Sync() {
	d.Send(&pgproto3.Sync{})
	d.AwaitReplies()
}

// Flush waits for all replies without ending an implicit transaction.
func (d *Dialogue) Flush() {
	d.Send(&pgproto3.Flush{})
	d.AwaitReplies()
}

// Query runs statements as one simple Query, and waits for its replies. A Query destroys the unnamed prepared statement, so
// use it only before the client has made one. A leading SQL comment identifies the proxy in the server's log.
func (d *Dialogue) Query(statements ...OwnStatement) {
	texts := make([]string, len(statements))
	for i, s := range statements {
		texts[i] = s.SQL
	}
	d.Send(&pgproto3.Query{String: "/* " + OwnName + " */ " + strings.Join(texts, "; ")})
	d.AwaitReplies()
}

// Inject sends statements by the extended protocol. A Sync must follow before any Query: PostgreSQL 18 otherwise loses writes.
func (d *Dialogue) Inject(statements ...OwnStatement) {
	for _, s := range statements {
		d.InOwnPortal(s.SQL, func() { d.conn.SendHidden(&pgproto3.Execute{Portal: OwnName}, s.Command) })
	}
}

// InOwnPortal parses and binds sql under the name OwnName, calls execute to run that portal, and closes both. Using a name
// leaves the client's unnamed statement and portal intact.
func (d *Dialogue) InOwnPortal(sql string, execute func()) {
	// After an error the server skips the final Close messages, so close first whatever an earlier call has left.
	d.closeOwn()
	d.Send(&pgproto3.Parse{Name: OwnName, Query: sql})
	d.Send(&pgproto3.Bind{DestinationPortal: OwnName, PreparedStatement: OwnName})
	execute()
	d.closeOwn()
}

func (d *Dialogue) closeOwn() {
	d.Send(&pgproto3.Close{ObjectType: Portal, Name: OwnName})
	d.Send(&pgproto3.Close{ObjectType: PreparedStatement, Name: OwnName})
}

// Splice puts statements into a Query, before the client's statement that starts at an offset.
func (d *Dialogue) Splice(into *Rewrite, at int, statements ...OwnStatement) {
	for _, s := range statements {
		into.Insert(at, s.SQL)
		d.conn.ExpectHidden(s.Command)
	}
}

// FailAgain puts the server back into a failed state. It is for when the proxy's own Sync or ROLLBACK TO has cleared an
// error that the client is about to receive.
func (d *Dialogue) FailAgain() { d.Send(ForcedError("an earlier statement failed").Execute()) }
