package serverlog

import (
	"bytes"
	"slices"
	"strings"
)

const (
	// maxKept bounds the text that is kept of one transaction, and maxKeptInAll that of all the open ones.
	maxKept      = 256 << 10
	maxKeptInAll = 16 << 20
	// maxStatement is how much is kept of one statement.
	maxStatement = 4 << 10
	// processCost is the bytes that each open transaction is charged besides its text.
	processCost = 256
)

// loggedStatement returns the SQL of a message such as "statement: BEGIN" or "duration: 1 ms  execute s1: BEGIN", or nil.
func loggedStatement(text []byte) []byte {
	const longestLead = 100
	for range 3 {
		at := bytes.Index(text[:min(len(text), longestLead)], []byte(": "))
		if at < 0 || bytes.Contains(text[:at], []byte(" parse ")) || bytes.Contains(text[:at], []byte(" bind ")) {
			return nil
		}
		if text = text[at+2:]; firstWord(text) != "" {
			return text
		}
	}
	return nil
}

var verbs = []string{
	"select", "update", "insert", "delete", "begin", "commit", "with", "rollback", "end", "start", "abort", "merge", "lock", "savepoint", "release",
	"alter", "create", "drop", "truncate", "call", "do", "refresh", "copy",
}

// firstWord returns the verb that some SQL begins with, or "/*" if it begins with a comment. It is empty for any other text.
func firstWord(sql []byte) string {
	sql = bytes.TrimLeft(sql, " \n\t(")
	if bytes.HasPrefix(sql, []byte("/*")) || bytes.HasPrefix(sql, []byte("--")) {
		if _, rest, isClosed := bytes.Cut(sql, []byte("*/")); isClosed && sql[0] == '/' {
			sql = bytes.TrimLeft(rest, " \n\t(")
		} else {
			return "/*"
		}
	}
	end := 0
	for end < len(sql) && sql[end]|0x20 >= 'a' && sql[end]|0x20 <= 'z' {
		end++
	}
	for _, verb := range verbs {
		if len(verb) == end && bytes.EqualFold(sql[:end], []byte(verb)) {
			return verb
		}
	}
	return ""
}

// transactions keeps the statements of each process since its BEGIN, each followed by a zero byte.
type transactions struct {
	open  map[uint32][]byte
	bytes int
	spare []byte
}

func (t *transactions) add(pid uint32, sql []byte) {
	text, isOpen := t.open[pid]
	switch verb := firstWord(sql); {
	case verb == "begin" || verb == "start":
		t.forget(pid)
		if t.open == nil || t.bytes > maxKeptInAll {
			*t = transactions{open: map[uint32][]byte{}} // processes that never ended theirs have filled it
		}
		t.open[pid], t.spare = t.spare[:0], nil
		t.bytes += processCost + cap(t.open[pid])
		if _, rest, isSeveral := bytes.Cut(sql, []byte(";")); isSeveral && len(bytes.TrimSpace(rest)) > 0 {
			t.keep(pid, t.open[pid], bytes.TrimSpace(rest))
		}
	case verb == "commit" || verb == "end" || verb == "abort" || verb == "rollback" && !bytes.Contains(bytes.ToLower(sql), []byte(" to ")):
		t.forget(pid)
	case isOpen && len(text) < maxKept && t.bytes < 2*maxKeptInAll:
		t.keep(pid, text, sql)
	}
}

func (t *transactions) keep(pid uint32, text, sql []byte) {
	longer := append(append(text, sql[:min(len(sql), maxStatement)]...), 0)
	t.bytes += cap(longer) - cap(text)
	t.open[pid] = longer
}

func (t *transactions) forget(pid uint32) {
	if text, isOpen := t.open[pid]; isOpen {
		t.bytes -= processCost + cap(text)
		t.spare = text
		delete(t.open, pid)
	}
}

// before returns a process's statements, without the one that waits: log_statement has that, and log_min_duration_statement not.
func (t *transactions) before(pid uint32, waiting string) []string {
	statements := strings.Split(strings.ToValidUTF8(string(t.open[pid]), "?"), "\x00")
	statements = statements[:len(statements)-1]
	if n := len(statements); n > 1 && waiting != "" && strings.HasPrefix(strings.TrimSpace(statements[n-1]), waiting[:min(len(waiting), maxStatement)]) {
		return slices.Clip(statements[:n-1])
	}
	return statements
}
