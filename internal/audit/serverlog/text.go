package serverlog

import (
	"bytes"
	"encoding/json"
	"regexp"
	"unicode"
	"unicode/utf8"
)

// maxPrefix is how far into a line its label, such as "ERROR:", is looked for.
const maxPrefix = 512

// A textLog reads the lines of stderr, syslog and jsonlog, and of what carries those: journald, Docker and Cloud SQL.
type textLog struct {
	*collector
	open       field // it has copies of its bytes
	isOpen     bool
	isTooLarge bool
	// isLoose is set if the open field has lost its double space, and so probably its tabs: it was pasted.
	isLoose bool
	// isExport is set once a line has had its text inside JSON. The other lines are then only the rest of that JSON.
	isExport bool
}

var (
	// carrier matches what another program puts before each line: Compose's service, Docker's or Kubernetes' time, or the header of
	// syslog or journald.
	carrier = regexp.MustCompile(`^(?:[\w.-]+ +\| ?)?(?:\d{4}-\d\d-\d\dT[\d:.]+Z (?:std(?:out|err) [FP] )?)?` +
		`(?:(?:[A-Z][a-z]{2} [ \d]\d [\d:.]+|\d{4}-\d\d-\d\dT\S+) \S+ [^\s:]+: )?`)
	// chunk matches syslog's numbers of a message and of its part.
	chunk = regexp.MustCompile(`^\[\d+(-\d+)?\] `)
)

func (t *textLog) line(text []byte) {
	if len(text) > 0 && text[0] == '\t' {
		t.extend("\n", text[1:])
		return
	}
	trimmed := bytes.TrimLeft(text, " [")
	mayBeJSON := len(trimmed) > 0 && (trimmed[0] == '{' || trimmed[0] == '"')
	if mayBeJSON && t.jsonLine(trimmed) || t.isExport {
		return
	}
	if start, end, isLoose := findLabel(text); end > 0 && (!isLoose || !t.isOpen || t.isLoose || isKnownLabel(text[start:end])) {
		t.begin(text[:start], bytes.TrimRight(text[start:end], ": "), text[end:], isLoose)
		return
	}
	if t.isOpen && (t.mayMatter() || len(text) > 0 && text[0] == ' ') {
		t.unlabelled(text)
	} else if !t.isOpen && isWait(text) {
		t.begin(nil, []byte("DETAIL"), text[len(carrier.Find(text)):], true) // a fragment that starts inside a DETAIL
	}
}

// mayMatter reports whether the open field may be a deadlock's or a statement, so that its further lines are worth unwrapping.
func (t *textLog) mayMatter() bool {
	return t.pending != nil || isWait(firstLine(t.open.text)) || loggedStatement(t.open.text) != nil
}

// unlabelled takes a line that is either a further line of the open field, or another program's.
func (t *textLog) unlabelled(text []byte) {
	rest := text[len(carrier.Find(text)):]
	numbers := chunk.Find(rest)
	rest = rest[len(numbers):]
	isCarried := len(rest) < len(text)
	switch indented := bytes.TrimLeft(bytes.TrimPrefix(rest, []byte("#011")), " \t"); {
	case len(indented) < len(rest):
		t.extend("\n", indented)
	case numbers != nil:
		t.extend("", rest) // syslog splits a long line
	case t.isLoose && !isCarried, isWait(rest), isWait(firstLine(t.open.text)) && statementLine.Match(rest):
		t.extend("\n", rest)
	}
}

// findLabel finds a word in capitals with a colon and two spaces after it, or with one space if the line has no such word.
func findLabel(line []byte) (start, end int, isLoose bool) {
	head := line[:min(len(line), maxPrefix)]
	for _, mark := range []string{":  ", ": "} {
		for from := 0; ; {
			at := bytes.Index(head[from:], []byte(mark))
			if at < 0 {
				break
			}
			at += from
			start = wordStart(head[:at])
			isStrict := mark == ":  "
			if word := head[start:at]; isStrict && len(word) >= 3 || isKnownLabel(word) {
				return start, at + len(mark), !isStrict
			}
			from = at + 1
		}
	}
	return 0, 0, false
}

