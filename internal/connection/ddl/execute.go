package ddl

import (
	"bytes"

	"github.com/jackc/pgx/v5/pgproto3"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
)

// An Execution is a client's Execute of DDL, with its place in the client's pipeline.
type Execution struct {
	Portal       string
	SQL          []byte
	DDL          lexer.DDL
	Last         bool // no other statement is executed between it and the next Sync
	SyncFollows  bool // the very next message is a Sync
	OtherPortals bool // the client has named portals, which a Sync would destroy
}

// Execute starts the migration of an Execute. The proxy runs a copy of the statement, since a portal can run
// only once and does not outlive a Sync.
func Execute(setup MigrationSetup, x Execution) *Migration {
	x.SQL = bytes.Clone(x.SQL)
	return start(setup, func(m *Migration) {
		d := m.Dialogue
		// Run the copy only if the client's portal still exists, which Describe checks. The end of a transaction or a
		// rollback can drop a portal without the proxy noticing.
		d.Send(&pgproto3.Describe{ObjectType: dialogue.Portal, Name: x.Portal})
		d.Send(&pgproto3.Close{ObjectType: dialogue.Portal, Name: x.Portal})
		d.Flush()
		switch {
		case d.Failed():
			d.DeliverFailure()
		case m.Tracker.Sending().Exists() || !x.Last && !x.DDL.Commits:
			m.executeInTransaction(&x)
			m.resumeSkipping()
			d.DeliverFailure()
		default:
			m.executeAlone(&x)
		}
	})
}

func (m *Migration) executeCopy(x *Execution, st *lexer.Statement, at *attempt) {
	m.Dialogue.InOwnPortal(string(x.SQL), func() {
		execute := &pgproto3.Execute{Portal: dialogue.OwnName}
		if refusal := m.Conn.Submit(st, Submission{Mark: at.mark}); refusal != "" {
			execute = refusal.Execute()
		}
		m.Conn.SendExecute(execute)
	})
}

func (m *Migration) executeAlone(x *Execution) {
	st := m.scan(x.SQL)
	m.runAlone(st, func(at *attempt) {
		m.executeCopy(x, st, at)
		m.Dialogue.Sync()
	})
	m.Dialogue.DeliverFailure()
	if !x.SyncFollows {
		m.rejoinPipeline()
	}
}

// rejoinPipeline restores the state that the rest of the client's pipeline expects, which the proxy's own Syncs have reset:
// skipping to the next Sync after an error, and otherwise inside an implicit transaction.
func (m *Migration) rejoinPipeline() {
	d := m.Dialogue
	if d.Failed() {
		d.FailAgain()
		d.Flush()
		return
	}
	// Any statement opens an implicit transaction, as the client's own would have.
	m.Tracker.SentWithoutLocks(new(track.InFlight))
	d.Inject(dialogue.Show(track.LockTimeout.String()))
	d.Flush()
	d.DeliverFailure()
}

// executeInTransaction runs an Execute that shares its transaction with other statements, before or after it.
func (m *Migration) executeInTransaction(x *Execution) {
	d := m.Dialogue
	st := m.scan(x.SQL)
	in := m.Tracker.Sending()
	how := setInPipeline
	if in.Explicit {
		how = setInBlock
	}
	// An attempt is undone by a savepoint or, if the statement is the first of its transaction, by a Sync.
	saves := in.Explicit && m.maySave()
	first := !in.Exists() && !x.OtherPortals

	m.askTimeouts(d.Flush)
	if saves && !d.Failed() {
		d.Inject(dialogue.Savepoint)
	}
	for !d.Failed() {
		at := m.newAttempt(st)
		at.saved = saves
		at.repeatable = saves || first && at.ddl.Repeatable()
		d.Inject(at.apply(how)...)
		m.executeCopy(x, st, at)
		d.Inject(at.restore(how)...)
		if saves {
			d.Inject(dialogue.Release)
		}
		d.Flush()
		if saves && d.Failed() {
			d.Sync() // the server sends the error before it releases the attempt's locks, so wait for that
		}
		if !m.retry() {
			return
		}
		if saves {
			d.Inject(m.rollBack()...)
		} else {
			d.Sync()
		}
	}
}

// resumeSkipping leaves the server as an error of the client's statement would have: failed, and skipping to the client's Sync.
func (m *Migration) resumeSkipping() {
	switch {
	case m.Tracker.HasOwnSavepoint():
		m.failPastSavepoint()
	case m.Dialogue.Failed() && !m.Conn.Skipping():
		m.Dialogue.FailAgain()
	default:
		return
	}
	m.Dialogue.Flush()
}
