package prove

import (
	"context"
	"slices"
	"strings"

	"pglockorder/internal/audit/predict"
	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/sql/lexer"
	"pglockorder/internal/sql/rewrite"
)

// A party is a take made ready for a trial: its values are written in, and it ends with ROLLBACK if it can.
type party struct {
	settings []string
	lines    []tape.Sent
	role     predict.Role
	// isSingle is set if it was one statement without BEGIN, so that it cannot be stopped before its end.
	isSingle bool
	// isPacer is set for the extra session that holds a lock, to stop the others halfway through a statement.
	isPacer bool
}

// shortParty is the length up to which a party keeps its plain reads, for a reader of the proof.
const shortParty = 12

func (b *rebuild) partyOf(ctx context.Context, t *take) (party, error) {
	conn, _, err := b.conn(ctx, firstPartyKey)
	if err != nil {
		return party{}, err
	}
	p := party{role: t.role, settings: applySettings(ctx, conn, t.settings), isSingle: len(t.statements) == 1}
	keepsReads := len(t.statements) <= shortParty || t.role.Held.Mode.OnTable() || t.role.Wanted.Mode.OnTable()
	for _, sent := range t.statements {
		isNeeded := keepsReads || !b.schema.isPlainRead(sent.SQL)
		if !isNeeded || sent.Error != "" && !isAboutLocks(sent.Error) || scratch.ReachesOutside(sent.SQL) {
			continue
		}
		if sent, err = spell(ctx, conn, b.types, sent); err != nil {
			return party{}, err
		}
		sent.SQL = b.renames.apply(b.schema, sent.SQL)
		p.lines = append(p.lines, sent)
	}
	if len(p.lines) == 0 {
		return p, nil
	}
	if p.isSingle && !cannotBeInBlock(p.lines[0]) {
		p.lines = slices.Concat(tape.Split("BEGIN"), p.lines, tape.Split("COMMIT"))
	}
	if last := len(p.lines) - 1; !p.commits() && p.lines[last].Verb == lexer.Commit {
		ending := "ROLLBACK"
		if len(b.schema.Defers) > 0 {
			ending = "SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK"
		}
		p.lines = append(p.lines[:last], tape.Split(ending)...)
	}
	if p.hasSessionLocks() {
		p.lines = append(p.lines, tape.Split(unlockAll)...)
	}
	return p, nil
}

const unlockAll = "SELECT pg_advisory_unlock_all()"

// isAboutLocks reports whether an SQLSTATE is of a class that other sessions cause: a rollback, a lock timeout or a cancel.
func isAboutLocks(sqlState string) bool {
	return strings.HasPrefix(sqlState, "40") || strings.HasPrefix(sqlState, "55P03") || strings.HasPrefix(sqlState, "57")
}

func cannotBeInBlock(sent tape.Sent) bool {
	var scanned lexer.Statement
	scanned.ScanFirst([]byte(sent.SQL), lexer.Dialect{})
	return scanned.DDL().Commits || scanned.DDL().MayCommit && !scanned.DDL().Changes || scanned.IsBlock() && scanned.Block(lexer.Dialect{}).MayCommit
}

// commits reports whether the party is more than one transaction block, so that a rollback at its end would not undo it.
func (p party) commits() bool {
	lines := p.lines
	if n := len(lines); n > 0 && lines[n-1].SQL == unlockAll {
		lines = lines[:n-1]
	}
	ends := func(s tape.Sent) bool { return s.Verb == lexer.Commit || s.Verb == lexer.Rollback }
	return len(lines) == 0 || lines[0].Verb != lexer.Begin || slices.IndexFunc(lines, ends) != len(lines)-1
}

func (p party) hasSessionLocks() bool {
	return slices.ContainsFunc(p.lines, func(s tape.Sent) bool {
		sql := strings.ToLower(s.SQL)
		return strings.Contains(sql, "advisory_lock")
	})
}

// ending returns the statements that end the party from wherever it stands.
func (p party) ending() []tape.Sent {
	if p.hasSessionLocks() {
		return tape.Split("ROLLBACK; " + unlockAll)
	}
	return tape.Split("ROLLBACK")
}

// with returns the party with other lines.
func (p party) with(lines []tape.Sent) party {
	p.lines = lines
	return p
}

// scriptLine spells a statement for a script. The data of a COPY follows it, as psql reads it.
func scriptLine(sent tape.Sent) string {
	if len(sent.CopyData) > 0 {
		return rewrite.Terminated(sent.SQL) + "\n" + strings.TrimSuffix(string(sent.CopyData), "\\.\n") + "\\."
	}
	return rewrite.Terminated(sent.SQL)
}