// wordStart returns where the word that ends some text starts, if it has no small letters. French puts a space before a colon.
func wordStart(text []byte) int {
	end := len(bytes.TrimSuffix(text, []byte(" ")))
	start := end
	for start > 0 {
		letter, size := utf8.DecodeLastRune(text[:start])
		if unicode.IsLower(letter) {
			return len(text)
		}
		if !unicode.IsLetter(letter) && letter != utf8.RuneError {
			break
		}
		start -= size
	}
	if start == end {
		return len(text)
	}
	return start
}

func isKnownLabel(word []byte) bool {
	switch string(bytes.TrimRight(word, ": ")) {
	case "ERROR", "DETAIL", "HINT", "CONTEXT", "STATEMENT", "LOG", "WARNING", "FATAL":
		return true
	}
	return false
}

func (t *textLog) begin(prefix, label, text []byte, isLoose bool) {
	t.end()
	t.open.prefix = append(t.open.prefix[:0], prefix...)
	t.open.label = append(t.open.label[:0], label...)
	t.open.text = append(t.open.text[:0], text...)
	t.open.pid = processIn(prefix)
	t.isOpen = true
	t.isLoose = isLoose
}

func (t *textLog) extend(separator string, text []byte) {
	t.isTooLarge = t.isTooLarge || t.isOpen && len(t.open.text)+len(text) > MaxEntry
	if t.isOpen && !t.isTooLarge {
		t.open.text = append(append(t.open.text, separator...), text...)
	}
}

func (t *textLog) end() {
	if t.isTooLarge {
		t.Skipped++
	} else if t.isOpen {
		t.add(&t.open)
	}
	t.isOpen = false
	t.isTooLarge = false
}

// processIn finds the process id in a line's prefix: the last number in square brackets that is followed by no dash, else the
// first in square brackets, else the first number that is no part of a time or an address.
func processIn(prefix []byte) (pid uint32) {
	var dashed, bare uint32
	for i := 0; i < len(prefix); i++ {
		if !isDigit(prefix[i]) {
			continue
		}
		start, number := i, uint32(0)
		for ; i < len(prefix) && isDigit(prefix[i]); i++ {
			number = number*10 + uint32(prefix[i]-'0')
		}
		before, after := byteAt(prefix, start-1), byteAt(prefix, i)
		isSyslogNumber := start >= 4 && string(prefix[start-4:start]) == "]: ["
		switch {
		case before == '[' && after == ']' && !isSyslogNumber:
			pid = number
		case before == '[' && dashed == 0 && !isSyslogNumber:
			dashed = number
		case bare == 0 && (before == ' ' || before == '=') && (after == ' ' || after == ',' || after == ':' && !isDigit(byteAt(prefix, i+1))):
			bare = number
		}
	}
	switch {
	case pid != 0:
		return pid
	case dashed != 0:
		return dashed
	}
	return bare
}

func isDigit(c byte) bool { return c >= '0' && c <= '9' }

func byteAt(text []byte, at int) byte {
	if at < 0 || at >= len(text) {
		return ' '
	}
	return text[at]
}

func firstLine(text []byte) []byte {
	line, _, _ := bytes.Cut(text, []byte("\n"))
	return line
}

// jsonLine reads a line of jsonlog, of Docker's json-file or of Cloud SQL's export, and reports whether it is one.
func (t *textLog) jsonLine(line []byte) bool {
	if bytes.Contains(line, []byte(`"error_severity":`)) {
		t.end()
		t.jsonMessage(line)
		return true
	}
	payloads := 0
	for _, key := range []string{`"textPayload":`, `{"log":`} {
		for rest := line; ; payloads++ {
			var isFound bool
			if _, rest, isFound = bytes.Cut(rest, []byte(key)); !isFound {
				break
			}
			var payload string
			if json.NewDecoder(bytes.NewReader(rest)).Decode(&payload) == nil {
				t.payload(payload)
			}
		}
	}
	t.isExport = t.isExport || payloads > 0
	return payloads > 0
}

func (t *textLog) payload(text string) {
	for line := range bytes.Lines([]byte(text)) {
		line = bytes.TrimRight(line, "\r\n")
		if start, end, isLoose := findLabel(line); end > 0 && !isLoose && line[0] != '\t' {
			t.begin(line[:start], bytes.TrimRight(line[start:end], ": "), line[end:], false)
		} else {
			t.extend("\n", bytes.TrimPrefix(line, []byte("\t")))
		}
	}
}
