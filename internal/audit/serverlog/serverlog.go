// Package serverlog reads the deadlocks out of PostgreSQL's own log, in any of the forms that it comes in.
//
// Each format is reduced to fields, such as the DETAIL of a message, with the process that wrote them. A deadlock is recognised
// by the form of its DETAIL, and not by its words, so the server's language does not matter:
//
//	Process 812 waits for ShareLock on transaction 7741; blocked by process 815.
//	Process 815 waits for ShareLock on transaction 7740; blocked by process 812.
//	Process 812: UPDATE seats SET holder = 'ann' WHERE id = 10
//	Process 815: UPDATE seats SET holder = 'bob' WHERE id = 11
package serverlog

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxEntry bounds one line, and one field of a message. A longer one is skipped and counted.
const MaxEntry = 1 << 20

// A LoggedDeadlock is one that the server has logged. Its first party is the victim, and each waits for the next.
type LoggedDeadlock struct {
	At                    time.Time // zero if the log has no times
	Database, Application string
	Parties               []LoggedParty
	// Relation is the table in which the victim waited, if the error's context says so.
	Relation string
	// Cycle is the text of the waits. It has transaction ids, so it tells one deadlock from another.
	Cycle string
}

// A LoggedParty is one process of a deadlock.
type LoggedParty struct {
	PID uint32
	// Statement is the one that was waiting. The server cuts it at track_activity_query_size.
	Statement string
	// Earlier has the statements of its transaction before that, if the log has every statement.
	Earlier []string
	// IsQueued is set if it waits behind the next party for the same row.
	IsQueued bool
}

// Counts sums up a log.
type Counts struct {
	Messages, Deadlocks, LockWaits, LockTimeouts int64
	// Skipped counts the entries past MaxEntry, and Incomplete the deadlocks whose DETAIL is missing or cut.
	Skipped, Incomplete int64
}

// ErrNoMessages says that the input has no message of PostgreSQL's.
var ErrNoMessages = errors.New("no line of it has a message of PostgreSQL's, such as \"ERROR:  deadlock detected\"")

// otherCompression names the formats that a file may begin with, and that are not read.
var otherCompression = map[string]string{"\x28\xb5\x2f\xfd": "zstd", "BZh": "bzip2", "\xfd7zXZ": "xz", "PK\x03\x04": "zip", "\x04\x22\x4d\x18": "lz4"}

// Open returns a reader of the text of a file, which may be compressed with gzip or have a byte order mark.
func Open(file io.Reader) (*bufio.Reader, error) {
	in := bufio.NewReaderSize(file, MaxEntry)
	start, _ := in.Peek(5) // a short file has no magic number
	for magic, name := range otherCompression {
		if bytes.HasPrefix(start, []byte(magic)) {
			return nil, fmt.Errorf("it is compressed with %s; decompress it into a pipe, and give - as the source", name)
		}
	}
	switch {
	case bytes.HasPrefix(start, []byte{0x1f, 0x8b}):
		unzipped, err := gzip.NewReader(in)
		if err != nil {
			return nil, err
		}
		return withoutMark(bufio.NewReaderSize(unzipped, MaxEntry)), nil
	default:
		return withoutMark(in), nil
	}
}

func withoutMark(in *bufio.Reader) *bufio.Reader {
	if first, _ := in.Peek(1); len(first) == 0 || first[0] < 0xef {
		return in
	}
	return bufio.NewReaderSize(transform.NewReader(in, unicode.BOMOverride(transform.Nop)), MaxEntry)
}

// Read calls found for each deadlock of a log that Open has returned. It tells the format line by line, since a server that
// has just been given another log_destination writes both to one file.
func Read(in *bufio.Reader, found func(*LoggedDeadlock)) (Counts, error) {
	if start, _ := in.Peek(MaxEntry); !bytes.Contains(start, []byte("\n")) && bytes.Count(start, []byte("\r")) > 1 {
		return Counts{}, errors.New("its lines end with a bare carriage return; convert those to line feeds")
	}
	c := &collector{found: found}
	text, csv := &textLog{collector: c}, &csvLog{collector: c}
	err := eachLine(in, func(line []byte) {
		if !csv.takes(line) {
			text.line(line)
		}
	}, &c.Skipped)
	text.end()
	csv.end()
	c.flush()
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF) && c.Messages > 0:
		return c.Counts, nil // a compressed file that is still being written
	case err == nil && c.Messages == 0:
		return c.Counts, ErrNoMessages
	}
	return c.Counts, err
}

func eachLine(in *bufio.Reader, each func([]byte), skipped *int64) error {
	for {
		line, err := in.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			*skipped++
			for errors.Is(err, bufio.ErrBufferFull) {
				_, err = in.ReadSlice('\n')
			}
		} else if len(line) > 0 {
			each(bytes.TrimRight(line, "\r\n"))
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
