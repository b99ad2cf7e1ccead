package serverlog

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// A field is the main text of a message, or its DETAIL, its CONTEXT and so on. Its bytes are valid only during the call.
type field struct {
	prefix, label, text []byte
	pid                 uint32 // 0 if the prefix has none
	sqlState            string // of csvlog and jsonlog
}

// A collector turns fields into deadlocks and counts.
type collector struct {
	Counts
	found        func(*LoggedDeadlock)
	transactions transactions
	// pending is a deadlock whose CONTEXT may yet follow, within fieldsLeft fields.
	pending    *LoggedDeadlock
	fieldsLeft int
	// announced is set from the message "deadlock detected" until its DETAIL.
	announced     bool
	announcedWith []byte // that message's prefix
}

func (c *collector) add(f *field) {
	c.Messages++
	if isWait(firstLine(f.text)) && c.addDetail(f) {
		return
	}
	if c.pending != nil {
		c.addToPending(f)
	}
	switch isLog := string(f.label) == "LOG"; {
	case !isLog && (f.sqlState == "40P01" || bytes.Contains(f.text[:min(len(f.text), 32)], []byte("deadlock detected"))):
		c.flush()
		c.announced = true
		c.announcedWith = append(c.announcedWith[:0], f.prefix...)
	case !isLog && (f.sqlState == "55P03" || bytes.HasSuffix(f.text, []byte("due to lock timeout"))):
		c.LockTimeouts++
	case isLog && bytes.Contains(f.text[:min(len(f.text), 48)], []byte(" still waiting for ")):
		c.LockWaits++
	case string(f.label) != "DETAIL" && f.pid != 0:
		if sql := loggedStatement(f.text); sql != nil {
			c.transactions.add(f.pid, sql)
		}
	}
}

var (
	lockMode = regexp.MustCompile(`(Share|Exclusive)Lock`)
	number   = regexp.MustCompile(`\d+`)
	// tuple matches the place of a row, as in "tuple (0,10)".
	tuple = regexp.MustCompile(`\(\d+, ?\d+\)`)
	// statementLine matches the start of "Process 812: UPDATE ...".
	statementLine = regexp.MustCompile(`^[^\d:]{0,24}(\d+)[^\d:]{0,20}: ?`)
	// relationName matches the table in "while updating tuple (0,10) in relation "seats"", whichever quotes the language has.
	relationName = regexp.MustCompile(`["»«“„「]\s?([^"»«“”„」]+?)\s?["«»”“」]`)
)

// isWait reports whether a line may be one wait of a cycle.
func isWait(line []byte) bool {
	const longest = 400
	return len(line) < longest && bytes.Contains(line, []byte("eLock")) && lockMode.Match(line)
}

// addDetail reads a deadlock's DETAIL, and reports whether the field is one.
func (c *collector) addDetail(f *field) bool {
	d := &LoggedDeadlock{}
	lines := strings.Split(strings.ToValidUTF8(string(f.text), "?"), "\n")
	isClosed := false
	for len(lines) > 0 && !isClosed && isWait([]byte(lines[0])) {
		numbers := number.FindAllString(strings.TrimPrefix(lines[0], "40P01: "), -1)
		if len(numbers) < 2 {
			return false
		}
		d.Parties = append(d.Parties, LoggedParty{PID: parsePID(numbers[0]), IsQueued: tuple.MatchString(lines[0])})
		d.Cycle += strings.Join(numbers, " ") + "\n"
		isClosed = len(d.Parties) > 1 && parsePID(numbers[len(numbers)-1]) == d.Parties[0].PID
		lines = lines[1:]
	}
	if !isClosed {
		return false
	}
	d.addStatements(lines)
	for i := range d.Parties {
		d.Parties[i].Earlier = c.transactions.before(d.Parties[i].PID, d.Parties[i].Statement)
	}
	c.transactions.forget(d.Parties[0].PID)
	d.At, d.Database = timeIn(f.prefix), databaseIn(f.prefix)
	if d.At.IsZero() && c.announced {
		d.At = timeIn(c.announcedWith)
	}
	c.announced = false
	c.flush()
	c.pending = d
	c.fieldsLeft = 8
	return true
}

func parsePID(digits string) uint32 {
	pid, _ := strconv.ParseUint(digits, 10, 32)
	return uint32(pid)
}

// addStatements reads the lines after the waits. A statement goes on until the next party's line.
func (d *LoggedDeadlock) addStatements(lines []string) {
	statements := make([][]string, len(d.Parties))
	current := -1
	for _, line := range lines {
		match := statementLine.FindStringSubmatch(line)
		if match != nil && current+1 < len(d.Parties) && parsePID(match[1]) == d.Parties[current+1].PID {
			current++
			line = line[len(match[0]):]
		}
		if current >= 0 {
			statements[current] = append(statements[current], line)
		}
	}
	for i := range d.Parties {
		d.Parties[i].Statement = strings.TrimSpace(strings.Join(statements[i], "\n"))
	}
}

func (c *collector) addToPending(f *field) {
	line := firstLine(f.text)
	isVictims := f.pid == 0 || f.pid == c.pending.Parties[0].PID
	if isVictims && tuple.Match(line) && string(f.label) != "STATEMENT" && c.pending.Relation == "" {
		if match := relationName.FindSubmatch(line); match != nil {
			c.pending.Relation = strings.ToValidUTF8(string(match[1]), "?")
		}
	}
	if victim := &c.pending.Parties[0]; isVictims && string(f.label) == "STATEMENT" && bytes.HasPrefix(f.text, []byte(victim.Statement)) {
		victim.Statement = strings.ToValidUTF8(string(f.text), "?") // this one is whole
		c.fieldsLeft = 0
	}
	if c.fieldsLeft--; c.fieldsLeft <= 0 {
		c.flushPending()
	}
}

// flush reports the pending deadlock, and counts one that was announced but has had no DETAIL.
func (c *collector) flush() {
	c.flushPending()
	if c.announced {
		c.Incomplete++
		c.announced = false
	}
}

func (c *collector) flushPending() {
	if c.pending != nil {
		c.Deadlocks++
		c.found(c.pending)
		c.pending = nil
	}
}

var (
	timestamp = regexp.MustCompile(`(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.\d+)? ?([+-]\d\d)?:?(\d\d)?`)
	database  = regexp.MustCompile(`\bdb=([^\s,]+)|[\w\]]@([^\s:@]+)[ :]`)
)

// timeIn reads the time of a prefix. A zone that is given by name is taken to be UTC, since such names are ambiguous.
func timeIn(prefix []byte) time.Time {
	match := timestamp.FindStringSubmatch(string(prefix))
	if match == nil {
		return time.Time{}
	}
	zone := "Z"
	if match[3] != "" {
		zone = match[3] + ":" + (match[4] + "00")[:2]
	}
	at, _ := time.Parse(time.RFC3339, match[1]+"T"+match[2]+zone)
	return at.UTC()
}

func databaseIn(prefix []byte) string {
	match := database.FindSubmatch(prefix)
	if match == nil {
		return ""
	}
	return strings.ToValidUTF8(string(match[1])+string(match[2]), "?")
}
