// Package dialogue runs statements of the proxy's own on a client's connection, hidden from the client.
//
// A dialogue takes several round trips, so its script is written as straight code and run as a coroutine:
// each wait hands control back to the connection. Meanwhile the client's messages wait, and errors and
// ReadyForQuery are kept back for the script to deliver.
package dialogue

import (
	"iter"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/sql/lexer"
	"pglockorder/wire"
)

// A Channel is the connection that a dialogue speaks on.
type Channel interface {
	// SendHidden sends a message whose replies the client must not see. An Execute comes with the command that it runs.
	SendHidden(pgproto3.FrontendMessage, lexer.Command)
	// ExpectHidden announces a statement that has been spliced into the Query that is sent next.
	ExpectHidden(lexer.Command)
	// Tell sends the client a message.
	Tell(pgproto3.BackendMessage)
	// Fail sends the client an error.
	Fail(*wire.ErrorFields)

	// Answered reports whether the server has finished with every request.
	Answered() bool
	// Skipping reports whether the server, after an error, ignores everything before the next Sync.
	Skipping() bool
	// Status is that of the last ReadyForQuery.
	Status() wire.TxStatus
}

// A StatementTag is a number that a script gives one of the client's statements, to identify it if it fails. 0 is none.
type StatementTag int

// A FirstError is the first error since the script last cleared it.
type FirstError struct {
	Failure   *wire.ErrorFields // nil if there has been none
	Mark      StatementTag      // of the statement that failed
	Delivered bool              // the error was too large to buffer, so the client already has it
}

// A Dialogue is a script under way. The connection calls Due, Resume, Stop and the Note methods, and the script all others.
type Dialogue struct {
	FirstError

	conn   Channel
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool
	until  func() bool

	values      []string // the first column of each hidden result row
	withheldTag []byte
	strayReady  int // ReadyForQuery replies to Syncs sent during a failed COPY; delivered after its error
}

// abandoned is the panic value that unwinds the script when its connection has closed.
type abandoned struct{}

// Start returns a dialogue whose script begins at the first Resume.
func Start(conn Channel, script func(*Dialogue)) *Dialogue {
	d := &Dialogue{conn: conn, until: func() bool { return true }}
	d.resume, d.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); cause != nil && cause != (abandoned{}) {
				panic(cause)
			}
		}()
		d.yield = yield
		script(d)
	})
	return d
}

// Due reports whether what the script waits for has come.
func (d *Dialogue) Due() bool { return d.until() }

// Resume runs the script up to its next wait, and reports false if it has ended instead.
func (d *Dialogue) Resume() bool {
	_, running := d.resume()
	return running
}

// Stop ends the script where it is, and runs its deferred calls.
func (d *Dialogue) Stop() { d.stop() }

// NoteValue takes the first column of a hidden result row.
func (d *Dialogue) NoteValue(value string) { d.values = append(d.values, value) }

// NoteFailure takes an error that was kept back.
func (d *Dialogue) NoteFailure(o FirstError) {
	if d.Failure == nil {
		d.FirstError = o
	}
}

// NoteWithheld takes the tag of a CommandComplete that was kept back.
func (d *Dialogue) NoteWithheld(tag []byte) { d.withheldTag = append([]byte(nil), tag...) }

// NoteStrayReady takes a ReadyForQuery that answers no request, and reports whether it is kept back.
func (d *Dialogue) NoteStrayReady() bool {
	if d.Failure == nil {
		return false
	}
	d.strayReady++
	return true
}

// Await suspends the script until condition holds. The connection tests it each time its driver calls it.
func (d *Dialogue) Await(condition func() bool) {
	d.until = condition
	if !d.yield(struct{}{}) {
		panic(abandoned{})
	}
}

// AwaitReplies waits until the server has finished with every request.
func (d *Dialogue) AwaitReplies() { d.Await(d.conn.Answered) }

// Failed reports whether there has been an error.
func (d *Dialogue) Failed() bool { return d.Failure != nil }

// TakeValues returns the first column of each hidden result row since the last call.
func (d *Dialogue) TakeValues() []string {
	values := d.values
	d.values = nil
	return values
}

// DeliverFailure gives the client the error that was kept back, if there is one.
func (d *Dialogue) DeliverFailure() {
	if d.Failed() && !d.Delivered {
		d.conn.Fail(d.Failure)
	}
}

// DeliverWithheld gives the client the CommandComplete that was kept back, if there is one.
func (d *Dialogue) DeliverWithheld() {
	if d.withheldTag != nil {
		d.conn.Tell(&pgproto3.CommandComplete{CommandTag: d.withheldTag})
	}
}

// EndQuery completes the reply to the client's Query: it sends the error that was kept back, if any, and then ReadyForQuery.
func (d *Dialogue) EndQuery() {
	d.DeliverFailure()
	for range 1 + d.strayReady {
		d.conn.Tell(&pgproto3.ReadyForQuery{TxStatus: byte(d.conn.Status())})
	}
}
