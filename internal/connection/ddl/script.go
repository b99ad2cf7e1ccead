package ddl

import (
	"bytes"

	"pglockorder/internal/connection/dialogue"
	"pglockorder/internal/connection/track"
	"pglockorder/internal/sql/lexer"
	"pglockorder/wire"
)

// A script is a Query with DDL among its statements. It stays one Query, so that its syntax is checked and
// its transactions run as they would have, and the proxy's statements are spliced in between its own:
//
//	the client's  BEGIN;                     ALTER TABLE t ...;                              UPDATE ...
//	the proxy's          SAVEPOINT; SET ...;                    SET (as before) ...; RELEASE;
type script struct {
	*Migration
	sql     []byte
	outline lexer.Outline

	// trailing holds the proxy's statements that must follow the client's latest one. Those that follow the Query's last
	// statement are sent separately, since text appended to the Query could change a syntax error.
	trailing []dialogue.OwnStatement
	// wrapped is the implicit transaction, if any, that the proxy has turned into a block with BEGIN, to be able to use a
	// savepoint.
	wrapped track.TransactionID
}

// Script starts the migration of a Query whose statements share transactions, with each other or with earlier ones.
func Script(setup MigrationSetup, sql []byte, outline lexer.Outline) *Migration {
	sc := &script{sql: bytes.Clone(sql), outline: outline}
	return start(setup, func(m *Migration) {
		sc.Migration = m
		sc.run()
		sc.conclude()
		m.Dialogue.EndQuery()
	})
}

func (sc *script) run() {
	// A Sync would end the implicit transaction of an unfinished pipeline.
	if in := sc.Tracker.Sending(); !in.Exists() || in.Explicit && !in.Failed {
		sc.askTimeouts(sc.Dialogue.Sync)
	}
	encoding := sc.Conn.Encoding()
	dialect := sc.Tracker.View.Dialect
	var repeated *attempt
	for !sc.Dialogue.Failed() {
		sc.send(repeated)
		repeated = sc.failedAttempt()
		if repeated != nil && (sc.Conn.Encoding() != encoding || sc.Tracker.View.Dialect != dialect) {
			repeated.repeatable = false // the server would read the rest differently than it first did
		}
		if !sc.retry() {
			return
		}
		sc.Tracker.RestoreSettings(repeated.settings)
		if !sc.inWrapped() {
			sc.wrapped = 0
		}
	}
}

func (sc *script) inWrapped() bool { return sc.wrapped != 0 && sc.Tracker.Serving().ID == sc.wrapped }

// send sends the Query: all of it, or from an attempt that is being repeated.
func (sc *script) send(repeated *attempt) {
	from := 0
	if repeated != nil {
		from = repeated.start
	}
	text := dialogue.NewRewrite(sc.sql, from, sc.Conn.Encoding())
	sc.trailing = nil
	var st lexer.Statement
	for next := from; next < len(sc.sql); {
		next = st.Scan(sc.sql, next, sc.Tracker.View.Dialect)
		if len(st.Shape) == 0 {
			continue
		}
		sc.Dialogue.Splice(text, st.Start, sc.trailing...)
		sc.trailing = nil
		as := Submission{InQuery: true}
		if ddl, _ := sc.Conn.Classify(&st); ddl.Blocks {
			as.Mark = sc.surround(text, &st, repeated).mark
			repeated = nil
		}
		// The server commits an implicit transaction before it sends the last CommandComplete. So hold that message back
		// until the proxy's own COMMIT has succeeded.
		as.Withhold = sc.wrapped != 0 && st.Start == sc.outline.Last
		if refusal := sc.Conn.Submit(&st, as); refusal != "" {
			text.Insert(st.Start, refusal.SQL())
			break
		}
	}
	sc.Conn.SendQuery(text)
	sc.Dialogue.AwaitReplies()
}

// surround splices in what comes before a DDL statement, and notes what must follow it.
func (sc *script) surround(text *dialogue.Rewrite, st *lexer.Statement, repeated *attempt) *attempt {
	d := sc.Dialogue
	in := sc.Tracker.Sending()
	saved := true
	switch {
	case repeated != nil && repeated.saved:
		d.Splice(text, st.Start, sc.rollBack()...)
	case !in.Exists() || !sc.maySave():
		saved = false
	case in.Explicit:
		d.Splice(text, st.Start, dialogue.Savepoint)
	case st.Start > sc.outline.LastControl:
		sc.wrapped = in.ID
		d.Splice(text, st.Start, dialogue.Begin, dialogue.Savepoint)
	default:
		saved = false // a later BEGIN or COMMIT of the client's would clash with the proxy's BEGIN
	}
	at := sc.newAttempt(st)
	at.start = st.Start
	at.saved = saved
	at.repeatable = saved || !in.Exists()
	d.Splice(text, st.Start, at.apply(setInBlock)...)
	sc.trailing = at.restore(setInBlock)
	if saved {
		sc.trailing = append(sc.trailing, dialogue.Release)
	}
	return at
}

// conclude sends what must follow the Query, and ends a block that the proxy began.
func (sc *script) conclude() {
	if sc.Conn.Status() == wire.Idle {
		return
	}
	d := sc.Dialogue
	wrapped := sc.inWrapped()
	if wrapped {
		sc.trailing = append(sc.trailing, dialogue.Commit)
	}
	if !d.Failed() && len(sc.trailing) > 0 {
		d.Inject(sc.trailing...)
		d.Sync()
	}
	switch {
	case !wrapped && sc.Tracker.HasOwnSavepoint():
		sc.failPastSavepoint()
		d.Sync()
	case wrapped && !d.Failed():
		d.DeliverWithheld()
	case wrapped && sc.Conn.Status() != wire.Idle:
		d.Inject(dialogue.Rollback)
		d.Sync()
	}
}
