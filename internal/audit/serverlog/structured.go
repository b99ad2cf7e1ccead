package serverlog

import (
	"bytes"
	"encoding/json"
	"strconv"
)

// A record is one whole message, as csvlog and jsonlog have it.
type record struct {
	Time        string `json:"timestamp"`
	Database    string `json:"dbname"`
	Application string `json:"application_name"`
	PID         uint32 `json:"pid"`
	Severity    string `json:"error_severity"`
	SQLState    string `json:"state_code"`
	Message     string `json:"message"`
	Detail      string `json:"detail"`
	Context     string `json:"context"`
}

func (c *collector) addRecord(r *record) {
	f := field{prefix: []byte(r.Time), pid: r.PID, label: []byte(r.Severity), text: []byte(r.Message), sqlState: r.SQLState}
	c.add(&f)
	if r.SQLState != "40P01" {
		return
	}
	c.add(&field{prefix: f.prefix, pid: r.PID, label: []byte("DETAIL"), text: []byte(r.Detail)})
	c.add(&field{pid: r.PID, label: []byte("CONTEXT"), text: []byte(r.Context)})
	if c.pending != nil {
		c.pending.Database = r.Database
		c.pending.Application = r.Application
	}
	c.flush()
}

func (c *collector) jsonMessage(line []byte) {
	// Most lines are statements, for which decoding the one string that matters is several times as fast.
	if pid, message := jsonValue(line, `"pid":`), jsonValue(line, `"message":"`); !bytes.Contains(line, []byte(`"state_code":`)) && pid != nil && message != nil {
		number, _ := strconv.ParseUint(string(pid), 10, 32)
		text := message
		var decoded string
		if bytes.IndexByte(message, '\\') >= 0 && json.Unmarshal([]byte(`"`+string(message)+`"`), &decoded) == nil {
			text = []byte(decoded)
		}
		c.add(&field{pid: uint32(number), label: []byte("LOG"), text: text})
		return
	}
	var r record
	if json.Unmarshal(line, &r) == nil { // a file may begin or end inside a line
		c.addRecord(&r)
	}
}

// jsonValue returns the undecoded number or string that follows a key, or nil. A string's key includes its opening quote.
func jsonValue(line []byte, key string) []byte {
	_, rest, _ := bytes.Cut(line, []byte(key))
	isString := key[len(key)-1] == '"'
	for i := 0; i < len(rest); i++ {
		switch {
		case rest[i] == '\\':
			i++
		case isString && rest[i] == '"', !isString && !isDigit(rest[i]):
			return rest[:i]
		}
	}
	return nil
}

// The columns of csvlog that are read. Later versions only add columns at the end.
const (
	csvTime        = 0
	csvDatabase    = 2
	csvPID         = 3
	csvSeverity    = 11
	csvSQLState    = 12
	csvMessage     = 13
	csvDetail      = 14
	csvContext     = 18
	csvApplication = 22
)

// A csvLog joins the lines of each record of csvlog. It finds records by their start, so a file may begin inside one.
type csvLog struct {
	*collector
	text       []byte
	quotes     int
	isTooLarge bool
	columns    [][]byte
}

// startsRecord reports whether a line begins like "2026-01-31 07:00:00.123 UTC,".
func startsRecord(line []byte) bool {
	const zoneAt, longestZone = 24, 8
	if len(line) < zoneAt+longestZone || line[4] != '-' || line[19] != '.' || line[23] != ' ' {
		return false
	}
	end := bytes.IndexAny(line[zoneAt:zoneAt+longestZone-1], " ,")
	return end > 0 && line[zoneAt+end] == ',' && (line[zoneAt+end+1] == ',' || line[zoneAt+end+1] == '"')
}

// takes reads a line if it is part of a record, and reports whether it is.
func (l *csvLog) takes(text []byte) bool {
	if startsRecord(text) {
		l.end()
	} else if l.quotes%2 == 0 {
		return false
	}
	l.quotes += bytes.Count(text, []byte(`"`))
	l.isTooLarge = l.isTooLarge || len(l.text)+len(text) > MaxEntry
	if !l.isTooLarge {
		l.text = append(append(l.text, text...), '\n')
	}
	return true
}

func (l *csvLog) end() {
	l.split()
	switch column := l.column; {
	case l.isTooLarge:
		l.Skipped++
	case len(l.columns) <= csvMessage:
	case string(l.columns[csvSQLState]) == "00000":
		l.add(&field{pid: processIn(append([]byte{' '}, l.columns[csvPID]...)), label: l.columns[csvSeverity], text: unquoted(l.columns[csvMessage])})
	default:
		pid, _ := strconv.ParseUint(column(csvPID), 10, 32)
		l.addRecord(&record{
			Time: column(csvTime), Database: column(csvDatabase), Application: column(csvApplication), PID: uint32(pid), Severity: column(csvSeverity),
			SQLState: column(csvSQLState), Message: column(csvMessage), Detail: column(csvDetail), Context: column(csvContext),
		})
	}
	l.text = l.text[:0]
	l.quotes = 0
	l.isTooLarge = false
}

// split finds the record's columns. Unlike encoding/csv it copies nothing, and takes a record that is cut short.
func (l *csvLog) split() {
	l.columns = l.columns[:0]
	start, isQuoted := 0, false
	for i, c := range l.text {
		if c == '"' {
			isQuoted = !isQuoted
		} else if c == ',' && !isQuoted {
			l.columns = append(l.columns, l.text[start:i])
			start = i + 1
		}
	}
	l.columns = append(l.columns, l.text[start:])
}

func (l *csvLog) column(index int) string {
	if index >= len(l.columns) {
		return ""
	}
	return string(unquoted(l.columns[index]))
}

func unquoted(column []byte) []byte {
	column = bytes.TrimSuffix(bytes.TrimPrefix(column, []byte(`"`)), []byte(`"`))
	if bytes.IndexByte(column, '"') < 0 {
		return column
	}
	return bytes.ReplaceAll(column, []byte(`""`), []byte(`"`))
}
