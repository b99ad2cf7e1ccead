package deadlock

import (
	"regexp"
	"strconv"
	"strings"

	"pglockorder/policy/lock"
)

// An Edge is one line of a 40P01's Detail: a process, and the kind of lock for which it waits.
type Edge struct {
	PID     uint32
	kind    waitKind
	mode    lock.Mode // of a wait for a table
	numbers []uint32  // those after the PID, among which is any table's OID
	context string    // the error's Where, which may name the victim's table
}

type waitKind uint8

const (
	anyWait waitKind = iota
	rowWait
	tupleWait // second in the queue for a row: the blocker waits for it too
	advisoryWait
	tableWait
)

// Only numbers, brackets and the names of modes are read, since the words depend on lc_messages.
var (
	numberPattern   = regexp.MustCompile(`\d+`)
	tuplePattern    = regexp.MustCompile(`\(\d+, ?\d+\)`)
	advisoryPattern = regexp.MustCompile(`\[\d+(, ?\d+){3}\]`)
	virtualPattern  = regexp.MustCompile(`\d+/\d+`)
	modePattern     = regexp.MustCompile(`((?:Access|Row|Share|Update|Exclusive)+)Lock`)
)

var tableModes = map[string]lock.Mode{
	"AccessShare": lock.AccessShare, "RowShare": lock.RowShare, "RowExclusive": lock.RowExclusive,
	"ShareUpdateExclusive": lock.ShareUpdateExclusive, "Share": lock.Share, "ShareRowExclusive": lock.ShareRowExclusive,
	"Exclusive": lock.Exclusive, "AccessExclusive": lock.AccessExclusive,
}

// ParseDetail reads the cycle from a 40P01's Detail, victim first. It returns nil if that holds none.
func ParseDetail(detail, where string) []Edge {
	var edges []Edge
	for line := range strings.Lines(detail) {
		var numbers []uint32
		for _, digits := range numberPattern.FindAllString(line, -1) {
			n, _ := strconv.ParseUint(digits, 10, 32) // one too large matches nothing
			numbers = append(numbers, uint32(n))
		}
		mode := modePattern.FindStringSubmatch(line)
		if len(numbers) < 3 || mode == nil {
			break
		}
		e := Edge{PID: numbers[0], numbers: numbers[1:], mode: tableModes[mode[1]]}
		switch {
		case advisoryPattern.MatchString(line):
			e.kind = advisoryWait
		case tuplePattern.MatchString(line):
			e.kind = tupleWait
		case len(numbers) == 3:
			e.kind = rowWait
		case len(numbers) == 4 && !virtualPattern.MatchString(line):
			e.kind = tableWait
		}
		edges = append(edges, e)
	}
	if len(edges) < 2 {
		return nil
	}
	edges[0].context = where
	return edges
}
