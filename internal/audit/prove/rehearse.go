package prove

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"pglockorder/internal/audit/tape"
	"pglockorder/internal/event"
	"pglockorder/internal/sql/fix"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
	"pglockorder/policy/lock"
)

// maxLockedRows bounds the rows that one probe returns.
const maxLockedRows = 5000

// A row has the text of its columns, but for those that are NULL.
type row map[string]string

// place is the entry of a row that says where it is stored.
const place = "ctid"

// rehearse runs a party alone. It calls before ahead of each line and after behind it, while the party holds its locks. A line
// that fails is passed over. It returns the party without those lines that broke a constraint.
func (st *stage) rehearse(ctx context.Context, p party, before func(st *stage, line int), after func(st *stage, line int, matched bool)) (party, error) {
	var kept []tape.Sent
	err := st.try(ctx, p.commits(), func(st *stage) error {
		conn, _, err := st.conn(ctx, firstPartyKey)
		if err != nil {
			return err
		}
		applySettings(ctx, conn, p.settings)
		known := renames{}
		for i, line := range p.lines {
			sent := line
			sent.SQL = known.apply(st.schema, sent.SQL)
			isGuarded := conn.TxStatus() == 'T' && sent.Verb == lexer.Ordinary
			if isGuarded {
				_ = conn.Exec(ctx, "SAVEPOINT pglockorder_rehearsal").Close() // if this fails, so does the line
			}
			before(st, i)
			result, err := send(ctx, conn, sent)
			if err == nil {
				known.learn(st.schema, sent, result)
				after(st, i, result.CommandTag.RowsAffected() > 0)
			} else if isGuarded {
				_ = conn.Exec(ctx, "ROLLBACK TO pglockorder_rehearsal").Close()
			}
			if !isClass(err, "23") || line.Fingerprint == p.role.HeldBy || line.Fingerprint == p.role.WantedBy {
				kept = append(kept, line)
			}
		}
		return conn.Exec(ctx, "ROLLBACK; "+unlockAll).Close()
	})
	return p.with(kept), err
}

func isClass(err error, class string) bool {
	code := sqlState(err)
	return len(code) > 2 && code[:2] == class
}

func isRowMode(mode lock.Mode) bool { return mode >= lock.ForKeyShare && mode <= lock.ForUpdate }

// lockedRows returns the rows of a table that another session could not lock in a mode.
func (st *stage) lockedRows(ctx context.Context, table event.LockKind, mode lock.Mode) (locked []row, err error) {
	found, err := st.ask(ctx, fmt.Sprintf(`
		SELECT (SELECT jsonb_object_agg(key, value) FROM jsonb_each_text(to_jsonb(pglockorder_row)) WHERE value IS NOT NULL) || jsonb_build_object('ctid', ctid)
		FROM %[1]s pglockorder_row
		WHERE xmax <> '0' AND (tableoid, ctid) NOT IN (SELECT tableoid, ctid FROM %[1]s WHERE xmax <> '0' %[2]s SKIP LOCKED) LIMIT %[3]d`,
		fix.Relation(table), mode, maxLockedRows))
	for _, text := range found {
		var r row
		if err := json.Unmarshal([]byte(text[0]), &r); err != nil {
			return nil, err
		}
		locked = append(locked, r)
	}
	return locked, err
}

// A reach says which rows a party's two statements lock, of those that would stop the other parties.
type reach struct {
	party
	// held has the rows that are locked after each run of the held statement, the newly locked first. wanted has those that each
	// run of the wanted statement adds. Both are indexed by line.
	held, wanted map[int][]row
	// lacksLock is set if one of the statements matched rows, and yet no row of its table was ever locked.
	lacksLock bool
	// facesTableLock is set if another party locks a whole table, and so meets this one on any row.
	facesTableLock bool
}

// reachOf rehearses the party at an index of a cycle.
func (st *stage) reachOf(ctx context.Context, cycle []party, index int) (reach, error) {
	role := cycle[index].role
	ends := [2]*watch{
		{kind: role.Held, by: role.HeldBy, against: cycle[(index+len(cycle)-1)%len(cycle)].role.Wanted.Mode, keepsOld: true},
		{kind: role.Wanted, by: role.WantedBy, against: cycle[(index+1)%len(cycle)].role.Held.Mode},
	}
	lines := cycle[index].lines
	kept, err := st.rehearse(ctx, cycle[index], func(st *stage, line int) {
		for _, w := range ends {
			w.old = w.probe(ctx, st, lines[line])
		}
	}, func(st *stage, line int, matched bool) {
		for _, w := range ends {
			w.note(line, w.probe(ctx, st, lines[line]), matched && lines[line].Fingerprint == w.by)
		}
	})
	r := reach{party: kept, held: ends[0].rows, wanted: ends[1].rows}
	r.lines = lines // the indexes are into these
	r.facesTableLock = slices.ContainsFunc(ends[:], func(w *watch) bool { return w.against > lock.RowExclusive && w.against.OnTable() })
	mayDefer := slices.ContainsFunc(lines, func(s tape.Sent) bool { return st.schema.Defers[rewrite.FirstTable(s.SQL)] })
	r.lacksLock = !role.InBody && !mayDefer && (ends[0].isRefuted() || ends[1].isRefuted())
	return r, err
}

// A watch follows one of a party's two locks through a rehearsal.
type watch struct {
	kind     event.LockKind
	by       event.Fingerprint
	against  lock.Mode
	keepsOld bool

	old                     []row
	rows                    map[int][]row
	probes                  int
	matched, locked, unsure bool
}

func (w *watch) probe(ctx context.Context, st *stage, line tape.Sent) []row {
	const maxProbes = 60
	if line.Fingerprint != w.by {
		return nil
	}
	if w.probes++; w.probes > maxProbes || !isRowMode(w.kind.Mode) || !isRowMode(w.against) {
		w.unsure = true
		return nil
	}
	rows, err := st.lockedRows(ctx, w.kind, w.against)
	w.unsure = w.unsure || err != nil
	return rows
}

func (w *watch) note(line int, now []row, matched bool) {
	w.matched = w.matched || matched
	w.locked = w.locked || len(now) > 0
	if len(now) == 0 {
		return
	}
	wasLocked := map[string]bool{}
	for _, r := range w.old {
		wasLocked[r[place]] = true
	}
	rows := slices.DeleteFunc(slices.Clone(now), func(r row) bool { return wasLocked[r[place]] })
	if w.keepsOld {
		rows = append(rows, w.old...)
	}
	if w.rows == nil {
		w.rows = map[int][]row{}
	}
	w.rows[line] = rows
}

// isRefuted reports whether the lock is not taken. A cascade or an upsert is never judged, since what it locks depends on rows
// that the suite may not have.
func (w *watch) isRefuted() bool {
	isJudged := slices.Contains([]lock.Origin{lock.Select, lock.Update, lock.Delete, lock.ForeignKey, lock.Recheck}, w.kind.Origin)
	return isJudged && w.matched && !w.locked && !w.unsure
}
