package prove

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"pglockorder/internal/event"
	"pglockorder/internal/sql/rewrite"
)

// script spells a trial as plain SQL. about is one line, and setup takes a copy of the database to the trial's state.
func script(about, database string, setup []string, parties []party, moves []move) string {
	var text strings.Builder
	fmt.Fprintf(&text, "-- %s\n", event.OneLine(about))
	fmt.Fprintf(&text, "-- Run it on a copy of database %s as it was before the suite, with a terminal for each session.\n", event.OneLine(database))
	text.WriteString("-- Leave a statement that waits, and go on with the next. The values are the suite's own.\n")
	block := func(session int, note, sql string) {
		// A line of a statement's own must not look like the start of a block.
		fmt.Fprintf(&text, "-- session %d%s\n%s\n", session, note, strings.ReplaceAll(sql, "\n-- session ", "\n--  session "))
	}
	for _, sql := range setup {
		block(0, "", sql)
	}
	for i, p := range parties {
		for _, sql := range p.settings {
			block(i+1, "", rewrite.Terminated(sql))
		}
	}
	for _, m := range moves {
		note := ""
		switch {
		case m.waits:
			note = " (waits)"
		case parties[m.party].isPacer:
			note = " (only to stop the others halfway)"
		}
		block(m.party+1, note, scriptLine(m.sent))
	}
	return text.String()
}

// writeScripts writes a finding's proof, and its fixed form unless that is empty. Only their owner may read them.
func writeScripts(directory, id, proof, fixed string) error {
	stem := filepath.Join(directory, id)
	if err := os.WriteFile(stem+".sql", []byte(proof), 0o600); err != nil {
		return err
	}
	if fixed == "" {
		return os.RemoveAll(stem + ".fixed.sql") // an earlier run's
	}
	return os.WriteFile(stem+".fixed.sql", []byte(fixed), 0o600)
}

// transcript lists the statements of a deadlock that a reader needs: those of the cycle, and those that waited.
func transcript(met *meeting) (lines []string) {
	const maxLines, maxWidth = 16, 300
	for _, m := range met.moves[:met.movesToDeadlock] {
		p := met.parties[m.party]
		isOfCycle := m.sent.Fingerprint == p.role.HeldBy || m.sent.Fingerprint == p.role.WantedBy
		if !isOfCycle && !m.waits && !p.isPacer {
			continue
		}
		line := fmt.Sprintf("session %d: %s", m.party+1, event.Clip(event.OneLine(rewrite.WithoutComments(m.sent.SQL)), maxWidth))
		if m.waits {
			line += "   <- waits"
		}
		lines = append(lines, line)
	}
	if len(lines) > maxLines {
		lines = append(append(lines[:maxLines/2:maxLines/2], "..."), lines[len(lines)-maxLines/2:]...)
	}
	lines = append(lines, "ERROR:  "+met.deadlock.Message)
	for _, field := range [][2]string{{"DETAIL:  ", met.deadlock.Detail}, {"CONTEXT:  ", met.deadlock.Where}} {
		if field[1] != "" {
			lines = append(lines, field[0]+event.Clip(event.OneLine(field[1]), maxWidth))
		}
	}
	return lines
}
