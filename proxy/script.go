package proxy

import (
	"pglockorder/internal/sqltext"
	"pglockorder/wire"
)

// A script is a Query with DDL among its statements. It stays one Query, so that its syntax is checked and
// its transactions run as they would have, and the proxy's statements are spliced in between its own.
type script struct {
	*migration
	survey
	sql []byte

	// trailing is what must follow the last statement. Text added at the end could change a syntax error, so it is sent apart.
	trailing []aside
	// wrapper is an implicit transaction that the proxy has made explicit, since only those can have savepoints.
	wrapper *transaction
}

func (sc *script) run(m *migration) {
	sc.migration = m
	// A Sync would end the implicit transaction of an unfinished pipeline.
	if t := m.sending; t == nil || t.explicit && !t.failed {
		m.askTimeouts(m.sendSync)
	}
	encoding := m.encoding
	dialect := m.View.Dialect
	for from, resumed := 0, (*attempt)(nil); m.failure == nil; from = resumed.start {
		sc.send(from, resumed)
		resumed = m.attempt
		if resumed != nil && (m.encoding != encoding || m.View.Dialect != dialect) {
			resumed.repeatable = false // the server would read the rest differently than it first did
		}
		if !m.retry() {
			break
		}
		m.settings = resumed.settings
		if m.running != sc.wrapper {
			sc.wrapper = nil
		}
	}
	sc.conclude()
	m.endQuery()
}

// send sends the Query from an offset on: all of it, or from an attempt that is being repeated.
func (sc *script) send(from int, resumed *attempt) {
	text := sc.rewrite(sc.sql, from)
	var st sqltext.Statement
	sc.trailing = nil
	for next := from; next < len(sc.sql); {
		next = st.Scan(sc.sql, next, sc.View.Dialect)
		if len(st.Shape) == 0 {
			continue
		}
		sc.splice(text, st.Start, sc.trailing...)
		sc.trailing = nil
		x := sc.resolveNow(&st)
		var at *attempt
		if sc.ddlOf(&x).Blocks {
			at = sc.wrap(text, &x, resumed)
			resumed = nil
		}
		step := sc.submit(&x, wire.Statement)
		if at != nil || sc.wrapper != nil {
			// The server commits an implicit transaction before it sends the last tag.
			step.extra().attempt = at
			step.extra().withheld = sc.wrapper != nil && st.Start == sc.last
		}
		if r := step.rejection(); r != nil {
			text.insert(st.Start, r.sql())
			break
		}
	}
	sc.sync(wire.Query, false).extra().rewrite = text
	sc.out.ToServer = text.appendQuery(sc.out.ToServer)
	sc.awaitReplies()
}

// wrap splices in what comes before a DDL statement, and notes what must follow it.
func (sc *script) wrap(text *rewrite, x *execution, resumed *attempt) *attempt {
	start := x.statement.Start
	t := sc.sending
	saved := resumed != nil && resumed.saved
	switch {
	case saved:
		sc.splice(text, start, rollbackToAside)
	case t == nil || !sc.maySave():
	case t.explicit:
		saved = true
		sc.splice(text, start, savepointAside)
	case start > sc.lastControl:
		saved = true
		sc.wrapper = t
		sc.splice(text, start, beginAside, savepointAside)
	}
	at := sc.newAttempt(x)
	at.start = start
	at.saved = saved
	at.repeatable = saved || t == nil
	sc.splice(text, start, at.apply(setInBlock)...)
	sc.trailing = at.restore(setInBlock)
	if saved {
		sc.trailing = append(sc.trailing, releaseAside)
	}
	return at
}

func (sc *script) conclude() {
	if sc.status == wire.Idle {
		return
	}
	wrapped := sc.wrapper != nil && sc.running == sc.wrapper
	if sc.failure == nil && (wrapped || len(sc.trailing) > 0) {
		sc.inject(sc.trailing...)
		if wrapped {
			sc.inject(commitAside)
		}
		sc.sendSync()
	}
	switch {
	case !wrapped && sc.hasSavepoint():
		sc.failPastSavepoint()
		sc.sendSync()
	case !wrapped:
	case sc.failure == nil:
		sc.out.ToClient = append(sc.out.ToClient, sc.withheld...)
	case sc.status != wire.Idle:
		sc.inject(rollbackAside)
		sc.sendSync()
	}
}
