package dialogue

import (
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/sqltext"
	"pglockorder/internal/track"
)

// OwnName names the proxy's own prepared statement, portal and savepoint.
const OwnName = "pglockorder"

// The kinds of object that Describe and Close name.
const (
	PreparedStatement = 'S'
	Portal            = 'P'
)

// A Statement is one of the proxy's own, with its command if it controls the transaction.
type Statement struct {
	SQL     string
	Command sqltext.Command
}

// The proxy's own transaction control.
var (
	Begin      = Statement{"BEGIN", sqltext.Command{Verb: sqltext.Begin}}
	Commit     = Statement{"COMMIT", sqltext.Command{Verb: sqltext.Commit}}
	Rollback   = Statement{"ROLLBACK", sqltext.Command{Verb: sqltext.Rollback}}
	Savepoint  = Statement{"SAVEPOINT " + OwnName, sqltext.Command{Verb: sqltext.Savepoint, Savepoint: track.OwnSavepoint}}
	Release    = Statement{"RELEASE " + OwnName, sqltext.Command{Verb: sqltext.Release, Savepoint: track.OwnSavepoint}}
	RollbackTo = Statement{"ROLLBACK TO " + OwnName, sqltext.Command{Verb: sqltext.RollbackTo, Savepoint: track.OwnSavepoint}}
)

// Show reads a setting. Unlike any SELECT, it does not take the transaction's snapshot.
func Show(name string) Statement { return Statement{SQL: "SHOW " + name} }

// Send sends a hidden message that runs no statement.
func (d *Dialogue) Send(m pgproto3.FrontendMessage) { d.conn.SendHidden(m, sqltext.Command{}) }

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

// Query runs statements as one Query, and waits for its replies. That destroys the client's unnamed statement,
// so it is for a connection that has none yet. The comment tells whoever reads the server's log where it comes from.
func (d *Dialogue) Query(statements ...Statement) {
	texts := make([]string, len(statements))
	for i, s := range statements {
		texts[i] = s.SQL
	}
	d.Send(&pgproto3.Query{String: "/* " + OwnName + " */ " + strings.Join(texts, "; ")})
	d.AwaitReplies()
}

// Inject sends statements by the extended protocol. A Sync must follow before any Query: PostgreSQL 18 otherwise loses writes.
func (d *Dialogue) Inject(statements ...Statement) {
	for _, s := range statements {
		d.InOwnPortal(s.SQL, func() { d.conn.SendHidden(&pgproto3.Execute{Portal: OwnName}, s.Command) })
	}
}

// InOwnPortal binds SQL under OwnName, which leaves the client's unnamed statement and portal alone, for execute to run.
func (d *Dialogue) InOwnPortal(sql string, execute func()) {
	// An error skips the last Close messages, so they also come first.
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
func (d *Dialogue) Splice(into *Rewrite, at int, statements ...Statement) {
	for _, s := range statements {
		into.Insert(at, s.SQL)
		d.conn.ExpectHidden(s.Command)
	}
}

// FailAgain makes the server fail, after the proxy has had to clear the failure that the client is about to get.
func (d *Dialogue) FailAgain() { d.Send(Refusal("an earlier statement failed").Execute()) }
