package record

import (
	"pglockorder/internal/audit/store"
	"pglockorder/policy/lock"
)

// followSession keeps the steps up to date with the session-level advisory locks, which outlive transactions and can be
// released at any time.
func (rec *Recorder) followSession(session *lock.Ledger) {
	if !rec.session.isEmpty() {
		rec.dropReleased(session)
	}
	if len(rec.steps) == 0 && session.Len() > 0 {
		rec.inherit(session)
	}
}

func (rec *Recorder) dropReleased(session *lock.Ledger) {
	for i := range rec.steps {
		stays := !rec.session.has(i)
		for n := session.Len() - 1; !stays && n >= max(0, session.Len()-sessionSearch); n-- {
			l := session.At(n)
			stays = l.State.Counts() && rec.steps[i].row.Overlaps(store.TagOfRow(l.Value))
		}
		if !stays {
			rec.held.remove(only(i))
		}
	}
}

// inherit makes steps of the latest advisory locks that the session holds.
func (rec *Recorder) inherit(session *lock.Ledger) {
	for i := max(0, session.Len()-maxSessionLocks); i < session.Len(); i++ {
		if l := session.At(i); l.State.Counts() {
			at := rec.step(l.Claim, l.Mode, session.Statement(l.Statement), store.TagOfRow(l.Value))
			rec.steps[at].inSession = l.Statement + 1
			rec.held.add(only(at))
			rec.session.add(only(at))
		}
	}
}
